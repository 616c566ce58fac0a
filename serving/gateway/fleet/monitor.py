"""Health checks and hang detection for one replica."""

import asyncio
import contextlib
from collections.abc import Callable, Coroutine
from time import monotonic
from typing import Any

import msgspec

from serving.gateway.api.answers import chat_request
from serving.gateway.api.routes import CHAT
from serving.gateway.config.schema import Checks
from serving.gateway.fleet.engine_metrics import fetch_progress
from serving.gateway.fleet.guard import Guard
from serving.gateway.fleet.metrics import Metrics
from serving.gateway.fleet.pool import Pool
from serving.gateway.fleet.replica import Replica
from serving.gateway.wire.deadline import wait_for_event
from serving.gateway.wire.errors import ConnectRefusedError, OutOfDescriptorsError, UpstreamError
from serving.gateway.wire.upstream_connection import UpstreamConnection

_MIN_CHECK_INTERVAL = 0.05
_MODEL_LIST_TTL_SECONDS = 30
_ENGINE_HEADER = (b"x-patchbay-engine", b"1")


class _ModelEntry(msgspec.Struct):
    id: str
    max_model_len: Any = None


class _ModelList(msgspec.Struct):
    data: list[_ModelEntry]


class ReplicaMonitor:
    def __init__(self, pool: Pool, replica: Replica, checks: Callable[[], Checks], metrics: Metrics) -> None:
        self._pool = pool
        self._replica = replica
        self._checks = checks
        self._guard = Guard(pool, replica, checks, metrics)

    def loops(self) -> list[Coroutine[None, None, None]]:
        """Returns the health check, hang detection and guard loops, for the caller to run as tasks."""
        return [self._check_health(), self._detect_hangs(), self._guard.run()]

    async def _check_health(self) -> None:
        pool, replica, failures, last_response = self._pool, self._replica, 0, monotonic()
        while True:
            while replica.hold:
                failures, last_response = 0, monotonic()
                await wait_for_event(replica.health_due, self._checks().health_interval)
            checks, reads, sent = self._checks(), replica.engine.reads, monotonic()
            try:
                response = await replica.health_client.fetch("/health", checks.health_timeout)
            except OutOfDescriptorsError:
                pass
            except ConnectRefusedError as error:
                # A draining engine stops listening and still finishes its streams, so they are left alone.
                pool.eject(replica, str(error))
            except UpstreamError as error:
                # An engine that is sending responses is slow, not dead.
                failures = failures + 1 if replica.engine.reads == reads else 0
                if failures >= checks.health_failures or not replica.responding:
                    pool.eject(replica, f"/health failed: {error}", timed_out=True)
                # If no other replica serves, its requests wait longer in case it recovers.
                if failures >= checks.health_failures and (pool.serving or monotonic() - last_response >= checks.hang):
                    replica.engine.abort_all("the engine stopped responding")
            else:
                failures, last_response = 0, monotonic()
                if response.status != 200:
                    pool.eject(replica, f"/health answered {response.status}")
                else:
                    replica.last_healthy_at = sent
                    replica.metered = _ENGINE_HEADER in response.headers
                    if not replica.responding or sent >= replica.names_refresh_at:
                        await self._read_models()
                    if not replica.responding:
                        replica.responding = True
                        self._readmit()
            await asyncio.sleep(_MIN_CHECK_INTERVAL)
            await wait_for_event(replica.health_due, checks.health_interval - _MIN_CHECK_INTERVAL)

    async def _read_models(self) -> None:
        """Read the engine's model names and context length. If that fails, the next health check retries."""
        replica = self._replica
        replica.names_refresh_at = 0
        with contextlib.suppress(UpstreamError, ValueError, RecursionError):
            response = await replica.health_client.fetch("/v1/models", self._checks().health_timeout)
            if response.status < 500:
                replica.names, replica.max_model_len, replica.names_refresh_at = (
                    set(),
                    None,
                    monotonic() + _MODEL_LIST_TTL_SECONDS,
                )
                entries = msgspec.json.decode(response.body, type=_ModelList).data
                replica.names = {entry.id for entry in entries}
                # A LoRA adapter's entry has no max_model_len.
                own = [entry for entry in entries if entry.id == self._pool.name] or entries
                lengths = [entry.max_model_len for entry in own if type(entry.max_model_len) is int]
                replica.max_model_len = min((length for length in lengths if length > 0), default=None)
        self._pool.update_max_model_len()

    def _readmit(self) -> None:
        if self._replica.healthy:
            self._replica.problem = None
            self._replica.guard_due.set()
            self._pool.refresh()

    async def _detect_hangs(self) -> None:
        """Watch for requests that receive no data. vLLM's /health returns 200 even while its engine core hangs."""
        replica = self._replica
        while True:
            waiting, since = {connection: connection.reads for connection in replica.engine.busy}, monotonic()
            await asyncio.sleep(self._checks().health_interval)
            if replica.hung:
                if not replica.hold and await self._can_generate():
                    replica.hung = False
                    self._readmit()
                continue
            while replica.healthy and (waiting := self._still_waiting(waiting)):
                if monotonic() - since >= self._checks().hang:
                    with replica.running_check():
                        await self._check_for_hang()
                    break
                await asyncio.sleep(self._checks().health_interval)

    def _still_waiting(self, reads: dict[UpstreamConnection, int]) -> dict[UpstreamConnection, int]:
        """Returns the connections that are still busy and have received nothing since `reads` was recorded."""
        busy = self._replica.engine.busy
        return {each: count for each, count in reads.items() if each in busy and each.reads == count}

    async def _check_for_hang(self) -> None:
        """Eject the replica if a one-token request times out and nothing else makes progress meanwhile.

        A lack of data alone proves nothing, since a long non-streaming request receives none either.
        """
        replica = self._replica
        # A hung engine still sends headers for each new stream, so only requests that are past that count.
        earlier, ejections = list(replica.engine.busy), replica.ejections
        await asyncio.sleep(self._checks().health_interval)
        reads, counters = (
            [connection.reads for connection in earlier],
            await fetch_progress(replica, self._checks().health_timeout),
        )
        if await self._can_generate() or await fetch_progress(replica, self._checks().health_timeout) != counters:
            return
        if [connection.reads for connection in earlier] != reads:
            return
        if replica.ejections == ejections:
            self._pool.eject(replica, "it answers /health but generates nothing", timed_out=True)
            replica.hung = True
            # Without counters it may only be saturated. It gets no new requests, and keeps those in flight.
            if counters:
                replica.engine.abort_all("the engine stopped generating")

    async def _can_generate(self) -> bool:
        request = chat_request(self._pool.name, self._pool.config.known_answers, "Hi", max_tokens=1)
        try:
            await self._replica.health_client.fetch(CHAT.path, self._checks().hang, request)
        except OutOfDescriptorsError:
            return not self._replica.hung
        except UpstreamError:
            return False
        return True
