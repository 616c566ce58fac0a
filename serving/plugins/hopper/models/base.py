"""The interfaces of fused layers."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from serving.plugins.hopper.jit.launch import Kernel
from serving.plugins.hopper.layers.attention import PlanCache
from serving.plugins.hopper.layers.norm import RmsNorm
from serving.plugins.hopper.vllm.compat import logger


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

    def input_norm(self, norm: RmsNorm, hidden_states: Tensor, residual: Tensor | None) -> tuple[Tensor, Tensor]:
        """As `norm.add_and_norm`. The model may have replaced the last layer's output, as DeepStack does."""
        known = self.next_norm
        if known and known.input is hidden_states and known.module is norm.module and residual is None:
            return known.output, hidden_states
        return norm.add_and_norm(hidden_states, residual)


class FusedLayer(ABC):
    """Replaces one layer of a decoder that vLLM compiles. It does its own all-reduces. Neighbours may be unfused."""

    kernels: list[Kernel]

    @abstractmethod
    def __init__(self, layer: Any, next_layer: Any, config: Any) -> None:
        """Raises `UnsupportedLayerError` for a layer that it cannot reproduce. The last layer has no `next_layer`."""

    @abstractmethod
    def __call__(
        self, state: ForwardState, positions: Tensor, hidden_states: Tensor, residual: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        """After `state`, takes and returns what vLLM's layer does."""


class FusedModule(ABC):
    """Replaces one module of a model that vLLM never compiles. A patch has the module's `forward` call it."""

    PART = "Decoder layers"
    """What the log calls these modules."""
    kernels: list[Kernel]

    @abstractmethod
    def __init__(self, module: Any) -> None:
        """Raises `UnsupportedLayerError` for a module that it cannot reproduce."""

    @abstractmethod
    def __call__(self, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Takes and returns what `forward` does, or returns None to leave this step to it."""


def class_name(module: Any) -> str:
    return f"{type(module).__module__}.{type(module).__name__}"


def cloned(value: Any) -> Any:
    return value.clone() if isinstance(value, Tensor) else value


def log_fusion(part: str) -> None:
    logger.info_once("%s run on Patchbay's fused Hopper kernels.", part)


def log_rejection(part: str, feature: str) -> None:
    logger.info_once("%s stay on vLLM's implementation: Patchbay's fused layers do not support %s.", part, feature)
