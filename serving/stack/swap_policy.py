"""Decides which models are awake when some of them conflict over GPUs. It does no I/O."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

# A model must be idle this long before it is evicted early, so that sequential requests do not each cause a swap.
_MIN_IDLE_SECONDS = 0.2


@dataclass(frozen=True, kw_only=True)
class SwapPolicy:
    turn: float = 10
    """Seconds for which a busy model keeps its GPUs while another model has queued requests."""
    idle: float | None = None
    """Seconds without a request after which a model sleeps, even if no other model needs its GPUs."""


@dataclass(frozen=True, kw_only=True)
class ObservedModel:
    in_service_for: float | None = None
    """Seconds since the guard checked it after its latest start or wake. None until then."""
    first_start_pending: bool = False
    failed: bool = False
    queued: int = 0
    longest_wait: float = 0
    idle: float = 0


def next_awake(
    awake: Collection[str],
    models: Mapping[str, ObservedModel],
    conflicts: Mapping[str, Collection[str]],
    policy: SwapPolicy,
) -> set[str]:
    """Return the models that should be awake. First starts go first, then the model with the oldest queued request."""

    def idle_timed_out(name: str) -> bool:
        model = models[name]
        return policy.idle is not None and min(model.idle, model.in_service_for or 0) >= policy.idle

    def can_evict(name: str) -> bool:
        model = models[name]
        if model.in_service_for is None:
            return False
        return model.in_service_for >= policy.turn or model.idle >= _MIN_IDLE_SECONDS

    kept = {name for name in awake if not models[name].failed and not idle_timed_out(name)}
    # Every model is started once, in reverse order, so that the first model is left awake.
    first_start_pending = [name for name, model in reversed(list(models.items())) if model.first_start_pending]
    waiting = sorted((name for name, model in models.items() if model.queued), key=lambda n: -models[n].longest_wait)
    blocked: set[str] = set()
    for name in (*first_start_pending, *waiting):
        if name in kept or name in blocked or models[name].failed:
            continue
        to_evict = kept.intersection(conflicts.get(name, ()))
        if all(map(can_evict, to_evict)):
            kept = kept - to_evict | {name}
        # Later candidates may not take GPUs from a model that has waited longer.
        blocked.update(conflicts.get(name, ()))
    return kept
