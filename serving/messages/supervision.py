"""What `patchbay up` and its gateway say to each other: a line with a command, answered by a line with a status."""

from typing import Literal

import msgspec

SUPERVISOR_FD = "PATCHBAY_SUPERVISOR_FD"

Hold = Literal["starting", "down", "draining", "asleep"]


class ReplicaCommand(msgspec.Struct, frozen=True):
    """A replica that is held gets no requests and no checks, and must pass the guard again afterwards."""

    hold: Hold | None = None
    phase: str | None = None
    """Every key may read it, so it holds no path or address."""
    commit: str | None = None


class SupervisorCommand(msgspec.Struct, frozen=True):
    replicas: dict[str, ReplicaCommand]
    """By URL."""
    expected: list[str]
    """The models that will serve again, so that their requests may wait."""


class ReplicaStatus(msgspec.Struct, frozen=True):
    state: str = "starting"
    busy: bool = False
    """With requests or with the gateway's own checks."""
    broken: str | None = None
    """Why only a restart will help."""
    quarantine_notice: str | None = None
    model_has_served: bool = False
    """Even if only between two commands."""


class ModelStatus(msgspec.Struct, frozen=True):
    queued: int = 0
    """Requests that wait for it. Those that were rejected while it slept count as one more, until it is awake."""
    longest_wait: float = 0
    idle: float = 0
    """Seconds since its last request ended, or 0 while it has one or expects a retry."""


class GatewayStatus(msgspec.Struct, frozen=True):
    replicas: dict[str, ReplicaStatus] = {}
    models: dict[str, ModelStatus] = {}
