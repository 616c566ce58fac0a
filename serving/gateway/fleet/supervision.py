"""Obeys a supervisor on the other end of an inherited socket. No route leads here, so no client can."""

import asyncio
import math
import socket
from collections import defaultdict
from time import monotonic

import msgspec

from serving.gateway.fleet.pool import Pool
from serving.gateway.fleet.registry import Fleet
from serving.gateway.fleet.replica import Replica
from serving.messages.supervision import GatewayStatus, ModelStatus, ReplicaCommand, ReplicaStatus, SupervisorCommand

# Twice the Retry-After that a rejected request is given.
_RETRY_SECONDS = 10


class _Demand:
    """A request that could not wait for its model still wakes it, and keeps it awake long enough for a retry."""

    def __init__(self) -> None:
        self._rejections = 0
        self._wanted_since: float | None = None
        self._retry_until = 0.0

    def status(self, pool: Pool) -> ModelStatus:
        now = monotonic()
        if pool.rejections != self._rejections and pool.expected:
            self._wanted_since, self._retry_until = self._wanted_since or now, math.inf
        self._rejections = pool.rejections
        if any(replica.hold is None for replica in pool.replicas):
            self._wanted_since = None
        if pool.serving:
            self._retry_until = min(self._retry_until, now + _RETRY_SECONDS)
        elif any(replica.state == "quarantined" for replica in pool.replicas):
            self._retry_until = 0
        return ModelStatus(
            queued=pool.queued + (self._wanted_since is not None),
            longest_wait=max(pool.longest_wait, now - (self._wanted_since or now)),
            idle=0 if now < self._retry_until else pool.idle,
        )


async def serve_supervisor(fleet: Fleet, descriptor: int) -> None:
    # After a restart of the gateway some engines may be asleep, so none is asked anything before the first command.
    held = {replica.url: ReplicaCommand("starting") for pool in fleet.pools.values() for replica in pool.replicas}
    _obey(fleet, SupervisorCommand(held, expected=[]))
    demands: defaultdict[str, _Demand] = defaultdict(_Demand)
    reader, writer = await asyncio.open_connection(sock=socket.socket(fileno=descriptor))
    while line := await reader.readline():
        _obey(fleet, msgspec.json.decode(line, type=SupervisorCommand))
        # With no await since the command took effect, a held replica that is not busy stays so.
        models = {name: demands[name].status(pool) for name, pool in fleet.pools.items()}
        writer.write(msgspec.json.encode(GatewayStatus(_replica_statuses(fleet), models)) + b"\n")


def _obey(fleet: Fleet, command: SupervisorCommand) -> None:
    for pool in fleet.pools.values():
        changed = pool.expected != (pool.name in command.expected)
        pool.expected = pool.name in command.expected
        for replica in pool.replicas:
            own = command.replicas.get(replica.url, ReplicaCommand())
            replica.phase, replica.commit = own.phase, own.commit
            if own.hold != replica.hold:
                changed = True
                if own.hold == "down":
                    pool.eject(replica, replica.problem or "its process ended")
                replica.set_hold(own.hold)
        if changed:
            pool.refresh()


def _replica_statuses(fleet: Fleet) -> dict[str, ReplicaStatus]:
    return {
        replica.url: ReplicaStatus(
            replica.state,
            bool(replica.load or replica.checks_running),
            _broken(replica, fleet.config.checks.hang),
            replica.quarantine_notice,
            pool.has_served,
        )
        for pool in fleet.pools.values()
        for replica in pool.replicas
    }


def _broken(replica: Replica, timeout: float) -> str | None:
    """One that has only gone silent gets as long to recover as its requests wait for it."""
    # One that seems hung and was left its requests may only be saturated.
    if replica.hold or replica.healthy or (replica.hung and replica.engine.busy):
        return None
    silent = replica.lapsed and not replica.hung
    return None if silent and monotonic() - replica.last_healthy_at < timeout else replica.problem
