"""What `patchbay up` and its gateway say to each other: a line of orders, answered by a line of tidings."""

from typing import Literal

import msgspec

SUPERVISOR_FD = "PATCHBAY_SUPERVISOR_FD"

Hold = Literal["starting", "down", "draining", "asleep"]


class ReplicaOrder(msgspec.Struct, frozen=True):
    """A replica that is held gets no requests and no checks, and must pass the guard again afterwards."""

    hold: Hold | None = None
    phase: str | None = None
    commit: str | None = None


class Orders(msgspec.Struct, frozen=True):
    replicas: dict[str, ReplicaOrder]
    """By URL."""
    expected: list[str]
    """The models that will serve again, so that their requests may wait."""


class ReplicaTidings(msgspec.Struct, frozen=True):
    state: str = "starting"
    busy: bool = False
    """With requests or with the gateway's own checks."""
    broken: str | None = None
    """Why only a restart will help."""
    quarantine_notice: str | None = None


class ModelTidings(msgspec.Struct, frozen=True):
    queued: int = 0
    longest_wait: float = 0
    idle: float = 0
    """Seconds since its last request ended, or 0 while it has one."""


class Tidings(msgspec.Struct, frozen=True):
    replicas: dict[str, ReplicaTidings] = {}
    models: dict[str, ModelTidings] = {}
