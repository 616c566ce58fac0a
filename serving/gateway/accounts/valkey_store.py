"""A usage store in Valkey, through which several gateways share usage and limits."""

import contextlib
import secrets
from collections.abc import Sequence
from pathlib import Path
from time import monotonic
from typing import Any, TypeVar
from urllib.parse import urlsplit

import msgspec
from valkey.asyncio import Valkey
from valkey.exceptions import ValkeyError

from serving.gateway.accounts.periods import MONTH
from serving.gateway.accounts.store import (
    ALL_KEYS,
    FORMAT,
    MAX_READ_SECONDS,
    MAX_ROWS,
    UNKNOWN_MODEL,
    Batch,
    Counts,
    LimitQuery,
    ReadLimitError,
    Row,
    StoreError,
    SyncResult,
    format_error,
    with_totals,
)

T = TypeVar("T")

# Requests wait for a sync, so this is the longest that an unresponsive Valkey delays one.
_TIMEOUT_SECONDS = 1
# Valkey runs one script at a time, so a long read is split into several calls.
_PERIODS_PER_READ_ONE_KEY, _PERIODS_PER_READ_ALL_KEYS = 200, 2
_SCRIPT = Path(__file__).with_name("valkey_store.lua").read_text()


class ValkeyStore:
    shared = True

    def __init__(self, url: str) -> None:
        parts = urlsplit(url)
        self.name = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"
        self._client: Any = Valkey.from_url(url, socket_timeout=_TIMEOUT_SECONDS)
        self._script = self._client.register_script(_SCRIPT)

    async def _run(self, operation: str, result: type[T], **arguments: object) -> T:
        request = msgspec.json.encode({"operation": operation, "format": FORMAT, **arguments})
        try:
            found, text = await self._script(args=[request])
            if found != b"%d" % FORMAT:
                raise format_error(found.decode(errors="replace"))
            return msgspec.json.decode(text, type=result)
        except (ValkeyError, OSError, msgspec.DecodeError) as error:
            # After a failover the open connections lead to a replica, and the address to the new primary.
            with contextlib.suppress(ValkeyError, OSError):
                await self._client.connection_pool.disconnect(inuse_connections=False)
            raise StoreError(str(error).removesuffix(".") or "it does not respond") from None

    async def sync(self, writer: str, batches: list[Batch], queries: list[LimitQuery], day: str) -> SyncResult:
        totals = [{"writer": each.writer, "number": each.number, "rows": with_totals(each.hours)} for each in batches]
        names = {"writer": writer, "new_id": secrets.token_hex(12), "unknown_model": UNKNOWN_MODEL}
        return await self._run("sync", SyncResult, batches=totals, queries=queries, day=day, month=day[:MONTH], **names)

    async def read(self, periods: Sequence[str], keys: Sequence[str] | None) -> list[Row]:
        rows: list[Row] = []
        deadline = monotonic() + MAX_READ_SECONDS
        step = _PERIODS_PER_READ_ONE_KEY if keys else _PERIODS_PER_READ_ALL_KEYS
        for start in range(0, len(periods), step):
            part = periods[start : start + step]
            found = await self._run("read", list[dict[str, dict[str, Counts]]], periods=part, keys=keys or [])
            rows += (
                (period, key, model, counts)
                for period, by_key in zip(part, found, strict=True)
                for key, by_model in by_key.items()
                if keys or key != ALL_KEYS
                for model, counts in by_model.items()
            )
            if len(rows) > MAX_ROWS or monotonic() > deadline:
                raise ReadLimitError
        return rows

    async def note(self, name: str, value: str | None = None, *, replace: bool = False) -> str | None:
        return await self._run("note", str, name=name, value=value or False, replace=replace) or None

    async def identify(self, writers: Sequence[str]) -> str:
        return await self._run("identify", str, writers=writers)

    async def merge(self, source: str, rows: Sequence[tuple[Row, str]]) -> None:
        await self._run("merge", bool, source=source, rows=rows)

    async def close(self) -> None:
        with contextlib.suppress(ValkeyError):
            await self._client.aclose()
