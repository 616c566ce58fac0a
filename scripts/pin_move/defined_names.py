"""Checks from source alone whether an installation defines a dotted name, since many modules need a GPU to import."""

import ast
import importlib.util
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

# These bases are ignored. As classes of another package, they would make every attribute count as defined.
_IGNORED_BASES = ("ABC", "Generic", "Protocol", "object", "Enum", "IntEnum", "NamedTuple")


@dataclass
class _Namespace:
    """A module's or a class's members. Each is a class, the dotted name that it was imported from, or None."""

    members: dict[str, "_Namespace | str | None"] = field(default_factory=dict)
    inherited: list[str] = field(default_factory=list)
    """Star imports, or base classes."""


class DefinedNames:
    """A name under a variable, a compiled module or another package's class counts as defined."""

    def __init__(self, site_packages: Path) -> None:
        self._site_packages = site_packages
        self._modules: dict[str, _Namespace] = {}
        self._cache: dict[str, bool] = {}

    def has(self, name: str) -> bool:
        package, *parts = name.split(".")
        if package not in ("vllm", "vllm_omni"):
            return True
        if name not in self._cache:
            self._cache[name] = False  # Imports can form a cycle.
            self._cache[name] = self._in_module(package, parts)
        return self._cache[name]

    def _in_module(self, module: str, parts: list[str]) -> bool:
        path = self._site_packages.joinpath(*module.split("."))
        source = path / "__init__.py" if path.is_dir() else path.with_suffix(".py")
        if not (path.is_dir() or source.exists()):
            return any(path.parent.glob(f"{path.name}.*so"))
        if not parts or parts[0].startswith("__"):
            return True
        if path.is_dir() and self._in_module(submodule := f"{module}.{parts[0]}", []):
            return self._in_module(submodule, parts[1:])
        if source.exists() and module not in self._modules:
            self._modules[module] = _read_module(module, source)
        return source.exists() and self._in_namespace(self._modules[module], parts)

    def _in_namespace(self, namespace: _Namespace, parts: list[str]) -> bool:
        if not parts or parts[0].startswith("__"):
            return True
        if parts[0] not in namespace.members:
            return any(self.has(".".join([source, *parts])) for source in namespace.inherited)
        member = namespace.members[parts[0]]
        if isinstance(member, str):
            return self.has(".".join([member, *parts[1:]]))
        return member is None or self._in_namespace(member, parts[1:])


def _read_module(module: str, source: Path) -> _Namespace:
    tree = ast.parse(source.read_bytes())
    namespace = _read(tree, module, module if source.name == "__init__.py" else module.rpartition(".")[0])
    if "__getattr__" in namespace.members:
        # Lazy exports and `vllm.envs` list their names as strings.
        strings = (node.value for node in ast.walk(tree) if isinstance(node, ast.Constant))
        namespace.members = dict.fromkeys(text for text in strings if isinstance(text, str)) | namespace.members
    return namespace


def _read(scope: ast.Module | ast.ClassDef, module: str, package: str) -> _Namespace:
    namespace = _Namespace()
    if isinstance(scope, ast.ClassDef):
        bases = (ast.unparse(base).partition("[")[0] for base in scope.bases)
        namespace.inherited = [f"{module}.{base}" for base in bases if base.rpartition(".")[2] not in _IGNORED_BASES]
    for node in _own_nodes(scope):
        match node:
            case ast.ClassDef(name=name):
                namespace.members[name] = _read(node, module, package)
            case ast.FunctionDef(name=name) | ast.AsyncFunctionDef(name=name) | ast.Name(id=name, ctx=ast.Store()):
                namespace.members[name] = None
            case ast.Import(names=names):
                for each in names:
                    top = each.name.partition(".")[0]
                    namespace.members[each.asname or top] = each.name if each.asname else top
            case ast.ImportFrom(names=names):
                origin = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                namespace.inherited += [origin for each in names if each.name == "*"]
                namespace.members |= {each.asname or each.name: f"{origin}.{each.name}" for each in names}
    return namespace


def _own_nodes(scope: ast.AST) -> Iterator[ast.AST]:
    for child in ast.iter_child_nodes(scope):
        yield child
        if not isinstance(child, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            yield from _own_nodes(child)
