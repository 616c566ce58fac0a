"""Wording for a name that is not one of the valid choices."""

from collections.abc import Collection, Iterable
from difflib import get_close_matches


def suggest(given: str, choices: Iterable[str]) -> str:
    """Name the nearest choice, or all of them when none is near."""
    valid = sorted(choices)
    if nearest := get_close_matches(given.lower(), valid, n=1):
        return f"Did you mean '{nearest[0]}'?"
    return f"Choose from: {', '.join(valid)}."


def did_you_mean(given: str, choices: Collection[str]) -> str:
    """A sentence to append, if a choice is near. It lists no others, since a secret may be among them by mistake."""
    nearest = get_close_matches(given, choices, n=1, cutoff=0.7)
    return f" Did you mean '{nearest[0]}'?" if nearest else ""
