"""Checks that all experts of a layer have the same tensors. This covers ranks that the dry load skips."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator

from serving.preflight.checkpoints.headers import Tensor
from serving.preflight.report import NEW_EXPORT, Finding

_EXPERT_TENSOR = re.compile(r"(?P<layer>.*\.experts)\.(?P<number>\d{1,5})\.(?P<part>.+)")
_REMEDY = f"{NEW_EXPORT} every expert must be stored in full, and like the others."
_CALIBRATION = " An expert gets no input scale if calibration never routes a token to it."


def inconsistent_experts(tensors: dict[str, Tensor]) -> Iterator[Finding]:
    layers: dict[str, dict[str, dict[int, Tensor]]] = defaultdict(lambda: defaultdict(dict))
    for name, tensor in tensors.items():
        if match := _EXPERT_TENSOR.fullmatch(name):
            layers[match["layer"]][match["part"]][int(match["number"])] = tensor
    for layer, parts in sorted(layers.items()):
        count = max(max(stored) for stored in parts.values()) + 1
        for part, stored in parts.items():
            [(usual, usual_count)] = Counter((tensor.dtype, tensor.shape) for tensor in stored.values()).most_common(1)
            for number in range(count) if count / 2 < usual_count < count else ():
                name, actual = f"{layer}.{number}.{part}", stored.get(number)
                if actual is None:
                    message = f"{name} is missing, so that expert is never loaded in full."
                    remedy = _REMEDY + (_CALIBRATION if "input" in part else "")
                    yield Finding(kind="not-loaded", message=message, remedy=remedy, tensor=name)
                elif actual.shape != usual[1]:
                    message = f"{name} has the shape {list(actual.shape)}, and the other experts' is {list(usual[1])}."
                    yield Finding(kind="shape", message=message, remedy=_REMEDY, tensor=name)
