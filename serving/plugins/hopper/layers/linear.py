"""Column-parallel and row-parallel linear layers, in BF16 or NVFP4."""

from typing import Any

from torch import Tensor
from vllm.distributed import tensor_model_parallel_all_reduce
from vllm.model_executor.layers.linear import UnquantizedLinearMethod

from serving.plugins.hopper.layers.support import require, require_bf16
from serving.plugins.hopper.ops.activation import Activation
from serving.plugins.hopper.ops.linear.bf16 import Bf16Linear


class UncompiledLinearKernel:
    """The base of vLLM linear kernels that are as fast without torch.compile, and so may run in a fused layer.

    Other quantized kernels need torch.compile to quantize their input at speed.
    """


class _Linear:
    def __init__(self, layer: Any, activation: Activation = Activation.NONE) -> None:
        self._layer, self._bf16 = layer, None
        require(layer.bias is None, "a bias")
        self.is_unquantized = type(layer.quant_method) is UnquantizedLinearMethod
        if self.is_unquantized:
            require_bf16(layer.weight)
            self._bf16 = Bf16Linear(layer.weight.shape[0], layer.weight.shape[1], activation)
            require(self._bf16.is_supported, "dense layers of this shape")
        else:
            # compressed-tensors and Quark keep the kernel in a scheme.
            kernel = getattr(getattr(layer, "scheme", layer.quant_method), "kernel", None)
            require(isinstance(kernel, UncompiledLinearKernel) and not activation.gated, "dense layers in this format")
        self.kernels = self._bf16.kernels if self._bf16 else []

    def _multiply(self, x: Tensor) -> Tensor:
        if self._bf16:
            return self._bf16.run(x, self._layer.weight)
        product: Tensor = self._layer.quant_method.apply(self._layer, x, None)
        return product


class ColumnLinear(_Linear):
    """Wraps a ColumnParallelLinear, and applies `activation`. Each rank returns its own output features."""

    def __init__(self, layer: Any, activation: Activation = Activation.NONE) -> None:
        super().__init__(layer, activation)
        require(layer.tp_size == 1 or not layer.gather_output, "a linear layer that gathers its output")

    def __call__(self, x: Tensor) -> Tensor:
        return self._multiply(x)


class RowLinear(_Linear):
    """Wraps a RowParallelLinear. Each rank takes its own input features, and returns the all-reduced result."""

    def __init__(self, layer: Any) -> None:
        super().__init__(layer)
        self.all_reduces = layer.tp_size > 1
        require(not self.all_reduces or layer.input_is_parallel, "a linear layer that splits its input")
        require(not self.all_reduces or layer.reduce_results, "a deferred all-reduce")

    def __call__(self, x: Tensor) -> Tensor:
        output = self._multiply(x)
        return tensor_model_parallel_all_reduce(output) if self.all_reduces else output
