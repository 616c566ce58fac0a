"""Gets a request's token usage from its engine, and estimates it when the engine cannot report it.

A metered engine runs Patchbay's middleware, which counts each attempt's tokens under the id that the gateway sent.
"""

import asyncio
import math
from collections.abc import Callable, Coroutine
from time import monotonic

import msgspec

from serving.gateway.accounts.accounting import Accounting
from serving.gateway.api.demand import Demand
from serving.gateway.api.usage import NO_USAGE, Usage, find_usage
from serving.gateway.fleet.destination import Destination
from serving.gateway.relay.attempt import Attempt
from serving.gateway.relay.billing import RequestCharge
from serving.gateway.tasks import spawn
from serving.gateway.wire.errors import UpstreamError

USAGE_HEADER, ENGINE_HEADER = b"x-patchbay-usage", b"x-patchbay-engine"
MAX_TOKENS_PER_SECOND = 2000
"""An upper bound on any model's decode speed for one sequence."""

_RESPONSE_TIMEOUT_SECONDS = 30
_UPDATE_SECONDS = 5
_IN_TRANSIT_SECONDS = 1
_SHUTDOWN_SECONDS = 2
_FIRST_POLL_SECONDS, _MAX_POLL_SECONDS = 0.05, 2


class UnknownRequestError(UpstreamError):
    """The engine does not know the usage id."""


class _UsageCounts(msgspec.Struct):
    prompt_tokens: int
    output_tokens: int
    cached_tokens: int
    final: bool


class _StoredResponse(msgspec.Struct):
    status: str


_decode_counts = msgspec.json.Decoder(_UsageCounts).decode


def metering_header_lines(usage_id: bytes, cache_scope: bytes, token_limit: int | None, sequences: int) -> bytes:
    lines = b"x-patchbay-usage-id: %b\r\n" % usage_id
    if cache_scope:
        lines += b"x-patchbay-cache-scope: %b\r\n" % cache_scope
    if token_limit:
        lines += b"x-patchbay-token-limit: %d\r\n" % token_limit
        if sequences:
            lines += b"x-patchbay-sequences: %d\r\n" % sequences
    return lines


def parse_usage_header(value: bytes) -> Usage | None:
    try:
        prompt, output, cached = value.split(b",")
        return Usage(int(prompt), int(output), int(cached))
    except ValueError:
        return None


async def follow_usage(replica: Destination, usage_id: bytes, interval: int, count: Callable[[Usage], None]) -> Usage:
    """Long-poll the engine for the final counts, passing the running total to `count` every `interval` seconds."""
    path = f"/patchbay/usage/{usage_id.decode()}?wait={interval}"
    while True:
        response = await replica.get(path, interval + _RESPONSE_TIMEOUT_SECONDS)
        if response.status == 404:
            raise UnknownRequestError
        try:
            counts = _decode_counts(response.body)
        except msgspec.DecodeError:
            raise UpstreamError(response.summary()) from None
        usage = Usage(counts.prompt_tokens, counts.output_tokens, counts.cached_tokens)
        if counts.final:
            return usage
        count(usage)
        await asyncio.sleep(_FIRST_POLL_SECONDS)


async def _poll_response(replica: Destination, response_id: str) -> Usage | None:
    """Poll an unmetered engine for a background response's usage. Returns None if it has none, as when cancelled."""
    pause = _FIRST_POLL_SECONDS
    while (response := await replica.get(f"/v1/responses/{response_id}", _RESPONSE_TIMEOUT_SECONDS)).status == 200:
        try:
            status = msgspec.json.decode(response.body, type=_StoredResponse).status
        except msgspec.DecodeError:
            break
        if status not in ("queued", "in_progress"):
            return find_usage(response.body)
        await asyncio.sleep(pause)
        pause = min(2 * pause, _MAX_POLL_SECONDS)
    return None


