"""Loads user-written YAML files into typed models, with errors that name the file and line."""

import contextlib
import functools
import gc
import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, ClassVar, TypeVar

import yaml
from pydantic import BaseModel, ConfigDict, ValidationError, ValidationInfo, model_validator
from pydantic_core import ErrorDetails, PydanticCustomError

from serving.catalog.suggestions import suggest
from serving.errors import UsageError

MAX_DEPTH = 100
MAX_ERRORS = 10
# Errors for input, such as `{cpu:}`, that libyaml rejects and PyYAML's ten times slower parser accepts.
_ONLY_IN_LIBYAML = re.compile("unexpected ':'|Unicode character escape|where an indentation space|unknown directive")


def dashed(name: str) -> str:
    return name.replace("_", "-")


class Document(BaseModel):
    """A mapping in a user's file. Keys are spelt with dashes or underscores; unknown keys are rejected."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", alias_generator=dashed, coerce_numbers_to_str=True, hide_input_in_errors=True
    )
    has_secrets: ClassVar[bool] = False
    """If set, errors quote nothing from the file, since a secret could be anywhere. Validators must not quote it."""

    @model_validator(mode="before")
    @classmethod
    def _normalise_keys(cls, data: Any, info: ValidationInfo) -> Any:
        if not isinstance(data, dict):
            return data
        valid = _field_names(cls)
        normal: dict[str, Any] = {}
        for key, value in data.items():
            name = dashed(str(key))
            if name not in valid:
                unknown = "unknown field" if (info.context or {}).get("has_secrets") else f"unknown key '{key}'"
                raise key_error(key, f"{unknown}. {suggest(name, valid)}")
            if name in normal:
                raise key_error(key, f"'{name}' is given twice")
            normal[name] = value
        # A key with nothing after it, such as a section whose entries are all commented out, counts as absent.
        return {name: value for name, value in normal.items() if value is not None}


@functools.cache
def _field_names(model: type[BaseModel]) -> frozenset[str]:
    return frozenset(field.alias or name for name, field in model.model_fields.items())


def key_error(key: object, problem: str) -> PydanticCustomError:
    """Return a validation error that points at the line of one key, or of a tuple of nested keys."""
    steps = key if isinstance(key, tuple) else (key,)
    return PydanticCustomError("key", "{problem}", {"problem": problem, "steps": [str(step) for step in steps]})


DocumentT = TypeVar("DocumentT", bound=BaseModel)


def load_document(path: Path, model: type[DocumentT]) -> DocumentT:
    """Read and validate a YAML file, or raise UsageError."""
    return YamlFile(path, read_text(path), has_secrets=issubclass(model, Document) and model.has_secrets).validate(
        model
    )


def decode(raw: bytes, errors: str = "strict") -> str:
    """Decode UTF-8, or the UTF-16 that Windows PowerShell writes. YAML and JSON detect the encoding the same way."""
    return raw.decode(json.detect_encoding(raw), errors)


def read_text(path: Path, errors: str = "strict") -> str:
    try:
        return decode(path.read_bytes(), errors)
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise UsageError(f"{path}:{line}: this is not UTF-8. Save the file as UTF-8.") from None


@contextlib.contextmanager
def gc_paused() -> Iterator[None]:
    """Disable the garbage collector, which takes half the time of parsing a large file and stops every thread."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


class _Constructor(yaml.constructor.SafeConstructor):
    """Rejects duplicate keys, and reads `off`, `no` and dates as strings."""

    def __init__(self, *, has_secrets: bool) -> None:
        super().__init__()
        self._has_secrets = has_secrets

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen: dict[str, yaml.Node] = {}
        for key, _ in node.value if isinstance(node, yaml.MappingNode) else ():
            if isinstance(key, yaml.ScalarNode) and (first := seen.setdefault(key.value, key)) is not key:
                name = "this name" if self._has_secrets else f"'{key.value}'"
                problem = f"{name} is given twice, first on line {first.start_mark.line + 1}"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
        return super().construct_mapping(node, deep)

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        if node.tag == "tag:yaml.org,2002:str" and isinstance(node, yaml.ScalarNode):
            return node.value
        try:
            return super().construct_object(node, deep)
        except (yaml.constructor.ConstructorError, ValueError, TypeError, IndexError):
            # PyYAML's own messages quote the value or its tag.
            problem = "YAML cannot read this value. If it is text, put it in quotes"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark) from None


def _boolean(_: _Constructor, node: yaml.ScalarNode) -> bool | str:
    text: str = node.value
    return {"true": True, "false": False}.get(text.lower(), text)


def _integer(_: _Constructor, node: yaml.ScalarNode) -> int | str:
    # YAML 1.1 reads 0123 as octal and 12:30 as base 60, which would change a revision or a key unnoticed.
    return int(node.value) if re.fullmatch(r"[-+]?(0|[1-9][0-9_]*)", node.value) else node.value


_Constructor.add_constructor("tag:yaml.org,2002:bool", _boolean)  # type: ignore[type-var]
_Constructor.add_constructor("tag:yaml.org,2002:int", _integer)  # type: ignore[type-var]
_Constructor.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)


