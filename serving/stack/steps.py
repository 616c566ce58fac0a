"""The supervisor's reconciler: a pure function from the desired and the observed state to the next steps."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Literal

EngineState = Literal["off", "starting", "up", "draining", "falling asleep", "asleep", "waking", "failed"]

# The delay before each consecutive restart. An engine that crashes once more is in a crash loop, and stays down.
BACKOFF_SECONDS = (0, 2, 8, 30)
# The backoff resets after this long without a crash.
BACKOFF_RESET_SECONDS = 600
_OFF_GPU: tuple[EngineState, ...] = ("off", "asleep", "failed")
# In these states vLLM measures free GPU memory, and fails if another engine changes it meanwhile.
_CHANGING_GPU_MEMORY: tuple[EngineState, ...] = ("starting", "falling asleep", "waking")


@dataclass(frozen=True, kw_only=True)
class DesiredState:
    engines: Mapping[str, str]
    """Maps each engine's label to its model."""
    awake: Collection[str]
    conflicts: Mapping[str, Collection[str]] = field(default_factory=dict)
    """For each model, the models that must be off its GPUs while it is awake."""
    neighbours: Mapping[str, Collection[str]] = field(default_factory=dict)
    """For each engine, the engines that use one of its GPUs."""
    stop: bool = False


@dataclass(frozen=True)
class ObservedEngine:
    state: EngineState = "off"
    failure: str | None = None
    """How it crashed, or why it must be killed."""
    has_served: bool = False
    crashes: int = 0
    """Consecutive crashes."""
    backing_off: bool = False
    drained: bool = False


@dataclass(frozen=True, kw_only=True)
class ObservedGateway:
    running: bool = True
    failure: str | None = None
    crashes: int = 0
    backing_off: bool = False


@dataclass(frozen=True, kw_only=True)
class ObservedState:
    engines: Mapping[str, ObservedEngine]
    gateway: ObservedGateway = ObservedGateway()
    first_start_pending: Collection[str] = ()
    """The models that have not finished their first start."""
    announced: Collection[str] = ()


@dataclass(frozen=True)
class Transition:
    label: str
    action: Literal["start", "drain", "sleep", "wake"]


@dataclass(frozen=True)
class Reap:
    """Kill an engine's remaining processes, and restart it after `backoff` seconds. With None it stays down.

    `last` means that no other engine is left.
    """

    label: str
    backoff: float | None
    last: bool = False


@dataclass(frozen=True)
class Announce:
    """Report that a model is ready."""

    model: str


@dataclass(frozen=True)
class ReapGateway:
    failure: str
    backoff: float


@dataclass(frozen=True)
class StartGateway:
    pass


@dataclass(frozen=True)
class Stop:
    """Drain the gateway, and then let these engines finish."""

    labels: tuple[str, ...]


Step = Transition | Reap | Announce | ReapGateway | StartGateway | Stop


def next_steps(desired: DesiredState, observed: ObservedState) -> list[Step]:
    healthy = {label: engine for label, engine in observed.engines.items() if not engine.failure}
    if desired.stop:
        # An engine that is still loading has no requests to finish, and may ignore a signal for minutes.
        return [Stop(tuple(label for label, engine in healthy.items() if engine.state in ("up", "draining")))]
    served = {
        desired.engines[label] for label, engine in healthy.items() if engine.has_served and engine.state != "failed"
    }
    # A first start holds the GPU for minutes, so a model is ready only once its conflicting models have had theirs.
    ready = (
        model
        for model in served
        if not any(other in observed.first_start_pending for other in desired.conflicts.get(model, ()))
    )
    announcements = [Announce(model) for model in sorted(ready) if model not in observed.announced]
    return [*_gateway_steps(observed.gateway), *_reaps(observed), *_transitions(desired, observed), *announcements]


def _gateway_steps(gateway: ObservedGateway) -> Iterator[ReapGateway | StartGateway]:
    if gateway.failure:
        yield ReapGateway(gateway.failure, BACKOFF_SECONDS[min(gateway.crashes, len(BACKOFF_SECONDS) - 1)])
    elif not gateway.running and not gateway.backing_off:
        yield StartGateway()


def _reaps(observed: ObservedState) -> Iterator[Reap]:
    left = {label for label, engine in observed.engines.items() if engine.state != "failed"}
    for label, engine in observed.engines.items():
        if not engine.failure:
            continue
        if engine.has_served and engine.crashes < len(BACKOFF_SECONDS):
            yield Reap(label, BACKOFF_SECONDS[engine.crashes])
        else:
            left.remove(label)
            yield Reap(label, None, last=not left)


def _transitions(desired: DesiredState, observed: ObservedState) -> Iterator[Transition]:
    changing_memory = {label for label, engine in observed.engines.items() if engine.state in _CHANGING_GPU_MEMORY}
    on_gpu = {desired.engines[label] for label, engine in observed.engines.items() if engine.state not in _OFF_GPU}
    for label, engine in observed.engines.items():
        model = desired.engines[label]
        if engine.failure:
            continue
        if engine.state == "up" and model not in desired.awake:
            yield Transition(label, "drain")
        if changing_memory.intersection(desired.neighbours.get(label, ())):
            continue
        may_run = model in desired.awake and on_gpu.isdisjoint(desired.conflicts.get(model, ()))
        if engine.state == "draining" and engine.drained:
            yield Transition(label, "sleep")
        elif engine.state == "asleep" and may_run:
            yield Transition(label, "wake")
        elif engine.state == "off" and may_run and not engine.backing_off:
            yield Transition(label, "start")
        else:
            continue
        changing_memory.add(label)
