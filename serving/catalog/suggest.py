"""Wording for a name that is not one of the valid choices."""

from collections.abc import Iterable
from difflib import get_close_matches


def suggest(given: str, choices: Iterable[str]) -> str:
    """Name the nearest choice, or all of them when none is near."""
    valid = sorted(choices)
    if nearest := get_close_matches(given.lower(), valid, n=1):
        return f"Did you mean '{nearest[0]}'?"
    return f"Choose from: {', '.join(valid)}."
