"""Builds the `GET /usage` report from the store's totals."""

import asyncio
import re
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta
from time import time
from typing import Any, Self

from serving.gateway.accounts.accounting import Accounting
from serving.gateway.accounts.callers import Caller
from serving.gateway.accounts.legacy_names import LegacyKeyNames
from serving.gateway.accounts.periods import DAY, HOUR, MONTH, cover
from serving.gateway.accounts.store import (
    ALL_KEYS,
    COUNT_NAMES,
    FORMAT,
    Counts,
    ReadLimitError,
    Row,
    StoreError,
    billed_tokens,
)
from serving.gateway.api.errors import ApiError

_TIMES = {"month": MONTH, "day": DAY, "hour": HOUR}
_GROUPS = ("key", "model", *_TIMES)
_DEFAULT_DAYS = 30
_EARLIEST = date(2020, 1, 1)
_MAX_PERIODS, _MAX_PERIODS_BY_KEY = 9000, 200
_PERIODS_PER_DAY = {MONTH: 1 / 31, DAY: 1, HOUR: 24}
_SIZE_HINT = "Ask for fewer days, a longer period, or one key."
_SEE_LOG = "The gateway's log has the cause"


def _invalid_query(message: str) -> ApiError:
    return ApiError(400, "invalid_query", message)


def _parse_day(name: str, text: str, today: date) -> date:
    if ago := re.fullmatch(r"(\d{1,5})d", text.strip(), re.ASCII):
        return today - timedelta(days=int(ago[1]))
    try:
        return date.fromisoformat(text.strip())
    except ValueError:
        raise _invalid_query(
            f"'{name}' must be a day such as 2027-01-31, or days ago such as 7d, not {text[:40]!r}."
        ) from None


@dataclass(frozen=True)
class UsageQuery:
    by: list[str]
    since: date
    until: date
    key: str | None
    model: str | None

    @classmethod
    def parse(cls, parameters: Mapping[str, str], caller: Caller) -> Self:
        if unknown := parameters.keys() - {"by", "since", "until", "key", "model"}:
            raise _invalid_query(f"Unknown parameter {min(unknown)[:40]!r}. There are: by, since, until, key, model.")
        by = list(dict.fromkeys(word.strip().lower() for word in (parameters.get("by") or "key").split(",")))
        if not set(by) <= set(_GROUPS) or len(_TIMES.keys() & by) > 1:
            raise _invalid_query("'by' takes key, model, and one of month, day and hour, separated by commas.")
        today = datetime.fromtimestamp(time(), UTC).date()
        until = min(today, _parse_day("until", parameters.get("until") or "0d", today))
        default_since = max(until, _EARLIEST) - timedelta(days=_DEFAULT_DAYS - 1)
        since = _parse_day("since", parameters["since"], today) if parameters.get("since") else default_since
        if since > until:
            raise _invalid_query(f"'since' is {since}, which is after {until}, the last day asked for in UTC.")
        key = parameters.get("key") or None
        if not caller.admin and key not in (None, caller.name):
            raise ApiError(403, "admin_key_required", "Only an admin key sees the usage of other keys.")
        return cls(by, since, until, key if caller.admin else caller.name, parameters.get("model") or None)

    @property
    def time_length(self) -> int:
        return next((_TIMES[group] for group in self.by if group in _TIMES), MONTH)

    def periods(self) -> list[str]:
        return list(cover(max(self.since, _EARLIEST), self.until, self.time_length))

    def check_size(self) -> None:
        limit = _MAX_PERIODS_BY_KEY if "key" in self.by and not self.key else _MAX_PERIODS
        days = (self.until - max(self.since, _EARLIEST)).days + 1
        if days * _PERIODS_PER_DAY[self.time_length] > limit:
            raise _invalid_query(f"That is over {limit} periods. {_SIZE_HINT}")

    def table(self, rows: list[Row], legacy_names: LegacyKeyNames) -> dict[str, Any]:
        """Group and sum the rows. Returns the report's `rows` and `total`."""
        length = self.time_length if _TIMES.keys() & self.by else 0
        by_key, by_model = "key" in self.by, "model" in self.by
        groups: dict[tuple[str, str, str], list[Counts]] = {}
        for period, key, model, counts in rows:
            if self.model in (None, model) and any(counts):
                groups.setdefault((period[:length], legacy_names.owner(key) * by_key, model * by_model), []).append(
                    counts
                )
        sums = {group: _sum(counts) for group, counts in groups.items()}
        columns = {name: _GROUPS.index(name) + 1 if name not in _TIMES else 0 for name in self.by}
        lines = [
            {name: group[column] for name, column in columns.items()} | dict(zip(COUNT_NAMES, sums[group], strict=True))
            for group in sorted(sums, key=lambda group: (group[0], -billed_tokens(sums[group]), group))
        ]
        return {"rows": lines, "total": dict(zip(COUNT_NAMES, _sum(list(sums.values())), strict=True))}


def _sum(counts: list[Counts]) -> Counts:
    return [sum(column) for column in zip(*counts, strict=True)] or [0] * len(COUNT_NAMES)


async def _table(accounting: Accounting, query: UsageQuery) -> dict[str, Any]:
    legacy_names = accounting.legacy_names
    keys = None if "key" in query.by else [ALL_KEYS]
    if query.key:
        keys = [legacy_names.stored_name(query.key), *legacy_names.former_names(query.key)]
    rows = await accounting.store.read(await asyncio.to_thread(query.periods), keys)
    return await asyncio.to_thread(query.table, rows, legacy_names)


async def usage_report(accounting: Accounting, caller: Caller, parameters: Mapping[str, str]) -> dict[str, Any]:
    query = UsageQuery.parse(parameters, caller)
    query.check_size()
    try:
        async with accounting.query_limits.admit(caller.name):
            await accounting.flush(caller)
            async with accounting.query_limits.worker(caller.name):
                table = await _table(accounting, query)
    except ReadLimitError:
        raise _invalid_query(f"That is too much to read at once. {_SIZE_HINT}") from None
    except StoreError as error:
        cause = f"{accounting.store.name}: {error}" if caller.admin else _SEE_LOG
        message = f"The usage store cannot be read. {cause}. Requests are still served and counted."
        raise ApiError(503, "store_unavailable", message, retry_after=5) from None
    budgets = [
        {"period": each.span, "tokens": each.limit, "left": max(0, each.left()), "resets": each.resets_at}
        for each in caller.budgets
    ]
    return {
        "format": FORMAT,
        "by": query.by,
        "since": query.since,
        "until": query.until,
        "key": query.key,
        **table,
        "budgets": budgets,
        "store_error": store_error(accounting, caller),
        "store_warning": store_warning(accounting, caller),
    }


def store_error(accounting: Accounting, caller: Caller) -> str | None:
    """Returns why the store is down, if it is. Only an admin key gets the details."""
    return accounting.problem and (accounting.problem if caller.admin else _SEE_LOG)


def store_warning(accounting: Accounting, caller: Caller) -> str | None:
    return (warning := accounting.warning) and (warning if caller.admin else f"Some usage may be missing. {_SEE_LOG}.")
