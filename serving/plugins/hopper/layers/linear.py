"""Linear layers and a gated MLP, in BF16 or NVFP4."""

from typing import Any

from torch import Tensor
from vllm.distributed import get_tensor_model_parallel_world_size
from vllm.model_executor.layers.linear import UnquantizedLinearMethod

from serving.plugins.hopper.jit.launch import Kernel
from serving.plugins.hopper.layers.support import require, require_bf16
from serving.plugins.hopper.ops.activation import Activation
from serving.plugins.hopper.ops.linear.act_and_mul import ActAndMul
from serving.plugins.hopper.ops.linear.bf16 import Bf16Linear


class UncompiledLinearKernel:
    """The base of vLLM linear kernels that are as fast without torch.compile, and so may run in a fused layer.

    Other quantized kernels need torch.compile to quantize their input at speed.
    """


class Linear:
    """This rank's product, with `activation` applied. `any_format` is for a model that vLLM never compiles."""

    def __init__(self, layer: Any, activation: Activation = Activation.NONE, *, any_format: bool = False) -> None:
        self._layer, self._bf16, self._activation = layer, None, None
        self.kernels: list[Kernel] = []
        self.has_own_kernels = True
        require(layer.bias is None, "a bias")
        if type(layer.quant_method) is UnquantizedLinearMethod:
            require_bf16(layer.weight)
            bf16 = Bf16Linear(layer.weight.shape[0], layer.weight.shape[1], activation)
            require(bf16.is_supported or any_format, "dense layers of this shape")
            if bf16.is_supported:
                self._bf16, self.kernels = bf16, bf16.kernels
                return
        # compressed-tensors and Quark keep the kernel in a scheme.
        kernel = getattr(getattr(layer, "scheme", layer.quant_method), "kernel", None)
        self.has_own_kernels = isinstance(kernel, UncompiledLinearKernel)
        require(any_format or self.has_own_kernels, "dense layers in this format")
        if activation.gated:
            require(layer.output_size_per_partition % 16 == 0, "dense layers of this shape")
            self._activation = ActAndMul(activation)
            self.kernels = [self._activation.kernel]

    def __call__(self, x: Tensor) -> Tensor:
        return self.finish(self.start(x))

    def start(self, x: Tensor) -> Tensor:
        """Launches the GEMM. The caller may launch other work before it calls `finish` with the result."""
        return (
            self._bf16.run(x, self._layer.weight)
            if self._bf16
            else self._layer.quant_method.apply(self._layer, x, None)
        )

    def finish(self, product: Tensor) -> Tensor:
        return self._activation.run(product) if self._activation else product


class ColumnLinear(Linear):
    """Wraps a ColumnParallelLinear. Each rank returns its own output features."""

    def __init__(self, layer: Any, activation: Activation = Activation.NONE, *, any_format: bool = False) -> None:
        super().__init__(layer, activation, any_format=any_format)
        require(layer.tp_size == 1 or not layer.gather_output, "a linear layer that gathers its output")


class RowLinear(Linear):
    """Wraps a RowParallelLinear. Each rank takes its own input features, and returns a partial sum.

    `deferred` says that vLLM's module does the same, and leaves the all-reduce to its caller.
    """

    def __init__(self, layer: Any, *, deferred: bool = False, any_format: bool = False) -> None:
        super().__init__(layer, any_format=any_format)
        require(layer.tp_size == get_tensor_model_parallel_world_size(), "a linear layer that is not sharded")
        require(layer.tp_size == 1 or layer.input_is_parallel, "a linear layer that splits its input")
        require(layer.tp_size == 1 or layer.reduce_results != deferred, "an all-reduce in another place")


class Mlp:
    """A gated MLP. Returns a partial sum."""

    def __init__(self, mlp: Any, *, deferred: bool = False, any_format: bool = False) -> None:
        is_silu, is_gelu = type(mlp.act_fn).__name__ == "SiluAndMul", getattr(mlp.act_fn, "approximate", "") == "tanh"
        require(is_silu or is_gelu, "this activation")
        activation = Activation.SILU if is_silu else Activation.GELU_TANH
        self.up = ColumnLinear(mlp.gate_up_proj, activation, any_format=any_format)
        self.down = RowLinear(mlp.down_proj, deferred=deferred, any_format=any_format)
        self.kernels = self.up.kernels + self.down.kernels

    def __call__(self, hidden: Tensor) -> Tensor:
        return self.down(self.up(hidden))
