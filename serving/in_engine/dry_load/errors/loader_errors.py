"""Which checkpoint tensor a loader failed on, and whether that was for lack of a parameter to put it in."""

import re

import torch
from torch import nn

from serving.in_engine.dry_load.errors import error_attribution
from serving.in_engine.dry_load.weights.audit import Audit
from serving.in_engine.fake_gpu.meta.contents import Stored, contents_of

_REFUSAL = re.compile(
    r"no (module or )?parameter|nested weight|Expert id \d+ is out of range"
    r"|\b(unexpected|unknown|unmapped) [\w .-]*(weight|tensor|parameter)(:| ')",
    re.IGNORECASE,
)


def failed_tensor(error: BaseException, audit: Audit) -> Stored | None:
    """Some loaders set tensors aside for later, so it need not be the one that was fed last."""
    frames = [step.tb_frame for step in error_attribution.steps_of(error)]
    current = audit.feed.current
    if not any(frame.f_code.co_name == "load_weights" for frame in frames):
        return current
    values = (value for frame in reversed(frames) for value in frame.f_locals.values())
    contents = (contents_of(value) for value in values if isinstance(value, torch.Tensor) and value.is_meta)
    held = [each.source for each in contents if each.source and each.is_source]
    if current in held:
        return current
    # AutoWeightsLoader refuses a name before it takes the tensor. Models rename the start of a name.
    if refused := re.search(r"no module or parameter named '([^']+)'", str(error)):
        end = ".".join(refused[1].split(".")[-2:])
        suspects = [*filter(None, [current]), *audit.feed.fed]
        held = [stored for stored in suspects if f".{end}." in f".{stored.name}."]
    return next((stored for stored in held if not stored.read_up_to), current)


def refuses_the_name(message: str) -> bool:
    """For an error that a loader raised on purpose."""
    return bool(_REFUSAL.search(message))


def lookup_failed(error: BaseException, tensor: str, audit: Audit) -> bool:
    """A loader looked for a parameter, a module or a layer by a part of the tensor's name, and the model has none."""
    frames = [step.tb_frame for step in error_attribution.steps_of(error)]
    # A fused layer that lacks the parameter hands itself to its own loader in that place.
    if isinstance(error, AttributeError) and isinstance(error.obj, nn.Module):
        callers = (frame.f_locals for frame in frames if frame.f_code.co_name == "load_weights")
        if any(names.get("param") is names.get("self") is error.obj for names in callers):
            return True
    caller = next(frame for frame in reversed(frames) if not isinstance(frame.f_locals.get("self"), nn.ModuleList))
    if caller.f_code is nn.Module.__getattr__.__code__:
        caller = frames[-2]
    if not error_attribution.package(caller).startswith("vllm") or not (missing := _looked_for(error)):
        return False
    # A loader may rename every part, as from `down_proj` to `w2_weight`.
    if isinstance(error, KeyError) and "." in missing and any(map(_holds_parameters, caller.f_locals.values())):
        return True
    last_word = re.split(r"[._]", missing)[-1]
    in_name = missing in tensor.split(".") or bool(last_word and tensor.endswith(last_word))
    return in_name or owner_of_missing(error, audit) is not None


def _holds_parameters(value: object) -> bool:
    return isinstance(value, dict) and isinstance(next(iter(value.values()), None), nn.Parameter)


def _looked_for(error: BaseException) -> str | None:
    if isinstance(error, KeyError):
        return str(error.args[0]) if error.args else None
    if isinstance(error, AttributeError):
        return error.name
    # A ModuleList's error, and that of a layer's or an expert's number that is none.
    number = re.fullmatch(r"index (\d+) is out of range|invalid literal for int\(\) with base 10: '(.*)'", str(error))
    return number and (number[1] or number[2])


def owner_of_missing(error: BaseException, audit: Audit) -> nn.Module | None:
    """The layer in which a loader looked for a parameter in vain. Loaders use names from their own module down."""
    owner = str(error.args[0]).rpartition(".")[0] if isinstance(error, KeyError) and error.args else ""
    return next((m for name, m in audit.model.named_modules() if owner and f".{name}".endswith(f".{owner}")), None)
