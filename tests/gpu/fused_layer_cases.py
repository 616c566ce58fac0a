"""As kernel_cases.py, for the kernels of the fused layers."""

import itertools
import json
from dataclasses import replace

import torch

from serving.plugins.hopper.jit.launch import compile_kernels
from serving.plugins.hopper.ops.activation import Activation
from serving.plugins.hopper.ops.attention.decode import DecodeAttention
from serving.plugins.hopper.ops.attention.qk_norm_rope import QkNorm, QkNormRope
from serving.plugins.hopper.ops.attention.sparse_mla import SparseMla
from serving.plugins.hopper.ops.linear.batched import BatchedLinear
from serving.plugins.hopper.ops.linear.bf16 import Bf16Linear
from serving.plugins.hopper.ops.moe.shared import AddSharedExpert
from serving.plugins.hopper.ops.norm import AddRmsNorm
from testkit.layers import reference_ops as reference
from testkit.layers.attention_inputs import attention_batch, empty_cache, randn_bf16, sparse_mla_batch
from testkit.layers.random_layer import relative_error
from tests.gpu.kernel_cases import ROUTERS, poisoned_output

NORMS = [
    AddRmsNorm(2048, 1e-6),
    AddRmsNorm(2816, 1e-6, branches=0),
    AddRmsNorm(2816, 1e-6, sandwich=True, outputs=3),
    AddRmsNorm(2816, 1e-6, branches=2, sandwich=True),
    AddRmsNorm(328, 0.5, branches=2, sandwich=True),
]
QK_NORM_ROPES = [
    QkNormRope(128, 32, 4, 1e-6),
    QkNormRope(128, 6, 1, 0.5, fp8=True, mrope_sections=(20, 19)),
    QkNormRope(256, 16, 8, 1e-6, fp8=True, norm_values=True),
    QkNormRope(512, 16, 2, 1e-6, norm_values=True),
    QkNormRope(128, 40, 8, 0.5, fp8=True, norm=QkNorm.WEIGHTLESS),
    QkNormRope(128, 10, 2, 0.0, norm=QkNorm.NONE, rope=False, temperature=0.1, temperature_interval=7),
    QkNormRope(256, 16, 0, 1e-6),
]
_SHAPES = [DecodeAttention(128, 32, 4, 0.2), DecodeAttention(128, 3, 1, 0.2, window=50)]
_SHAPES += [DecodeAttention(256, 16, 8, 0.1, window=1024), DecodeAttention(512, 16, 2, 0.1)]
_SHAPES += [DecodeAttention(256, 16, 8, 0.1, window=1024, pack=4), DecodeAttention(128, 6, 2, 0.2, window=3, pack=2)]
_SHAPES += [DecodeAttention(128, 2, 2, 0.2, pack=8)]
ATTENTIONS = [replace(shape, fp8=fp8) for shape in _SHAPES for fp8 in (False, True)]
# Each request's new tokens, and its length with them.
BATCHES = {
    "first token": [(1, 1)],
    "one long": [(1, 20_011)],
    "around a tile and a window": [(1, length) for length in (15, 16, 17, 50, 51, 1024, 1025, 1040)],
    "many, one long, and padding": [*((1, 1 + 7 * n) for n in range(140)), (1, 9000), (0, 0), (0, 0)],
    "several tokens each": [(3, 3), (0, 40), (5, 1030), (20, 70)],
    "draft tokens around a split's ends": [(5, length) for length in (5, 64, 65, 66, 68, 1024, 1026, 1039, 1041, 1043)],
}
SPARSE_MLAS = [SparseMla(8, 2048, 1 / 16), SparseMla(16, 2048, 1 / 16), SparseMla(64, 96, 0.1)]
# Requests as above, and the exponent of the smallest scale. vLLM's scales start at 2^-13, and the kernel's end at 2^5.
SPARSE_BATCHES = {
    "first token": ([(1, 1)], -9),
    "draft tokens": ([(6, 5000)], -13),
    "around a stage and the top-k, and padding": ([(3, 33), (3, 2049), (1, 0), (1, 700)], 3),
    "one split each": ([(70, 2100), (70, 90), (70, 300)], -9),
}
BATCHED_LINEARS = [BatchedLinear(512, 192, column_major=True), BatchedLinear(256, 512), BatchedLinear(48, 64, True)]
SHARED_EXPERTS = [AddSharedExpert(5120), AddSharedExpert(328)]
BF16_LINEARS = [
    Bf16Linear(8192, 2816),
    Bf16Linear(48, 96),
    Bf16Linear(4224, 2816, Activation.GELU_TANH),
    Bf16Linear(176, 2112, Activation.SILU),
]


def norm_cases():
    for op, tokens in itertools.product(NORMS, (1, 37)):
        count = op.outputs + op.sandwich + 2 * (op.branches == 2)
        branches = [randn_bf16(tokens, op.hidden) * (1 + n) for n in range(op.branches)]
        scales = [torch.tensor(scale, dtype=torch.bfloat16) for scale in (0.7, 3) if op.sandwich]
        arguments = (randn_bf16(tokens, op.hidden), branches, [randn_bf16(op.hidden) for _ in range(count)], *scales)
        pairs = zip(op.run(*arguments), reference.add_rms_norm(op, *arguments), strict=True)
        yield f"{op}, {tokens} tokens", max(relative_error(*pair) for pair in pairs)


def _beyond_rounding(result, exact, scale):
    """Returns the error in excess of that of correct rounding."""
    rounded = reference.to_cache_dtype(exact, scale).float() * (1 if scale is None else scale)
    return float(((result - exact).abs() - (rounded - exact).abs()).max() / exact.std())


