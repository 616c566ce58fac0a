"""Detects repeating text, which is what a model produces when its weights or logits are corrupt."""

import re
from typing import AnyStr

_MIN_RUN_AT_END = 12
_MIN_RUN_INSIDE = 48
_MAX_DECORATION_RUN = 160
_ANCHOR_LENGTH = 6
_MAX_CANDIDATES = 16
_STEP = 8
_MIN_REPEATS = 3
# Characters that a correct response repeats: horizontal rules, table borders, padding, dot leaders and digits.
_DECORATION = re.compile(r"[-=*_~#+|:.,·•…\u2010-\u2015\u2500-\u259f\s\d]+")


def _repeats_needed(unit: int) -> int:
    return 6 if unit <= 16 else 4 if unit < 40 else _MIN_REPEATS


def _unit_before(text: AnyStr, end: int, min_run: int) -> AnyStr | None:
    """Returns the substring, of any length, that repeats up to `end`.

    Candidate lengths come from earlier occurrences of the last few characters.
    """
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
    """Whether the text ends in repetition. Cheap enough to run on every response."""
    return _repeats_up_to(text, len(text), _MIN_RUN_AT_END)  # type: ignore[type-var]


def has_repetition(text: str, *, truncated: bool = False) -> bool:
    """Whether the text repeats anywhere. If it was truncated at `max_tokens`, trailing decoration counts too."""
    text = text.rstrip("\ufffd")  # The last token may be a part of a character.
    if ends_in_repetition(text) or (truncated and _unit_before(text, len(text), _MIN_RUN_INSIDE)):
        return True
    return any(_repeats_up_to(text, end, _MIN_RUN_INSIDE) for end in range(len(text), 0, -_STEP))
