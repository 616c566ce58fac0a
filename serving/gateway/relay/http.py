"""The path of an HTTP request: admit, route, relay, and retry until the first byte."""

import asyncio
import functools
import logging
from time import monotonic

from starlette.types import Receive, Scope, Send

from serving.gateway.accounts.books import Books
from serving.gateway.accounts.callers import Caller, Keyring
from serving.gateway.api.affinity import Affinity, affinity_of
from serving.gateway.api.answers import looks_degenerate
from serving.gateway.api.refusals import Refusal, out_of_descriptors, shutting_down
from serving.gateway.api.reply import Reply
from serving.gateway.api.routes import RESPONSES, Route, find_route
from serving.gateway.api.scanner import JsonScanner, is_true, multipart_model, name_field, without_boundary
from serving.gateway.api.usage import Usage, estimate_prompt, find_usage
from serving.gateway.fleet.destination import Destination
from serving.gateway.fleet.pool import Pool, Wish
from serving.gateway.fleet.rosters import Fleet
from serving.gateway.relay.call import Call
from serving.gateway.relay.chores import Chores
from serving.gateway.relay.containment import Containment, Ticket
from serving.gateway.relay.delivery import Delivery
from serving.gateway.relay.order import Order
from serving.gateway.relay.stored import find_owner, not_stored
from serving.gateway.relay.tab import Tab
from serving.gateway.relay.uploads import Room, Upload
from serving.gateway.wire.connection import Connection
from serving.gateway.wire.failures import (
    ExhaustedError,
    GoneError,
    StaleError,
    StalledError,
    UnreachableError,
    UpstreamError,
)
from serving.gateway.wire.link import Link

# A request that fails everywhere must not be handed to every replica in turn.
MAX_DELIVERIES = 3
_RETRIED_STATUSES = (429, 500, 502, 503, 504)
_INSPECTED_BYTES = 64 * 1024


def refusal_for(error: UpstreamError) -> Refusal:
    if isinstance(error, ExhaustedError):
        return out_of_descriptors()
    if isinstance(error, UnreachableError):
        return Refusal(503, "model_unavailable", "No replica of the model can be reached.", retry_after=5)
    status, code = (504, "engine_timeout") if isinstance(error, StalledError) else (502, "engine_failed")
    return Refusal(status, code, f"The reply is incomplete: {error}. Try again in 5 s.", retry_after=5)


def note_failure(pool: Pool, replica: Destination, error: UpstreamError) -> None:
    """A request can cause its own failure, so only a refused connection ejects. All else prompts a health check."""
    if isinstance(error, GoneError):
        pool.eject(replica, str(error))
    replica.doubt_health()


def _was_turned_away(failure: Reply | UpstreamError | None) -> bool:
    """The engine did not run the request, so the request cannot have harmed it."""
    return failure.status == 429 if isinstance(failure, Reply) else isinstance(failure, UnreachableError)


class Relay:
    """The ASGI application for engines' routes."""

    def __init__(self, fleet: Fleet, keyring: Keyring, books: Books | None = None) -> None:
        self.books = books or Books()
        self.fleet = fleet
        self.keyring = keyring
        self.scanner = JsonScanner()
        self.room = Room()
        self.chores = Chores()
        self.containment = Containment(fleet)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        call, link = Call(scope), scope["state"]["link"]
        delivery = Delivery(call, link, send)
        try:
            try:
                link.begin_request()
                await _Passage(self, call, delivery).run(scope["method"], link, receive)
            finally:
                link.end_request()
        except Refusal as refusal:
            await delivery.refuse(refusal)
        except asyncio.CancelledError:
            # Besides the link, only the server cancels a request, when the time to drain is up.
            await delivery.refuse(link.interruption or shutting_down())
        except Exception:
            logging.exception("Request %s failed", call.id.decode())
            await delivery.refuse(Refusal(500, "internal_error", "The gateway failed. Its log has the cause."))
        finally:
            link.interruption = None
            call.ended = monotonic()
            self.chores.add(self._record, call)
        if delivery.held:
            await delivery.finish()

    def _record(self, call: Call) -> None:
        call.record(self.fleet.metrics, access_log=self.fleet.config.access_log)

    def watch_for_loops(self, pool: Pool, replica: Destination, tail: bytes, streamed: bool) -> None:
        if pool.guarded and not replica.suspected and looks_degenerate(tail, streamed=streamed):
            replica.doubt_answers()
            self.fleet.metrics.degenerate_replies[pool.name,] += 1