def qk_norm_rope_cases():
    for op, tokens in itertools.product(QK_NORM_ROPES, (3, 77)):
        cache = empty_cache(9, op.num_kv_heads or 1, 32, op.head_size, op.fp8, heads_first=tokens == 3)
        positions = torch.randint(0, 500, (3, tokens + 1) if any(op.mrope_sections) else (tokens + 1,))[..., :tokens]
        weights = (randn_bf16(op.head_size), randn_bf16(op.head_size))
        inputs = (
            randn_bf16(tokens, (op.num_heads + 2 * op.num_kv_heads) * op.head_size),
            positions,
            randn_bf16(500, op.head_size),
        )
        # One token is padding, and the last has no slot at all.
        slots = torch.randperm(9 * 32)[: tokens - 1].index_fill(0, torch.tensor(1), -1)
        query_scale = torch.tensor(0.03) if op.fp8 and tokens > 3 else None
        queries = op.run(*inputs, weights, cache, slots if op.num_kv_heads else None, query_scale).float()
        exact, kept = reference.qk_norm_rope(op, *inputs, weights), slots >= 0
        name = f"{op}, {tokens} tokens"
        yield f"{name}, queries", _beyond_rounding(queries * (query_scale or 1), exact[0], query_scale)
        if not op.num_kv_heads:
            continue
        for part, result, expected, scale in zip(
            "kv", reference.read_cache(cache, slots[kept]), exact[1:], cache[1:], strict=True
        ):
            yield f"{name}, {part}", _beyond_rounding(result, expected[:-1][kept], scale if op.fp8 else None)
        written = reference.read_cache(cache, torch.arange(9 * 32))[0].isfinite().flatten(1).any(1)
        yield f"{name}, stray writes", abs(int(written.sum() - kept.sum()))


def plan_and_attend(op, starts, lengths, queries, cache, block_table):
    plan = op.plan(starts, lengths, len(queries))
    # The clone replaces the cache write, which must come between the plan and the attention kernel.
    return op.run(plan, queries.clone(), cache, block_table)


def attention_cases():
    for op, (number, (name, requests)) in itertools.product(ATTENTIONS, enumerate(BATCHES.items())):
        batch = attention_batch(op, requests, (16, 64, 48)[number % 3], heads_first=number % 2)
        poisoned_output(batch[2])
        result, expected = plan_and_attend(op, *batch), reference.attention(op, *batch)
        yield f"{op}, {name}", relative_error(result.view(-1, op.head_size), expected.view(-1, op.head_size))


def replayed_attention_cases():
    """Captures with the shortest contexts, as vLLM does, and replays with longer ones."""
    for op in ATTENTIONS[::3]:
        starts, lengths, *rest = attention_batch(op, [(1, 3000), (1, 40), (1, 700)], 16)
        captured_lengths, graph = lengths * 0, torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            result = plan_and_attend(op, starts, captured_lengths, *rest)
        graph.replay()
        captured_lengths.copy_(lengths)
        graph.replay()
        yield f"{op}, replayed", relative_error(result, reference.attention(op, starts, lengths, *rest))


def bf16_linear_cases():
    for op, tokens in itertools.product(BF16_LINEARS, (1, 3, 8, 9, 130)):
        arguments = randn_bf16(tokens, op.columns), randn_bf16(op.rows, op.columns) / op.columns**0.5
        poisoned_output(arguments[0])
        result, expected = op.run(*arguments), reference.bf16_linear(op, *arguments)
        yield f"{op}, {tokens} tokens", relative_error(result, expected)


def sparse_mla_cases():
    for op, (number, (name, (requests, exponent))) in itertools.product(SPARSE_MLAS, enumerate(SPARSE_BATCHES.items())):
        arguments = sparse_mla_batch(op, requests, (64, 192)[number % 2], exponent)
        poisoned_output(arguments[0])
        result, expected = op.run(*arguments, prefetch=number < 2), reference.sparse_mla(op, *arguments)
        yield f"{op}, {name}", relative_error(result.flatten(0, 1), expected.flatten(0, 1))


def batched_linear_cases():
    for op, tokens in itertools.product(BATCHED_LINEARS, (1, 6, 9, 32, 33)):
        x = randn_bf16(tokens, 3, op.columns + 64)[..., 64:]
        stored = randn_bf16(3, 2, *((op.columns, op.rows) if op.column_major else (op.rows, op.columns)))[:, 1]
        weights = stored.mT if op.column_major else stored
        result, expected = op.run(x, weights), reference.batched_linear(op, x, weights)
        yield f"{op}, {tokens} tokens", relative_error(result.flatten(0, 1), expected.flatten(0, 1))


def shared_expert_cases():
    for op, has_gate in itertools.product(SHARED_EXPERTS, (False, True)):
        gate = randn_bf16(1, op.hidden) / op.hidden**0.5 if has_gate else None
        arguments = *(randn_bf16(5, op.hidden) for _ in range(3)), gate
        yield f"{op}, {has_gate=}", relative_error(op.run(*arguments), reference.add_shared_expert(op, *arguments))


def kernels():
    several = [kernel for op in ATTENTIONS + BF16_LINEARS + SPARSE_MLAS + ROUTERS for kernel in op.kernels]
    return [*several, *(op.kernel for op in NORMS + QK_NORM_ROPES + BATCHED_LINEARS + SHARED_EXPERTS)]


def fused_layer_cases():
    compile_kernels(kernels())
    attention = *qk_norm_rope_cases(), *attention_cases(), *sparse_mla_cases()
    return *norm_cases(), *attention, *bf16_linear_cases(), *batched_linear_cases(), *shared_expert_cases()


if __name__ == "__main__":
    torch.manual_seed(0)
    with torch.device("cuda"):
        print(json.dumps(dict([*fused_layer_cases(), *replayed_attention_cases()])))
