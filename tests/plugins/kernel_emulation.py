"""PyTorch emulations of the Hopper kernels, which replace only the driver's launch.

So the ops and the launch check run as on a GPU. Like a kernel, an emulation sees a tensor only as an address, and takes
every size and stride from its arguments, its grid and its compile-time parameters.
"""

import itertools
import math
import re
from types import SimpleNamespace

import torch
from vllm import _custom_ops
from vllm.model_executor.layers.quantization.utils.marlin_utils_test import get_weight_perm, marlin_weights

from serving.plugins.hopper.jit import launch
from serving.plugins.hopper.jit.signature import kernel_signature
from serving.plugins.hopper.ops.activation import Activation
from serving.plugins.hopper.ops.moe.weights import Projection
from serving.plugins.hopper.ops.sizes import cdiv
from testkit.layers import reference_ops as reference
from testkit.layers.random_layer import E2M1, activate

EMULATIONS = {}


def install():
    launch.compile_kernels, launch._load = lambda _: None, EmulatedKernel
    torch.cuda.get_device_properties = lambda _: SimpleNamespace(multi_processor_count=2)
    _custom_ops.gptq_marlin_repack = _marlin_repack
    # The plugin calls this one only to see whether the driver runs Marlin.
    torch.ops._C.awq_marlin_repack = lambda words, *_: words


class EmulatedKernel:
    def __init__(self, kernel, _device):
        self.kernel = kernel

    def launch(self, grid, _cluster, arguments):
        kernel_signature(self.kernel.name).bind(arguments)
        defined = {name: _constant(text) for name, text in re.findall(r"#define (\w+) (\S+)", self.kernel.preamble)}
        EMULATIONS[self.kernel.name](SimpleNamespace(grid=grid, **defined, **arguments))


def _constant(text):
    return Activation[text] if text in Activation.__members__ else int(text) if text.isdigit() else float(text)


def emulation(function):
    """Registers the emulation of the kernel with the function's name. It gets one namespace of all its inputs."""
    EMULATIONS[function.__name__] = function
    return function


def memory(tensor, *shape):
    """The memory at the tensor's address, as a contiguous array. Raises if that runs past the allocation."""
    return tensor.as_strided((math.prod(shape),), (1,)).view(shape)


def scalar(tensor):
    return None if tensor is None else memory(tensor, 1)[0]


def _activated(activation, product):
    """For a product whose first half is the gate."""
    if activation.gated:
        return activate(activation, *product.chunk(2, -1))
    return product if activation is Activation.NONE else activate(activation, product, None)


@emulation
def add_rms_norm(k):
    shape, count = (k.grid[0], k.HIDDEN), 2 * (k.BRANCHES == 2) + k.SANDWICH + k.OUTPUTS
    branches = [memory(branch, *shape) for branch in (k.branch0, k.branch1)[: k.BRANCHES]]
    weights = [memory(weight, k.HIDDEN) for weight in (k.weight0, k.weight1, k.weight2, k.weight3)[:count]]
    op = SimpleNamespace(epsilon=k.EPSILON, sandwich=k.SANDWICH)
    scales = scalar(k.residual_scale), scalar(k.last_output_scale)
    total, *outputs = reference.add_rms_norm(op, memory(k.residual, *shape), branches, weights, *scales)
    if branches:
        memory(k.new_residual, *shape).copy_(total)
    memory(k.outputs, k.OUTPUTS, *shape).copy_(torch.stack(outputs))


@emulation
def bf16_gemv(k):
    weights = memory(k.weights, 16 * k.grid[0], k.COLUMNS)
    product = memory(k.input, k.tokens, k.COLUMNS).float() @ weights.float().T
    memory(k.output, k.tokens, k.output_size).copy_(_activated(k.ACTIVATION, product))


@emulation
def act_and_mul(k):
    rows, size = k.total_vectors // k.row_vectors, 8 * k.row_vectors
    memory(k.output, rows, size).copy_(_activated(k.ACTIVATION, memory(k.input, rows, 2 * size).float()))


