"""Turns the exception that stopped a dry load into a Problem: a fault if there is evidence, otherwise unknown."""

import re
import traceback
from types import FrameType, TracebackType

import torch
from huggingface_hub.errors import LocalEntryNotFoundError, OfflineModeIsEnabled
from torch import nn
from transformers import PreTrainedConfig

from serving.in_engine.dry_load.errors import error_attribution, loader_errors
from serving.in_engine.dry_load.layers import describe, source_files
from serving.in_engine.dry_load.weights.audit import LoadAudit, ParameterInfo, format_tensor
from serving.in_engine.fake_gpu.meta import simulated_values
from serving.in_engine.fake_gpu.meta.contents import CheckpointTensor
from serving.in_engine.fake_gpu.meta.kernels import KernelArgumentError
from serving.in_engine.fake_gpu.meta.tensors import ShapeMismatchError
from serving.messages.dry_load import Kind, Problem

# The first pattern that matches the error message gives its kind.
_KINDS: dict[Kind, str] = {
    "unused-tensor": r"no module or parameter named|Attempted to load nested weight",
    "not-loaded": r"were not initialized from checkpoint|never loaded",
    "memory": r"Free memory on device|available Mamba cache",
    "width": r"divisib|multiple of|padding|%.*== 0|\balign",
    "backend": r"backend|kernel|capability",
    "context": r"max_model_len \(\d+\) is greater",
}
# Modules that read the checkpoint's own files and touch no fake. vLLM runs them while it builds its config.
_FILE_READERS: dict[str, Kind] = {
    "vllm.tokenizers.registry": "tokenizer",
    "vllm.config.reasoning": "tokenizer",
    "vllm.transformers_utils.processor": "processor",
}
_HOST_ERRORS = (ImportError, MemoryError, LocalEntryNotFoundError, OfflineModeIsEnabled)
_NOISE = r"\[type=\w+, input_value=.*|For further information visit \S+|(?s:The available parameters belonging .*)"
_MAX_MESSAGE_CHARS = 700


def explain(error: BaseException, audit: LoadAudit | None = None, *, kind: Kind | None = None) -> Problem:
    """Classifies an exception. `kind` overrides the kind of a fault, for callers that know it."""
    modules = (step.tb_frame.f_globals.get("__name__") for step in error_attribution.traceback_entries(error))
    if not audit and (reading := next((_FILE_READERS[name] for name in modules if name in _FILE_READERS), None)):
        return explain_files(error, reading)
    problem, error_text, vllm_frames = _unknown(error)
    loading = loader_errors.failed_tensor(error, audit) if audit else None
    if found := _kind_of_fault(error, error_text, audit, loading):
        problem.kind, problem.severity, problem.message = kind or found, "fault", f"vLLM fails with: {error_text}"
        problem.files = [frame.f_code.co_filename for frame in vllm_frames]
        if audit:
            _locate(problem, vllm_frames, audit, loader_errors.owner_of_missing(error, audit), loading)
    return problem


def explain_files(error: BaseException, kind: Kind) -> Problem:
    """Classifies an error from reading tokenizer or processor files. That code runs as it does in a real start."""
    problem, error_text, _ = _unknown(error)
    if not simulated_values.unsupported and not any(
        isinstance(link, _HOST_ERRORS) for link in error_attribution.exception_chain(error)
    ):
        problem.kind, problem.severity, problem.message = kind, "fault", f"vLLM cannot use the {kind}: {error_text}"
    return problem


def _unknown(error: BaseException) -> tuple[Problem, str, list[FrameType]]:
    """Returns an unknown Problem, the cleaned error message, and vLLM's frames from the innermost out."""
    traceback.print_exception(error)
    steps = list(error_attribution.traceback_entries(error))
    vllm_steps = [
        step
        for step in steps
        if error_attribution.package(step.tb_frame).startswith("vllm") and not _is_torch_function_hook(step)
    ]
    last = traceback.extract_tb((vllm_steps or steps)[-1], limit=1)[0]
    error_text = " ".join(re.sub(_NOISE, "", str(error)).split())[:_MAX_MESSAGE_CHARS] or f"`{last.line}` failed"
    message = (
        simulated_values.unsupported[-1] if simulated_values.unsupported else f"{type(error).__name__}: {error_text}"
    )
    problem = Problem(kind="not-simulated", severity="unknown", message=message)
    problem.raised_at = f"{last.filename.rpartition('-packages/')[2]}:{last.lineno}"
    return problem, error_text, [step.tb_frame for step in reversed(vllm_steps)]


def _kind_of_fault(
    error: BaseException, error_text: str, audit: LoadAudit | None, loading: CheckpointTensor | None
) -> Kind | None:
    if isinstance(error, KernelArgumentError):
        return "width"
    if isinstance(error, ShapeMismatchError):
        return ("shape" if loading else "width") if error_attribution.failed_call(error) else None
    if isinstance(error, AttributeError) and isinstance(error.obj, PreTrainedConfig):
        return "config"
    if error_attribution.caused_by_simulation(error):
        return None
    if error_attribution.is_deliberate(error):
        if loading:
            return "unused-tensor" if loader_errors.rejects_tensor_name(error_text) else "shape"
        named = next((kind for kind, pattern in _KINDS.items() if re.search(pattern, error_text, re.IGNORECASE)), None)
        return named or ("backend" if audit else "config")
    if audit and loading and loader_errors.lookup_failed(error, loading.name, audit):
        return "unused-tensor"
    return ("shape" if loading else "width") if error_attribution.fails_with_real_tensors(error) else None


def _locate(
    problem: Problem,
    frames: list[FrameType],
    audit: LoadAudit,
    owner: nn.Module | None,
    stored: CheckpointTensor | None,
) -> None:
    """Adds the tensor and layer to the problem, from the local variables of the failing frames."""
    names = {module: name for name, module in audit.model.named_modules()}
    values = [frame.f_locals.get(key) for frame in frames for key in ("param", "layer", "module", "self")]
    infos = (audit.parameter_info_of(value) for value in values if isinstance(value, torch.Tensor))
    info: ParameterInfo | None = next(filter(None, infos), None)
    named = (value for value in values if isinstance(value, nn.Module) and names.get(value))
    module = owner if owner is not None else info.module if info else next(named, None)
    if module in names:
        problem.layer = describe(names[module], module)
        problem.files += source_files(audit.model, names[module])
    if stored:
        problem.tensor = stored.name
        if problem.kind == "unused-tensor":
            problem.message = f"{stored.name} has no matching parameter in the model. {problem.message}"
        else:
            mismatch = (
                audit.mismatch(stored, info)
                if info
                else f"{stored.name} is {format_tensor(stored.dtype, stored.shape)}."
            )
            problem.message = f"{mismatch} {problem.message}"
    elif problem.layer:
        problem.message = f"In {problem.layer.name}, {problem.message}"


def _is_torch_function_hook(step: TracebackType) -> bool:
    return step.tb_frame.f_code.co_name == "__torch_function__"
