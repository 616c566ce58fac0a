"""Adds and removes entries in a keys file's text, leaving every other line unchanged.

Entries are found by indentation, so a key can be revoked while another entry has a syntax error. A YAML round trip
cannot do that, and is too slow: on a file of 10,000 keys, ruamel.yaml 0.19 takes 7.8 s of CPU to load and dump, where a
whole `keys revoke` edit takes 0.6 s here. It also drops the comment above the entry that follows a removed one.
"""

import contextlib
import io
import re
import sys
import textwrap
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import yaml

from serving.catalog.documents import dashed
from serving.gateway.config.key_schema import KeyConfig
from serving.gateway.config.keys import derived_name, split_line

_FIELDS = {"<<", *map(dashed, KeyConfig.model_fields)}
_LABELED_LINE = re.compile(
    r"""("(?:[^"\\]|\\.)*"|'(?:[^']|'')*'|[^#]\S*?(?:[ \t]++[^\s#]\S*?)*?)[ \t]*+:(?:\s+(.*))?"""
)


class _Line(NamedTuple):
    number: int
    indent: int
    text: str
    label: str | None
    """The mapping key before the colon."""
    has_value: bool

    @property
    def is_field(self) -> bool:
        return dashed(self.label or "") in _FIELDS


def _split(text: str) -> list[str]:
    return io.StringIO(text, newline="").readlines()


def line_ending(text: str) -> str:
    return found[0] if (found := re.search(r"\r\n?|\n", text)) else "\n"


def _content_lines(lines: list[str]) -> Iterator[_Line]:
    """Yield every line except blanks, comments and document markers."""
    for number, line in enumerate(lines):
        if (text := line.strip()) and text[0] != "#" and not line.startswith(("---", "...", "%")):
            label, value = found.groups("") if (found := _LABELED_LINE.fullmatch(text)) else (None, "")
            if label and label[0] in "\"'":
                with contextlib.suppress(yaml.YAMLError, ValueError):
                    label = str(yaml.load(label, yaml.CSafeLoader))
            indent = len(line[: len(line) - len(line.lstrip())].expandtabs())
            yield _Line(number, indent, text, label, bool(value) and value[0] not in "#&")


def _keys_block(lines: list[str]) -> list[_Line]:
    """Returns the `keys:` line and those after it, or nothing if the file is in flow style, as JSON is."""
    content = list(_content_lines(lines))
    in_braces = any(line.text[0] == "{" for line in content[:2])
    return [] if not content or content[0].has_value or in_braces else content


def _continues(entry: list[_Line], line: _Line) -> bool:
    """Whether a line belongs to the entry above it, allowing for wrong indentation in either."""
    head, *body = entry
    if line.label is None:
        return line.indent > head.indent or line.text[0] in "-]}"
    if head.has_value:
        return line.is_field and line.indent > head.indent
    if not body:
        return line.indent > head.indent or line.label in ("key", "hash")
    if line.is_field:
        return line.indent > head.indent or line.indent == body[0].indent
    return line.indent == body[0].indent > head.indent


def without_entry(text: str, name: str) -> tuple[str, str]:
    """Returns the text without the entries of that name, and the removed lines. Whole-line comments stay."""
    lines = _split(text)
    content, entries = _keys_block(lines)[1:], list[list[_Line]]()
    inside = False
    for line in content:
        if line.label == name and (not line.is_field or line.indent == content[0].indent):
            entries.append([line])
            inside = True
        elif inside := inside and _continues(entries[-1], line):
            entries[-1].append(line)
    removed = "".join(lines[line.number] for entry in entries for line in entry)
    for entry in entries:
        # An unknown field may be another key that is indented too far, so such an entry is kept as a comment.
        ambiguous = any(line.label and not line.is_field for line in entry[1:])
        for line in entry:
            lines[line.number] = f"# {lines[line.number]}" if ambiguous else ""
    return "".join(lines), removed


def _scalar(text: str) -> str:
    return yaml.safe_dump(text, allow_unicode=True, width=sys.maxsize).partition("\n")[0]


def with_entry(text: str, name: str, fields: Mapping[str, Any]) -> str:
    """Returns the text with an entry appended. The caller must check that it parses as intended."""
    ending = line_ending(text)
    lines = _split(text if text.endswith(("\n", "\r")) or not text else text + ending)
    if not any(_content_lines(lines)):
        lines.append(f"keys:{ending}")
    if not (block := _keys_block(lines)):
        return text
    indent = block[1].indent if block[1:] else block[0].indent + 2
    body = textwrap.indent(yaml.safe_dump(dict(fields), sort_keys=False, allow_unicode=True), "  ")
    entry = textwrap.indent(f"{_scalar(name)}:\n{body}", " " * indent)
    lines.insert(block[-1].number + 1, entry.replace("\n", ending))
    return "".join(lines)


def list_as_yaml(text: str) -> str:
    """Convert a valid plain list to YAML, with its names, its comments and the positions for `positional_names`."""
    lines, seen = ["keys:"], set()
    for line in text.splitlines():
        secrets, comment = split_line(line)
        if comment or not secrets:
            lines.append(yaml.reader.Reader.NON_PRINTABLE.sub("\ufffd", comment))
        for secret in secrets:
            if secret not in seen:
                seen.add(secret)
                quoted = secret.replace("'", "''")
                lines.append(f"  {derived_name(secret)}: '{quoted}'  # formerly file-{len(seen)}")
    return line_ending(text).join([*lines, ""])


def list_without_key(text: str, name: str) -> str:
    """Returns a plain list, valid or not, without the key of that name."""
    lines = text.splitlines(keepends=True)
    for number, line in enumerate(lines):
        words, comment = split_line(line)
        if (kept := [word for word in words if not word.isascii() or derived_name(word) != name]) != words:
            lines[number] = f"{', '.join(kept)} {comment}".strip() + line_ending(text)
    return "".join(lines)
