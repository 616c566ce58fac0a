"""The activation functions that the kernels implement."""

from enum import Enum


class Activation(Enum):
    """The names are those of cuda/common/activation.cuh, and the values vLLM's. A down projection has NONE."""

    NONE = "none"
    SILU = "silu"
    GELU_TANH = "gelu_tanh"
    RELU2 = "relu2_no_mul"

    @property
    def gated(self) -> bool:
        return self in (Activation.SILU, Activation.GELU_TANH)
