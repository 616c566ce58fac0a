"""Obeys a supervisor on the other end of an inherited socket. No route leads here, so no client can."""

import asyncio
import socket
from time import monotonic

import msgspec

from serving.gateway.fleet.pool import Pool
from serving.gateway.fleet.replica import Replica
from serving.gateway.fleet.rosters import Fleet
from serving.messages.supervision import ModelTidings, Orders, ReplicaOrder, ReplicaTidings, Tidings


async def follow_orders(fleet: Fleet, descriptor: int) -> None:
    for pool in fleet.pools.values():
        pool.expected = False
    reader, writer = await asyncio.open_connection(sock=socket.socket(fileno=descriptor))
    while line := await reader.readline():
        orders = msgspec.json.decode(line, type=Orders)
        for pool in fleet.pools.values():
            _obey(pool, orders)
        # With no await since the orders took effect, a held replica that is not busy stays so.
        writer.write(msgspec.json.encode(_tidings(fleet)) + b"\n")


def _obey(pool: Pool, orders: Orders) -> None:
    changed = pool.expected != (pool.name in orders.expected)
    pool.expected = pool.name in orders.expected
    for replica in pool.replicas:
        order = orders.replicas.get(replica.url, ReplicaOrder())
        replica.phase, replica.commit = order.phase, order.commit
        if order.hold != replica.hold:
            changed = True
            if order.hold == "down":
                pool.eject(replica, replica.problem or "its process ended")
            replica.set_hold(order.hold)
    if changed:
        pool.refresh()


def _tidings(fleet: Fleet) -> Tidings:
    pools = fleet.pools.values()
    replicas = {
        replica.url: ReplicaTidings(
            replica.state,
            bool(replica.load or replica.checks_running),
            _broken(replica, fleet.config.checks.hang),
            replica.quarantine_notice,
        )
        for pool in pools
        for replica in pool.replicas
    }
    return Tidings(replicas, {pool.name: ModelTidings(pool.queued, pool.longest_wait, pool.idle) for pool in pools})


def _broken(replica: Replica, patience: float) -> str | None:
    """One that has only gone silent gets as long to recover as its requests wait for it."""
    # One that seems hung and was left its requests may only be saturated.
    if replica.hold or replica.healthy or (replica.hung and replica.engine.busy):
        return None
    silent = replica.lapsed and not replica.hung
    return None if silent and monotonic() - replica.seen_alive < patience else replica.problem
