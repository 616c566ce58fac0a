"""The interface of a fused decoder layer."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from serving.plugins.hopper.jit.launch import Kernel
from serving.plugins.hopper.layers.attention import PlanCache


class PrecomputedNorm(NamedTuple):
    """`output` is `module(input)`."""

    module: Any
    input: Tensor
    output: Tensor


@dataclass
class ForwardState:
    """What the fused layers share during one forward pass."""

    plans: PlanCache = field(default_factory=dict)
    next_norm: PrecomputedNorm | None = None
    """Set by a layer whose last kernel also computes the next layer's input norm."""


class FusedLayer(ABC):
    """Replaces one vLLM decoder layer. Its neighbours may be fused or not."""

    kernels: list[Kernel]

    @abstractmethod
    def __init__(self, layer: Any, next_layer: Any, *, use_decode_kernel: bool) -> None:
        """Raises `UnsupportedLayerError` for a layer that it cannot reproduce. The last layer has no `next_layer`."""

    @abstractmethod
    def __call__(
        self, state: ForwardState, positions: Tensor, hidden_states: Tensor, residual: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        """After `state`, takes and returns what vLLM's layer does."""
