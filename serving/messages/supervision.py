"""The control protocol between `patchbay up` and its gateway: one JSON line per command, and one per status."""

from typing import Literal

import msgspec

SUPERVISOR_FD = "PATCHBAY_SUPERVISOR_FD"

Hold = Literal["starting", "down", "draining", "asleep"]


class ReplicaCommand(msgspec.Struct, frozen=True):
    """A replica with a `hold` gets no requests or health checks, and must pass the guard again afterwards."""

    hold: Hold | None = None
    phase: str | None = None
    """Visible to every API key, so it must not contain a path or an address."""
    commit: str | None = None


class SupervisorCommand(msgspec.Struct, frozen=True):
    replicas: dict[str, ReplicaCommand]
    """Keyed by replica URL."""
    expected: list[str]
    """Models that are expected to serve again, so the gateway may queue their requests."""


class ReplicaStatus(msgspec.Struct, frozen=True):
    state: str = "starting"
    busy: bool = False
    """Whether it has requests in flight, including the gateway's own checks."""
    broken: str | None = None
    """The reason that it needs a restart, if it does."""
    quarantine_notice: str | None = None
    model_has_served: bool = False
    """True once its model has been in service, even if only between two commands."""


class ModelStatus(msgspec.Struct, frozen=True):
    queued: int = 0
    """Queued requests. All those rejected while the model slept count as one more, until it wakes."""
    longest_wait: float = 0
    idle: float = 0
    """Seconds since its last request ended, or 0 while it has one or expects a retry."""


class GatewayStatus(msgspec.Struct, frozen=True):
    replicas: dict[str, ReplicaStatus] = {}
    models: dict[str, ModelStatus] = {}
