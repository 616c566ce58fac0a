"""The names in vLLM and vllm-omni that Patchbay uses, read from its source and its settings."""

import ast
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

_DOTTED = re.compile(r"vllm(_omni)?(\.\w+)+")
_VARIABLE = re.compile(r"VLLM_\w*[A-Z0-9]")
_IMPORTS_VLLM = re.compile(r"^\s*(from|import) vllm", re.MULTILINE)
_ATTRIBUTE_FUNCTIONS = ("getattr", "setattr", "hasattr", "patch.object")
# Strings that only look like such names: Patchbay's logger, its entry point groups, and an expert backend.
_OTHER_STRINGS = ("vllm.patchbay", "vllm.nvfp4_", "vllm.parsers", "VLLM_CUTLASS")
_Function = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda


def used_names(root: Path) -> dict[str, str]:
    """Return each dotted name, with one place that uses it. An environment variable counts as `vllm.envs.NAME`."""
    places: dict[str, str] = {}
    for source in _sources(root):
        for name, line in uses_in(ast.parse(source.read_bytes())):
            places.setdefault(name, f"{source.relative_to(root)}:{line}")
    for settings in sorted(root.glob("configs/**/*.yaml")):
        for line, text in enumerate(settings.read_text().splitlines(), 1):
            for variable in _VARIABLE.findall(text.partition("#")[0]):
                places.setdefault(f"vllm.envs.{variable}", f"{settings.relative_to(root)}:{line}")
    return places


def uses_in(module: ast.Module) -> Iterator[tuple[str, int]]:
    """Yield each dotted name that the module uses, with its line number."""
    return _uses(module, {})


def _sources(root: Path) -> Iterator[Path]:
    for folder in ("in_engine", "plugins", "engine", "stack", "messages"):
        yield from sorted((root / "serving" / folder).rglob("*.py"))
    for folder in ("testkit", "tests", "benchmarks"):
        yield from (path for path in sorted((root / folder).rglob("*.py")) if _IMPORTS_VLLM.search(path.read_text()))


def _own_nodes(scope: ast.AST) -> Iterator[ast.AST]:
    for child in ast.iter_child_nodes(scope):
        yield child
        if not isinstance(child, _Function):
            yield from _own_nodes(child)


def _uses(scope: ast.AST, outer: Mapping[str, str]) -> Iterator[tuple[str, int]]:
    nodes = list(_own_nodes(scope))
    local = {node.arg for node in nodes if isinstance(node, ast.arg)}
    local |= {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    aliases = {alias: name for alias, name in outer.items() if alias not in local}
    for node in nodes:
        for alias, name in _bindings(node):
            if _DOTTED.fullmatch(name) or name in ("vllm", "vllm_omni"):
                aliases[alias] = name
                yield name, getattr(node, "lineno", 0)
    for node in nodes:
        if isinstance(node, _Function):
            yield from _uses(node, aliases)
        elif isinstance(node, ast.expr) and (used := _name_of(node, aliases)):
            yield used, node.lineno


def _bindings(node: ast.AST) -> Iterator[tuple[str, str]]:
    match node:
        case ast.ImportFrom(module=str(module), names=names):
            yield from ((each.asname or each.name, f"{module}.{each.name}") for each in names)
        case ast.Import(names=names):
            for each in names:
                package = each.name.partition(".")[0]
                yield from [(each.asname, each.name)] if each.asname else [(each.name, each.name), (package, package)]
        case (
            ast.Assign(targets=[ast.Name(id=alias)], value=ast.Call(args=[ast.Constant(value=str(name))]))
            | ast.AnnAssign(target=ast.Name(id=alias), value=ast.Call(args=[ast.Constant(value=str(name))]))
            | ast.NamedExpr(target=ast.Name(id=alias), value=ast.Call(args=[ast.Constant(value=str(name))]))
        ) if _DOTTED.fullmatch(name) and name not in _OTHER_STRINGS:
            yield alias, name


def _name_of(node: ast.expr, aliases: Mapping[str, str]) -> str | None:
    match node:
        case ast.Constant(value=text) | ast.Call(args=[ast.Constant(value=text)]) if text in _OTHER_STRINGS:
            return None
        case ast.Name(id=alias):
            return aliases.get(alias)
        case ast.Constant(value=str(text)) if _VARIABLE.fullmatch(text):
            return f"vllm.envs.{text}"
        case ast.Constant(value=str(text)) | ast.Call(args=[ast.Constant(value=str(text))]) if _DOTTED.fullmatch(text):
            return text
        case ast.Attribute(value=owner, attr=attribute):
            return (name := _name_of(owner, aliases)) and f"{name}.{attribute}"
        case ast.Call(func=function, args=[owner, ast.Constant(value=str(attribute)), *_]):
            if ast.unparse(function).endswith(_ATTRIBUTE_FUNCTIONS):
                return (name := _name_of(owner, aliases)) and f"{name}.{attribute}"
    return None
