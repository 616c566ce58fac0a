"""Suggestions for a misspelt name, for use in error messages."""

from collections.abc import Collection, Iterable
from difflib import get_close_matches


def suggest(given: str, choices: Iterable[str]) -> str:
    """Name the nearest choice, or all of them when none is near."""
    valid = sorted(choices)
    if nearest := get_close_matches(given.lower(), valid, n=1):
        return f"Did you mean '{nearest[0]}'?"
    return f"Choose from: {', '.join(valid)}."


def did_you_mean(given: str, choices: Collection[str]) -> str:
    """Return a sentence that names a close match, or "". It never lists the choices, which may contain a secret."""
    nearest = get_close_matches(given, choices, n=1, cutoff=0.7)
    return f" Did you mean '{nearest[0]}'?" if nearest else ""
