"""Which of a checkpoint's linear layers are stored quantized, going by the headers alone."""

import re
from collections.abc import Iterable
from itertools import takewhile

from serving.preflight.checkpoints.headers import Tensor

_PLAIN = ("BF16", "F16", "F32")
_PACKED = ("weight_packed", "qweight")
_EXPERTS = re.compile(r"(.*\.experts)\.(\d+\.\w+\.(weight|weight_packed|qweight)|\w+_(proj|blocks)|\w+_proj\.weight)")
_NUMBER = re.compile(r"(?<=\.)\d+(?=\.|$)")
ANY = "*"


def layer_of(tensor: str) -> str:
    """All the experts of a block count as one layer."""
    block, experts, _ = tensor.partition(".experts.")
    return f"{block}.experts" if experts else tensor.rpartition(".")[0]


def in_any_block(name: str) -> str:
    return _NUMBER.sub(ANY, name)


def is_in(layer: str, part: str) -> bool:
    return f"{in_any_block(layer) if ANY in part else layer}.".startswith(f"{part}.")


def differing_heads(stored: str, built: str) -> tuple[str, str]:
    """The starts of a layer's two names, before the parts that they end in alike. Fused layers differ in the last."""
    ours, theirs = stored.split("."), built.split(".")
    pairs = zip(ours[-2::-1], theirs[-2::-1], strict=False)
    alike = 1 + len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))
    return ".".join(ours[:-alike]), ".".join(theirs[:-alike])


class StoredLayers:
    def __init__(self, tensors: dict[str, Tensor]) -> None:
        self.quantized: dict[str, bool] = {}
        for name, tensor in tensors.items():
            is_matrix = len(tensor.shape) >= 2 and name.endswith(("weight", *_PACKED))
            if _EXPERTS.fullmatch(name) if ".experts." in name else is_matrix:
                layer = layer_of(name)
                self.quantized[layer] = self.quantized.get(layer, False) or tensor.dtype not in _PLAIN
        self._tensors = tensors

    def those(self, *, quantized: bool, within: str = "") -> list[str]:
        layers = (layer for layer, is_so in self.quantized.items() if is_so == quantized)
        return [layer for layer in layers if not within or is_in(layer, within)]

    def linear(self, layers: Iterable[str]) -> list[str]:
        """Leaves out convolutions."""
        weights = ((layer, self._tensors.get(f"{layer}.weight")) for layer in layers)
        return [layer for layer, weight in weights if not weight or len(weight.shape) == 2]

    def plain_part(self, layer: str) -> str:
        """The widest part of the model around a plain layer that has no quantized one, in every block if that holds."""
        parts = layer.split(".")
        for depth in range(1, len(parts)):
            own = ".".join(parts[:depth])
            if not self.those(quantized=True, within=own):
                layer = own
                break
        everywhere = in_any_block(layer)
        repeats = {
            ".".join(other.split(".")[: layer.count(".") + 1])
            for other in self.those(quantized=False, within=everywhere)
        }
        return everywhere if len(repeats) > 1 and not self.those(quantized=True, within=everywhere) else layer
