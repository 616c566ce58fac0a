"""Tells a fault in the deployment from a gap in the stand-ins.

An error counts as a fault only if the engine raised it on purpose, or if shapes do not agree. All else is unknown.
"""

import dis
import re
import traceback
from collections.abc import Iterator
from types import FrameType, TracebackType

import torch
from torch import nn

from serving.in_engine.dry_load.audit import Audit, Slot, spell
from serving.in_engine.dry_load.layers import describe, source_files
from serving.in_engine.stand_ins.meta import StandInGapError
from serving.in_engine.stand_ins.meta.kernels import KernelRefusalError
from serving.in_engine.stand_ins.meta.tensors import ShapeMismatchError, watch
from serving.messages.dry_load import Kind, Problem

_ENGINE = ("vllm", "vllm_omni", "flashinfer", "compressed_tensors", "transformers", "huggingface_hub", "pydantic")
_ABOUT_THE_HOST = re.compile(
    r"\bmeta\b|\bdriver\b|\bnvcc\b|\bnvml|CUDA_HOME|CUDA error|No CUDA|is_cuda|\.device\b|CUDA tensor|data_ptr|offline"
    r"|Invalid repository ID|failed to be inspected|is not installed|please install|\bray\b|tokenizer|processor",
    re.IGNORECASE,
)
_SHAPES_DISAGREE = re.compile(
    r"exceeds dimension size|is invalid for input of size|must match|out of (range|bounds)|broadcast|split_with_sizes"
    r"|cannot be (viewed|multiplied)|number of dims|expects a tensor with"
)
# The first that matches an error's text names its kind.
_KINDS: dict[Kind, str] = {
    "unused-tensor": r"no module or parameter named|Attempted to load nested weight",
    "not-loaded": r"were not initialized from checkpoint|never loaded",
    "memory": r"Free memory on device|available Mamba cache",
    "width": r"divisib|multiple of|padding|%.*== 0|\balign",
    "backend": r"backend|kernel|capability",
    "context": r"max_model_len \(\d+\) is greater",
}
_LINES_FROM_GUESS = 12
_LONGEST_MESSAGE = 700


def explain(error: BaseException, audit: Audit | None = None) -> Problem:
    traceback.print_exception(error)
    steps = list(_steps(error.__traceback__))
    own = [step for step in steps if _package(step.tb_frame).startswith("vllm") and not _only_relays(step)]
    last = traceback.extract_tb((own or steps)[-1], limit=1)[0]
    said = " ".join(re.sub(r"\[type=\w+, input_value=.*|For further information visit \S+", "", str(error)).split())
    said = said[:_LONGEST_MESSAGE] or f"`{last.line}` failed"
    problem = Problem(kind="not-simulated", severity="unknown", message=f"{type(error).__name__}: {said}")
    problem.raised_at = f"{last.filename.rpartition('-packages/')[2]}:{last.lineno}"
    if gap := next((link for link in _chain(error) if isinstance(link, StandInGapError)), None):
        problem.message = str(gap)
    elif kind := _kind_of_fault(error, steps[-1], said, audit):
        problem.kind, problem.severity, problem.message = kind, "fault", f"vLLM stops with: {said}"
        problem.files = [step.tb_frame.f_code.co_filename for step in reversed(own)]
        if audit:
            _locate(problem, [step.tb_frame for step in reversed(own)], audit)
    return problem


def _kind_of_fault(error: BaseException, last: TracebackType, said: str, audit: Audit | None) -> Kind | None:
    loading = audit.feed.current if audit else None
    if isinstance(error, KernelRefusalError):
        return "width"
    if isinstance(error, ShapeMismatchError):
        return "shape" if loading else "width"
    if any(isinstance(link, ImportError | OSError | MemoryError) for link in _chain(error)):
        return None
    # Paths and quoted names are the checkpoint's words, not the engine's.
    wording = re.sub(r"\S*/\S*|'[\w.]+'", "", f"{said} {traceback.extract_tb(last)[0].line}")
    if _ABOUT_THE_HOST.search(wording) or _follows_a_guess(last):
        return None
    if _package(last.tb_frame) in _ENGINE and (_is_raise(last) or type(error).__name__ == "ValidationError"):
        named = next((kind for kind, pattern in _KINDS.items() if re.search(pattern, said, re.IGNORECASE)), None)
        if loading:
            return named if named == "unused-tensor" else "shape"
        return named or ("backend" if audit else "config")
    if loading and isinstance(error, KeyError | AttributeError) and "load_weights" in last.tb_frame.f_code.co_name:
        # A loader that looks up a parameter by a name that the model does not have.
        missing = re.split(r"[._]", str(error.args[0] if isinstance(error, KeyError) else error.name))[-1]
        return "unused-tensor" if loading.name.endswith(missing) else None
    if audit and isinstance(error, RuntimeError | IndexError) and _SHAPES_DISAGREE.search(said):
        return "shape" if loading else "width"
    return None


def _locate(problem: Problem, frames: list[FrameType], audit: Audit) -> None:
    """Name the tensor and the layer, from the variables of the code that failed."""
    names = {module: name for name, module in audit.model.named_modules()}
    values = [frame.f_locals.get(key) for frame in frames for key in ("param", "layer", "module", "self")]
    slots = (audit.slot_of(value) for value in values if isinstance(value, torch.Tensor))
    slot: Slot | None = next(filter(None, slots), None)
    module = slot.module if slot else next((v for v in values if isinstance(v, nn.Module) and names.get(v)), None)
    if module in names:
        problem.layer = describe(names[module], module)
        problem.files += source_files(audit.model, names[module])
    if stored := audit.feed.current:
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


def _steps(step: TracebackType | None) -> Iterator[TracebackType]:
    while step:
        yield step
        step = step.tb_next


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__ or error.__context__


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__", "")).partition(".")[0]


def _only_relays(step: TracebackType) -> bool:
    return step.tb_frame.f_code.co_name == "__torch_function__"


def _is_raise(step: TracebackType) -> bool:
    return step.tb_frame.f_code.co_code[step.tb_lasti] == dis.opmap["RAISE_VARARGS"]


def _follows_a_guess(step: TracebackType) -> bool:
    frame, line = watch.last_guess or (None, 0)
    return frame == id(step.tb_frame) and 0 <= step.tb_lineno - line <= _LINES_FROM_GUESS
