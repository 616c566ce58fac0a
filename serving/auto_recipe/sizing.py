"""Chooses a checkpoint's GPU count and context length from the results of `check`."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from serving.catalog.gpus import Gpu
from serving.catalog.layouts import DEFAULT_GPU_MEMORY_UTILIZATION
from serving.engine.host_memory import available_memory
from serving.errors import DoesNotFitError, EngineError
from serving.preflight.checkpoints.headers import Tensor
from serving.preflight.report import Finding, Report

# More GPUs are used only if the context would otherwise be shorter than this.
_MIN_USEFUL_CONTEXT = 32768
_CONTEXT_STEP = 1024
# The check's estimate of the KV cache size is within 10% of a real start's.
_KV_SAFETY_FACTOR = 0.9
_MAX_CPU_PARAMETERS = 4e9
_CPU_ENGINE_BYTES = 2 * 2**30

Document = dict[str, Any]


def in_one_line(finding: Finding) -> str:
    return " ".join(f"{finding.message} {finding.remedy}".split())


def gpu_counts_that_fit(checkpoint: str, weights_gb: float, gpu: Gpu, counts: Sequence[int]) -> list[int]:
    assert gpu.card
    gpu_gb = gpu.card.memory_mib * 2**20 / 1e9
    if fitting := [count for count in counts if weights_gb < count * gpu_gb * DEFAULT_GPU_MEMORY_UTILIZATION]:
        return fitting
    raise DoesNotFitError(
        f"{checkpoint} has {weights_gb:g} GB of weights, more than {max(counts)} x {gpu.name} of {gpu_gb:.0f} GB can "
        "hold. Choose a smaller or a quantized checkpoint, or more GPUs."
    )


def check_cpu_can_run(checkpoint: str, tensors: Iterable[Tensor], *, quantized: bool, requested: bool) -> None:
    parameters = sum(math.prod(tensor.shape) for tensor in tensors)
    needed, free = 4 * parameters + _CPU_ENGINE_BYTES, available_memory()
    if quantized:
        problem = "is quantized, which needs a GPU"
    elif needed > free:
        problem = f"needs {needed / 2**30:.0f} GiB on the CPU, in float32, and {free / 2**30:.0f} GiB are free"
    elif parameters > _MAX_CPU_PARAMETERS and not requested:
        problem = f"has {parameters / 1e9:.0f} billion parameters, which is too slow on the CPU without --gpu cpu"
    else:
        return
    raise DoesNotFitError(f"{checkpoint} {problem}{'' if requested else '. This host has no supported GPU'}.")


def fit_to_gpus(
    documents: Iterable[Document], check: Callable[[Document], Report], warn: Callable[[str], None]
) -> Document:
    """Return the first layout that fits a useful context, or else the last that loads, with max-model-len set."""
    best, report = None, None
    for document in documents:
        longest = document["options"].get("max-model-len", math.inf)
        is_omni = document.get("engine") == "omni"
        report = check(document if is_omni else _with_context(document, "auto"))
        if report.verdict == "unknown":
            warn(f"The check could not tell whether it loads: {in_one_line(report.findings[0])}")
            return best or (document if is_omni else _with_context(document, "auto"))
        if report.verdict == "fail":
            if not any(finding.kind in ("memory", "context") for finding in report.findings):
                break
            continue
        stage = report.stages[0]
        if is_omni or not stage.max_model_len or not stage.kv_tokens:
            return document
        kv_limit = max(int(stage.kv_tokens * _KV_SAFETY_FACTOR) // _CONTEXT_STEP, 1) * _CONTEXT_STEP
        wanted = min(stage.max_model_len, longest)
        best = _with_context(document, min(wanted, kv_limit))
        if kv_limit >= min(wanted, _MIN_USEFUL_CONTEXT):
            break
    if best:
        return best
    assert report
    fault = next(finding for finding in report.findings if finding.severity == "fault")
    raise EngineError(f"{report.checkpoint} would not load on {report.gpu_count} x {report.gpu}: {in_one_line(fault)}")


def _with_context(document: Document, length: int | str) -> Document:
    return document | {"options": document["options"] | {"max-model-len": length}}
