"""PyTorch fakes of the compiled MoE kernels, for layers with top-1 routing.

Only the kernels are replaced: the layer, its quantization method, prepare, the experts class and finalize are vLLM's.
A fake GEMM multiplies by the checkpoint's dequantized float32 weights, so packing, sorting and quantizing are no-ops.
It applies the router weight exactly where the real kernel would.
"""

import contextlib
import importlib
import inspect
import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch

from serving.in_engine.fake_gpu.meta import humming as fake_humming
from serving.in_engine.sweep.layer import SweepLayer

_GPU_PROPERTIES = SimpleNamespace(
    name="fake GPU",
    major=9,
    minor=0,
    multi_processor_count=132,
    shared_memory_per_block_optin=232448,
    max_threads_per_multi_processor=2048,
)


def replace_function(name: str, fake: Callable[..., Any]) -> None:
    """Replace a function in every vLLM module that has it. `fake` gets only the arguments that it declares."""
    fake_parameters = inspect.signature(fake).parameters

    def adapt(original: Callable[..., Any]) -> Callable[..., Any]:
        signature = inspect.signature(original)

        def call(*arguments: Any, **keywords: Any) -> Any:
            bound = signature.bind(*arguments, **keywords)
            bound.apply_defaults()
            given = bound.arguments | bound.kwargs
            return fake(**{parameter: given[parameter] for parameter in fake_parameters})

        vars(call)["__signature__"] = signature
        return call

    for module_name, module in list(sys.modules.items()):
        if module_name.startswith("vllm") and inspect.isfunction(original := vars(module).get(name)):
            setattr(module, name, adapt(original))


def _silu_and_mul(values: Any) -> Any:
    gate, up = values.chunk(2, -1)
    return torch.nn.functional.silu(gate) * up


def _weighted(values: Any, weights: Any, multiply: bool = True) -> Any:
    return values.flatten(0, -2) * weights.view(-1, 1) if multiply and weights is not None else values.flatten(0, -2)


def _fill(target: Any, values: Any) -> Any:
    return target.copy_(values.reshape(target.shape))


def install_humming_gpu() -> None:
    """Fake the device queries that Humming makes directly as soon as a layer is built."""
    torch.cuda.get_device_name = lambda device=None: _GPU_PROPERTIES.name
    torch.cuda.get_device_properties = lambda device=None: _GPU_PROPERTIES
    torch.cuda.device = lambda _: contextlib.nullcontext()
    fake_humming.install()


