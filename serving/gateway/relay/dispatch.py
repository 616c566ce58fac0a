"""Admits, routes, reserves, retries and bills each HTTP request and WebSocket session. Independent of ASGI."""

import asyncio
from time import monotonic

import msgspec

from serving.gateway.accounts.accounting import Accounting
from serving.gateway.accounts.callers import Caller
from serving.gateway.accounts.reservations import Reservations
from serving.gateway.api import values
from serving.gateway.api.affinity import Affinity, affinity_of
from serving.gateway.api.answers import looks_degenerate
from serving.gateway.api.demand import Demand
from serving.gateway.api.errors import ApiError, out_of_descriptors
from serving.gateway.api.json_body import MIB
from serving.gateway.api.routes import RESPONSES, Route
from serving.gateway.fleet.destination import Destination
from serving.gateway.fleet.pool import Pool
from serving.gateway.fleet.registry import Fleet
from serving.gateway.relay.attempt import Attempt
from serving.gateway.relay.billing import RequestCharge
from serving.gateway.relay.deferred import DeferredCalls
from serving.gateway.relay.http_attempt import HttpAttempt
from serving.gateway.relay.metering import UsageCollector, metering_header_lines
from serving.gateway.relay.observability import record
from serving.gateway.relay.poison_requests.tracker import PoisonRequestState
from serving.gateway.relay.request import RequestContext
from serving.gateway.relay.retries import Failure, RetryState
from serving.gateway.relay.rewrite import Payload, read_payload
from serving.gateway.relay.sessions.speech_timing import SpeechTimer
from serving.gateway.relay.sessions.websocket_attempt import WebSocketAttempt
from serving.gateway.relay.sinks import Sink, WebSocketSink
from serving.gateway.relay.stored_responses import (
    ResponseOwners,
    find_replica,
    no_background,
    not_found,
    not_stored,
    owner_header_line,
    stores_responses,
)
from serving.gateway.wire.errors import OutOfDescriptorsError, ReadTimeoutError, UnreachableError, UpstreamError

_INSPECTED_BYTES = 64 * 1024
_MAX_HOLD_SECONDS = 2


def _api_error_for(error: UpstreamError) -> ApiError:
    if isinstance(error, OutOfDescriptorsError):
        return out_of_descriptors()
    if isinstance(error, UnreachableError):
        return ApiError(503, "model_unavailable", "No replica of the model can be reached.", retry_after=5)
    status, code = (504, "engine_timeout") if isinstance(error, ReadTimeoutError) else (502, "engine_failed")
    return ApiError(status, code, f"The response is incomplete: {error}. Try again in 5 s.", retry_after=5)


class Dispatcher:
    """The entry point for requests, and the state that they share."""

    def __init__(self, fleet: Fleet, accounting: Accounting) -> None:
        self.fleet = fleet
        self.accounting = accounting
        self.reservations = Reservations(accounting)
        self.meters = UsageCollector(accounting)
        self.poison_requests = PoisonRequestState(fleet)
        self.owners = ResponseOwners()
        self.deferred = DeferredCalls()

    async def dispatch(self, request: RequestContext, sink: Sink) -> None:
        """Serve a routed, authenticated request. Raises `ApiError`. Cancelling the call aborts the generation."""
        assert request.route
        assert request.caller
        charge = RequestCharge(self.accounting, self.reservations, request, request.caller)
        await charge.admit()
        try:
            await _RequestHandler(self, request, request.route, charge, sink).run()
        finally:
            if request.body:
                request.body.discard()
            if request.metering is None:
                charge.close()

    def record(self, request: RequestContext) -> None:
        """Schedule a finished request's metrics and access log line, for when its usage is known."""
        request.ended = monotonic()
        if request.metering is None or request.metering.done():
            self.deferred.add(self._record, request)
        else:
            request.metering.add_done_callback(lambda _: self._record(request))

    def _record(self, request: RequestContext) -> None:
        record(request, self.fleet.metrics, access_log=self.fleet.config.access_log)

    def check_for_repetition(self, pool: Pool, replica: Destination, tail: bytes, streamed: bool) -> None:
        """Schedule a guard check of the replica if its response ends in repeated text."""
        if pool.guarded and not replica.suspected and looks_degenerate(tail, streamed=streamed):
            replica.schedule_guard_check()
            self.fleet.metrics.degenerate_replies[pool.name,] += 1

    async def close(self) -> None:
        await self.meters.close()
        self.deferred.flush()


