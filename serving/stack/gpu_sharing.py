"""Models that share cards: which of them take turns, and what their engines need for that."""

from collections.abc import Sequence
from dataclasses import replace

from serving.catalog.flags import parse_flags
from serving.catalog.plan import LaunchPlan
from serving.engine.checkpoints.downloads import weight_bytes
from serving.engine.host_memory import available_memory
from serving.errors import DoesNotFitError
from serving.stack.placement import Placement

_DEFAULT_SHARE, _WHOLE_CARD = 1.0, 0.95
# What stays on the card while an engine sleeps: its CUDA context and its graphs.
_SLEEPER_MIB = 3072
# The server and the core of an engine, and its spare.
_PROCESS_BYTES = 6 * 2**30


def find_conflicts(placements: Sequence[Placement], *, forced: bool) -> dict[str, set[str]]:
    """Models take turns on a card unless their shares of its memory fit side by side. `forced` includes the CPU."""
    rivals: dict[str, set[str]] = {}
    for users in _users_by_card(placements).values():
        if len(users) > 1 and (forced or sum(_share(each.plan) for each in users) > _WHOLE_CARD):
            for name in (names := {each.plan.name for each in users}):
                rivals.setdefault(name, set()).update(names - {name})
    on_cpu = {each.plan.name for each in placements if not each.plan.gpu.card}
    return rivals | {name: on_cpu - {name} for name in on_cpu if forced and len(on_cpu) > 1}


def can_sleep(plan: LaunchPlan) -> bool:
    return plan.gpu.card is not None and plan.engine == "text"


def with_sleep_mode(placement: Placement, rival_count: int) -> Placement:
    plan = placement.plan
    assert plan.gpu.card
    flags = ["--enable-sleep-mode"]
    if rival_count:
        # Always given, since vLLM's default can be the whole card.
        room = round(_WHOLE_CARD - rival_count * _SLEEPER_MIB / plan.gpu.card.memory_mib, 2)
        flags += ["--gpu-memory-utilization", str(min(room, _share(plan)))]
    return replace(placement, plan=replace(plan, flags=(*plan.flags, *flags)))


def check_host_memory(sleepers: Sequence[Placement], available: int | None = None) -> None:
    """Each keeps a copy of its weights in the host's memory, also once it is awake again."""
    available = available_memory() if available is None else available
    needs = {each.plan.name: len(each.replicas) * (_weights(each) + _PROCESS_BYTES) for each in sleepers}
    if sum(needs.values()) > available:
        each = ", ".join(f"{name} {need / 2**30:.0f} GiB" for name, need in needs.items())
        raise DoesNotFitError(
            f"Sleeping models are kept in the host's memory ({each}), and it has {available / 2**30:.0f} GiB free. "
            "Start fewer models, or give --no-sleep to stop and start them instead."
        )


def _users_by_card(placements: Sequence[Placement]) -> dict[int, list[Placement]]:
    users: dict[int, list[Placement]] = {}
    for placement in placements:
        for devices in placement.replicas:
            for device in devices:
                users.setdefault(device.index, []).append(placement)
    return users


def _share(plan: LaunchPlan) -> float:
    given = [
        flag.values[0] for flag in parse_flags(plan.flags) if flag.name == "gpu-memory-utilization" and flag.values
    ]
    try:
        return float(given[-1]) if given and plan.engine == "text" else _DEFAULT_SHARE
    except ValueError:
        return _DEFAULT_SHARE  # vLLM's parser will say what is wrong


def _weights(placement: Placement) -> float:
    recipe, plan = placement.recipe, placement.plan
    if recipe.weights_gb and plan.checkpoint == recipe.checkpoint:
        return recipe.weights_gb * 1e9
    return weight_bytes(plan.checkpoint, plan.revision) or 0
