"""PyTorch in place of the GPU under the Hopper plugin, reading the same bytes as the kernels."""

import itertools

import torch
from vllm import _custom_ops
from vllm.model_executor.layers.quantization.utils.marlin_utils_test import get_weight_perm, marlin_weights

from serving.plugins.hopper import experts, few_tokens, runtime
from serving.plugins.hopper.router import Router
from testkit.layers.random_layer import activate
from tests.gpu.kernel_cases import softmax_choice


def install():
    runtime.compile_variants = runtime._loaded = lambda *_: None
    experts.run_experts = _run_experts
    few_tokens.run = lambda layer, *batch: _run_experts(layer, None, *batch)
    Router.choose = lambda router, hidden, gate, _, *gains: softmax_choice(
        hidden, gate, router.top_k, router.renormalize, *gains
    )
    _custom_ops.gptq_marlin_repack = _marlin_repack
    # The plugin calls this one only to see whether the driver runs Marlin.
    torch.ops._C.awq_marlin_repack = lambda words, *_: words


def _bf16(bits):
    return (bits & 0xFFFF).to(torch.int16).view(torch.bfloat16).double()


def dequantize_packed(projection, expert):
    """`unpack` of operands.cuh, and wgmma's placing of its operand."""
    packed = projection.weights[expert]
    slabs, chunks, _ = packed.shape
    words = packed[..., :2048].contiguous().view(torch.int32).long().view(slabs, chunks, 128, 4)
    scale_words = packed[..., 2048:].contiguous().view(torch.int32).long().view(slabs, chunks, 32, 2)
    matrix, thread = torch.zeros(64, 64, slabs, chunks, dtype=torch.float64), torch.arange(128)
    for step in range(4):
        word, scales = words[..., step], scale_words[:, :, thread // 4, step // 2]
        scales = (scales >> 4 if step % 2 else scales << 4) & 0x0FF00FF0 | 0x70007000
        registers = [word << shift & 0x81C081C0 for shift in (0, 3, 6)]
        registers.append(word << 1 & 0x80008000 | word >> 5 & 0x01000100 | word >> 4 & 0x00C000C0)
        for (number, register), half in itertools.product(enumerate(registers), range(2)):
            row = thread // 32 * 16 + thread % 32 // 4 + number % 2 * 8
            column = step * 16 + number // 2 * 8 + thread % 4 * 2 + half
            matrix[row, column] = (_bf16(register >> 16 * half) * _bf16(scales >> 16 * (number % 2))).permute(2, 0, 1)
    return matrix.permute(2, 0, 3, 1).reshape(slabs * 64, chunks * 64) * projection.global_scales[expert]


def _run_experts(layer, _schedule, hidden, ids, router_weights, output):
    total = torch.zeros_like(output, dtype=torch.float64)
    for chosen in ids.unique().tolist():
        if (expert := chosen if layer.expert_map is None else int(layer.expert_map[chosen])) < 0:
            continue
        tokens, choices = torch.where(ids == chosen)
        gate, up = hidden[tokens].double() @ dequantize_packed(layer.up, expert).T, None
        if layer.activation.gated:
            gate, up = gate.unflatten(1, (-1, 2, 8)).movedim(2, 0).flatten(2)
        result = activate(layer.activation, gate, up) @ dequantize_packed(layer.down, expert).T
        total[tokens] += result * (1 if router_weights is None else router_weights[tokens, choices, None])
    output.copy_(total)


def _marlin_repack(b_q_weight, size_k, size_n, num_bits, **_):
    """By the reference that vLLM tests its repack kernel against."""
    codes = (b_q_weight[:, None] >> torch.arange(0, 32, 4)[:, None] & 15).flatten(0, 1)
    return marlin_weights(codes, size_k, size_n, num_bits, get_weight_perm(num_bits))
