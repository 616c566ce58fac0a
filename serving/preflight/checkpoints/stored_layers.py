"""Infers from the headers which of a checkpoint's linear layers are stored quantized."""

import re
from collections.abc import Iterable
from itertools import takewhile

from serving.preflight.checkpoints.headers import Tensor

_UNQUANTIZED_DTYPES = ("BF16", "F16", "F32")
_PACKED = ("weight_packed", "qweight")
_EXPERTS = re.compile(r"(.*\.experts)\.(\d+\.\w+\.(weight|weight_packed|qweight)|\w+_(proj|blocks)|\w+_proj\.weight)")
_NUMBER = re.compile(r"(?<=\.)\d+(?=\.|$)")
ANY = "*"


def layer_of(tensor: str) -> str:
    """Returns the layer that a tensor belongs to. All experts of a decoder block count as one layer."""
    block, experts, _ = tensor.partition(".experts.")
    return f"{block}.experts" if experts else tensor.rpartition(".")[0]


def with_wildcards(name: str) -> str:
    """Replaces each layer number in a name with a wildcard."""
    return _NUMBER.sub(ANY, name)


def is_within(layer: str, part: str) -> bool:
    """Whether `layer` is the module `part` or lies under it. `part` may contain wildcards."""
    return f"{with_wildcards(layer) if ANY in part else layer}.".startswith(f"{part}.")


def differing_prefixes(stored: str, built: str) -> tuple[str, str]:
    """Returns the prefixes that remain of a layer's two names once their common suffix is removed.

    The last component is not compared, because it differs for fused layers.
    """
    ours, theirs = stored.split("."), built.split(".")
    pairs = zip(ours[-2::-1], theirs[-2::-1], strict=False)
    common = 1 + len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))
    return ".".join(ours[:-common]), ".".join(theirs[:-common])


class StoredLayers:
    def __init__(self, tensors: dict[str, Tensor]) -> None:
        self.quantized: dict[str, bool] = {}
        for name, tensor in tensors.items():
            is_matrix = len(tensor.shape) >= 2 and name.endswith(("weight", *_PACKED))
            if _EXPERTS.fullmatch(name) if ".experts." in name else is_matrix:
                layer = layer_of(name)
                self.quantized[layer] = self.quantized.get(layer, False) or tensor.dtype not in _UNQUANTIZED_DTYPES
        self._tensors = tensors

    def select(self, *, quantized: bool, within: str = "") -> list[str]:
        layers = (layer for layer, is_quantized in self.quantized.items() if is_quantized == quantized)
        return [layer for layer in layers if not within or is_within(layer, within)]

    def linear(self, layers: Iterable[str]) -> list[str]:
        """Filters out convolutions."""
        weights = ((layer, self._tensors.get(f"{layer}.weight")) for layer in layers)
        return [layer for layer, weight in weights if not weight or len(weight.shape) == 2]

    def unquantized_parent(self, layer: str) -> str:
        """Returns the largest module around an unquantized layer that contains no quantized layer.

        Layer numbers become wildcards if the same holds in every decoder block.
        """
        parts = layer.split(".")
        for depth in range(1, len(parts)):
            own = ".".join(parts[:depth])
            if not self.select(quantized=True, within=own):
                layer = own
                break
        everywhere = with_wildcards(layer)
        repeats = {
            ".".join(other.split(".")[: layer.count(".") + 1])
            for other in self.select(quantized=False, within=everywhere)
        }
        return everywhere if len(repeats) > 1 and not self.select(quantized=True, within=everywhere) else layer