class _AttemptUsage(msgspec.Struct, gc=False):
    """Determines the tokens to charge for an attempt that has ended."""

    charge: RequestCharge
    attempt: Attempt
    demand: Demand
    context: int | None
    abandoned: bool
    ended: float

    async def fetch_from_engine(self) -> None:
        attempt = self.attempt
        try:
            self.count(await follow_usage(attempt.replica, attempt.usage_id, _UPDATE_SECONDS, self.charge.count))
        except UnknownRequestError:
            if not attempt.status and self.ended - attempt.started < _IN_TRANSIT_SECONDS:
                self.charge.count(NO_USAGE)  # The client left before the request reached the engine.
            else:
                self.count_unmetered()
        except UpstreamError:
            self.count_unmetered()
        except asyncio.CancelledError:
            self.count_unmetered(still_running=self.demand.background)
        finally:
            self.charge.close()

    async def poll_engine(self, response_id: str) -> None:
        try:
            if usage := await _poll_response(self.attempt.replica, response_id):
                self.charge.count(usage)
            else:
                self.count_unmetered()
        except (UpstreamError, asyncio.CancelledError):
            self.count_unmetered(still_running=True)
        finally:
            self.charge.close()

    def count(self, metered: Usage) -> None:
        """Charge the engine's counts, or the body's usage on a route that has none, such as speech."""
        if metered == NO_USAGE:
            metered = self.attempt.reported_usage()[0] or NO_USAGE
        if metered != NO_USAGE or self.attempt.status < 400:
            self.charge.count(metered)

    def count_unmetered(self, *, still_running: bool = False) -> None:
        """Charge the usage in the response if that is final, and otherwise an upper estimate."""
        attempt, demand = self.attempt, self.demand
        if attempt.status >= 400:
            return
        reported, is_final = attempt.reported_usage()
        if (reported and is_final) or not demand.max_prompt_tokens:
            self.charge.count(reported or NO_USAGE)
            return
        context, sequences = self.context, demand.sequences
        max_output = self.charge.max_tokens or demand.max_output(context)
        seen, last_seen = attempt.progress()
        if still_running or (not attempt.status and not demand.streamed and demand.max_tokens):
            unseen_seconds = math.inf
        elif demand.background:
            unseen_seconds = monotonic() - attempt.started
        elif demand.hides_output or not attempt.status:
            unseen_seconds = self.ended - attempt.started
        else:
            unseen_seconds = self.ended - last_seen if self.abandoned and not attempt.has_ended else 0
        unseen = math.ceil(min(unseen_seconds * MAX_TOKENS_PER_SECOND, max_output))
        output = min(seen + sequences * unseen, sequences * max_output)
        # Usage from the middle of a stream covers only one sequence.
        if reported and reported.prompt and sequences == 1:
            self.charge.count(reported._replace(completion=max(output, reported.completion)), estimated=True)
        else:
            self.charge.count(Usage(demand.max_prompt(context), output, 0), estimated=True)


class UsageCollector:
    """Bills attempts, and owns the tasks that are still waiting for an engine's counts."""

    def __init__(self, accounting: Accounting) -> None:
        self._accounting = accounting
        self._tasks: set[asyncio.Task[None]] = set()

    def bill(
        self, charge: RequestCharge, attempt: Attempt, demand: Demand, context: int | None, *, abandoned: bool
    ) -> None:
        """Bill the attempt and close the charge, either now or in a task stored in `request.metering`."""
        request = attempt.request
        meter = _AttemptUsage(charge, attempt, demand, context, abandoned, monotonic())
        if request.response_id:  # A stored response is billed when it is created.
            charge.count(NO_USAGE)
        elif attempt.metered_usage is not None:
            meter.count(attempt.metered_usage)
        elif attempt.metered:
            request.metering = self._start(meter.fetch_from_engine(), brief=not demand.background)
            return
        elif demand.background and attempt.status == 200 and (response_id := attempt.response_id()):
            request.metering = self._start(meter.poll_engine(response_id), brief=False)
            return
        else:
            meter.count_unmetered()
        charge.close()

    def _start(self, work: Coroutine[None, None, None], *, brief: bool) -> asyncio.Task[None]:
        self._tasks.add(task := spawn(work))
        task.add_done_callback(self._tasks.discard)
        if brief:
            self._accounting.track(task)
        return task

    async def close(self) -> None:
        """Wait briefly for outstanding counts, then bill the rest by estimate."""
        if self._tasks:
            _, pending = await asyncio.wait(self._tasks, timeout=_SHUTDOWN_SECONDS)
            for task in pending:
                task.cancel()
            await asyncio.gather(*pending)