def _marlin_linear(k, slabs, steps):
    # A word is (step, slab, row, thread, strip) and holds (odd, lower eight rows, right eight columns).
    words = memory(k.words, steps, slabs, 8, 4, 4, 1)
    codes = (words >> 4 * torch.arange(8) & 15).unflatten(-1, (2, 2, 2)).permute(1, 4, 6, 2, 0, 7, 3, 5)
    values = torch.tensor([*E2M1, *(-value for value in E2M1)], dtype=torch.float32)[codes.long()]
    # A scale is (step, slab, row, strip / 2, lower eight rows, strip % 2), with a float16's exponent.
    scales = memory(k.scales.view(torch.uint8), steps, slabs, 8, 2, 2, 2).permute(1, 3, 5, 4, 2, 0)
    scales = (scales.short() << 7).view(torch.float16).float().reshape(64 * slabs, steps, 1)
    matrix = (values.reshape(64 * slabs, steps, 16) * scales).flatten(1) * (scalar(k.global_scale) * 2.0**-126)
    memory(k.output, k.tokens, k.rows).copy_(memory(k.input, k.tokens, 16 * steps).float() @ matrix[: k.rows].T)


@emulation
def nvfp4_gemv(k):
    _marlin_linear(k, k.grid[1], k.steps)


@emulation
def nvfp4_gemm(k):
    _marlin_linear(k, k.slabs, 8 * k.stages)


@emulation
def batched_gemv(k):
    rows, batch = 16 * k.grid[0], k.grid[1]
    x = k.input.as_strided((k.tokens, batch, k.COLUMNS), (4 * k.token_stride, 4 * k.input_batch_stride, 1))
    strides = (1, 4 * k.weight_stride) if k.COLUMN_MAJOR else (4 * k.weight_stride, 1)
    weights = k.weights.as_strided((batch, rows, k.COLUMNS), (4 * k.weight_batch_stride, *strides))
    assert k.output.dtype == (torch.float32 if k.FLOAT_OUTPUT else torch.bfloat16)
    memory(k.output, k.tokens, batch, rows).copy_(reference.batched_linear(None, x, weights))


@emulation
def add_shared_expert(k):
    routed, shared, hidden, output = (
        memory(each, k.grid[0], k.HIDDEN) for each in (k.routed, k.shared, k.input, k.output)
    )
    gate = None if k.gate is None else memory(k.gate, 1, k.HIDDEN)
    output.copy_(reference.add_shared_expert(None, routed, shared, hidden, gate))


def _select_topk(k, logits):
    op = SimpleNamespace(top_k=k.TOP_K, sigmoid=k.SIGMOID, renormalize=k.RENORMALIZE, scale=k.SCALE)
    scales, bias = (None if each is None else memory(each, k.EXPERTS) for each in (k.expert_scales, k.bias))
    weights, ids = reference.select_topk(op, logits, scales, bias)
    padding = torch.tensor(False) if k.is_padding is None else memory(k.is_padding, len(logits), 1)
    memory(k.weights, *weights.shape).copy_(weights.masked_fill(padding, 0))
    memory(k.ids, *ids.shape).copy_(ids.masked_fill(padding, -1))


@emulation
def router_topk(k):
    _select_topk(k, memory(k.hidden, k.tokens, k.HIDDEN).double() @ memory(k.gate, k.EXPERTS, k.HIDDEN).double().T)


@emulation
def router_select(k):
    _select_topk(k, memory(k.partials, k.grid[0], k.K_SPLITS, k.EXPERTS).sum(1))


def _local_experts(k, pairs):
    """Each pair's expert on this rank, or -1."""
    ids = memory(k.ids.view(torch.int32), pairs, k.id_stride)[:, 0].long()
    valid = (ids >= 0) & (ids < k.global_experts)
    local = ids if k.expert_map is None else memory(k.expert_map, k.global_experts)[ids * valid].long()
    return local.masked_fill(~valid, -1)


def _project(weights, global_scales, slabs, chunks, expert, activation, source, rows):
    projection = Projection(memory(weights, expert + 1, slabs, chunks, 2304), memory(global_scales, expert + 1))
    x = memory(source, int(rows.max()) + 1, 64 * chunks)[rows]
    x = x.view(reference.E4M3) if x.itemsize == 1 else x
    product = x.double() @ dequantize_packed(projection, expert).T
    # Gate and up rows alternate in eights.
    return product.unflatten(1, (-1, 2, 8)).transpose(1, 2).flatten(1) if activation.gated else product


