"""Redirects vLLM's GPU tensors to the CPU, so that they hold real values."""

import torch
from torch.overrides import TorchFunctionMode

CPU = torch.device("cpu")
# Only workspaces are larger, and their pages are never touched.
_MAX_WEIGHT_ELEMENTS = 1 << 25
_UNINITIALIZED = {"empty", "empty_like", "new_empty"}


def _is_gpu(device):
    return isinstance(device, str | torch.device) and str(device).startswith("cuda")


class OnCpu(TorchFunctionMode):
    """Memory that torch leaves uninitialized has all of its bits set, which is NaN in every floating-point type."""

    def __torch_function__(self, function, _types, args=(), kwargs=None):
        kwargs = kwargs or {}
        name = getattr(function, "__name__", "")
        if name == "__get__":
            return function.__self__ is torch._C.TensorBase.is_cuda or function(*args)
        if _is_gpu(kwargs.get("device")) or type(kwargs.get("device")) is int:
            kwargs["device"] = CPU
        if kwargs.get("pin_memory"):
            kwargs["pin_memory"] = False
        if name in ("cuda", "pin_memory"):
            return args[0]
        if name == "to":
            args = [CPU if _is_gpu(argument) else argument for argument in args]
        if name == "zeros" and (untouched := torch.empty(*args, **kwargs)).numel() > _MAX_WEIGHT_ELEMENTS:
            return untouched
        result = function(*args, **kwargs)
        if name in _UNINITIALIZED and result.numel() <= _MAX_WEIGHT_ELEMENTS and not result.is_meta:
            torch.empty(0, dtype=torch.uint8, device=CPU).set_(result.untyped_storage()).fill_(0xFF)
        return result
