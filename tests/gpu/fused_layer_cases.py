"""As kernel_cases.py, for the kernels of the fused layers."""

import itertools
import json
from dataclasses import replace

import torch

from serving.plugins.hopper.runtime import compile_variants
from serving.plugins.hopper.step.attention import Attention
from serving.plugins.hopper.step.heads import Heads
from serving.plugins.hopper.step.norms import Norms
from serving.plugins.hopper.step.unquantized import Unquantized
from serving.plugins.hopper.tiling import Activation
from testkit.layers import reference_ops as reference
from testkit.layers.attention_inputs import attention_batch, empty_cache, noise
from testkit.layers.random_layer import relative_error
from tests.gpu.kernel_cases import poisoned_output

NORMS = [
    Norms(2048, 1e-6),
    Norms(2816, 1e-6, branches=0),
    Norms(2816, 1e-6, sandwich=True, outputs=3),
    Norms(2816, 1e-6, branches=2, sandwich=True),
    Norms(328, 0.5, branches=2, sandwich=True),
]
HEADS = [
    Heads(128, 32, 4, 1e-6),
    Heads(128, 6, 1, 0.5, fp8=True, spatial=(20, 19)),
    Heads(256, 16, 8, 1e-6, fp8=True, norm_values=True),
    Heads(512, 16, 2, 1e-6, norm_values=True),
]
_SHAPES = [Attention(128, 32, 4, 0.2), Attention(128, 3, 1, 0.2, window=50)]
_SHAPES += [Attention(256, 16, 8, 0.1, window=1024), Attention(512, 16, 2, 0.1)]
ATTENTIONS = [replace(shape, fp8=fp8) for shape in _SHAPES for fp8 in (False, True)]
# Each request's new tokens, and its length with them.
BATCHES = {
    "first token": [(1, 1)],
    "one long": [(1, 20_011)],
    "around a tile and a window": [(1, length) for length in (15, 16, 17, 50, 51, 1024, 1025, 1040)],
    "many, one long, and padding": [*((1, 1 + 7 * n) for n in range(140)), (1, 9000), (0, 0), (0, 0)],
    "several tokens each": [(3, 3), (0, 40), (5, 1030), (20, 70)],
}
UNQUANTIZED = [
    Unquantized(8192, 2816),
    Unquantized(48, 96),
    Unquantized(4224, 2816, Activation.GELU_TANH),
    Unquantized(176, 2112, Activation.SILU),
]


def norm_cases():
    for kernel, tokens in itertools.product(NORMS, (1, 37)):
        count = kernel.outputs + kernel.sandwich + 2 * (kernel.branches == 2)
        branches = [noise(tokens, kernel.hidden) * (1 + n) for n in range(kernel.branches)]
        gains = [torch.tensor(gain, dtype=torch.bfloat16) for gain in (0.7, 3) if kernel.sandwich]
        arguments = (noise(tokens, kernel.hidden), branches, [noise(kernel.hidden) for _ in range(count)], *gains)
        pairs = zip(kernel.apply(*arguments), reference.norms(kernel, *arguments), strict=True)
        yield f"{kernel}, {tokens} tokens", max(relative_error(*pair) for pair in pairs)


def _beyond_rounding(result, exact, scale):
    """How much further it is from the truth than correct rounding would be."""
    rounded = reference.stored(exact, scale).float() * (1 if scale is None else scale)
    return float(((result - exact).abs() - (rounded - exact).abs()).max() / exact.std())


def head_cases():
    for kernel, tokens in itertools.product(HEADS, (3, 77)):
        cache = empty_cache(9, kernel.keys, 32, kernel.size, kernel.fp8, heads_first=tokens == 3)
        positions = torch.randint(0, 500, (3, tokens + 1) if any(kernel.spatial) else (tokens + 1,))[..., :tokens]
        weights = (noise(kernel.size), noise(kernel.size))
        inputs = (noise(tokens, (kernel.queries + 2 * kernel.keys) * kernel.size), positions, noise(500, kernel.size))
        # One token is padding, and the last has no slot at all.
        slots = torch.randperm(9 * 32)[: tokens - 1].index_fill(0, torch.tensor(1), -1)
        query_scale = torch.tensor(0.03) if kernel.fp8 and tokens > 3 else None
        queries = kernel.prepare(*inputs, weights, cache, slots, query_scale).float()
        exact, kept = reference.heads(kernel, *inputs, weights), slots >= 0
        name = f"{kernel}, {tokens} tokens"
        yield f"{name}, queries", _beyond_rounding(queries * (query_scale or 1), exact[0], query_scale)
        for part, result, truth, scale in zip(
            "kv", reference.cached(cache, slots[kept]), exact[1:], cache[1:], strict=True
        ):
            yield f"{name}, {part}", _beyond_rounding(result, truth[:-1][kept], scale if kernel.fp8 else None)
        written = reference.cached(cache, torch.arange(9 * 32))[0].isfinite().flatten(1).any(1)
        yield f"{name}, stray writes", abs(int(written.sum() - kept.sum()))


def attended(kernel, starts, lengths, queries, cache, tables):
    plan = kernel.plan(starts, lengths, len(queries))
    # In place of the kernel that writes the cache, after which the plan may be read early.
    return kernel.attend(plan, queries.clone(), cache, tables)


def attention_cases():
    for kernel, (number, (name, requests)) in itertools.product(ATTENTIONS, enumerate(BATCHES.items())):
        batch = attention_batch(kernel, requests, (16, 64, 48)[number % 3], heads_first=number % 2)
        poisoned_output(batch[2])
        result, expected = attended(kernel, *batch), reference.attention(kernel, *batch)
        yield f"{kernel}, {name}", relative_error(result.view(-1, kernel.size), expected.view(-1, kernel.size))


def replayed_attention_cases():
    """Captured on the shortest contexts, as vLLM does."""
    for kernel in ATTENTIONS[::3]:
        starts, lengths, *rest = attention_batch(kernel, [(1, 3000), (1, 40), (1, 700)], 16)
        shown, graph = lengths * 0, torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            result = attended(kernel, starts, shown, *rest)
        graph.replay()
        shown.copy_(lengths)
        graph.replay()
        yield f"{kernel}, replayed", relative_error(result, reference.attention(kernel, starts, lengths, *rest))


def unquantized_cases():
    for kernel, tokens in itertools.product(UNQUANTIZED, (1, 3, 8, 9, 130)):
        arguments = noise(tokens, kernel.columns), noise(kernel.rows, kernel.columns) / kernel.columns**0.5
        poisoned_output(arguments[0])
        result, expected = kernel.multiply(*arguments), reference.unquantized(kernel, *arguments)
        yield f"{kernel}, {tokens} tokens", relative_error(result, expected)


def variants():
    several = [variant for kernel in ATTENTIONS + UNQUANTIZED for variant in kernel.variants]
    return [*several, *(kernel.variant for kernel in NORMS + HEADS)]


def fused_layer_cases():
    compile_variants(variants())
    return *norm_cases(), *head_cases(), *attention_cases(), *unquantized_cases()


if __name__ == "__main__":
    torch.manual_seed(0)
    with torch.device("cuda"):
        print(json.dumps(dict([*fused_layer_cases(), *replayed_attention_cases()])))
