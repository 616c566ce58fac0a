"""Applies a supervisor's commands from an inherited socket. It has no HTTP route, so no client can send any."""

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


class _ModelDemand:
    """Counts a rejected request as demand, so that it wakes its model and keeps it awake for the retry."""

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
    """Apply each command and respond with the gateway's status, until the socket closes."""
    # After a restart of the gateway some engines may be asleep, so none gets a request before the first command.
    held = {replica.url: ReplicaCommand("starting") for pool in fleet.pools.values() for replica in pool.replicas}
    _apply_command(fleet, SupervisorCommand(held, expected=[]))
    demands: defaultdict[str, _ModelDemand] = defaultdict(_ModelDemand)
    reader, writer = await asyncio.open_connection(sock=socket.socket(fileno=descriptor))
    while line := await reader.readline():
        _apply_command(fleet, msgspec.json.decode(line, type=SupervisorCommand))
        # With no await since the command took effect, a held replica that is not busy stays so.
        models = {name: demands[name].status(pool) for name, pool in fleet.pools.items()}
        writer.write(msgspec.json.encode(GatewayStatus(_replica_statuses(fleet), models)) + b"\n")


def _apply_command(fleet: Fleet, command: SupervisorCommand) -> None:
    for pool in fleet.pools.values():
        changed = pool.expected != (pool.name in command.expected)
        pool.expected = pool.name in command.expected
        for replica in pool.replicas:
            replica_command = command.replicas.get(replica.url, ReplicaCommand())
            replica.phase, replica.commit = replica_command.phase, replica_command.commit
            if replica_command.hold != replica.hold:
                changed = True
                if replica_command.hold == "down":
                    pool.eject(replica, replica.problem or "its process exited")
                replica.set_hold(replica_command.hold)
        if changed:
            pool.refresh()


def _replica_statuses(fleet: Fleet) -> dict[str, ReplicaStatus]:
    return {
        replica.url: ReplicaStatus(
            replica.state,
            bool(replica.load or replica.checks_running),
            _failure(replica, fleet.config.checks.hang),
            replica.quarantine_notice,
            pool.has_served,
        )
        for pool in fleet.pools.values()
        for replica in pool.replicas
    }


def _failure(replica: Replica, timeout: float) -> str | None:
    """Returns why the replica needs a restart, if it does. One that only timed out gets `timeout` to recover."""
    # A replica that seems hung but whose requests were not aborted may only be saturated.
    if replica.hold or replica.healthy or (replica.hung and replica.engine.busy):
        return None
    timed_out = replica.timed_out and not replica.hung
    return None if timed_out and monotonic() - replica.last_healthy_at < timeout else replica.problem
