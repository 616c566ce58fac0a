"""Reads a JSON or Python literal, and writes it as JSON."""

import json
import math
import re
import sys
from typing import Any

from serving.plugins.parsers.cursor import Cursor, Mismatch, Read
from serving.plugins.parsers.output import JsonWriter, to_json

MAX_DEPTH = 100
QUOTES = ('"""', "'''", '"', "'")

_WORD = re.compile(r"[\w.+-]*")
_BARE_KEY = re.compile(r"[^\n=:,()\[\]{}\"']*")
_JSON_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_CONSTANTS = {"true": "true", "false": "false", "null": "null", "none": "null"}
_CLOSERS = {"{": "}", "[": "]", "(": ")"}
_PYTHON_ESCAPES = {"'": "'", "a": "\a", "v": "\v", "0": "\0", "\n": ""}
_HEX_DIGITS = {"x": 2, "u": 4, "U": 8}
_HEX = re.compile(r"[0-9a-fA-F]+")


def scalar(word: str) -> str | None:
    """Return the JSON for a number, a boolean or null. A JSON number keeps its digits."""
    if _JSON_NUMBER.fullmatch(word):
        return word
    if constant := _CONSTANTS.get(word.lower()):
        return constant
    for convert in (int, float):
        try:
            number = convert(word)
        except ValueError:
            continue
        return repr(number) if isinstance(number, int) or math.isfinite(number) else None
    return None


def read_value(cursor: Cursor, out: JsonWriter, depth: int = 0) -> Read[None]:
    if depth > MAX_DEPTH:
        raise Mismatch
    yield from cursor.skip_space()
    opener = yield from cursor.take(*QUOTES, *_CLOSERS)
    if opener in QUOTES:
        yield from _read_string(cursor, out, opener)
    elif opener:
        yield from read_members(cursor, out, _CLOSERS[opener], depth + 1, keyed=opener == "{")
    elif json_text := scalar((yield from cursor.span(_WORD))):
        out.write(json_text)
    else:
        raise Mismatch


def read_members(cursor: Cursor, out: JsonWriter, closer: str, depth: int = 0, *, keyed: bool) -> Read[None]:
    """Read an object, an array or keyword arguments, from after the opening bracket."""
    out.write("{" if keyed else "[")
    separator = ""
    while not (yield from cursor.token(closer)):
        key = to_json((yield from read_key(cursor))) + ": " if keyed else ""
        out.write(separator + key)
        yield from read_value(cursor, out, depth)
        if (yield from cursor.expect(",", closer)) == closer:
            break
        separator = ", "
    out.write("}" if keyed else "]")


def read_key(cursor: Cursor) -> Read[str]:
    """Read a quoted or bare key, and the `:` or `=` after it."""
    yield from cursor.skip_space()
    if (yield from cursor.peek(*QUOTES)):
        key: str = yield from load_value(cursor)
    elif not (key := (yield from cursor.span(_BARE_KEY)).strip()):
        raise Mismatch
    yield from cursor.expect(":", "=")
    return key


def read_json(cursor: Cursor) -> Read[str]:
    out = JsonWriter()
    yield from read_value(cursor, out)
    return "".join(out.pieces)


def load_value(cursor: Cursor) -> Read[Any]:
    return loads((yield from read_json(cursor)))


def loads(json_text: str) -> Any:
    try:
        return json.loads(json_text)
    except (ValueError, RecursionError):
        raise Mismatch from None


def _read_string(cursor: Cursor, out: JsonWriter, quote: str) -> Read[None]:
    out.write('"')
    while stop := (yield from cursor.until((quote, "\\"), out.write_characters)):
        yield from cursor.take(stop)
        if stop == quote:
            return out.write('"')
        yield from _read_escape(cursor, out)
    raise Mismatch


def _read_escape(cursor: Cursor, out: JsonWriter) -> Read[None]:
    if not (letter := (yield from cursor.characters(1))):
        raise Mismatch
    if letter in '"\\/bfnrt':
        return out.write("\\" + letter)
    if letter in _PYTHON_ESCAPES:
        return out.write_characters(_PYTHON_ESCAPES[letter])
    if count := _HEX_DIGITS.get(letter):
        start = cursor.position
        digits = yield from cursor.characters(count)
        if len(digits) == count and _HEX.fullmatch(digits) and int(digits, 16) <= sys.maxunicode:
            # It stays an escape, because it may be half of a surrogate pair.
            return out.write(json.dumps(chr(int(digits, 16)))[1:-1])
        cursor.seek(start)
    return out.write_characters("\\" + letter)  # as in Python, an unknown escape keeps its backslash