class _RequestHandler(msgspec.Struct, gc=False):
    """Takes one request through parsing, model lookup, fallbacks and retries."""

    _dispatcher: Dispatcher
    _request: RequestContext
    _route: Route
    _charge: RequestCharge
    _sink: Sink
    _payload: Payload = None  # type: ignore[assignment]
    _affinity: Affinity | None = None
    _pinned_replica: Destination | None = None
    _committed: bool = False
    """The response has started, so the request can no longer move to another replica."""
    _in_background: bool = False

    async def run(self) -> None:
        request, fleet, caller = self._request, self._dispatcher.fleet, self._charge.caller
        if request.body:
            pool, stored_id = self._read(await request.body.fetch(), caller)
        else:
            self._payload, stored_id = Payload(request.query_model(), Demand()), request.response_id
            pool = None if stored_id else fleet.find(self._payload.model, caller)
        try:
            # Yield, so that all ready requests are parsed before any is routed. That keeps the code in the CPU cache.
            await asyncio.sleep(0)
            if stored_id or pool is None:
                pool = await self._find_stored([pool] if pool else fleet.usable_by(caller), stored_id or "")
            if pool.config.fallbacks and not self._pinned_replica:
                await self._fall_back([pool, *fleet.fallbacks(pool, caller)])
            else:
                await self._send_to(pool)
        finally:
            self._payload.discard()

    def _read(self, raw: bytearray, caller: Caller) -> tuple[Pool | None, str | None]:
        """Parse the body. Returns the model's pool and the `previous_response_id`.

        The pool is None if the request continues a stored response and names no model.
        """
        request, route, fleet = self._request, self._route, self._dispatcher.fleet
        assert request.body
        try:
            limit = fleet.config.limits.body_mib * MIB
            self._payload = payload = read_payload(request, route, raw, caller.cache_scope, limit)
            fields = payload.json.fields if payload.json else {}
            if route is RESPONSES and (previous := values.string(fields, "previous_response_id")):
                return fleet.find(payload.model, caller) if payload.model else None, previous
            pool = fleet.find(payload.model, caller)
            if route.generates and len(pool.replicas) > 1 and pool.config.routing == "prefix":
                self._affinity = affinity_of(fields, caller.cache_scope)
            if pool.serving and not pool.serving[0].metered:
                payload.shares_media()  # cache the result while the key is charged for parsing time
            return pool, None
        finally:
            request.body.parsed()

    async def _find_stored(self, pools: list[Pool], response_id: str) -> Pool:
        """Pin the request to the replica that holds this stored response, and return that replica's pool."""
        if not (with_storage := [pool for pool in pools if stores_responses(pool)]):
            raise not_stored(400 if self._route.body else 404)
        if not self._dispatcher.owners.owns(self._charge.caller, response_id):
            raise not_found(response_id)
        timeout = self._dispatcher.fleet.config.checks.health_timeout
        pool, self._pinned_replica = await find_replica(with_storage, response_id, timeout)
        return pool

    async def _fall_back(self, pools: list[Pool]) -> None:
        """Try each model in order until one is available. If none is, raise the first model's error."""
        errors = []
        for pool in pools:
            try:
                return await self._send_to(pool)
            except ApiError as error:
                if error.code != "model_unavailable" or self._committed:
                    raise
                errors.append(error.with_traceback(None))
                self._charge.release()
            finally:
                if pool is not pools[0] and self._committed:
                    self._dispatcher.fleet.metrics.fallbacks[pools[0].name, pool.name] += 1
        self._request.model, self._request.replica = pools[0].name, None
        raise errors[0]

    async def _send_to(self, pool: Pool) -> None:
        dispatcher, request, payload, caller = self._dispatcher, self._request, self._payload, self._charge.caller
        timeouts = dispatcher.fleet.config.timeouts
        request.model = pool.name
        if not pool.serving:
            await pool.wait_for_model_names(payload.model, timeouts.queue, caller.name)
        payload.set_model(pool, request)
        if payload.demand.background and not pool.config.stored_responses:
            raise no_background()
        claim = await self._charge.reserve(pool, payload.demand, timeouts.reply)
        attempts = RetryState(
            dispatcher.poison_requests,
            pool,
            claim,
            request.path,
            payload.original,
            request.id.decode(),
            caller.name,
            self._affinity,
            self._pinned_replica,
        )
        try:
            while True:
                attempt = self._new_attempt(await attempts.start())
                if (failure := await self._run(pool, attempt, attempts, claim.priority)) is None:
                    return
                if self._committed or not await attempts.may_retry(failure):
                    break
        finally:
            if not self._in_background:
                attempts.close()
        if isinstance(failure, UpstreamError):
            raise _api_error_for(failure)
        self._committed = True
        attempt.forward(failure)

    def _new_attempt(self, replica: Destination) -> Attempt:
        request, payload, config = self._request, self._payload, self._dispatcher.fleet.config
        request.replica = replica.url
        request.attempts += 1
        if isinstance(self._sink, WebSocketSink):
            timer = SpeechTimer(self._dispatcher.fleet.metrics, request.model)
            return WebSocketAttempt(request, replica, self._sink, config, self._charge.count, timer)
        return HttpAttempt(
            request, self._route, replica, self._sink, config.timeouts, payload.demand.streamed, payload.hides_usage
        )

    async def _open(self, pool: Pool, attempt: Attempt, priority: int) -> Failure | None:
        charge, payload = self._charge, self._payload
        limit, max_tokens = (
            (charge.reservation.token_limit, charge.reservation.max_tokens) if charge.reservation else (0, 0)
        )
        lines = self._request.upstream_header_lines()
        if attempt.metered:
            sequences = payload.demand.sequences if self._route.generates else 0
            lines += metering_header_lines(attempt.usage_id, charge.caller.cache_scope, limit, sequences)
        if self._route.dialect == "responses":
            lines += self._prepare_storage(pool, attempt)
        if self._route.generates:
            lines += b"x-vllm-priority: %d\r\n" % priority
        body = payload.body(metered=attempt.metered, max_tokens=max_tokens, context=pool.max_model_len)
        return await attempt.open(lines, body)

    def _prepare_storage(self, pool: Pool, attempt: Attempt) -> bytes:
        """Tie a new response to its key. Returns the header lines for that."""
        caller, changes, setting = self._charge.caller, self._payload.changes, pool.config.stored_responses
        if self._route is RESPONSES:
            if attempt.metered and setting is False:
                changes["store"] = b"false"
            elif (attempt.metered or setting) and caller.cache_scope:
                changes["request_id"] = msgspec.json.encode(self._dispatcher.owners.new_id(caller))
        return owner_header_line(caller) if attempt.metered else b""

    async def _run(self, pool: Pool, attempt: Attempt, attempts: RetryState, priority: int) -> Failure | None:
        """Run one attempt and release the replica's slots. Returns the failure, if any."""
        request, charge = self._request, self._charge
        failure: Failure | None = None
        abandoned = False
        try:
            if (failure := await self._open(pool, attempt, priority)) is None:
                self._commit(pool, attempt, attempts)
                await attempt.relay(hold_end=attempt.metered or charge.shared)
        except UpstreamError as error:
            failure = error.with_traceback(None)
        except asyncio.CancelledError:
            abandoned = True
            attempt.finish()
            raise
        finally:
            attempt.close()
            self._end(pool, attempt, attempts, failure, abandoned=abandoned)
        if self._committed:
            try:
                # Hold the end of the response until it is billed, so that the next request sees current limits.
                if request.metering and not self._in_background:
                    await asyncio.wait([request.metering], timeout=_MAX_HOLD_SECONDS)
                if charge.shared:
                    await charge.sync_limits()
            finally:
                attempt.finish()
        return failure

    def _commit(self, pool: Pool, attempt: Attempt, attempts: RetryState) -> None:
        self._committed = True
        if not attempt.has_ended:
            attempts.hash_body()
        self._payload.discard()
        if self._request.body:
            self._request.body.discard()
        if self._route is RESPONSES and pool.config.stored_responses and (response_id := attempt.response_id()):
            self._dispatcher.owners.record_owner(self._charge.caller, response_id)

    def _end(
        self, pool: Pool, attempt: Attempt, attempts: RetryState, failure: Failure | None, *, abandoned: bool
    ) -> None:
        """Bill the attempt, unless it failed before the response started, and release its slots."""
        dispatcher, request, demand, committed = self._dispatcher, self._request, self._payload.demand, self._committed
        if committed and (error := attempt.error_event()):
            request.status, request.error = error
            if request.status >= 500:
                failure = failure or UpstreamError("the engine sent an error event")
        if committed and self._route.generates and attempt.status == 200:
            # Check aborted responses too, since users disconnect when they see `!!!!`.
            tail = attempt.tail()[-_INSPECTED_BYTES:]
            dispatcher.deferred.add(
                dispatcher.check_for_repetition, pool, attempt.replica, tail, attempt.is_event_stream
            )
        if committed or abandoned:
            self._charge.answered = attempt.has_ended and not failure
            dispatcher.meters.bill(self._charge, attempt, demand, pool.max_model_len, abandoned=abandoned)
        if demand.background and attempt.status == 200 and request.metering and not failure:
            self._in_background = True
            request.metering.add_done_callback(lambda _: _end_in_background(attempts))
            return
        attempts.end(failure, begun=committed, answered=attempt.has_ended)
        if committed or abandoned:
            self._charge.release_concurrency()


def _end_in_background(attempts: RetryState) -> None:
    attempts.end(None, begun=True, answered=False)
    attempts.close()
