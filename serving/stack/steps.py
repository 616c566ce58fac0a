"""What the supervisor should do next, from what is wanted and what is seen. Pure."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Literal

EngineState = Literal["off", "starting", "up", "draining", "falling asleep", "asleep", "waking", "failed"]

# The pause before each restart in a row. One more crash of an engine is a crash loop.
BACKOFF_SECONDS = (0, 2, 8, 30)
# After this long without a crash, the next one counts as the first.
BACKOFF_RESET_SECONDS = 600
_OFF_THE_CARD: tuple[EngineState, ...] = ("off", "asleep", "failed")
# vLLM measures a card's free memory in these, and fails if another engine changes it meanwhile.
_MOVING_MEMORY: tuple[EngineState, ...] = ("starting", "falling asleep", "waking")


@dataclass(frozen=True, kw_only=True)
class DesiredState:
    engines: Mapping[str, str]
    """Each engine's label, and its model."""
    awake: Collection[str]
    rivals: Mapping[str, Collection[str]] = field(default_factory=dict)
    """For each model, those that must be off its cards while it is awake."""
    neighbours: Mapping[str, Collection[str]] = field(default_factory=dict)
    """For each engine, the others that use one of its cards."""
    stop: bool = False


@dataclass(frozen=True)
class ObservedEngine:
    state: EngineState = "off"
    failure: str | None = None
    """How it has just died, or why it has to be ended."""
    has_served: bool = False
    crashes: int = 0
    """In a row."""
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
    untried: Collection[str] = ()
    """The models whose first start is not over."""
    announced: Collection[str] = ()


@dataclass(frozen=True)
class Transition:
    label: str
    action: Literal["start", "drain", "sleep", "wake"]


@dataclass(frozen=True)
class Reap:
    """End what remains of an engine. With no `pause` it stays down, and after the `last` there is nothing to watch."""

    label: str
    pause: float | None
    last: bool = False


@dataclass(frozen=True)
class Announce:
    model: str


@dataclass(frozen=True)
class ReapGateway:
    failure: str
    pause: float


@dataclass(frozen=True)
class StartGateway:
    pass


@dataclass(frozen=True)
class Stop:
    """Drain the gateway, and then let these engines finish."""

    labels: tuple[str, ...]


Step = Transition | Reap | Announce | ReapGateway | StartGateway | Stop


def next_steps(wanted: DesiredState, seen: ObservedState) -> list[Step]:
    sound = {label: engine for label, engine in seen.engines.items() if not engine.failure}
    if wanted.stop:
        # One that is still loading has nothing to finish, and may not heed a signal for minutes.
        return [Stop(tuple(label for label, engine in sound.items() if engine.state in ("up", "draining")))]
    served = {
        wanted.engines[label] for label, engine in sound.items() if engine.has_served and engine.state != "failed"
    }
    # A first start takes the card for minutes, so a model is not ready while a rival still has that before it.
    ready = (model for model in served if not any(rival in seen.untried for rival in wanted.rivals.get(model, ())))
    announcements = [Announce(model) for model in sorted(ready) if model not in seen.announced]
    return [*_gateway_steps(seen.gateway), *_reaps(seen), *_moves(wanted, seen), *announcements]


def _gateway_steps(gateway: ObservedGateway) -> Iterator[ReapGateway | StartGateway]:
    if gateway.failure:
        yield ReapGateway(gateway.failure, BACKOFF_SECONDS[min(gateway.crashes, len(BACKOFF_SECONDS) - 1)])
    elif not gateway.running and not gateway.backing_off:
        yield StartGateway()


def _reaps(seen: ObservedState) -> Iterator[Reap]:
    left = {label for label, engine in seen.engines.items() if engine.state != "failed"}
    for label, engine in seen.engines.items():
        if not engine.failure:
            continue
        if engine.has_served and engine.crashes < len(BACKOFF_SECONDS):
            yield Reap(label, BACKOFF_SECONDS[engine.crashes])
        else:
            left.remove(label)
            yield Reap(label, None, last=not left)


def _moves(wanted: DesiredState, seen: ObservedState) -> Iterator[Transition]:
    moving = {label for label, engine in seen.engines.items() if engine.state in _MOVING_MEMORY}
    on_a_card = {wanted.engines[label] for label, engine in seen.engines.items() if engine.state not in _OFF_THE_CARD}
    for label, engine in seen.engines.items():
        model = wanted.engines[label]
        if engine.failure:
            continue
        if engine.state == "up" and model not in wanted.awake:
            yield Transition(label, "drain")
        if moving.intersection(wanted.neighbours.get(label, ())):
            continue
        has_turn = model in wanted.awake and on_a_card.isdisjoint(wanted.rivals.get(model, ()))
        if engine.state == "draining" and engine.drained:
            yield Transition(label, "sleep")
        elif engine.state == "asleep" and has_turn:
            yield Transition(label, "wake")
        elif engine.state == "off" and has_turn and not engine.backing_off:
            yield Transition(label, "start")
        else:
            continue
        moving.add(label)
