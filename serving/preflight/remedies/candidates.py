"""Proposes and searches similar deployments that may load: other flags, parallel sizes, backends or lengths."""

import math
import re
from collections.abc import Callable, Iterator

from serving.errors import DoesNotFitError, UsageError
from serving.messages.dry_load import DryLoadResult, Problem, Stage
from serving.preflight.deployment import Deployment
from serving.preflight.diagnosis.advice import normalize_message
from serving.preflight.diagnosis.removed_options import replacement_for, was_removed

_MAX_LOADS = 10
# Trading one of these faults for another is not progress.
_LAYOUT_KINDS = ("backend", "kernel", "memory", "width")
_GPU_COUNTS = (1, 2, 4, 8)
_BACKEND_FLAGS = ("moe-backend", "linear-backend", "attention-backend", "kv-cache-dtype")
# KV cache capacity is an estimate, so suggestions leave 10% of it unused.
_CAPACITY_FRACTION = 0.9
_CONTEXT_STEP = 256

Propose = Callable[[Deployment, DryLoadResult], Iterator[Deployment]]


def first_fault(outcome: DryLoadResult) -> Problem | None:
    return next((problem for problem in outcome.problems if problem.severity == "fault"), None)


def find_working(
    deployment: Deployment,
    outcome: DryLoadResult,
    load: Callable[[Deployment], DryLoadResult],
    propose: Propose | None = None,
) -> Deployment | None:
    """Returns a candidate that passes, or None.

    The search is depth-first: a change that fixes one fault and exposes the next is extended before others are tried.
    """
    propose = propose or propose_candidates
    pending = [(candidate, first_fault(outcome)) for candidate in propose(deployment, outcome)]
    tried = [(deployment.plan.flags, deployment.edits)]
    while pending and len(tried) <= _MAX_LOADS:
        candidate, previous_fault = pending.pop(0)
        try:
            settings = (candidate.plan.flags, candidate.edits)
        except (DoesNotFitError, UsageError):
            continue
        if settings in tried:
            continue
        tried.append(settings)
        result = load(candidate)
        if all(problem.severity == "warning" for problem in result.problems):
            return candidate
        if previous_fault and (fault := first_fault(result)) and _is_progress(previous_fault, fault):
            pending[:0] = [(further, fault) for further in propose(candidate, result)]
    return None


def _is_progress(before: Problem, after: Problem) -> bool:
    if before.kind in _LAYOUT_KINDS and after.kind in _LAYOUT_KINDS:
        return False
    return (
        after.message != before.message
        if after.tensor
        else normalize_message(after.message) != normalize_message(before.message)
    )


def propose_candidates(deployment: Deployment, outcome: DryLoadResult) -> Iterator[Deployment]:
    """Yields changed deployments that may fix the first fault."""
    if fault := first_fault(outcome):
        yield from _with_other_flags(deployment, outcome, fault)
        yield from _with_another_layout(deployment, outcome, fault)


def _with_other_flags(deployment: Deployment, outcome: DryLoadResult, fault: Problem) -> Iterator[Deployment]:
    if fault.kind == "flag" and fault.subject:
        for problem in outcome.problems:
            if problem.kind == "flag" and (flag := problem.subject):
                deployment = deployment.with_flag_renamed(
                    flag, replacement_for(flag) if was_removed(flag) else problem.suggestion
                )
        yield deployment
    elif fault.kind == "adapter" and fault.subject:
        yield deployment.with_flags(fault.subject, *filter(None, [fault.suggestion]))
    elif fault.kind == "media" and fault.suggestion:
        tokens = math.ceil(int(fault.suggestion) / _CONTEXT_STEP) * _CONTEXT_STEP
        yield _with_setting(deployment, fault, "max-num-batched-tokens", str(tokens))
    elif fault.kind == "processor":
        yield deployment.with_flags("--language-model-only")
    elif fault.kind == "config" and "dtype" in fault.message:
        yield from (deployment.with_flags("--dtype", name) for name in ("bfloat16", "float16") if name in fault.message)


def _with_another_layout(deployment: Deployment, outcome: DryLoadResult, fault: Problem) -> Iterator[Deployment]:
    count = deployment.plan.gpu_count
    stage = _stage_of(outcome, fault)
    resizable = deployment.plan.engine == "text" and count > 0
    has_experts = bool(stage.backends.get("experts")) or not stage.backends.get("attention")
    if fault.kind == "context":
        yield from _shorter_context(deployment, outcome, fault)
    if blocks := re.search(r"lower max_num_seqs to at most (\d+)", fault.message):
        yield _with_setting(deployment, fault, "max-num-seqs", str(max(1, int(int(blocks[1]) * _CAPACITY_FRACTION))))
    if fault.kind in ("context", "memory") and resizable:
        for larger in (size for size in _GPU_COUNTS if size > count):
            if stage.budget and (stage.weights or 0) * count / larger < stage.budget:
                yield deployment.with_flags(gpu_count=larger)
    if fault.kind in ("backend", "kernel", "width"):
        chosen = [name for name in _BACKEND_FLAGS if deployment.plan.option(name) not in (None, "auto")]
        yield from (deployment.with_flags(f"--{name}", "auto") for name in chosen)
    if fault.kind == "kernel" and "on each GPU" in fault.message and resizable:
        yield deployment.with_flags(gpu_count=2 * count)
    # A scale tensor that does not shard at the same boundaries as its weight shows up as a shape fault.
    shards_unevenly = fault.kind == "width" or (
        fault.kind == "shape" and fault.raised_at and "scale" in (fault.tensor or "")
    )
    if shards_unevenly and resizable and count > 1:
        if has_experts and not deployment.is_enabled("enable-expert-parallel") and "head" not in fault.message:
            yield deployment.with_flags("--enable-expert-parallel")
        others = sorted(
            (size for size in _GPU_COUNTS if size != count), key=lambda size: (size > count, abs(size - count))
        )
        yield from (deployment.with_flags(gpu_count=size) for size in others[:3])
    if fault.kind in ("backend", "width") and has_experts:
        yield from (_with_setting(deployment, fault, "moe-backend", name) for name in ("marlin", "triton"))


def _shorter_context(deployment: Deployment, outcome: DryLoadResult, fault: Problem) -> Iterator[Deployment]:
    if limit := re.search(r"derived max_model_len \(\w+=(\d+)", fault.message):
        yield _with_setting(deployment, fault, "max-model-len", limit[1])
    elif steps := int((_stage_of(outcome, fault).longest_context or 0) * _CAPACITY_FRACTION / _CONTEXT_STEP):
        yield _with_setting(deployment, fault, "max-model-len", str(steps * _CONTEXT_STEP))


def _with_setting(deployment: Deployment, fault: Problem, name: str, value: str) -> Deployment:
    if fault.stage is None:
        return deployment.with_flags(f"--{name}", value)
    return deployment.with_flags(f"--stage-overrides.{fault.stage}.{name.replace('-', '_')}", value)


def _stage_of(outcome: DryLoadResult, problem: Problem) -> Stage:
    return next((stage for stage in outcome.stages if stage.number == problem.stage), Stage())
