"""Whether a real start would have met an error too. That is judged by how it arose, and never by its wording."""

import dis
from collections.abc import Iterator
from types import FrameType, TracebackType
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from serving.in_engine.dry_load.errors.error_dataflow import Grounds, grounds_of
from serving.in_engine.fake_gpu.meta import simulated_values
from serving.in_engine.fake_gpu.meta.contents import contents_of
from serving.in_engine.fake_gpu.meta.driver import Inert
from serving.in_engine.fake_gpu.meta.tensors import watch
from serving.in_engine.fork_pool import run_in_forks

_ENGINE = ("vllm", "vllm_omni", "compressed_tensors", "transformers", "huggingface_hub", "pydantic")
# These also look at the host's compiler and files, so only their rules about sizes count.
_KERNEL_LIBRARIES = ("flashinfer", "humming")
_SIZES = (int, tuple, list, torch.dtype, torch.Tensor)
_LINES_FROM_GUESS = 12
_REPLAY_SECONDS = 5
_SMALL = 1 << 16


def steps_of(error: BaseException) -> Iterator[TracebackType]:
    step = error.__traceback__
    while step:
        yield step
        step = step.tb_next


def chain(error: BaseException | None) -> Iterator[BaseException]:
    """The error and all that led to it. pydantic keeps what a validator raised among its details."""
    while error:
        yield error
        for detail in error.errors() if _is_validation(error) else ():  # type: ignore[attr-defined]
            if isinstance(inner := detail.get("ctx", {}).get("error"), BaseException):
                yield from chain(inner)
        error = error.__cause__ or error.__context__


def package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__", "")).partition(".")[0]


def owed_to_the_stand_ins(error: BaseException) -> bool:
    """True if something was lacking on this host, or a made-up answer had a part in the decision to stop."""
    links = list(chain(error))
    if simulated_values.gaps or any(isinstance(link, ImportError | OSError | MemoryError) for link in links):
        return True
    return any(_rests_on_made_up(steps) for link in links if (steps := list(steps_of(link))) and _is_raise(steps[-1]))


def is_a_refusal(error: BaseException) -> bool:
    """The engine's own code decided to stop."""
    *_, last = steps_of(error)
    if package(last.tb_frame) in _KERNEL_LIBRARIES and _is_raise(last):
        grounds = grounds_of(last.tb_frame, last.tb_lineno)
        return bool(grounds and grounds.values) and all(isinstance(v, _SIZES) for v in grounds.values)  # type: ignore[union-attr]
    return package(last.tb_frame) in _ENGINE and (_is_raise(last) or _is_validation(error))


def failed_call(error: BaseException) -> tuple[Any, Any, Any] | None:
    """The torch function that the engine was in, with its arguments. None if a stand-in made up one of their shapes."""
    relays = (step.tb_frame for step in steps_of(error) if package(step.tb_frame) == "serving")
    if not (frame := next((frame for frame in relays if frame.f_code.co_name == "__torch_function__"), None)):
        return None
    function, args, kwargs = (frame.f_locals[name] for name in ("function", "args", "kwargs"))
    return None if any(map(_has_made_up_shape, tree_leaves((args, kwargs)))) else (function, args, kwargs)


def real_tensors_fail_alike(error: BaseException) -> bool:
    """Repeats torch's failed call on the CPU, with real tensors of the same shapes."""
    if type(error) not in (RuntimeError, IndexError, ValueError) or not (call := failed_call(error)):
        return False
    function, *arguments = call

    def repeat() -> bool:
        with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
            args, kwargs = tree_map_only(torch.Tensor, _real, arguments)
            try:
                function(*args, **kwargs)
            except (RuntimeError, IndexError, ValueError) as again:
                return not isinstance(again, NotImplementedError) and "device" not in kwargs
        return False

    # A call that fails touches no memory, and one that does not could touch gigabytes.
    is_torchs_own = not isinstance(function, torch._ops.OpOverloadPacket | torch._ops.OpOverload)
    return is_torchs_own and run_in_forks([repeat], 1, _REPLAY_SECONDS) == [True]


def _real(tensor: torch.Tensor) -> torch.Tensor:
    real = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="cpu")
    return real.zero_() if real.numel() < _SMALL else real


def _rests_on_made_up(steps: list[TracebackType]) -> bool:
    if package(steps[-1].tb_frame) == "torch":
        return False  # `real_tensors_fail_alike` is the judge of these
    frame, line = watch.last_guess or (None, 0)
    if frame == id(steps[-1].tb_frame) and 0 <= steps[-1].tb_lineno - line <= _LINES_FROM_GUESS:
        return True
    handed = None
    for step in reversed(steps):
        grounds = grounds_of(step.tb_frame, step.tb_lineno, handed)
        if grounds is None or _is_made_up(step, grounds, is_call=step is not steps[-1]):
            return True
        # A helper that is handed the outcome of a test stops for its caller's reasons.
        if not (handed := grounds.handed):
            return False
    return False


def _is_made_up(step: TracebackType, grounds: Grounds, *, is_call: bool) -> bool:
    if any(simulated_values.affected(step.tb_frame.f_code, line) for line in grounds.lines):
        return True
    return not is_call and any(
        isinstance(value, torch.device | Inert) or _has_made_up_shape(value) or (type(value) is str and value == "meta")
        for value in grounds.values
    )


def _has_made_up_shape(value: object) -> bool:
    return isinstance(value, torch.Tensor) and contents_of(value).made_up_shape


def _is_validation(error: BaseException) -> bool:
    return type(error).__name__ == "ValidationError" and hasattr(error, "errors")


def _is_raise(step: TracebackType) -> bool:
    return step.tb_frame.f_code.co_code[step.tb_lasti] == dis.opmap["RAISE_VARARGS"]
