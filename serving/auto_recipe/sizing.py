"""How many GPUs a checkpoint needs and how long its context can be, by the word of `check`."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from serving.catalog.gpus import Gpu
from serving.catalog.layouts import USABLE_SHARE
from serving.engine.host_memory import available_memory
from serving.errors import DoesNotFitError, EngineError
from serving.preflight.checkpoints.headers import Tensor
from serving.preflight.report import Finding, Report

# More GPUs are taken for a context below this, and not for one above.
_USEFUL_CONTEXT = 32768
_CONTEXT_STEP = 1024
# The check's figure for the cache is within a tenth of a real start's.
_SURE_SHARE = 0.9
_MOST_PARAMETERS_ON_A_CPU = 4e9
_CPU_ENGINE_BYTES = 2 * 2**30

Document = dict[str, Any]


def in_one_line(finding: Finding) -> str:
    return " ".join(f"{finding.message} {finding.remedy}".split())


def counts_that_hold(checkpoint: str, weights_gb: float, gpu: Gpu, counts: Sequence[int]) -> list[int]:
    assert gpu.card
    card_gb = gpu.card.memory_mib * 2**20 / 1e9
    if holding := [count for count in counts if weights_gb < count * card_gb * USABLE_SHARE]:
        return holding
    raise DoesNotFitError(
        f"{checkpoint} has {weights_gb:g} GB of weights, more than {max(counts)} x {gpu.name} of {card_gb:.0f} GB can "
        "hold. Choose a smaller or a quantized checkpoint, or more GPUs."
    )


def check_cpu_can_run(checkpoint: str, tensors: Iterable[Tensor], *, quantized: bool, asked_for: bool) -> None:
    parameters = sum(math.prod(tensor.shape) for tensor in tensors)
    needed, free = 4 * parameters + _CPU_ENGINE_BYTES, available_memory()
    if quantized:
        problem = "is quantized, which needs a GPU"
    elif needed > free:
        problem = f"needs {needed / 2**30:.0f} GiB on the CPU, in float32, and {free / 2**30:.0f} GiB are free"
    elif parameters > _MOST_PARAMETERS_ON_A_CPU and not asked_for:
        problem = f"has {parameters / 1e9:.0f} billion parameters, which is too slow on the CPU without --gpu cpu"
    else:
        return
    raise DoesNotFitError(f"{checkpoint} {problem}{'' if asked_for else '. This host has no supported GPU'}.")


def fit_to_gpus(
    documents: Iterable[Document], check: Callable[[Document], Report], warn: Callable[[str], None]
) -> Document:
    """The first of these layouts that leaves a useful context, or else the last that loads, with its context."""
    best, report = None, None
    for document in documents:
        longest = document["options"].get("max-model-len", math.inf)
        staged = document.get("engine") == "omni"
        report = check(document if staged else _with_context(document, "auto"))
        if report.verdict == "unknown":
            warn(f"The check could not tell whether it loads: {in_one_line(report.findings[0])}")
            return best or (document if staged else _with_context(document, "auto"))
        if report.verdict == "fail":
            if not any(finding.kind in ("memory", "context") for finding in report.findings):
                break
            continue
        stage = report.stages[0]
        if staged or not stage.max_model_len or not stage.kv_tokens:
            return document
        room = max(int(stage.kv_tokens * _SURE_SHARE) // _CONTEXT_STEP, 1) * _CONTEXT_STEP
        wanted = min(stage.max_model_len, longest)
        best = _with_context(document, min(wanted, room))
        if room >= min(wanted, _USEFUL_CONTEXT):
            break
    if best:
        return best
    assert report
    fault = next(finding for finding in report.findings if finding.severity == "fault")
    raise EngineError(f"{report.checkpoint} would not load on {report.gpu_count} x {report.gpu}: {in_one_line(fault)}")


def _with_context(document: Document, length: int | str) -> Document:
    return document | {"options": document["options"] | {"max-model-len": length}}
