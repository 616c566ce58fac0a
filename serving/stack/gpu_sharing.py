"""Finds the models that cannot be on their shared GPUs at the same time, and sets up sleep mode for them."""

from collections.abc import Sequence
from dataclasses import replace

from serving.catalog.plan import LaunchPlan
from serving.engine.checkpoints.downloads import weight_bytes
from serving.engine.host_memory import available_memory
from serving.errors import DoesNotFitError
from serving.stack.placement import Placement

_DEFAULT_UTILIZATION, _MAX_UTILIZATION = 1.0, 0.95
# GPU memory that a sleeping engine keeps: its CUDA context and CUDA graphs.
_SLEEPING_ENGINE_MIB = 3072
# Host memory of an engine's API server, its engine core and its spare.
_PROCESS_BYTES = 6 * 2**30


def find_conflicts(placements: Sequence[Placement], *, forced: bool) -> dict[str, set[str]]:
    """Map each model to those that must be off its GPUs while it is awake.

    Models on one GPU conflict unless their gpu-memory-utilization values fit together. With `forced` they always do,
    and so do models on the CPU.
    """
    conflicts: dict[str, set[str]] = {}
    for sharing in _placements_by_gpu(placements).values():
        if len(sharing) > 1 and (forced or sum(_utilization(each.plan) for each in sharing) > _MAX_UTILIZATION):
            for name in (names := {each.plan.name for each in sharing}):
                conflicts.setdefault(name, set()).update(names - {name})
    on_cpu = {each.plan.name for each in placements if not each.plan.gpu.card}
    return conflicts | {name: on_cpu - {name} for name in on_cpu if forced and len(on_cpu) > 1}


def can_sleep(plan: LaunchPlan) -> bool:
    return plan.gpu.card is not None and plan.engine == "text"


def with_sleep_mode(placement: Placement, other_sleepers: int) -> Placement:
    """Enable vLLM's sleep mode, leaving GPU memory for that many other engines while they sleep."""
    plan = placement.plan
    assert plan.gpu.card
    flags = ["--enable-sleep-mode"]
    if other_sleepers:
        # Always set, because vLLM's default can be all of the GPU's memory.
        limit = round(_MAX_UTILIZATION - other_sleepers * _SLEEPING_ENGINE_MIB / plan.gpu.card.memory_mib, 2)
        flags += ["--gpu-memory-utilization", str(min(limit, _utilization(plan)))]
    return replace(placement, plan=replace(plan, flags=(*plan.flags, *flags)))


def check_host_memory(sleepers: Sequence[Placement], available: int | None = None) -> None:
    """Raise DoesNotFitError unless host memory holds every sleeper's weights, which stay there after it wakes."""
    available = available_memory() if available is None else available
    needs = {each.plan.name: len(each.replicas) * (_weight_bytes(each) + _PROCESS_BYTES) for each in sleepers}
    if sum(needs.values()) > available:
        each = ", ".join(f"{name} {need / 2**30:.0f} GiB" for name, need in needs.items())
        raise DoesNotFitError(
            f"Sleeping models are kept in the host's memory ({each}), and it has {available / 2**30:.0f} GiB free. "
            "Start fewer models, or give --no-sleep to stop and start them instead."
        )


def _placements_by_gpu(placements: Sequence[Placement]) -> dict[int, list[Placement]]:
    sharing: dict[int, list[Placement]] = {}
    for placement in placements:
        for devices in placement.replicas:
            for device in devices:
                sharing.setdefault(device.index, []).append(placement)
    return sharing


def _utilization(plan: LaunchPlan) -> float:
    given = plan.option("gpu-memory-utilization")
    try:
        return float(given) if given and plan.engine == "text" else _DEFAULT_UTILIZATION
    except ValueError:
        return _DEFAULT_UTILIZATION  # vLLM's parser reports the error


def _weight_bytes(placement: Placement) -> float:
    recipe, plan = placement.recipe, placement.plan
    if recipe.weights_gb and plan.checkpoint == recipe.checkpoint:
        return recipe.weights_gb * 1e9
    return weight_bytes(plan.checkpoint, plan.revision) or 0
