"""Turns what stopped the dry load into a problem. It is a fault only with evidence, and otherwise unknown."""

import re
import traceback
from types import FrameType, TracebackType

import torch
from huggingface_hub.errors import LocalEntryNotFoundError, OfflineModeIsEnabled
from torch import nn
from transformers import PreTrainedConfig

from serving.in_engine.dry_load.errors import error_attribution, loader_errors
from serving.in_engine.dry_load.layers import describe, source_files
from serving.in_engine.dry_load.weights.audit import Audit, Slot, spell
from serving.in_engine.fake_gpu.meta import simulated_values
from serving.in_engine.fake_gpu.meta.contents import Stored
from serving.in_engine.fake_gpu.meta.kernels import KernelRefusalError
from serving.in_engine.fake_gpu.meta.tensors import ShapeMismatchError
from serving.messages.dry_load import Kind, Problem

# The first that matches an error's text names its kind.
_KINDS: dict[Kind, str] = {
    "unused-tensor": r"no module or parameter named|Attempted to load nested weight",
    "not-loaded": r"were not initialized from checkpoint|never loaded",
    "memory": r"Free memory on device|available Mamba cache",
    "width": r"divisib|multiple of|padding|%.*== 0|\balign",
    "backend": r"backend|kernel|capability",
    "context": r"max_model_len \(\d+\) is greater",
}
# Code that reads the checkpoint's own files, and meets no stand-in. vLLM runs it while it builds its configuration.
_READERS: dict[str, Kind] = {
    "vllm.tokenizers.registry": "tokenizer",
    "vllm.config.reasoning": "tokenizer",
    "vllm.transformers_utils.processor": "processor",
}
_NOT_OF_THE_FILES = (ImportError, MemoryError, LocalEntryNotFoundError, OfflineModeIsEnabled)
_NOISE = r"\[type=\w+, input_value=.*|For further information visit \S+|(?s:The available parameters belonging .*)"
_LONGEST_MESSAGE = 700


def explain(error: BaseException, audit: Audit | None = None, *, kind: Kind | None = None) -> Problem:
    """`kind` is what a fault would be about, if the caller knows."""
    modules = (step.tb_frame.f_globals.get("__name__") for step in error_attribution.steps_of(error))
    if not audit and (reading := next((_READERS[name] for name in modules if name in _READERS), None)):
        return explain_files(error, reading)
    problem, said, own = _unknown(error)
    loading = loader_errors.failed_tensor(error, audit) if audit else None
    if found := _kind_of_fault(error, said, audit, loading):
        problem.kind, problem.severity, problem.message = kind or found, "fault", f"vLLM stops with: {said}"
        problem.files = [frame.f_code.co_filename for frame in own]
        if audit:
            _locate(problem, own, audit, loader_errors.owner_of_missing(error, audit), loading)
    return problem


def explain_files(error: BaseException, kind: Kind) -> Problem:
    """For an error from reading the tokenizer's or the processor's files, which runs here as it would in a start."""
    problem, said, _ = _unknown(error)
    if not simulated_values.gaps and not any(
        isinstance(link, _NOT_OF_THE_FILES) for link in error_attribution.chain(error)
    ):
        problem.kind, problem.severity, problem.message = kind, "fault", f"vLLM cannot use the {kind}: {said}"
    return problem


def _unknown(error: BaseException) -> tuple[Problem, str, list[FrameType]]:
    """Also returns the error's words, and vLLM's frames from the innermost out."""
    traceback.print_exception(error)
    steps = list(error_attribution.steps_of(error))
    own = [
        step for step in steps if error_attribution.package(step.tb_frame).startswith("vllm") and not _only_relays(step)
    ]
    last = traceback.extract_tb((own or steps)[-1], limit=1)[0]
    said = " ".join(re.sub(_NOISE, "", str(error)).split())[:_LONGEST_MESSAGE] or f"`{last.line}` failed"
    message = simulated_values.gaps[-1] if simulated_values.gaps else f"{type(error).__name__}: {said}"
    problem = Problem(kind="not-simulated", severity="unknown", message=message)
    problem.raised_at = f"{last.filename.rpartition('-packages/')[2]}:{last.lineno}"
    return problem, said, [step.tb_frame for step in reversed(own)]


def _kind_of_fault(error: BaseException, said: str, audit: Audit | None, loading: Stored | None) -> Kind | None:
    if isinstance(error, KernelRefusalError):
        return "width"
    if isinstance(error, ShapeMismatchError):
        return ("shape" if loading else "width") if error_attribution.failed_call(error) else None
    if isinstance(error, AttributeError) and isinstance(error.obj, PreTrainedConfig):
        return "config"
    if error_attribution.owed_to_the_stand_ins(error):
        return None
    if error_attribution.is_a_refusal(error):
        if loading:
            return "unused-tensor" if loader_errors.refuses_the_name(said) else "shape"
        named = next((kind for kind, pattern in _KINDS.items() if re.search(pattern, said, re.IGNORECASE)), None)
        return named or ("backend" if audit else "config")
    if audit and loading and loader_errors.lookup_failed(error, loading.name, audit):
        return "unused-tensor"
    return ("shape" if loading else "width") if error_attribution.real_tensors_fail_alike(error) else None


def _locate(
    problem: Problem, frames: list[FrameType], audit: Audit, owner: nn.Module | None, stored: Stored | None
) -> None:
    """Name the tensor and the layer, from the variables of the code that failed."""
    names = {module: name for name, module in audit.model.named_modules()}
    values = [frame.f_locals.get(key) for frame in frames for key in ("param", "layer", "module", "self")]
    slots = (audit.slot_of(value) for value in values if isinstance(value, torch.Tensor))
    slot: Slot | None = next(filter(None, slots), None)
    named = (value for value in values if isinstance(value, nn.Module) and names.get(value))
    module = owner if owner is not None else slot.module if slot else next(named, None)
    if module in names:
        problem.layer = describe(names[module], module)
        problem.files += source_files(audit.model, names[module])
    if stored:
        problem.tensor = stored.name
        if problem.kind == "unused-tensor":
            problem.message = f"{stored.name} has no home in the model. {problem.message}"
        else:
            mismatch = (
                audit.mismatch(stored, slot) if slot else f"{stored.name} is {spell(stored.dtype, stored.shape)}."
            )
            problem.message = f"{mismatch} {problem.message}"
    elif problem.layer:
        problem.message = f"In {problem.layer.name}, {problem.message}"


def _only_relays(step: TracebackType) -> bool:
    return step.tb_frame.f_code.co_name == "__torch_function__"