@emulation
def moe_gemv(k):
    experts = _local_experts(k, k.grid[1] * k.CHOICES)
    total = torch.zeros(k.grid[1], k.grid[0] * (8 if k.ACTIVATION.gated else 16), dtype=torch.float64)
    for expert in experts[experts >= 0].unique().tolist():
        (pairs,) = torch.where(experts == expert)
        projection = k.weights, k.global_scales, k.slabs, k.chunks
        product = _project(*projection, expert, k.ACTIVATION, k.input, pairs // k.pairs_per_row)
        factors = 1 if k.router_weights is None else memory(k.router_weights, len(experts), 1)[pairs]
        total.index_add_(0, pairs // k.CHOICES, _activated(k.ACTIVATION, product * factors))
    memory(k.output, *total.shape).copy_(total)


@emulation
def moe_sort(k):
    experts, tiles, start = _local_experts(k, k.pairs), [], 0
    for expert in experts[experts >= 0].unique().tolist():
        (pairs,) = torch.where(experts == expert)
        end = start + len(pairs)
        memory(k.sorted_pairs, k.pairs)[start:end] = pairs
        for tiles_left in range(cdiv(len(pairs), k.tile_tokens), 0, -1):
            size = min(end - start, cdiv(cdiv(end - start, tiles_left), k.width_step) * k.width_step)
            tiles.append([expert, start, size, 0])
            start += size
    memory(k.tiles, len(tiles), 4).copy_(torch.tensor(tiles).view(-1, 4))
    memory(k.counts, 2).copy_(torch.tensor([len(tiles), 0]))


def _grouped_gemm(k, projection, activation, source, source_scales, pairs_per_row, output):
    for expert, start, size, _ in memory(k.tiles, int(scalar(k.counts)), 4).tolist():
        assert 0 < size <= k.TOKENS
        pairs = memory(k.sorted_pairs, start + size)[start:].long()
        rows = pairs // pairs_per_row
        product = _project(*projection, expert, activation, source, rows)
        if k.FP8 and activation is not Activation.NONE:
            product *= memory(source_scales, int(rows.max()) + 1, 1)[rows]
        result = _activated(activation, product).bfloat16()
        memory(output, int(pairs.max()) + 1, result.shape[1])[pairs] = result


@emulation
def moe_gemm(k):
    projection = k.weights, k.global_scales, k.slabs, k.chunks
    _grouped_gemm(k, projection, k.ACTIVATION, k.input, k.input_scales, k.pairs_per_row, k.output)


@emulation
def moe_gemm_fused(k):
    up = k.up_weights, k.up_global_scales, k.up_slabs, k.up_chunks
    down = k.down_weights, k.down_global_scales, k.down_slabs, k.down_chunks
    _grouped_gemm(k, up, k.ACTIVATION, k.hidden, None, k.top_k, k.activated)
    _grouped_gemm(k, down, Activation.NONE, k.activated, None, 1, k.output)


@emulation
def fp8_quantize(k):
    """Keeps the columns in their order, which is also how the emulated GEMM reads them."""
    rows = memory(k.input, k.rows, k.COLUMNS).float()
    scales = rows.abs().amax(1, keepdim=True).clamp_min(1e-30) / 448
    memory(k.output, k.rows, k.COLUMNS).copy_(reference.to_cache_dtype(rows, scales).view(torch.uint8))
    memory(k.scales, k.rows, 1).copy_(scales * (1 if k.factors is None else memory(k.factors, k.rows, 1)))


@emulation
def moe_sum(k):
    tokens, size = k.grid[0], 8 * k.row_vectors
    rows = memory(k.expert_outputs, tokens * k.top_k, size).float()
    rows = rows * (1 if k.router_weights is None else memory(k.router_weights, len(rows), 1))
    rows[_local_experts(k, len(rows)) < 0] = 0
    memory(k.output, tokens, size).copy_(rows.view(tokens, k.top_k, size).sum(1))


def _bf16(bits):
    return (bits & 0xFFFF).to(torch.int16).view(torch.bfloat16).double()


def dequantize_packed(projection, expert):
    """Decodes one expert as `dequant_to_bf16` of nvfp4_dequant.cuh does, in wgmma's operand layout."""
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


def _marlin_repack(b_q_weight, size_k, size_n, num_bits, **_):
    """Uses the reference that vLLM tests its repack kernel against."""
    codes = (b_q_weight[:, None] >> torch.arange(0, 32, 4)[:, None] & 15).flatten(0, 1)
    return marlin_weights(codes, size_k, size_n, num_bits, get_weight_perm(num_bits))
