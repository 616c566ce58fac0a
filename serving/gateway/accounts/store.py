"""The interface of a usage store, and the messages that a gateway exchanges with it."""

from collections.abc import Iterable, Sequence
from typing import Protocol

from msgspec import Struct

from serving.errors import PatchbayError
from serving.gateway.accounts.periods import LENGTHS

FORMAT = 1
COUNT_NAMES = ("requests", "prompt_tokens", "cached_tokens", "output_tokens", "estimated_requests", "estimated_tokens")
ALL_KEYS = ""
"""The key name under which the sum over all keys is stored."""
MAX_TOKENS = 10**12
"""The maximum that one gateway reports as reserved. Valkey's JSON keeps 14 digits."""
UNKNOWN_MODEL = "(unknown)"
"""The model name for tokens that a store lost and a gateway wrote back."""
STORE_ID_NOTE = "id"
"""The note with a store's random id, which distinguishes it even from an empty store at the same address."""
MAX_ROWS = 250_000
MAX_READ_SECONDS = 10

Counts = list[int]
Row = tuple[str, str, str, Counts]
"""A period, a key's name, a model, and the counts in the order of COUNT_NAMES."""


class StoreError(PatchbayError):
    """The store is unavailable."""


class ReadLimitError(PatchbayError):
    """A read exceeded MAX_ROWS or MAX_READ_SECONDS."""


def format_error(found: object) -> StoreError:
    return StoreError(f"it is in format {found}, and this version of Patchbay knows format {FORMAT}")


def billed_tokens(counts: Counts) -> int:
    """Returns the tokens that count against a budget: prompt plus output."""
    return counts[1] + counts[3]


def add(total: Counts, more: Counts) -> None:
    for index, count in enumerate(more):
        total[index] += count


def with_totals(hours: Iterable[Row]) -> list[Row]:
    """Expand hourly rows to every row that a store updates: each period length, for the key and for ALL_KEYS."""
    totals: dict[tuple[str, str, str], Counts] = {}
    for hour, key, model, counts in hours:
        for length in LENGTHS:
            for key_name in (key, ALL_KEYS):
                add(totals.setdefault((hour[:length], key_name, model), [0] * len(COUNT_NAMES)), counts)
    return [(*row_key, counts) for row_key, counts in totals.items()]


class Batch(Struct):
    """One writer's counts. A store keeps each writer's last batch number, so a resent batch is counted once."""

    writer: str
    number: int
    hours: list[Row]
    numbered: bool = False
    """Written by a release that named plain keys by position."""


class LimitQuery(Struct):
    """One key's limits, where 0 is unlimited, and its current usage on one gateway."""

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
    """Positional names whose usage counts as this key's."""
    known_day: int = 0
    known_month: int = 0
    """The spent tokens that the store last reported. If it now has fewer, it adds the difference."""


class LimitState(Struct, array_like=True):
    """A key's usage before the entering requests are admitted. Only a `shared` store sets the last three fields."""

    day_tokens: int
    month_tokens: int
    reserved_elsewhere: int
    restored_tokens: int
    requests_left: float | None = None
    tokens_left: float | None = None
    active_elsewhere: int = 0


class SyncResult(Struct):
    store_id: str
    states: list[LimitState]
    sync_required: bool = True
    """Other gateways may be spending the same budgets, so each request must sync."""
    stale: bool = False
    """Earlier states may be out of date."""
    reopened: bool = False
    """The file was removed or replaced, and has been written again."""


class Store(Protocol):
    name: str
    """Its path or address, with no password."""
    shared: bool
    """Whether it also tracks rate limits and concurrency across gateways."""

    async def sync(self, writer: str, batches: list[Batch], queries: list[LimitQuery], day: str) -> SyncResult:
        """Atomically restore any lost usage that the queries know of, add the batches, and answer the queries."""

    async def read(self, periods: Sequence[str], keys: Sequence[str] | None) -> list[Row]:
        """Returns the rows of these keys, which may include ALL_KEYS. None selects every individual key."""

    async def note(self, name: str, value: str | None = None, *, replace: bool = False) -> str | None:
        """Returns a metadata value, after setting it to `value` if it is unset or `replace` is true."""

    async def identify(self, writers: Sequence[str]) -> str:
        """Returns an id for the ledger with these writers. It is stable as long as one of them was seen before."""

    async def merge(self, source: str, rows: Sequence[tuple[Row, str]]) -> None:
        """Add each row's increase since it was last merged from `source`, under the key paired with it."""

    async def close(self) -> None: ...
