"""What a JSON Schema says about one value: enough to choose between two readings of it, and no validator."""

import itertools
from collections.abc import Iterator
from functools import cached_property
from typing import Any
from urllib.parse import unquote

Node = dict[str, Any]

_TYPES = {type(None): "null", bool: "boolean", int: "integer", float: "number", str: "string", list: "array"}
_ALL_TYPES = frozenset([*_TYPES.values(), "object"])
# These bound the work for recursive and very large schemas. What lies beyond them counts as unconstrained.
_MAX_NODES = 2000
_MAX_DEPTH = 32
_MAX_ALTERNATIVES = 256


def keyword(node: Node, name: str, kind: type) -> Any:
    """Return a keyword's value, or an empty one if the client left it out or gave it another type."""
    return value if isinstance(value := node.get(name), kind) else kind()


def resolve(root: Any, reference: str) -> Any:
    """Return the target of a `$ref` within `root`, or True if there is none."""
    if reference != "#" and not reference.startswith("#/"):
        return True
    for part in unquote(reference).split("/")[1:]:
        if isinstance(root, list):
            root = {str(index): item for index, item in enumerate(root)}
        root = root.get(part.replace("~1", "/").replace("~0", "~"), True) if isinstance(root, dict) else True
    return root


def _type_of(value: object) -> str:
    return "integer" if isinstance(value, float) and value.is_integer() else _TYPES.get(type(value), "object")


def _values(node: Node) -> list[Any]:
    return [node["const"]] if "const" in node else list(keyword(node, "enum", list))


def _types(node: Node) -> frozenset[str]:
    if values := _values(node):
        return frozenset(map(_type_of, values))
    names = {name for name in keyword(node, "type", list) or [node.get("type")] if isinstance(name, str)}
    if not names & _ALL_TYPES:
        return _ALL_TYPES
    implied = {"integer": "number" in names, "null": node.get("nullable") is True}
    return _ALL_TYPES & (names | {name for name, holds in implied.items() if holds})


def _property(node: Node, key: str) -> Any:
    if key in (properties := keyword(node, "properties", dict)):
        return properties[key]
    extra = node.get("additionalProperties", True)
    # A client's regular expressions are not run here, so any of them may match.
    patterns = keyword(node, "patternProperties", dict)
    return {"anyOf": [*patterns.values(), extra]} if patterns else extra


def _item(node: Node, index: int) -> Any:
    prefix = keyword(node, "prefixItems", list) or keyword(node, "items", list)
    return prefix[index] if index < len(prefix) else node.get("items", True)


def _within_bounds(node: Node, number: float) -> bool:
    low, high = node.get("minimum"), node.get("maximum")
    return not ((isinstance(low, int | float) and number < low) or (isinstance(high, int | float) and number > high))


class Schema:
    def __init__(self, node: Any, root: Any = None) -> None:
        self._node = node
        self._root = node if root is None else root

    @cached_property
    def _alternatives(self) -> list[list[Node]]:
        """A value fits if it fits every node of one alternative."""
        return self._expand(self._node, 0, itertools.count())

    def _expand(self, node: Any, depth: int, visited: Iterator[int]) -> list[list[Node]]:
        if node is False:
            return []
        if not isinstance(node, dict) or depth > _MAX_DEPTH or next(visited) > _MAX_NODES:
            return [[]]
        groups = [[part] for part in keyword(node, "allOf", list)]
        groups += filter(None, (keyword(node, name, list) for name in ("anyOf", "oneOf")))
        if reference := keyword(node, "$ref", str):
            groups.append([resolve(self._root, reference)])
        result = [[node]]
        for group in groups:
            options = [option for part in group for option in self._expand(part, depth + 1, visited)]
            if len(result) * len(options) <= _MAX_ALTERNATIVES:
                result = [nodes + option for nodes in result for option in options]
        return result

    def _of_type(self, name: str) -> list[list[Node]]:
        return [nodes for nodes in self._alternatives if all(name in _types(node) for node in nodes)]

    @cached_property
    def types(self) -> frozenset[str]:
        return frozenset(name for name in _ALL_TYPES if self._of_type(name))

    @cached_property
    def _objects(self) -> list[list[Node]]:
        return self._of_type("object")

    @cached_property
    def keys(self) -> tuple[str, ...]:
        """The declared property names, longest first."""
        names = {key for nodes in self._objects for node in nodes for key in keyword(node, "properties", dict)}
        return tuple(sorted(names, key=lambda name: (-len(name), name)))

    def property(self, key: str) -> "Schema":
        # In a union of objects, those that declare the key decide its type.
        declaring = [nodes for nodes in self._objects if any(key in keyword(n, "properties", dict) for n in nodes)]
        return self._union([[_property(node, key) for node in nodes] for nodes in declaring or self._objects])

    def item(self, index: int) -> "Schema":
        return self._union([[_item(node, index) for node in nodes] for nodes in self._of_type("array")])

    def _union(self, alternatives: list[list[Any]]) -> "Schema":
        return Schema({"anyOf": [{"allOf": nodes} for nodes in alternatives]}, self._root)

    def forbids(self, key: str) -> bool:
        closed = (any(_property(node, key) is False for node in nodes) for nodes in self._objects)
        return bool(self._objects) and all(closed)

    def lacks_required(self, keys: set[str]) -> bool:
        def lacks(node: Node) -> bool:
            return any(isinstance(key, str) and key not in keys for key in keyword(node, "required", list))

        return bool(self._objects) and all(any(map(lacks, nodes)) for nodes in self._objects)

    def admits(self, value: Any) -> bool:
        def fits(node: Node) -> bool:
            if values := _values(node):
                return any(value == each and _type_of(value) == _type_of(each) for each in values)
            return type(value) not in (int, float) or _within_bounds(node, value)

        if not any(all(map(fits, nodes)) for nodes in self._of_type(_type_of(value))):
            return False
        if isinstance(value, dict):
            return not self.lacks_required(set(value)) and all(self.property(k).admits(v) for k, v in value.items())
        return not isinstance(value, list) or all(self.item(n).admits(item) for n, item in enumerate(value))
