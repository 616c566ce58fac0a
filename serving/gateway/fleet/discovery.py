"""Keeps a pool's replicas in line with the configuration and with DNS."""

import asyncio
from collections.abc import Callable

from serving.gateway.config.schema import GatewayConfig, ModelConfig
from serving.gateway.fleet.metrics import Metrics
from serving.gateway.fleet.monitor import ReplicaMonitor
from serving.gateway.fleet.pool import Pool
from serving.gateway.fleet.replica import Replica
from serving.gateway.logs import log
from serving.gateway.tasks import spawn
from serving.gateway.wire.addresses import Address, discover


class ReplicaSet:
    """Adds and removes one pool's replicas, and runs a monitor for each."""

    def __init__(
        self, pool: Pool, config: Callable[[], GatewayConfig], metrics: Metrics, default_engine_key: str | None
    ) -> None:
        self._config = config
        self._metrics = metrics
        self._default_engine_key = default_engine_key
        self._pool = pool
        self._monitor_tasks: dict[Replica, list[asyncio.Task[None]]] = {}
        self._resolved: dict[Address, list[Address]] = {}
        self._lookups: dict[Address, asyncio.Task[None]] = {}
        self._task = spawn(self._reconcile_on_change())

    def configure(self, config: ModelConfig) -> None:
        pool, previous = self._pool, self._pool.config
        pool.config = config
        new_prompts = config.known_answers != previous.known_answers
        pool.has_passed_guard &= not new_prompts
        new_reference = config.reference != previous.reference
        for replica in pool.replicas:
            replica.matched_reference &= not new_reference
            replica.mostly_wrong &= not new_prompts
            if new_prompts or new_reference or not pool.guarded:
                replica.verdict = None
            if replica.verdict is None:
                replica.guard_due.set()
            if config.aliases != previous.aliases:
                replica.names_refresh_at = 0
                replica.health_due.set()
        names = {address for address in config.replicas if address.discover}
        for name in self._lookups.keys() - names:
            self._lookups.pop(name).cancel()
            self._resolved.pop(name, None)
        for name in names - self._lookups.keys():
            self._lookups[name] = spawn(self._poll_dns(name))
        self._reconcile()

    @property
    def initializing(self) -> bool:
        """Whether a DNS lookup or a replica's checks have yet to give a first result."""
        unchecked = any(replica.state in ("starting", "checking") for replica in self._pool.replicas)
        return unchecked or len(self._resolved) < len(self._lookups)

    async def _poll_dns(self, name: Address) -> None:
        while True:
            try:
                self._resolved[name] = await discover(name)
            except OSError:
                # A DNS outage must not remove working replicas.
                alive = {replica.address for replica in self._pool.replicas if replica.state != "down"}
                self._resolved[name] = [address for address in self._resolved.get(name, []) if address in alive]
            self._reconcile()
            await asyncio.sleep(self._config().checks.dns_interval)

    async def _reconcile_on_change(self) -> None:
        while True:
            await self._pool.changed.wait()
            self._pool.changed.clear()
            self._reconcile()

    def _reconcile(self) -> None:
        pool = self._pool
        wanted = dict.fromkeys(
            address
            for entry in pool.config.replicas
            for address in (self._resolved.get(entry, []) if entry.discover else [entry])
        )
        known = {replica.address for replica in pool.replicas}
        for address in wanted:
            if address not in known:
                self._add(Replica(address))
        # When all replicas are swapped at once, the old ones serve until the new ones have been checked.
        rolling_over = self.initializing and not any(replica.address in wanted for replica in pool.serving)
        for replica in list(pool.replicas):
            if replica.address not in wanted and not (rolling_over and replica.state == "serving"):
                self._remove(replica)
            for client in (replica.engine, replica.health_client):
                client.key = pool.config.engine_key or self._default_engine_key
                client.connect_timeout = self._config().timeouts.connect
        pool.unresolved = sorted(str(name) for name, addresses in self._resolved.items() if not addresses)
        pool.refresh()

    def _add(self, replica: Replica) -> None:
        monitor = ReplicaMonitor(self._pool, replica, lambda: self._config().checks, self._metrics)
        self._monitor_tasks[replica] = [spawn(loop) for loop in monitor.loops()]
        self._pool.replicas.append(replica)

    def _remove(self, replica: Replica) -> None:
        self._pool.replicas.remove(replica)
        for task in self._monitor_tasks.pop(replica):
            task.cancel()
        replica.engine.stop_pooling()
        replica.health_client.stop_pooling()
        log("replica", model=self._pool.name, replica=replica.url, state="removed")

    def close(self) -> None:
        for task in (self._task, *self._lookups.values()):
            task.cancel()
        # `serving` stays as it is, so that requests already in the queue are still served.
        for replica in list(self._pool.replicas):
            self._remove(replica)