class FakeKernels:
    """Installs fake kernels for one gated layer. `chosen` is the expert of each token."""

    def __init__(self, layer: SweepLayer, chosen: Any) -> None:
        self._layer = layer
        self._chosen = chosen.tolist()

    def gemm(self, values: Any) -> Any:
        """Apply the gate and up projections, or the down projection, depending on the input's width."""
        shards = ("w1", "w3") if values.shape[-1] == self._layer.case.hidden else ("w2",)
        rows = zip(values.flatten(0, -2).float(), self._chosen, strict=True)
        return torch.stack([torch.cat([self._layer.matrices[e][shard] @ row for shard in shards]) for row, e in rows])

    def common(self) -> None:
        replace_function("apply_moe_activation", lambda output, input: _fill(output, _silu_and_mul(input)))
        replace_function("moe_sum", lambda input, output: _fill(output, input))
        replace_function("moe_align_block_size", lambda: (None, None, None))
        replace_function("scaled_fp8_quant", lambda input: (input.clone(), torch.ones(len(input), 1)))
        replace_function("moe_permute_unpermute_supported", lambda: False)
        replace_function(
            "moe_permute", lambda hidden_states, a1q_scale: (hidden_states, a1q_scale, torch.zeros(2), None, None)
        )
        replace_function(
            "moe_unpermute",
            lambda out, permuted_hidden_states, topk_weights: _fill(
                out, _weighted(permuted_hidden_states, topk_weights)
            ),
        )

    def marlin(self) -> None:
        def repack(b_q_weight: Any, size_k: int, size_n: int, num_bits: int) -> Any:
            return torch.zeros(*b_q_weight.shape[:-2], size_k // 16, size_n * num_bits // 2, dtype=torch.int32)

        replace_function("get_marlin_workspace", lambda: torch.zeros(1))
        replace_function("gptq_marlin_repack", repack)
        replace_function("gptq_marlin_moe_repack", repack)
        replace_function(
            "moe_wna16_marlin_gemm",
            lambda input, output, topk_weights, mul_topk_weights: _fill(
                output, _weighted(self.gemm(input), topk_weights, mul_topk_weights)
            ),
        )

    def cutlass(self) -> None:
        for name in ("cutlass_moe_mm", "cutlass_w4a8_moe_mm", "cutlass_fp4_moe_mm", "cutlass_mxfp4_moe_mm"):
            replace_function(name, lambda out_tensors, a_tensors: _fill(out_tensors, self.gemm(a_tensors)))
        for name in ("get_cutlass_moe_mm_data", "get_cutlass_moe_mm_problem_sizes_from_expert_offsets"):
            replace_function(name, lambda: None)
        for name in ("scaled_fp4_experts_quant", "mxfp4_experts_quant"):
            replace_function(name, lambda input_tensor: (input_tensor, None))
            replace_function(f"silu_and_mul_{name}", lambda input_tensor: (_silu_and_mul(input_tensor), None))
        replace_function("shuffle_rows", lambda input_tensor: input_tensor.clone())
        replace_function("swizzle_blockscale", lambda scale: scale)
        replace_function("convert_packed_uint4b8_to_signed_int4_inplace", lambda: None)
        replace_function("cutlass_encode_and_reorder_int4b_grouped", lambda b_tensors: (b_tensors, torch.zeros(1)))
        replace_function(
            "convert_bf16_scales_to_fp8",
            lambda scales: (scales.to(torch.float8_e4m3fn), torch.ones(scales.shape[:-1], dtype=torch.float32)),
        )
        replace_function("cutlass_pack_scale_fp8", lambda scales: scales)
        torch.accelerator.synchronize = lambda: None

    def flashinfer(self) -> None:
        def fused_moe(input: Any, token_final_scales: Any, output: Any) -> None:
            _fill(output, _weighted(self.gemm(_silu_and_mul(self.gemm(input))), token_final_scales))

        replace_function("flashinfer_cutlass_fused_moe", fused_moe)

    def humming(self) -> None:
        import vllm.utils.humming
        from vllm.model_executor.layers.fused_moe.experts import fused_humming_moe

        def process_input(_config: Any, inputs: Any, activation_type: Any = None, **_: Any) -> tuple[Any, None, None]:
            return _silu_and_mul(inputs) if activation_type else inputs, None, None

        operations = vars(importlib.import_module("humming.ops"))
        operations["repack_weight"] = lambda inputs, **_: inputs
        operations["convert_weight"] = lambda *_, **__: torch.tensor(False)  # reports that nothing was converted
        operations["unpack_weight"] = lambda *_: torch.zeros(1)  # a code of 0 rules out another conversion
        vllm.utils.humming.get_heuristics_config = lambda **_: []
        vllm.utils.humming.humming_forward = lambda _, inputs, outputs, **__: _fill(outputs, self.gemm(inputs))
        vllm.utils.humming.may_process_input = process_input
        fused_humming_moe.HummingExpertsBase._get_permute_scratch = mock.Mock()
        replace_function("moe_prepare_scatter", lambda topk_ids: (torch.zeros(2), topk_ids))
        replace_function(
            "moe_fused_mul_sum", lambda inputs, topk_weights, outputs: _fill(outputs, _weighted(inputs, topk_weights))
        )

    def triton_with_lora(self) -> None:
        """Fake Triton with LoRA: half of each projection is in the base weights, and half in an adapter."""

        def base(A: Any, C: Any, topk_weights: Any, mul_routed_weight: bool) -> None:
            _fill(C, _weighted(self.gemm(A) / 2, topk_weights, mul_routed_weight))

        def add_gate_and_up(y: Any, x: Any, *_: Any, **__: Any) -> tuple[None, ...]:
            y += self.gemm(x).view_as(y) / 2
            return (None,) * 4

        def add_down(y: Any, x: Any, _a: Any, _b: Any, topk_weights: Any, *_: Any, **__: Any) -> None:
            y += _weighted(self.gemm(x) / 2, topk_weights).view_as(y)

        replace_function("_prepare_expert_assignment", lambda: (None, None, None))
        replace_function("invoke_fused_moe_triton_kernel", base)
        punica = mock.Mock(add_lora_w13=add_gate_and_up, add_lora_w2=add_down)
        self._layer.kernel_class._lora_context = mock.Mock(
            punica_wrapper=punica, aux_stream=None, enable_moe_shared_loras=False, original_hidden_states=None
        )
