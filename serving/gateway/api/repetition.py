"""Recognises text that repeats itself, as a model's does when its weights or its logits are broken."""

import re
from typing import AnyStr

_SHORTEST_AT_END = 12
_SHORTEST_INSIDE = 48
_LONGEST_DECORATION = 160
_ANCHOR = 6
_UNITS_TRIED = 16
_STEP = 8
_FEWEST_REPEATS = 3
# What a sound reply repeats: rules, the borders of tables, padding, leaders, and the digits of a number.
_DECORATION = re.compile(r"[-=*_~#+|:.,·•…\u2010-\u2015\u2500-\u259f\s\d]+")


def _repeats_needed(unit: int) -> int:
    return 6 if unit <= 16 else 4 if unit < 40 else _FEWEST_REPEATS


def _unit_before(text: AnyStr, end: int, shortest: int) -> AnyStr | None:
    """The unit, of any length, that is repeated up to `end`. Earlier copies of the last few characters suggest it."""
    if end < shortest:
        return None
    anchor, earliest, limit = text[end - _ANCHOR : end], max(0, end - _ANCHOR - end // _FEWEST_REPEATS), end - 1
    for _ in range(_UNITS_TRIED):
        if (found := text.rfind(anchor, earliest, limit)) < 0:
            break
        unit, limit = end - _ANCHOR - found, found + _ANCHOR - 1
        run = max(shortest, unit * _repeats_needed(unit))
        if run <= end and text[end - run : end - unit] == text[end - run + unit : end]:
            return text[end - unit : end]
    return None


def _loops_up_to(text: AnyStr, end: int, shortest: int) -> bool:
    if (unit := _unit_before(text, end, shortest)) is None:
        return False
    decorative = _DECORATION.fullmatch(unit if isinstance(unit, str) else unit.decode(errors="replace"))
    return not decorative or _unit_before(text, end, _LONGEST_DECORATION) is not None


def ends_in_a_loop(text: str | bytes) -> bool:
    """Cheap enough to ask of every reply."""
    return _loops_up_to(text, len(text), _SHORTEST_AT_END)  # type: ignore[type-var]


def holds_a_loop(text: str, *, cut_short: bool = False) -> bool:
    """Whether it loops anywhere. A rule that ran on until the tokens were used up is no decoration."""
    text = text.rstrip("\ufffd")  # The last token may be a part of a character.
    if ends_in_a_loop(text) or (cut_short and _unit_before(text, len(text), _SHORTEST_INSIDE)):
        return True
    return any(_loops_up_to(text, end, _SHORTEST_INSIDE) for end in range(len(text), 0, -_STEP))