class _Passage:
    """One request on its way to a replica."""

    __slots__ = (
        "_affinity",
        "_call",
        "_delivery",
        "_fleet",
        "_only",
        "_order",
        "_prompt_guess",
        "_relay",
        "_tab",
        "_upload",
    )

    def __init__(self, relay: Relay, call: Call, delivery: Delivery) -> None:
        self._relay = relay
        self._fleet = relay.fleet
        self._call = call
        self._delivery = delivery
        self._upload = Upload(relay.room)
        self._order = Order()
        self._prompt_guess = 0
        self._affinity: Affinity | None = None
        self._only: Destination | None = None

    async def run(self, method: str, link: Link, receive: Receive) -> None:
        call = self._call
        route, response_id = find_route(method, call.path)
        call.route = route
        caller = self._relay.keyring.identify(call.headers)
        self._tab = tab = Tab(self._relay.books, caller, call)
        await tab.open()
        try:
            if route.body and not self._upload.take(call, receive, self._fleet.config.limits):
                await self._upload.read(call, link, receive, self._fleet.config)
            if response_id:
                pool = await self._place_stored(self._fleet.usable_by(caller), response_id, 404)
            else:
                pool = await self._place(route, caller)
            if pool.config.fallbacks and not self._only:
                await self._fall_back(route, [pool, *self._fleet.fallbacks(pool, caller)])
            else:
                await self._send_to(route, pool)
        finally:
            self._upload.discard()
            tab.close()

    async def _fall_back(self, route: Route, pools: list[Pool]) -> None:
        refusals = []
        for pool in pools:
            try:
                return await self._send_to(route, pool)
            except Refusal as refusal:
                if refusal.code != "model_unavailable" or self._delivery.begun:
                    raise
                refusals.append(refusal.with_traceback(None))
                self._tab.drop_claim()
            finally:
                if pool is not pools[0] and self._delivery.begun:
                    self._fleet.metrics.fallbacks[pools[0].name, pool.name] += 1
        self._call.model, self._call.replica = pools[0].name, None
        raise refusals[0]

    async def _send_to(self, route: Route, pool: Pool) -> None:
        call, tab = self._call, self._tab
        call.model = pool.name
        if not pool.serving:
            await pool.learn_names(self._order.model, self._fleet.config.timeouts.queue)
        self._order.address(pool, call, self._upload)
        body = self._upload.body
        if route.body == "multipart":
            body = without_boundary(body, call.headers[b"content-type"])
        ticket = Ticket(self._relay.containment, pool, call, body)
        del body  # A stream outlives its body.
        tab.claim = pool.shares.claim(tab.caller, self._prompt_guess)
        try:
            await self._forward(route, pool, Wish(self._affinity, (), self._only, False, tab.claim.rank), ticket)
        finally:
            ticket.close()

    async def _place(self, route: Route, caller: Caller) -> Pool:
        fleet, call, body, order = self._fleet, self._call, self._upload.body, self._order
        if route.body != "json":
            kind = call.headers.get(b"content-type", b"")
            order.model = multipart_model(body, kind) if route.body else call.query_model()
            return fleet.find(order.model, caller)
        call.headers.setdefault(b"content-type", b"application/json")
        fields = self._relay.scanner.scan(body)
        order.read(route, fields)
        model, self._delivery.hides_usage = order.model, order.hides_usage
        if route.generates or route.pools:
            self._prompt_guess = estimate_prompt(body)
        if route is RESPONSES and (previous := name_field(fields, "previous_response_id")):
            pools = [fleet.find(model, caller)] if model else fleet.usable_by(caller)
            return await self._place_stored(pools, previous, 400)
        pool = fleet.find(model, caller)
        if route is RESPONSES and is_true(fields, "background") and not pool.config.stored_responses:
            raise not_stored(400)
        if route.generates and len(pool.replicas) > 1 and pool.config.routing == "prefix":
            self._affinity = affinity_of(fields)
        return pool

    async def _place_stored(self, pools: list[Pool], response_id: str, status_if_off: int) -> Pool:
        if not (storing := [pool for pool in pools if pool.config.stored_responses]):
            raise not_stored(status_if_off)
        pool, self._only = await find_owner(storing, response_id, self._fleet.config.checks.health_timeout)
        return pool

    async def _forward(self, route: Route, pool: Pool, wish: Wish, ticket: Ticket) -> None:
        call, deliveries = self._call, 0
        while True:
            replica = await ticket.acquire(wish, self._fleet.config.timeouts.queue)
            call.replica = replica.url
            call.attempts += 1
            if (failure := await self._deliver(route, pool, replica, ticket)) is None:
                return
            deliveries += not isinstance(failure, UnreachableError)
            suspect = not _was_turned_away(failure)
            onward = wish._replace(avoid=[*wish.avoid, replica], suspect=wish.suspect or suspect)
            if not self._delivery.begun and deliveries < MAX_DELIVERIES:
                if pool.candidates(onward):
                    wish = onward
                    if suspect:
                        await ticket.stagger()
                    continue
                # With nowhere else to go, an engine that was only closing an idle connection gets a new one.
                if isinstance(failure, StaleError) and pool.candidates(wish):
                    continue
                if await self._may_wait(pool, wish, ticket, replica):
                    wish = onward._replace(avoid=())
                    continue
            await ticket.await_verdict()
            if isinstance(failure, UpstreamError):
                raise refusal_for(failure)
            await self._delivery.send(failure)
            return

    async def _may_wait(self, pool: Pool, wish: Wish, ticket: Ticket, last: Destination) -> bool:
        """Whether the last replica has died, and another life of it is to be expected or has just begun."""
        if wish.only or not pool.worth_waiting_for:
            return False
        life = last.life
        await ticket.await_inquests()
        return not pool.serving or last.life != life

    async def _deliver(
        self, route: Route, pool: Pool, replica: Destination, ticket: Ticket
    ) -> Reply | UpstreamError | None:
        """One attempt, after which the replica's place is given up. Returns how it failed."""
        delivery = self._delivery
        failure: Reply | UpstreamError | None = None
        finished = False
        try:
            failure = await self._attempt(route, pool, replica, ticket)
            finished = True
        except UpstreamError as error:
            note_failure(pool, replica, error)
            failure = error.with_traceback(None)
        except asyncio.CancelledError:
            if not self._tab.served and not delivery.begun and self._prompt_guess:
                # The engine has worked on it, and will never say how much.
                self._tab.served, self._call.usage, self._call.estimated = True, Usage(self._prompt_guess, 0, 0), True
            raise
        finally:
            failed = failure is not None or delivery.ended_in_error
            if failed and _was_turned_away(failure):
                ticket.release(replica, answered=False)
            elif failed or not delivery.begun:
                ticket.investigate(replica, failed=failed)
            else:
                ticket.release(replica, answered=finished or delivery.has_ended)
        return failure

    async def _attempt(self, route: Route, pool: Pool, replica: Destination, ticket: Ticket) -> Reply | None:
        """Relay this replica's reply, unless it is an error that another replica might not give."""
        call, delivery, timeouts = self._call, self._delivery, self._fleet.config.timeouts
        headers = call.engine_lines()
        if route.generates and self._tab.claim:
            headers += b"x-vllm-priority: %d\r\n" % self._tab.claim.priority
        patience = timeouts.stream_stall if self._order.streamed else timeouts.reply
        connection = await replica.send(
            route.method.encode(), call.target(), headers, self._upload.body, patience, reuse=call.attempts == 1
        )
        try:
            if reply := delivery.take(connection):
                whole = True
            else:
                reply, whole = await delivery.open(connection, timeouts.stream_stall)
            if reply.status in _RETRIED_STATUSES or delivery.is_server_error(reply):
                replica.doubt_health()
                if reply.status == 500:
                    replica.doubt_answers()
                return reply
            if not whole:
                ticket.seal()
            self._upload.discard()
            if whole:
                if reply.status == 200:
                    self._inspect(route, pool, replica, reply.body, find_usage(reply.body))
                if self._tab.close():
                    await self._tab.told_everywhere()
                if not delivery.post(reply):
                    await delivery.send(reply)
            else:
                settle = functools.partial(self._settle_stream, route, pool, replica, connection)
                await delivery.stream(reply, connection, settle if self._tab.shared else None)
            return None
        finally:
            connection.release()
            if not self._tab.served:
                self._inspect_stream(route, pool, replica, connection)

    async def _settle_stream(self, route: Route, pool: Pool, replica: Destination, connection: Connection) -> None:
        self._inspect_stream(route, pool, replica, connection)
        if self._tab.close():
            await self._tab.told_everywhere()

    def _inspect_stream(self, route: Route, pool: Pool, replica: Destination, connection: Connection) -> None:
        if self._delivery.begun and connection.status == 200:
            tail = self._delivery.tail()
            self._inspect(route, pool, replica, tail, self._delivery.reported_usage(tail))

    def _inspect(self, route: Route, pool: Pool, replica: Destination, tail: bytes, usage: Usage | None) -> None:
        """Also runs when the client has left, which is what people do on seeing `!!!!`."""
        call, delivery, self._tab.served = self._call, self._delivery, True
        if not route.body:  # A stored response was counted when it was made.
            return
        call.usage = usage
        streamed = delivery.is_event_stream
        if (route.generates or route.pools) and (not usage or (streamed and delivery.was_cut_short(tail))):
            prompt, output, cached = usage or (self._prompt_guess, 0, 0)
            output = max(output, delivery.estimate_output(tail)) if route.generates else 0
            call.usage, call.estimated = Usage(prompt, output, cached), True
        if route.generates:
            relay = self._relay
            relay.chores.add(relay.watch_for_loops, pool, replica, tail[-_INSPECTED_BYTES:], streamed)
