"""Decides whether a real start would raise the same error, from how it arose and never from its message."""

import dis
from collections.abc import Iterator
from types import FrameType, TracebackType
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from serving.in_engine.dry_load.errors.error_dataflow import Dependencies, dependencies_of
from serving.in_engine.fake_gpu.meta import simulated_values
from serving.in_engine.fake_gpu.meta.contents import storage_state
from serving.in_engine.fake_gpu.meta.driver import NoOpCudaObject
from serving.in_engine.fake_gpu.meta.tensors import observer
from serving.in_engine.fork_pool import run_in_forks

_ENGINE_PACKAGES = ("vllm", "vllm_omni", "compressed_tensors", "transformers", "huggingface_hub", "pydantic")
# These also inspect the host's compiler and files, so only their checks on sizes count as evidence.
_KERNEL_LIBRARIES = ("flashinfer", "humming")
_SIZE_TYPES = (int, tuple, list, torch.dtype, torch.Tensor)
_MAX_LINES_FROM_GUESS = 12
_REPLAY_SECONDS = 5
_MAX_ZEROED_ELEMENTS = 1 << 16


def traceback_entries(error: BaseException) -> Iterator[TracebackType]:
    step = error.__traceback__
    while step:
        yield step
        step = step.tb_next


def exception_chain(error: BaseException | None) -> Iterator[BaseException]:
    """Yields the error and its causes, including validator errors that pydantic stores in its details."""
    while error:
        yield error
        for detail in error.errors() if _is_validation(error) else ():  # type: ignore[attr-defined]
            if isinstance(inner := detail.get("ctx", {}).get("error"), BaseException):
                yield from exception_chain(inner)
        error = error.__cause__ or error.__context__


def package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__", "")).partition(".")[0]


def caused_by_simulation(error: BaseException) -> bool:
    """Whether the error comes from something missing on this host, or depends on a simulated value."""
    causes = list(exception_chain(error))
    if simulated_values.unsupported or any(isinstance(cause, ImportError | OSError | MemoryError) for cause in causes):
        return True
    return any(
        _depends_on_simulated_value(steps)
        for cause in causes
        if (steps := list(traceback_entries(cause))) and _is_raise(steps[-1])
    )


def is_deliberate(error: BaseException) -> bool:
    """Whether the engine's own code raised the error on purpose."""
    *_, last = traceback_entries(error)
    if package(last.tb_frame) in _KERNEL_LIBRARIES and _is_raise(last):
        dependencies = dependencies_of(last.tb_frame, last.tb_lineno)
        values = dependencies.values if dependencies else []
        return bool(values) and all(isinstance(value, _SIZE_TYPES) for value in values)
    return package(last.tb_frame) in _ENGINE_PACKAGES and (_is_raise(last) or _is_validation(error))


def failed_call(error: BaseException) -> tuple[Any, Any, Any] | None:
    """Returns the failing torch function and its arguments, or None if an argument has a simulated shape."""
    own_frames = (step.tb_frame for step in traceback_entries(error) if package(step.tb_frame) == "serving")
    if not (frame := next((frame for frame in own_frames if frame.f_code.co_name == "__torch_function__"), None)):
        return None
    function, args, kwargs = (frame.f_locals[name] for name in ("function", "args", "kwargs"))
    return None if any(map(_has_simulated_shape, tree_leaves((args, kwargs)))) else (function, args, kwargs)


def fails_with_real_tensors(error: BaseException) -> bool:
    """Whether the failed torch call also fails on the CPU, with real tensors of the same shapes."""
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

    # A failing call touches no memory, but one that succeeds could touch gigabytes, so run it in a fork.
    is_builtin = not isinstance(function, torch._ops.OpOverloadPacket | torch._ops.OpOverload)
    return is_builtin and run_in_forks([repeat], 1, _REPLAY_SECONDS) == [True]


def _real(tensor: torch.Tensor) -> torch.Tensor:
    real = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="cpu")
    return real.zero_() if real.numel() < _MAX_ZEROED_ELEMENTS else real


def _depends_on_simulated_value(steps: list[TracebackType]) -> bool:
    if package(steps[-1].tb_frame) == "torch":
        return False  # `fails_with_real_tensors` decides these
    frame, line = observer.last_guess or (None, 0)
    if frame == id(steps[-1].tb_frame) and 0 <= steps[-1].tb_lineno - line <= _MAX_LINES_FROM_GUESS:
        return True
    passed_in = None
    for step in reversed(steps):
        dependencies = dependencies_of(step.tb_frame, step.tb_lineno, passed_in)
        if dependencies is None or _reads_simulated_value(step, dependencies, is_call=step is not steps[-1]):
            return True
        # A helper that receives a condition's result raises for its caller's reasons, so follow the argument.
        if not (passed_in := dependencies.passed_in):
            return False
    return False


def _reads_simulated_value(step: TracebackType, dependencies: Dependencies, *, is_call: bool) -> bool:
    if any(simulated_values.affected(step.tb_frame.f_code, line) for line in dependencies.lines):
        return True
    return not is_call and any(
        isinstance(value, torch.device | NoOpCudaObject)
        or _has_simulated_shape(value)
        or (type(value) is str and value == "meta")
        for value in dependencies.values
    )


def _has_simulated_shape(value: object) -> bool:
    return isinstance(value, torch.Tensor) and storage_state(value).simulated_shape


def _is_validation(error: BaseException) -> bool:
    return type(error).__name__ == "ValidationError" and hasattr(error, "errors")


def _is_raise(step: TracebackType) -> bool:
    return step.tb_frame.f_code.co_code[step.tb_lasti] == dis.opmap["RAISE_VARARGS"]
