"""Which models should be awake, where some cannot be at the same time. Pure."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

# A client that sends one request after another keeps its turn between them.
_LINGER_SECONDS = 0.2


@dataclass(frozen=True, kw_only=True)
class SwapPolicy:
    turn: float = 10
    """Seconds for which a busy model keeps its cards while another waits."""
    idle: float | None = None
    """Seconds without a request after which a model sleeps, though no other waits."""


@dataclass(frozen=True, kw_only=True)
class ObservedModel:
    in_service_for: float | None = None
    """Seconds since its answers were checked in this turn. None until then."""
    untried: bool = False
    failed: bool = False
    queued: int = 0
    longest_wait: float = 0
    idle: float = 0


def next_awake(
    awake: Collection[str],
    models: Mapping[str, ObservedModel],
    rivals: Mapping[str, Collection[str]],
    rules: SwapPolicy,
) -> set[str]:
    def is_unused(name: str) -> bool:
        model = models[name]
        return rules.idle is not None and min(model.idle, model.in_service_for or 0) >= rules.idle

    def yields(name: str) -> bool:
        model = models[name]
        if model.in_service_for is None:
            return False
        return model.in_service_for >= rules.turn or model.idle >= _LINGER_SECONDS

    kept = {name for name in awake if not models[name].failed and not is_unused(name)}
    # Each is started once, the first one last, so that it is the one left awake.
    untried = [name for name, model in reversed(list(models.items())) if model.untried]
    waiting = sorted((name for name, model in models.items() if model.queued), key=lambda n: -models[n].longest_wait)
    spoken_for: set[str] = set()
    for name in (*untried, *waiting):
        if name in kept or name in spoken_for or models[name].failed:
            continue
        in_the_way = kept.intersection(rivals.get(name, ()))
        if all(map(yields, in_the_way)):
            kept = kept - in_the_way | {name}
        # Whoever has waited longer is not overtaken.
        spoken_for.update(rivals.get(name, ()))
    return kept
