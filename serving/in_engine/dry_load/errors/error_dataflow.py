"""Backward data-flow analysis of a `raise` or `assert`: its conditions, and the statements that computed them."""

import ast
import linecache
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

# Attributes that are the same on a meta tensor as on a real one.
_METADATA_ATTRIBUTES = frozenset({"shape", "size", "dim", "ndim", "numel", "dtype", "element_size"})
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)


@dataclass
class Dependencies:
    """What a statement depends on: source `lines`, and the `values` of the variables and attributes that it read.

    `passed_in` maps each function parameter among them that may hold the result of a caller's condition to its
    position.
    """

    lines: set[int] = field(default_factory=set)
    values: list[Any] = field(default_factory=list)
    passed_in: dict[str, int] = field(default_factory=dict)


def dependencies_of(frame: FrameType, line: int, passed_in: dict[str, int] | None = None) -> Dependencies | None:
    """Returns the dependencies of the statement on `line`, or None if its source cannot be read.

    With `passed_in`, it analyzes only those arguments of the calls in the statement.
    """
    tree = ast.parse("".join(linecache.getlines(frame.f_code.co_filename)))
    path = _path_to(tree, line)
    if not isinstance(path[-1], ast.stmt):
        return None
    scope = next((node for node in reversed(path) if isinstance(node, _FUNCTIONS)), tree)
    writes = [(name, node) for node in ast.walk(scope) for name in _names_written(node) if _first_line(node) <= line]
    code, dependencies = frame.f_code, Dependencies()
    parameters = [name for name in code.co_varnames[: code.co_argcount + code.co_kwonlyargcount] if name != "self"]
    pending, followed = list(_arguments(path[-1], passed_in) if passed_in else _conditions(path)), set()
    while pending:
        node = pending.pop()
        dependencies.lines.update(() if isinstance(node, ast.Name | ast.Constant) else _lines(node))
        for name, metadata_only in _names_read(node):
            dependencies.values += (values := _resolve(frame, name))
            if metadata_only or name in followed:
                continue
            followed.add(name)
            if name in parameters and any(isinstance(value, bool | float) for value in values):
                dependencies.passed_in[name] = parameters.index(name)
            for write in (write for written, write in writes if name == written or name.startswith(f"{written}.")):
                pending.append(write.iter if isinstance(write, ast.For) else write)
                pending += _enclosing_tests(_path_to(scope, _first_line(write)))
    return dependencies


def _first_line(node: ast.AST) -> int:
    return int(getattr(node, "lineno", 0))


def _lines(node: ast.AST) -> range:
    return range(_first_line(node), getattr(node, "end_lineno", -1) + 1)


def _path_to(node: ast.AST, line: int) -> list[ast.AST]:
    """Returns the nested statements that contain the line, outermost first."""
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.match_case) and len(path := _path_to(child, line)) > 1:
            return [node, *path]
        if isinstance(child, ast.stmt | ast.ExceptHandler) and line in _lines(child):
            return [node, *_path_to(child, line)]
    return [node]


def _enclosing_tests(path: list[ast.AST]) -> Iterator[ast.AST]:
    for node in path[:-1]:
        if isinstance(node, ast.If | ast.While):
            yield node.test
        elif isinstance(node, ast.Match):
            yield node.subject


def _conditions(path: list[ast.AST]) -> Iterator[ast.AST]:
    """Yields the conditions that led to a statement. For an unconditional `raise`, these guard the earlier exits."""
    statement, parent = path[-1], path[-2]
    yield from _enclosing_tests(path)
    if not isinstance(statement, ast.Raise):
        yield statement.test if isinstance(statement, ast.Assert) else statement
    elif not isinstance(parent, ast.If):
        for node in ast.walk(parent):
            if isinstance(node, ast.If) and node.lineno < statement.lineno and _exits_early(node):
                yield node.test


def _arguments(statement: ast.AST, passed_in: dict[str, int]) -> Iterator[ast.AST]:
    for call in (node for node in ast.walk(statement) if isinstance(node, ast.Call)):
        yield from (keyword.value for keyword in call.keywords if keyword.arg in passed_in)
        yield from (argument for position, argument in enumerate(call.args) if position in passed_in.values())


def _exits_early(node: ast.AST) -> bool:
    return any(isinstance(inner, ast.Return | ast.Break | ast.Continue) for inner in ast.walk(node))


def _dotted(node: ast.AST) -> str | None:
    if isinstance(node, ast.Attribute) and (owner := _dotted(node.value)):
        return f"{owner}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else None


def _names_read(node: ast.AST) -> Iterator[tuple[str, bool]]:
    """Yields each dotted name that is read, and whether only its shape or dtype is used."""
    if name := _dotted(node):
        parts = name.split(".")
        metadata_index = next((n for n, part in enumerate(parts) if n and part in _METADATA_ATTRIBUTES), None)
        yield ".".join(parts[:metadata_index]), metadata_index is not None
    else:
        for child in ast.iter_child_nodes(node):
            yield from _names_read(child)


def _names_written(node: ast.AST) -> Iterator[str]:
    if isinstance(node, ast.Assign):
        targets = node.targets
    elif isinstance(node, ast.AugAssign | ast.AnnAssign | ast.NamedExpr | ast.For):
        targets = [node.target]
    elif isinstance(node, ast.Expr) and isinstance(node.value, ast.Call) and isinstance(node.value.func, ast.Attribute):
        targets = [node.value.func.value] if node.value.func.attr in ("append", "add", "extend", "update") else []
    else:
        return
    yield from (name for target in targets for name, _ in _names_read(target))


def _resolve(frame: FrameType, name: str) -> list[Any]:
    """Returns each object along a dotted name, without running properties."""
    first, *attributes = name.split(".")
    values = [frame.f_locals[first]] if first in frame.f_locals else []
    for attribute in attributes if values else ():
        if attribute not in (instance_dict := getattr(values[-1], "__dict__", {})):
            break
        values.append(instance_dict[attribute])
    return values
