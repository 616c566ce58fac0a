"""Identifies the checkpoint tensor that a weight loader failed on, and whether it had no matching parameter."""

import re

import torch
from torch import nn

from serving.in_engine.dry_load.errors import error_attribution
from serving.in_engine.dry_load.weights.audit import LoadAudit
from serving.in_engine.fake_gpu.meta.contents import CheckpointTensor, storage_state

_UNKNOWN_NAME = re.compile(
    r"no (module or )?parameter|nested weight|Expert id \d+ is out of range"
    r"|\b(unexpected|unknown|unmapped) [\w .-]*(weight|tensor|parameter)(:| ')",
    re.IGNORECASE,
)


def failed_tensor(error: BaseException, audit: LoadAudit) -> CheckpointTensor | None:
    """Returns the tensor that was being loaded. Some loaders defer tensors, so it may not be the latest one."""
    frames = [step.tb_frame for step in error_attribution.traceback_entries(error)]
    current = audit.header_loader.current
    if not any(frame.f_code.co_name == "load_weights" for frame in frames):
        return current
    values = (value for frame in reversed(frames) for value in frame.f_locals.values())
    contents = (storage_state(value) for value in values if isinstance(value, torch.Tensor) and value.is_meta)
    held = [each.source for each in contents if each.source and each.is_source]
    if current in held:
        return current
    # AutoWeightsLoader rejects a name before it takes the tensor. Models remap prefixes, so match the suffix.
    if rejected := re.search(r"no module or parameter named '([^']+)'", str(error)):
        end = ".".join(rejected[1].split(".")[-2:])
        candidates = [*filter(None, [current]), *audit.header_loader.yielded]
        held = [stored for stored in candidates if f".{end}." in f".{stored.name}."]
    return next((stored for stored in held if not stored.read_up_to), current)


def rejects_tensor_name(message: str) -> bool:
    """Whether a loader's deliberate error is about the tensor's name."""
    return bool(_UNKNOWN_NAME.search(message))


def lookup_failed(error: BaseException, tensor: str, audit: LoadAudit) -> bool:
    """Whether a loader looked up a parameter, module or layer by part of the tensor's name, and found none."""
    frames = [step.tb_frame for step in error_attribution.traceback_entries(error)]
    # A fused layer that lacks the parameter passes itself to its own weight loader instead.
    if isinstance(error, AttributeError) and isinstance(error.obj, nn.Module):
        callers = (frame.f_locals for frame in frames if frame.f_code.co_name == "load_weights")
        if any(names.get("param") is names.get("self") is error.obj for names in callers):
            return True
    caller = next(frame for frame in reversed(frames) if not isinstance(frame.f_locals.get("self"), nn.ModuleList))
    if caller.f_code is nn.Module.__getattr__.__code__:
        caller = frames[-2]
    if not error_attribution.package(caller).startswith("vllm") or not (missing := _missing_key(error)):
        return False
    # A loader may remap every component, such as `down_proj` to `w2_weight`.
    if isinstance(error, KeyError) and "." in missing and any(map(_holds_parameters, caller.f_locals.values())):
        return True
    last_word = re.split(r"[._]", missing)[-1]
    in_name = missing in tensor.split(".") or bool(last_word and tensor.endswith(last_word))
    return in_name or owner_of_missing(error, audit) is not None


def _holds_parameters(value: object) -> bool:
    return isinstance(value, dict) and isinstance(next(iter(value.values()), None), nn.Parameter)


def _missing_key(error: BaseException) -> str | None:
    if isinstance(error, KeyError):
        return str(error.args[0]) if error.args else None
    if isinstance(error, AttributeError):
        return error.name
    # ModuleList's IndexError, and int()'s error for a layer or expert index that is not a number.
    number = re.fullmatch(r"index (\d+) is out of range|invalid literal for int\(\) with base 10: '(.*)'", str(error))
    return number and (number[1] or number[2])


def owner_of_missing(error: BaseException, audit: LoadAudit) -> nn.Module | None:
    """Returns the layer in which a parameter lookup failed. Loaders use names relative to their own module."""
    owner = str(error.args[0]).rpartition(".")[0] if isinstance(error, KeyError) and error.args else ""
    return next((m for name, m in audit.model.named_modules() if owner and f".{name}".endswith(f".{owner}")), None)
