"""Small calls of every op, on the emulated kernels. Each case returns its error against float32, over its limit.

All sizes in a case differ, so that no two launch arguments can be swapped without effect.
"""

import itertools
from functools import partial
from unittest import mock

import torch

from serving.plugins.hopper.jit.launch import Kernel
from serving.plugins.hopper.jit.signature import kernel_signature
from serving.plugins.hopper.ops.activation import Activation
from serving.plugins.hopper.ops.attention.decode import DecodeAttention
from serving.plugins.hopper.ops.attention.qk_norm_rope import QkNormRope
from serving.plugins.hopper.ops.attention.sparse_mla import SparseMla
from serving.plugins.hopper.ops.linear import nvfp4_gemm, nvfp4_gemv
from serving.plugins.hopper.ops.linear.batched import BatchedLinear
from serving.plugins.hopper.ops.linear.bf16 import Bf16Linear
from serving.plugins.hopper.ops.moe.bf16 import Bf16Moe
from serving.plugins.hopper.ops.moe.dispatch import FP8_CONFIG, MEMORY_BOUND_CONFIGS
from serving.plugins.hopper.ops.moe.router import RouterTopK
from serving.plugins.hopper.ops.moe.shared import AddSharedExpert
from serving.plugins.hopper.ops.norm import AddRmsNorm
from serving.plugins.hopper.ops.speech.sampling import CodeSampler
from testkit.layers import reference_ops as reference
from testkit.layers.attention_inputs import attention_batch, empty_cache, randn_bf16, sparse_mla_batch
from testkit.layers.random_layer import PackedLayer, Shape, dequantize, frobenius_error, random_projection
from testkit.layers.vllm_layers import vllm_linear
from tests.plugins import speech_cases

BF16_LIMIT, FP8_LIMIT = 0.01, 0.07


def _error(results, expected, limit=BF16_LIMIT):
    errors = [frobenius_error(result.float(), exact) for result, exact in zip(results, expected, strict=True)]
    return float(torch.tensor(errors, dtype=torch.float32).max()) / limit


def _norm():
    op, scales = AddRmsNorm(64, 1e-6, branches=2, sandwich=True), (torch.tensor(x).bfloat16() for x in (0.7, 3))
    arguments = randn_bf16(3, 64), [randn_bf16(3, 64) for _ in range(2)], [randn_bf16(64) for _ in range(4)], *scales
    return _error(op.run(*arguments), reference.add_rms_norm(op, *arguments))


def _bf16_linear(tokens):
    op, arguments = Bf16Linear(48, 96, Activation.SILU), (randn_bf16(tokens, 96), randn_bf16(48, 96) / 10)
    return _error([op.run(*arguments)], [reference.bf16_linear(op, *arguments)])


def _nvfp4_linear(op, projection, layer):
    x = randn_bf16(5, 256)
    result = op.run(x, layer.weight, layer.weight_scale, layer.weight_global_scale, 170)
    return _error([result], [x.float() @ dequantize(projection).T])


def _qk_norm_rope():
    op = QkNormRope(128, 4, 2, 1e-6, fp8=True, mrope_sections=(20, 19))
    cache, slots, scale = empty_cache(3, 2, 48, 128, fp8=True), torch.randperm(144)[:6], torch.tensor(0.03).float()
    positions, weights = torch.randint(0, 50, (3, 9))[:, :7], (randn_bf16(128), randn_bf16(128))
    arguments = randn_bf16(7, 8 * 128), positions, randn_bf16(50, 128) / 2, weights
    queries = op.run(*arguments, cache, slots, scale).float() * scale
    exact_queries, *exact = reference.qk_norm_rope(op, *arguments)
    return _error([queries, *reference.read_cache(cache, slots)], [exact_queries, *(x[:6] for x in exact)], FP8_LIMIT)


def _attention():
    op = DecodeAttention(128, 4, 2, 0.2, fp8=True, window=70, pack=2)
    starts, lengths, queries, cache, block_table = attention_batch(op, [(3, 200), (1, 20), (2, 60)], 48)
    result = op.run(op.plan(starts, lengths, len(queries)), queries, cache, block_table)
    return _error([result], [reference.attention(op, starts, lengths, queries, cache, block_table)])


def _sparse_mla():
    op = SparseMla(8, 192, 0.1)
    arguments = sparse_mla_batch(op, [(1, 200), (1, 20)], 48)
    return _error([op.run(*arguments, prefetch=True)], [reference.sparse_mla(op, *arguments)])


def _batched_linear(tokens):
    x, weights = randn_bf16(tokens, 3, 256)[..., :192], randn_bf16(3, 200, 32)[:, :192].mT
    return _error([BatchedLinear.for_weights(weights).run(x, weights)], [reference.batched_linear(None, x, weights)])


def _shared_expert():
    arguments = *(randn_bf16(3, 64) for _ in range(3)), randn_bf16(1, 64) / 8
    return _error([AddSharedExpert(64).run(*arguments)], [reference.add_shared_expert(None, *arguments)])


