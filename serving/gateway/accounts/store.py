"""What a gateway and its store say to each other."""

from collections.abc import Iterable, Sequence
from typing import Protocol

from msgspec import Struct

from serving.errors import PatchbayError
from serving.gateway.accounts.periods import LENGTHS

FORMAT = 1
COUNTS = ("requests", "prompt_tokens", "cached_tokens", "output_tokens", "estimated_requests", "estimated_tokens")
EVERYONE = ""
"""In place of a key's name, for the sum over all keys."""
MAX_TOKENS = 10**12
"""The most that one gateway reports as reserved. Valkey's JSON keeps 14 digits."""

Counts = list[int]
Row = tuple[str, str, str, Counts]
"""A period, a key's name, a model, and COUNTS."""


class StoreError(PatchbayError):
    """The store cannot be used now."""


def other_format(found: object) -> StoreError:
    return StoreError(f"it is in format {found}, and this version of Patchbay knows format {FORMAT}")


def billed(counts: Counts) -> int:
    """What a budget counts: prompt and output tokens."""
    return counts[1] + counts[3]


def add(total: Counts, more: Counts) -> None:
    for place, count in enumerate(more):
        total[place] += count


def with_totals(hours: Iterable[Row]) -> list[Row]:
    """Each row that a store has to add to."""
    totals: dict[tuple[str, str, str], Counts] = {}
    for hour, key, model, counts in hours:
        for length in LENGTHS:
            for whose in (key, EVERYONE):
                add(totals.setdefault((hour[:length], whose, model), [0] * len(COUNTS)), counts)
    return [(*place, counts) for place, counts in totals.items()]


class Batch(Struct):
    """A store remembers each writer's last number, so a batch that is sent again is not counted again."""

    writer: str
    number: int
    hours: list[Row]


class Question(Struct):
    """One key's limits, where 0 is none, and what one gateway has to add."""

    key: str
    requests_per_minute: int
    tokens_per_minute: int
    concurrency: int
    tokens_per_day: int
    tokens_per_month: int
    active: int
    entering: int
    tokens_used: int
    reserved: int


class Standing(Struct, array_like=True):
    """A key's use, before any of those entering is let in. Only a shared store knows the last four."""

    day_tokens: int
    month_tokens: int
    requests_left: float | None = None
    tokens_left: float | None = None
    active_elsewhere: int = 0
    reserved_elsewhere: int = 0


class Store(Protocol):
    name: str
    """Its path or address, with no password."""
    shared: bool
    """It holds rates and concurrency too, and is asked before a key with limits is let in."""

    async def exchange(self, writer: str, batches: list[Batch], questions: list[Question], day: str) -> list[Standing]:
        """Add the batches, then answer the questions."""

    async def read(self, periods: Sequence[str], key: str | None) -> list[Row]:
        """The rows of one key, of EVERYONE, or with None of each key."""

    async def close(self) -> None: ...
