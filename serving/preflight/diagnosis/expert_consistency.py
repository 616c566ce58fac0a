"""The experts of a layer must all be stored alike. This covers the ranks that the dry load does not visit."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator

from serving.preflight.cause import NEW_EXPORT
from serving.preflight.checkpoints.headers import Tensor
from serving.preflight.report import Finding

_EXPERT_TENSOR = re.compile(r"(?P<layer>.*\.experts)\.(?P<number>\d{1,5})\.(?P<part>.+)")
_REMEDY = f"{NEW_EXPORT} every expert must be stored in full, and like the others."
_CALIBRATION = " An expert gets no input scale if calibration never routes a token to it."


def uneven_experts(tensors: dict[str, Tensor]) -> Iterator[Finding]:
    layers: dict[str, dict[str, dict[int, Tensor]]] = defaultdict(lambda: defaultdict(dict))
    for name, tensor in tensors.items():
        if match := _EXPERT_TENSOR.fullmatch(name):
            layers[match["layer"]][match["part"]][int(match["number"])] = tensor
    for layer, parts in sorted(layers.items()):
        count = max(max(stored) for stored in parts.values()) + 1
        for part, stored in parts.items():
            [(usual, times)] = Counter((tensor.dtype, tensor.shape) for tensor in stored.values()).most_common(1)
            for number in range(count) if count / 2 < times < count else ():
                name, own = f"{layer}.{number}.{part}", stored.get(number)
                if own is None:
                    message = f"{name} is missing, so that expert is never loaded in full."
                    remedy = _REMEDY + (_CALIBRATION if "input" in part else "")
                    yield Finding(kind="not-loaded", message=message, remedy=remedy, tensor=name)
                elif own.shape != usual[1]:
                    message = f"{name} has the shape {list(own.shape)}, and the other experts' is {list(usual[1])}."
                    yield Finding(kind="shape", message=message, remedy=_REMEDY, tensor=name)
