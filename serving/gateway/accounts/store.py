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
UNKNOWN_MODEL = "(unknown)"
"""For tokens that a store lost and a gateway wrote back."""
ID = "id"
"""The note that tells a store from any other, and from an empty one at the same address."""
MAX_ROWS = 250_000
MAX_READ_SECONDS = 10

Counts = list[int]
Row = tuple[str, str, str, Counts]
"""A period, a key's name, a model, and COUNTS."""


class StoreError(PatchbayError):
    """The store cannot be used now."""


class TooLarge(PatchbayError):
    """A read went over MAX_ROWS or MAX_READ_SECONDS."""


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
    numbered: bool = False
    """It is from a version that named plain keys by position."""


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
    former_names: Sequence[str] = ()
    """What is stored under these counts as the key's."""
    known_day: int = 0
    known_month: int = 0
    """The tokens that the store last gave as spent. If it now has fewer, it adds the difference."""


class Standing(Struct, array_like=True):
    """A key's use, before any of those entering is let in. Only a `shared` store knows the last three."""

    day_tokens: int
    month_tokens: int
    reserved_elsewhere: int
    restored_tokens: int
    requests_left: float | None = None
    tokens_left: float | None = None
    active_elsewhere: int = 0


class Answer(Struct):
    store_id: str
    standings: list[Standing]
    sync_limits: bool = True
    """Other gateways may be spending the same budgets, so each request has to ask."""
    stale: bool = False
    """Earlier standings may be out of date."""
    reopened: bool = False
    """The file was removed or replaced, and has been written again."""


class Store(Protocol):
    name: str
    """Its path or address, with no password."""
    shared: bool
    """It holds rates and concurrency too."""

    async def sync(self, writer: str, batches: list[Batch], questions: list[Question], day: str) -> Answer:
        """In one step: restore what the questions know, add the batches, and answer the questions."""

    async def read(self, periods: Sequence[str], keys: Sequence[str] | None) -> list[Row]:
        """The rows of these keys, which may be EVERYONE, or with None of each key."""

    async def note(self, name: str, value: str | None = None, *, replace: bool = False) -> str | None:
        """Store the value, unless the name has one that is not to be replaced. Returns the one that it has."""

    async def identify(self, writers: Sequence[str]) -> str:
        """The id of the ledger that has these writers: the same as long as one of them has been seen in it."""

    async def merge(self, source: str, rows: Sequence[tuple[Row, str]]) -> None:
        """Add what each of another ledger's rows has gained since it was last merged, under the key beside it."""

    async def close(self) -> None: ...
