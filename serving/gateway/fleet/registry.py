"""The pool of every configured model, and the lookup of a model by name or alias."""

import asyncio
import contextlib
from typing import Protocol

from serving.gateway.api.errors import ApiError
from serving.gateway.config.schema import GatewayConfig, secret_from_environment
from serving.gateway.fleet.discovery import ReplicaSet
from serving.gateway.fleet.metrics import Metrics
from serving.gateway.fleet.pool import Pool
from serving.gateway.logs import log

ENGINE_KEY_VARIABLE = "PATCHBAY_ENGINE_KEY"


class ModelAccess(Protocol):
    def may_use(self, model: str) -> bool: ...


class Fleet:
    def __init__(self, config: GatewayConfig, metrics: Metrics) -> None:
        self.config = config
        self.metrics = metrics
        self.default_engine_key = secret_from_environment(ENGINE_KEY_VARIABLE)
        self.pools: dict[str, Pool] = {}
        self._replica_sets: dict[str, ReplicaSet] = {}
        self._owners: dict[str, list[str]] = {}

    def configure(self, config: GatewayConfig) -> None:
        """Apply a configuration. Remaining replicas keep their state, and removed ones finish their requests."""
        self.config = config
        for name in self.pools.keys() - config.models.keys():
            self._replica_sets.pop(name).close()
        self.pools = {name: self.pools.get(name) or Pool(name, model) for name, model in config.models.items()}
        for name, pool in self.pools.items():
            if name not in self._replica_sets:
                self._replica_sets[name] = ReplicaSet(pool, lambda: self.config, self.metrics, self.default_engine_key)
            self._replica_sets[name].configure(config.models[name])
        self._owners = config.owners()
        for alias, owners in self._owners.items():
            if len(owners) > 1:
                log("shared_alias", "warning", alias=alias, models=owners)

    async def wait_for_first_checks(self, seconds: float) -> None:
        """Wait up to `seconds` for the first checks, so that a restarted gateway does not start with 503s."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while any(replica_set.initializing for replica_set in self._replica_sets.values()):
                    await asyncio.sleep(0.01)

    def close(self) -> None:
        for replica_set in self._replica_sets.values():
            replica_set.close()

    def usable_by(self, caller: ModelAccess) -> list[Pool]:
        return [pool for name, pool in self.pools.items() if caller.may_use(name)]

    def fallbacks(self, pool: Pool, caller: ModelAccess) -> list[Pool]:
        return [self.pools[name] for name in pool.config.fallbacks if name in self.pools and caller.may_use(name)]

    def find(self, model: str | None, caller: ModelAccess) -> Pool:
        """Returns the pool for a model name or alias. The name is optional if the caller may use only one model."""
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
        # A model that the key may not use gets the same error as one that does not exist.
        message = f"The model '{model[:200]}' does not exist. Models you can use: {choices}."
        raise ApiError(404, "model_not_found", message)