class _Composer(yaml.CSafeLoader):
    """libyaml, with a limit on nesting, which would otherwise overflow the C stack."""

    _depth = 0

    def descend_resolver(self, current_node: yaml.Node | None, current_index: object) -> None:
        self._depth += 1
        if current_node and self._depth > MAX_DEPTH:
            raise yaml.MarkedYAMLError(problem="this is nested too deeply", problem_mark=current_node.start_mark)

    def ascend_resolver(self) -> None:
        self._depth -= 1


def compose(text: str) -> yaml.Node | None:
    """Parse YAML into nodes. A MarkedYAMLError from here quotes no input, since libyaml's messages are fixed text."""
    # Trailing whitespace has no meaning, but YAML parsers reject a tab there.
    text = "\n".join(line.rstrip(" \t") for line in text.replace("\r\n", "\n").split("\n"))
    if odd := yaml.reader.Reader.NON_PRINTABLE.search(text):
        mark = yaml.Mark("", 0, text.count("\n", 0, odd.start()), 0, None, 0)
        raise yaml.MarkedYAMLError(problem="remove the control character, and save as UTF-8", problem_mark=mark)
    try:
        return _Composer(text).get_single_node()
    except yaml.MarkedYAMLError as error:
        if _ONLY_IN_LIBYAML.search(error.problem or ""):
            with contextlib.suppress(yaml.YAMLError, RecursionError, ValueError, OverflowError):
                return yaml.SafeLoader(text).get_single_node()
        raise


def _syntax_problem(error: yaml.MarkedYAMLError, text: str) -> str:
    lines = text.splitlines() or [""]
    line = min(error.problem_mark.line + 1 if error.problem_mark else 1, len(lines))
    if type(error) is yaml.MarkedYAMLError:
        return f"{line}: {error.problem}."
    if re.match(r"[ -]*\t", lines[line - 1]):
        return f"{line}: YAML takes spaces here, not a tab."
    start = error.context_mark.line + 1 if error.context_mark else line
    if "\xa0" in "".join(lines[max(line - 2, 0) : line]):
        return f"{line}: there is a no-break space on this line or the one above. YAML takes plain spaces."
    where = "here" if start >= line else f"from line {start} to here"
    return (
        f"{line}: this is not valid YAML ({error.context + ', ' if error.context else ''}{error.problem}). "
        f"Check the indentation, colons, brackets and quotes {where}, and quote text that begins with a symbol."
    )


class YamlFile:
    """A parsed YAML file with the source position of each value. Raises UsageError."""

    def __init__(self, path: Path, text: str, *, has_secrets: bool) -> None:
        self._path = path
        self._has_secrets = has_secrets
        try:
            root = compose(text)
            if not isinstance(root, yaml.MappingNode):
                raise UsageError(
                    f"{path}: expected lines of 'key: value', but the file is empty or holds something else."
                )
            self.data: dict[Any, Any] = _Constructor(has_secrets=has_secrets).construct_document(root)
        except yaml.MarkedYAMLError as error:
            raise UsageError(f"{path}:{_syntax_problem(error, text)}") from None
        self._root = root

    def validate(self, model: type[DocumentT]) -> DocumentT:
        try:
            return model.model_validate(self.data, context={"path": self._path, "has_secrets": self._has_secrets})
        except ValidationError as error:
            details = error.errors()
        fields = _all_field_names(model) if self._has_secrets else None
        lines = [self._describe(detail, fields) for detail in details[:MAX_ERRORS]]
        if len(details) > MAX_ERRORS:
            lines.append(f"{self._path} has {len(details) - MAX_ERRORS} more errors.")
        raise UsageError("\n".join(lines))

    def lines_under(self, section: str) -> dict[str, int]:
        """Return the line number of each key under a top-level section."""
        nodes = [node for key, node in self._root.value if key.value == section and isinstance(node, yaml.MappingNode)]
        return {name.value: name.start_mark.line + 1 for node in nodes for name, _ in node.value}

    def _describe(self, detail: ErrorDetails, fields: set[str] | None) -> str:
        steps: list[int | str] = list(detail["loc"])
        where = ".".join(step if fields is None or step in fields else "*" for step in steps if isinstance(step, str))
        problem = "this key is required" if detail["type"] == "missing" else detail["msg"].removeprefix("Value error, ")
        mark = _mark_of(self._root, steps + (detail["ctx"]["steps"] if detail["type"] == "key" else []))
        column = f" (column {mark.column + 1})" if self._has_secrets else ""
        return f"{self._path}:{mark.line + 1}: {where + ': ' if where else ''}{problem.rstrip()}{column}"


def _all_field_names(model: type[BaseModel]) -> set[str]:
    schema = model.model_json_schema()
    return {name for part in (schema, *schema.get("$defs", {}).values()) for name in part.get("properties", ())}


def _mark_of(node: yaml.Node, steps: Sequence[int | str]) -> yaml.Mark:
    """Return the position of the deepest element of the path `steps` that exists in the file."""
    mark: yaml.Mark = node.start_mark
    for step in steps:
        if isinstance(node, yaml.MappingNode):
            alike = [pair for pair in node.value if dashed(str(pair[0].value)).lower() == dashed(str(step)).lower()]
            if alike:
                key, node = next((pair for pair in alike if pair[0].value == step), alike[0])
                mark = key.start_mark
        elif isinstance(node, yaml.SequenceNode) and isinstance(step, int) and step < len(node.value):
            node = node.value[step]
            mark = node.start_mark
    return mark
