"""Turns the Lark or regex grammar of a custom tool's input into xgrammar's EBNF."""

import json
import re
import sys

from xgrammar import Grammar

_CHARACTER = r"\\x[0-9a-fA-F]{2}|\\u[0-9a-fA-F]{4}|\\U[0-9a-fA-F]{8}|\\.|[^\\]"
# A bracket directly after a rule's name holds that rule's attributes.
_TERMINAL = re.compile(r'"(?P<literal>(?:\\.|[^"\\])*)"|(?<!\w)\[(?P<negated>\^?)(?P<members>(?:\\.|[^\]\\])*)\]')
_RANGE = re.compile(rf"({_CHARACTER})(?:-({_CHARACTER}))?")
_ESCAPES = dict(zip("0abefnrtv", "\0\a\b\x1b\f\n\r\t\v", strict=True))
_ESCAPED_IN_JSON = [*range(0x20), ord('"'), ord("\\")]

_Ranges = list[tuple[int, int]]


def input_grammar(syntax: str, definition: str, *, in_json: bool) -> str:
    """Return the EBNF of the input, or with `in_json` of the input as it stands between a JSON string's quotes."""
    read = Grammar.from_lark if syntax == "lark" else Grammar.from_regex
    return _TERMINAL.sub(lambda terminal: _rewritten(terminal, in_json), str(read(without_leading_caret(definition))))


def without_leading_caret(pattern: str) -> str:
    r"""xgrammar prints the class `[\^~]` as its opposite, `[^~]`, so a noncharacter goes before the caret."""
    parts = re.compile(r"\\.|\[(?:\\.|[^\]\\])*\]")
    return parts.sub(lambda part: rf"[\uffff{part[0][1:]}" if part[0].startswith(r"[\^") else part[0], pattern)


def _rewritten(terminal: re.Match[str], in_json: bool) -> str:
    if (literal := terminal["literal"]) is not None:
        return _literal("".join(chr(_code(each)) for each in re.findall(_CHARACTER, literal)), in_json)
    ranges = sorted((_code(low), _code(high or low)) for low, high in _RANGE.findall(terminal["members"]))
    if terminal["negated"]:
        ranges = _without([(0, sys.maxunicode)], ranges)
    escaped = [code for code in _ESCAPED_IN_JSON if in_json and any(low <= code <= high for low, high in ranges)]
    plain = _without(ranges, [(code, code) for code in escaped])
    members = "".join(f"{_spelled(low)}-{_spelled(high)}" for low, high in plain)
    options = [f"[{members}]"] * bool(plain) + [_literal(chr(code), in_json) for code in escaped]
    return f"({' | '.join(options)})"


def _code(character: str) -> int:
    if len(character) > 2:
        return int(character[2:], 16)
    return ord(_ESCAPES.get(character[1], character[1]) if len(character) == 2 else character)


def _spelled(code: int) -> str:
    return rf"\U{code:08x}"


def _literal(text: str, in_json: bool) -> str:
    written = json.dumps(text, ensure_ascii=False)[1:-1] if in_json else text
    return f'"{"".join(_spelled(ord(character)) for character in written)}"'


def _without(ranges: _Ranges, removed: _Ranges) -> _Ranges:
    for first, last in removed:
        parts = (part for low, high in ranges for part in ((low, min(high, first - 1)), (max(low, last + 1), high)))
        ranges = [(low, high) for low, high in parts if low <= high]
    return ranges
