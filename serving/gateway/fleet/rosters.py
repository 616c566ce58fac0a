"""Every model's pool, kept in step with the configuration and with DNS."""

import asyncio
import contextlib
from collections.abc import Coroutine
from typing import Protocol

from serving.gateway.api.errors import ApiError
from serving.gateway.config.schema import GatewayConfig, ModelConfig, secret_from_environment
from serving.gateway.fleet.checks import Watch
from serving.gateway.fleet.metrics import Metrics
from serving.gateway.fleet.pool import Pool
from serving.gateway.fleet.replica import Replica
from serving.gateway.logs import log
from serving.gateway.wire.addresses import Address, discover

ENGINE_KEY_VARIABLE = "PATCHBAY_ENGINE_KEY"


class Rights(Protocol):
    def may_use(self, model: str) -> bool: ...


def _report_crash(task: asyncio.Task[None]) -> None:
    if not task.cancelled() and (error := task.exception()):
        task.get_loop().call_exception_handler({"message": "A background task failed", "exception": error})


def spawn(coroutine: Coroutine[None, None, None]) -> asyncio.Task[None]:
    task = asyncio.create_task(coroutine)
    task.add_done_callback(_report_crash)
    return task


class _Roster:
    """Adds and removes one pool's replicas, and runs their checks."""

    def __init__(self, fleet: "Fleet", pool: Pool) -> None:
        self._fleet = fleet
        self._pool = pool
        self._watches: dict[Replica, list[asyncio.Task[None]]] = {}
        self._found: dict[Address, list[Address]] = {}
        self._lookups: dict[Address, asyncio.Task[None]] = {}
        self._task = spawn(self._follow_changes())

    def configure(self, config: ModelConfig) -> None:
        pool, previous = self._pool, self._pool.config
        pool.config = config
        new_prompts = config.known_answers != previous.known_answers
        pool.seen_to_pass &= not new_prompts
        new_reference = config.reference != previous.reference
        for replica in pool.replicas:
            replica.has_matched &= not new_reference
            replica.mostly_wrong &= not new_prompts
            if new_prompts or new_reference or not pool.guarded:
                replica.verdict = None
            if replica.verdict is None:
                replica.guard_due.set()
            if config.aliases != previous.aliases:
                replica.names_due = 0
                replica.health_due.set()
        names = {address for address in config.replicas if address.discover}
        for name in self._lookups.keys() - names:
            self._lookups.pop(name).cancel()
            self._found.pop(name, None)
        for name in names - self._lookups.keys():
            self._lookups[name] = spawn(self._follow_name(name))
        self._update()

    @property
    def settling(self) -> bool:
        """Whether a name or a replica has yet to get its first result."""
        unchecked = any(replica.state in ("starting", "checking") for replica in self._pool.replicas)
        return unchecked or len(self._found) < len(self._lookups)

    async def _follow_name(self, name: Address) -> None:
        while True:
            try:
                self._found[name] = await discover(name)
            except OSError:
                # An outage of DNS must not take working replicas with it.
                alive = {replica.address for replica in self._pool.replicas if replica.state != "down"}
                self._found[name] = [address for address in self._found.get(name, []) if address in alive]
            self._update()
            await asyncio.sleep(self._fleet.config.checks.dns_interval)

    async def _follow_changes(self) -> None:
        while True:
            await self._pool.changed.wait()
            self._pool.changed.clear()
            self._update()

    def _update(self) -> None:
        pool = self._pool
        wanted = dict.fromkeys(
            address
            for entry in pool.config.replicas
            for address in (self._found.get(entry, []) if entry.discover else [entry])
        )
        known = {replica.address for replica in pool.replicas}
        for address in wanted:
            if address not in known:
                self._add(Replica(address))
        # When all replicas are swapped at once, the old ones serve until the new ones have been checked.
        handing_over = self.settling and not any(replica.address in wanted for replica in pool.serving)
        for replica in list(pool.replicas):
            if replica.address not in wanted and not (handing_over and replica.state == "serving"):
                self._remove(replica)
            for client in (replica.engine, replica.monitor):
                client.key = pool.config.engine_key or self._fleet.default_engine_key
                client.connect_timeout = self._fleet.config.timeouts.connect
        pool.unresolved = sorted(str(name) for name, addresses in self._found.items() if not addresses)
        pool.refresh()

    def _add(self, replica: Replica) -> None:
        watch = Watch(self._pool, replica, lambda: self._fleet.config.checks, self._fleet.metrics)
        self._watches[replica] = [spawn(loop) for loop in watch.loops()]
        self._pool.replicas.append(replica)

    def _remove(self, replica: Replica) -> None:
        self._pool.replicas.remove(replica)
        for task in self._watches.pop(replica):
            task.cancel()
        replica.engine.stop_pooling()
        replica.monitor.stop_pooling()
        log("replica", model=self._pool.name, replica=replica.url, state="removed")

    def close(self) -> None:
        for task in (self._task, *self._lookups.values()):
            task.cancel()
        # `serving` stays as it is, so that requests already in the queue still get their turn.
        for replica in list(self._pool.replicas):
            self._remove(replica)


class Fleet:
    def __init__(self, config: GatewayConfig, metrics: Metrics) -> None:
        self.config = config
        self.metrics = metrics
        self.default_engine_key = secret_from_environment(ENGINE_KEY_VARIABLE)
        self.pools: dict[str, Pool] = {}
        self._rosters: dict[str, _Roster] = {}
        self._owners: dict[str, list[str]] = {}

    def configure(self, config: GatewayConfig) -> None:
        """Replicas that stay keep their state and their requests. Those that go finish theirs."""
        self.config = config
        for name in self.pools.keys() - config.models.keys():
            self._rosters.pop(name).close()
        self.pools = {name: self.pools.get(name) or Pool(name, model) for name, model in config.models.items()}
        for name, pool in self.pools.items():
            if name not in self._rosters:
                self._rosters[name] = _Roster(self, pool)
            self._rosters[name].configure(config.models[name])
        self._owners = config.owners()
        for alias, owners in self._owners.items():
            if len(owners) > 1:
                log("shared_alias", "warning", alias=alias, models=owners)

    async def settle(self, seconds: float) -> None:
        """Give the first checks a moment, so that a restarted gateway does not open with 503s."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while any(roster.settling for roster in self._rosters.values()):
                    await asyncio.sleep(0.01)

    def close(self) -> None:
        for roster in self._rosters.values():
            roster.close()

    def usable_by(self, caller: Rights) -> list[Pool]:
        return [pool for name, pool in self.pools.items() if caller.may_use(name)]

    def fallbacks(self, pool: Pool, caller: Rights) -> list[Pool]:
        return [self.pools[name] for name in pool.config.fallbacks if name in self.pools and caller.may_use(name)]

    def find(self, model: str | None, caller: Rights) -> Pool:
        """The pool that `model` names. It may be left out when the caller has only one."""
        if model in self.pools and caller.may_use(model):
            return self.pools[model]
        names = [name for name in (self._owners.get(model, ()) if model else self.pools) if caller.may_use(name)]
        if len(names) == 1:
            return self.pools[names[0]]
        choices = ", ".join(names or [pool.name for pool in self.usable_by(caller)]) or "none"
        if model is None:
            raise ApiError(400, "model_required", f"The request names no model. Models you can use: {choices}.")
        if names:
            raise ApiError(400, "model_ambiguous", f"Several models answer to '{model}'. Name one of: {choices}.")
        # A model that the key may not use gets the same answer as one that does not exist.
        message = f"The model '{model[:200]}' does not exist. Models you can use: {choices}."
        raise ApiError(404, "model_not_found", message)
