"""Recognises text that repeats itself, as a model's does when its weights or its logits are broken."""

import re
from typing import AnyStr

_MIN_RUN_AT_END = 12
_MIN_RUN_INSIDE = 48
_MAX_DECORATION_RUN = 160
_ANCHOR_LENGTH = 6
_MAX_CANDIDATES = 16
_STEP = 8
_MIN_REPEATS = 3
# What a sound reply repeats: rules, the borders of tables, padding, leaders, and the digits of a number.
_DECORATION = re.compile(r"[-=*_~#+|:.,·•…\u2010-\u2015\u2500-\u259f\s\d]+")


def _repeats_needed(unit: int) -> int:
    return 6 if unit <= 16 else 4 if unit < 40 else _MIN_REPEATS


def _unit_before(text: AnyStr, end: int, min_run: int) -> AnyStr | None:
    """The unit, of any length, that is repeated up to `end`. Earlier copies of the last few characters suggest it."""
    if end < min_run:
        return None
    anchor, earliest, limit = (
        text[end - _ANCHOR_LENGTH : end],
        max(0, end - _ANCHOR_LENGTH - end // _MIN_REPEATS),
        end - 1,
    )
    for _ in range(_MAX_CANDIDATES):
        if (found := text.rfind(anchor, earliest, limit)) < 0:
            break
        unit, limit = end - _ANCHOR_LENGTH - found, found + _ANCHOR_LENGTH - 1
        run = max(min_run, unit * _repeats_needed(unit))
        if run <= end and text[end - run : end - unit] == text[end - run + unit : end]:
            return text[end - unit : end]
    return None


def _repeats_up_to(text: AnyStr, end: int, min_run: int) -> bool:
    if (unit := _unit_before(text, end, min_run)) is None:
        return False
    decorative = _DECORATION.fullmatch(unit if isinstance(unit, str) else unit.decode(errors="replace"))
    return not decorative or _unit_before(text, end, _MAX_DECORATION_RUN) is not None


def ends_in_repetition(text: str | bytes) -> bool:
    """Cheap enough to ask of every reply."""
    return _repeats_up_to(text, len(text), _MIN_RUN_AT_END)  # type: ignore[type-var]


def has_repetition(text: str, *, truncated: bool = False) -> bool:
    """Whether it loops anywhere. A rule that ran on until the tokens were used up is no decoration."""
    text = text.rstrip("\ufffd")  # The last token may be a part of a character.
    if ends_in_repetition(text) or (truncated and _unit_before(text, len(text), _MIN_RUN_INSIDE)):
        return True
    return any(_repeats_up_to(text, end, _MIN_RUN_INSIDE) for end in range(len(text), 0, -_STEP))