def _router(op):
    hidden, gate = randn_bf16(5, op.hidden), randn_bf16(op.experts, op.hidden) / op.hidden**0.5
    scales, bias, padding = (
        0.5 + torch.rand(op.experts).bfloat16(),
        torch.rand(op.experts).float(),
        torch.arange(5) == 3,
    )
    weights, ids = op.run(hidden, gate, padding, scales, bias)
    exact, chosen = reference.router_topk(op, hidden, gate, scales, bias)
    return _error([weights, ids], [exact * ~padding[:, None], chosen.masked_fill(padding[:, None], -1).float()])


def _moe(layer, config, tokens, limit=BF16_LIMIT):
    hidden, weights, ids = layer.batch(tokens)
    output = torch.full_like(hidden, torch.nan)
    layer.forward(config, hidden, weights, ids, output)
    return _error([output], [layer.reference(hidden, weights, ids)], limit)


def op_cases():
    """Call inside a vLLM worker's context."""
    projection = random_projection(1, 170, 256)
    experts = PackedLayer(Shape(2, 128, 320, 6), torch.tensor([-1, 1, -1, -1, 0, -1, -1], dtype=torch.int32))
    predictor, code2wav = speech_cases.tiny_models()
    return {
        "norm": _norm,
        "BF16 GEMV": partial(_bf16_linear, 3),
        "BF16 GEMM": partial(_bf16_linear, 11),
        "NVFP4 GEMV": partial(_nvfp4_linear, nvfp4_gemv, projection, vllm_linear(projection)),
        "NVFP4 GEMM": partial(_nvfp4_linear, nvfp4_gemm, projection, vllm_linear(projection)),
        "QK-norm and RoPE": _qk_norm_rope,
        "decode attention": _attention,
        "sparse MLA": _sparse_mla,
        "batched GEMV": partial(_batched_linear, 5),
        "batched GEMM": partial(_batched_linear, 40),
        "shared expert": _shared_expert,
        "router": partial(_router, RouterTopK(6, 64, 2, True, sigmoid=True)),
        "router with a large gate": partial(_router, RouterTopK(272, 2048, 2, True, sigmoid=True, scale=2.5)),
        "BF16 MoE": partial(speech_cases.moe_error, Bf16Moe(256, 64, 128, 2), 5, 3),
        "code sampler": partial(speech_cases.sampler_error, CodeSampler(256, 24, 50, 0.8), 20),
        "code predictor": partial(speech_cases.predictor_error, predictor, 3),
        "code2wav": partial(speech_cases.streaming_error, code2wav, [1]),
        "MoE GEMV": partial(_moe, experts, None, 2),
        "fused MoE GEMM": partial(_moe, experts, MEMORY_BOUND_CONFIGS[20], 30),
        "FP8 MoE GEMM": partial(_moe, experts, FP8_CONFIG, 9, FP8_LIMIT),
    }


def run_case(case, edit=lambda _name, arguments: arguments):
    """`edit` maps each launch's kernel name and arguments to the arguments to launch with."""
    launch = Kernel.launch

    def edited(kernel, grid, cluster=1, /, **arguments):
        launch(kernel, grid, cluster, **edit(kernel.name, arguments))

    torch.manual_seed(0)
    # Uninitialized memory could still hold an earlier run's correct results.
    new_empty = torch.Tensor.new_empty
    with (
        mock.patch.object(Kernel, "launch", edited),
        mock.patch.object(torch.Tensor, "new_empty", lambda *args, **options: new_empty(*args, **options).zero_()),
    ):
        return case()


def _swapped(kernel, first, second, name, arguments):
    return arguments | {first: arguments[second], second: arguments[first]} if name == kernel else arguments


def _fails(case, edit):
    try:
        return not run_case(case, edit) < 1
    except (RuntimeError, IndexError, ValueError, AssertionError, AttributeError, ZeroDivisionError):
        return True


def _launches(case):
    launches = []
    run_case(case, lambda name, arguments: launches.append((name, arguments)) or arguments)
    return launches


def swap_outcomes(cases):
    """Swaps every two arguments of every kernel. Returns, by kernel, the pairs under what detected their swap."""
    first_launches, outcomes = {}, {}
    for case in cases.values():
        for name, arguments in _launches(case):
            first_launches.setdefault(name, (case, arguments))
    for name, (case, arguments) in first_launches.items():
        outcomes[name] = {"type check": [], "result": [], "nothing": []}
        for pair in itertools.combinations(arguments, 2):
            swap = partial(_swapped, name, *pair)
            try:
                kernel_signature(name).bind(swap(name, arguments))
            except TypeError:
                outcomes[name]["type check"].append(pair)
            else:
                outcomes[name]["result" if _fails(case, swap) else "nothing"].append(pair)
    return outcomes
