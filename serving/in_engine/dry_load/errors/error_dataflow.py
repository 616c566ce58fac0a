"""Works out what made a `raise` or an `assert` fire: its conditions, and the statements that computed their inputs."""

import ast
import linecache
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

# What a tensor without data answers truly.
_TRUE_OF_A_TENSOR = frozenset({"shape", "size", "dim", "ndim", "numel", "dtype", "element_size"})
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)


@dataclass
class Grounds:
    """`values` are those of the variables and attributes that were read.

    `handed` has the name and the position of each parameter among them that may be the outcome of a caller's test.
    """

    lines: set[int] = field(default_factory=set)
    values: list[Any] = field(default_factory=list)
    handed: dict[str, int] = field(default_factory=dict)


def grounds_of(frame: FrameType, line: int, handed: dict[str, int] | None = None) -> Grounds | None:
    """For the statement on this line, or for what it `handed` to a function. None if its source cannot be read."""
    tree = ast.parse("".join(linecache.getlines(frame.f_code.co_filename)))
    path = _path_to(tree, line)
    if not isinstance(path[-1], ast.stmt):
        return None
    scope = next((node for node in reversed(path) if isinstance(node, _FUNCTIONS)), tree)
    writes = [(name, node) for node in ast.walk(scope) for name in _written(node) if _first_line(node) <= line]
    code, grounds = frame.f_code, Grounds()
    parameters = [name for name in code.co_varnames[: code.co_argcount + code.co_kwonlyargcount] if name != "self"]
    waiting, followed = list(_arguments(path[-1], handed) if handed else _conditions(path)), set()
    while waiting:
        node = waiting.pop()
        grounds.lines.update(() if isinstance(node, ast.Name | ast.Constant) else _lines(node))
        for name, for_its_shape in _read(node):
            grounds.values += (values := _value(frame, name))
            if for_its_shape or name in followed:
                continue
            followed.add(name)
            if name in parameters and any(isinstance(value, bool | float) for value in values):
                grounds.handed[name] = parameters.index(name)
            for write in (write for written, write in writes if name == written or name.startswith(f"{written}.")):
                waiting.append(write.iter if isinstance(write, ast.For) else write)
                waiting += _enclosing_tests(_path_to(scope, _first_line(write)))
    return grounds


def _first_line(node: ast.AST) -> int:
    return int(getattr(node, "lineno", 0))


def _lines(node: ast.AST) -> range:
    return range(_first_line(node), getattr(node, "end_lineno", -1) + 1)


def _path_to(node: ast.AST, line: int) -> list[ast.AST]:
    """The statements that hold the line, from the outermost in."""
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
    """A `raise` under no test of its own is reached because each earlier way out was not taken."""
    statement, parent = path[-1], path[-2]
    yield from _enclosing_tests(path)
    if not isinstance(statement, ast.Raise):
        yield statement.test if isinstance(statement, ast.Assert) else statement
    elif not isinstance(parent, ast.If):
        for node in ast.walk(parent):
            if isinstance(node, ast.If) and node.lineno < statement.lineno and _leaves(node):
                yield node.test


def _arguments(statement: ast.AST, handed: dict[str, int]) -> Iterator[ast.AST]:
    for call in (node for node in ast.walk(statement) if isinstance(node, ast.Call)):
        yield from (keyword.value for keyword in call.keywords if keyword.arg in handed)
        yield from (argument for position, argument in enumerate(call.args) if position in handed.values())


def _leaves(node: ast.AST) -> bool:
    return any(isinstance(inner, ast.Return | ast.Break | ast.Continue) for inner in ast.walk(node))


def _dotted(node: ast.AST) -> str | None:
    if isinstance(node, ast.Attribute) and (owner := _dotted(node.value)):
        return f"{owner}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else None


def _read(node: ast.AST) -> Iterator[tuple[str, bool]]:
    """Each dotted name, and whether only its shape or type is asked for."""
    if name := _dotted(node):
        parts = name.split(".")
        asked = next((n for n, part in enumerate(parts) if n and part in _TRUE_OF_A_TENSOR), None)
        yield ".".join(parts[:asked]), asked is not None
    else:
        for child in ast.iter_child_nodes(node):
            yield from _read(child)


def _written(node: ast.AST) -> Iterator[str]:
    if isinstance(node, ast.Assign):
        targets = node.targets
    elif isinstance(node, ast.AugAssign | ast.AnnAssign | ast.NamedExpr | ast.For):
        targets = [node.target]
    elif isinstance(node, ast.Expr) and isinstance(node.value, ast.Call) and isinstance(node.value.func, ast.Attribute):
        targets = [node.value.func.value] if node.value.func.attr in ("append", "add", "extend", "update") else []
    else:
        return
    yield from (name for target in targets for name, _ in _read(target))


def _value(frame: FrameType, name: str) -> list[Any]:
    """Each object on the way along a dotted name. No property is run."""
    first, *attributes = name.split(".")
    values = [frame.f_locals[first]] if first in frame.f_locals else []
    for attribute in attributes if values else ():
        if attribute not in (held := getattr(values[-1], "__dict__", {})):
            break
        values.append(held[attribute])
    return values
