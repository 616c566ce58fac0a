"""What the supervisor should do next, from what is wanted and what is seen. Pure."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Wanted:
    engines: Mapping[str, str]
    """Each engine's label, and its model."""
    stop: bool = False


@dataclass(frozen=True)
class SeenEngine:
    listening: bool = False
    exit_status: int | None = None
    buried: bool = False


@dataclass(frozen=True, kw_only=True)
class Seen:
    engines: Mapping[str, SeenEngine] = field(default_factory=dict)
    gateway_exit_status: int | None = None
    serving: Collection[str] = ()
    announced: Collection[str] = ()
    progress_is_due: bool = False


@dataclass(frozen=True)
class Start:
    label: str


@dataclass(frozen=True)
class Bury:
    """End what remains of a dead engine. Without the `last` one there is nothing left to supervise."""

    label: str
    exit_status: int
    last: bool


@dataclass(frozen=True)
class Announce:
    model: str


@dataclass(frozen=True)
class ReportProgress:
    label: str
    loaded: bool


@dataclass(frozen=True)
class LoseGateway:
    exit_status: int


@dataclass(frozen=True)
class Stop:
    """Drain the gateway, and then let these engines finish."""

    labels: tuple[str, ...]


Step = Start | Bury | Announce | ReportProgress | LoseGateway | Stop


def next_steps(wanted: Wanted, seen: Seen) -> list[Step]:
    alive = {label: engine for label, engine in seen.engines.items() if engine.exit_status is None}
    if wanted.stop:
        # One that is still loading has nothing to finish, and may not heed a signal for minutes.
        return [Stop(tuple(label for label, engine in alive.items() if engine.listening))]
    if seen.gateway_exit_status is not None:
        return [LoseGateway(seen.gateway_exit_status)]

    unstarted = [label for label in wanted.engines if label not in seen.engines]
    dead = [
        (label, engine.exit_status)
        for label, engine in seen.engines.items()
        if engine.exit_status is not None and not engine.buried
    ]
    steps: list[Step] = [Start(label) for label in unstarted]
    steps += [Bury(*each, last=each == dead[-1] and not alive and not unstarted) for each in dead]

    loaded = {wanted.engines[label] for label, engine in alive.items() if engine.listening}
    steps += [Announce(model) for model in sorted(loaded) if model in seen.serving and model not in seen.announced]
    if seen.progress_is_due:
        in_service = {*seen.serving, *seen.announced}
        steps += [
            ReportProgress(label, engine.listening)
            for label, engine in alive.items()
            if not engine.listening or wanted.engines[label] not in in_service
        ]
    return steps
