"""The loops that watch a replica: is it alive, is it moving, and is it right?"""

import asyncio
import contextlib
import re
from collections.abc import Callable, Coroutine
from time import monotonic
from typing import Any

import msgspec

from serving.gateway.api.answers import chat_request
from serving.gateway.api.routes import CHAT
from serving.gateway.config.schema import Checks
from serving.gateway.fleet.guard import Guard
from serving.gateway.fleet.metrics import Metrics
from serving.gateway.fleet.pool import Pool
from serving.gateway.fleet.replica import Replica
from serving.gateway.wire.deadline import wait_for_event
from serving.gateway.wire.errors import ConnectRefusedError, OutOfDescriptorsError, UpstreamError
from serving.gateway.wire.upstream_connection import UpstreamConnection

_SHORTEST_PAUSE = 0.05
_NAMES_SECONDS = 30
_PROGRESS = re.compile(rb"^vllm:(?:prompt_tokens_total|generation_tokens_total|kv_cache_usage_perc)\b.*", re.MULTILINE)
_ENGINE_HEADER = (b"x-patchbay-engine", b"1")


class _ModelCard(msgspec.Struct):
    id: str
    max_model_len: Any = None


class _ModelList(msgspec.Struct):
    data: list[_ModelCard]


class ReplicaMonitor:
    def __init__(self, pool: Pool, replica: Replica, checks: Callable[[], Checks], metrics: Metrics) -> None:
        self._pool = pool
        self._replica = replica
        self._checks = checks
        self._guard = Guard(pool, replica, checks, metrics)

    def loops(self) -> list[Coroutine[None, None, None]]:
        return [self._watch_health(), self._watch_progress(), self._guard.run()]

    async def _watch_health(self) -> None:
        pool, replica, failures, heard = self._pool, self._replica, 0, monotonic()
        while True:
            while replica.hold:
                failures, heard = 0, monotonic()
                await wait_for_event(replica.health_due, self._checks().health_interval)
            checks, reads, sent = self._checks(), replica.engine.reads, monotonic()
            try:
                reply = await replica.monitor.fetch("/health", checks.health_timeout)
            except OutOfDescriptorsError:
                pass
            except ConnectRefusedError as error:
                # A draining engine stops listening and still finishes its streams, so they are left alone.
                pool.eject(replica, str(error))
            except UpstreamError as error:
                # An engine that is sending replies is slow, not dead.
                failures = failures + 1 if replica.engine.reads == reads else 0
                if failures >= checks.health_failures or not replica.responding:
                    pool.eject(replica, f"/health failed: {error}", silent=True)
                # With nowhere else to go, its requests wait longer in case it recovers.
                if failures >= checks.health_failures and (pool.serving or monotonic() - heard >= checks.hang):
                    replica.engine.abort_all("the engine stopped responding")
            else:
                failures, heard = 0, monotonic()
                if reply.status != 200:
                    pool.eject(replica, f"/health answered {reply.status}")
                else:
                    replica.last_healthy_at = sent
                    replica.metered = _ENGINE_HEADER in reply.headers
                    if not replica.responding or sent >= replica.names_due:
                        await self._read_models()
                    if not replica.responding:
                        replica.responding = True
                        self._readmit()
            await asyncio.sleep(_SHORTEST_PAUSE)
            await wait_for_event(replica.health_due, checks.health_interval - _SHORTEST_PAUSE)

    async def _read_models(self) -> None:
        """Learn the engine's model names and context length. If it fails to answer, the next health check retries."""
        replica = self._replica
        replica.names_due = 0
        with contextlib.suppress(UpstreamError, ValueError, RecursionError):
            reply = await replica.monitor.fetch("/v1/models", self._checks().health_timeout)
            if reply.status < 500:
                replica.names, replica.max_model_len, replica.names_due = set(), None, monotonic() + _NAMES_SECONDS
                cards = msgspec.json.decode(reply.body, type=_ModelList).data
                replica.names = {card.id for card in cards}
                # An adapter's card has no length of its own.
                own = [card for card in cards if card.id == self._pool.name] or cards
                lengths = [card.max_model_len for card in own if type(card.max_model_len) is int]
                replica.max_model_len = min((length for length in lengths if length > 0), default=None)
        self._pool.update_max_model_len()

    def _readmit(self) -> None:
        if self._replica.healthy:
            self._replica.problem = None
            self._replica.guard_due.set()
            self._pool.refresh()

    async def _watch_progress(self) -> None:
        """vLLM's /health answers 200 while its engine core hangs."""
        replica = self._replica
        while True:
            waiting, since = {connection: connection.reads for connection in replica.engine.busy}, monotonic()
            await asyncio.sleep(self._checks().health_interval)
            if replica.hung:
                if not replica.hold and await self._generates():
                    replica.hung = False
                    self._readmit()
                continue
            while replica.healthy and (waiting := self._still_waiting(waiting)):
                if monotonic() - since >= self._checks().hang:
                    with replica.being_checked():
                        await self._investigate_silence()
                    break
                await asyncio.sleep(self._checks().health_interval)

    def _still_waiting(self, reads: dict[UpstreamConnection, int]) -> dict[UpstreamConnection, int]:
        busy = self._replica.engine.busy
        return {each: count for each, count in reads.items() if each in busy and each.reads == count}

    async def _investigate_silence(self) -> None:
        """Long unstreamed replies are silent too, so ask for one token and see whether anything else moves."""
        replica = self._replica
        # A hung engine still sends headers for each new stream, so only requests that are past that count.
        earlier, ejections = list(replica.engine.busy), replica.ejections
        await asyncio.sleep(self._checks().health_interval)
        reads, counters = [connection.reads for connection in earlier], await self._counters()
        if await self._generates() or await self._counters() != counters:
            return
        if [connection.reads for connection in earlier] != reads:
            return
        if replica.ejections == ejections:
            self._pool.eject(replica, "it answers /health but generates nothing", silent=True)
            replica.hung = True
            # Without counters it may only be saturated. It gets no new work, and keeps what it has.
            if counters:
                replica.engine.abort_all("the engine stopped generating")

    async def _generates(self) -> bool:
        request = chat_request(self._pool.name, self._pool.config.known_answers, "Hi", max_tokens=1)
        try:
            await self._replica.monitor.fetch(CHAT.path, self._checks().hang, request)
        except OutOfDescriptorsError:
            return not self._replica.hung
        except UpstreamError:
            return False
        return True

    async def _counters(self) -> list[bytes]:
        try:
            return _PROGRESS.findall(
                (await self._replica.monitor.fetch("/metrics", self._checks().health_timeout)).body
            )
        except UpstreamError:
            return []
