"""Random NVFP4 layers on torch's default device, in a checkpoint's format, with their float32 reference."""

from dataclasses import dataclass

import torch
from torch.nn import functional

from serving.plugins.hopper.ops.activation import Activation
from serving.plugins.hopper.ops.moe import gemm
from serving.plugins.hopper.ops.moe.dispatch import MoeDispatcher
from serving.plugins.hopper.ops.moe.weights import ExpertWeights, pack_projection

E2M1 = (0, 0.5, 1, 1.5, 2, 3, 4, 6)


@dataclass(frozen=True)
class Shape:
    experts: int
    width: int
    hidden: int
    top_k: int
    activation: Activation = Activation.SILU
    weight_on_input: bool = False
    scale_codes: int = 127


SHAPES = {
    "qwen3-omni": Shape(128, 768, 2048, 8),
    "gemma-4": Shape(128, 704, 2816, 8, Activation.GELU_TANH),
    "glm-5.3-tp8": Shape(256, 256, 6144, 8),
    "llama-4": Shape(16, 8192, 5120, 1, weight_on_input=True),
    "nemotron-3": Shape(128, 1856, 2688, 6, Activation.RELU2),
}


def random_projection(experts, rows, columns, scale_codes=127):
    """Returns FP4 values, block scales and global scales."""
    values = torch.randint(0, 256, (experts, rows, columns // 2), dtype=torch.uint8)
    # By default every E4M3 number that is not negative, with zero and the subnormal ones.
    scales = torch.randint(0, scale_codes, (experts, rows, columns // 16), dtype=torch.uint8)
    global_scales = (
        (0.5 + torch.rand(experts, dtype=torch.float32)) / (300 * columns**0.5) * 2 ** ((127 - scale_codes) / 8)
    )
    return values, scales.view(torch.float8_e4m3fn), global_scales


def dequantize(projection, expert=0):
    values, scales, global_scale = (tensor[expert] for tensor in projection)
    codes = torch.stack([values & 15, values >> 4], -1).flatten(1).long()
    numbers = torch.tensor([*E2M1, *(-value for value in E2M1)], dtype=torch.float32)
    return numbers[codes] * scales.float().repeat_interleave(16, 1) * global_scale


def activate(activation, gate, up):
    match activation:
        case Activation.SILU:
            return functional.silu(gate) * up
        case Activation.GELU_TANH:
            return functional.gelu(gate, approximate="tanh") * up
        case Activation.RELU2:
            return functional.relu(gate) ** 2


class RandomLayer:
    """`shape.experts` are on this rank, and `expert_map` places them among all.

    `up_over_gate` is each expert's ratio of the up projection's global scale to the gate's.
    """

    def __init__(self, shape, expert_map=None, up_over_gate=None):
        self.shape, self.expert_map = shape, expert_map
        self.up_over_gate = torch.ones(shape.experts, dtype=torch.float32) if up_over_gate is None else up_over_gate
        self.up = random_projection(
            shape.experts, shape.width * (1 + shape.activation.gated), shape.hidden, shape.scale_codes
        )
        self.down = random_projection(shape.experts, shape.hidden, shape.width, shape.scale_codes)

    def batch(self, tokens, skew=0.0):
        """Returns hidden states, routing weights and expert ids. A skew favours low-numbered experts."""
        count = self.shape.experts if self.expert_map is None else len(self.expert_map)
        scores = torch.rand(tokens, count, dtype=torch.float32) - skew * torch.arange(count) / count
        ids = scores.topk(self.shape.top_k).indices.int()
        hidden = torch.randn(tokens, self.shape.hidden, dtype=torch.bfloat16)
        return hidden, 0.1 + 0.8 * torch.rand(ids.shape, dtype=torch.float32), ids

    def reference(self, hidden, weights, ids):
        shape, total = self.shape, torch.zeros_like(hidden, dtype=torch.float32)
        for chosen in ids[ids >= 0].unique().tolist():
            expert = chosen if self.expert_map is None else int(self.expert_map[chosen])
            if expert < 0:
                continue
            tokens, choices = torch.where(ids == chosen)
            weight = weights[tokens, choices].unsqueeze(1)
            before, after = (weight, 1) if shape.weight_on_input else (1, weight)
            inner = (hidden[tokens].float() * before) @ dequantize(self.up, expert).T
            gate, up = inner[:, : shape.width], inner[:, shape.width :] * self.up_over_gate[expert]
            inner = activate(shape.activation, gate, up)
            total[tokens] += inner @ dequantize(self.down, expert).T * after
        return total


class PackedLayer(RandomLayer):
    """Launches the kernels directly, with a given GEMM config. With None it dispatches as a served layer does."""

    def __init__(self, shape, expert_map=None):
        super().__init__(shape, expert_map)
        up, down = pack_projection(*self.up, gated=shape.activation.gated), pack_projection(*self.down)
        self.experts = ExpertWeights(up, down, shape.activation, expert_map)

    def forward(self, config, hidden, weights, ids, output):
        if config is None:
            MoeDispatcher(self.experts).run(hidden, ids, weights, output, weight_on_input=self.shape.weight_on_input)
        elif self.shape.weight_on_input:
            gemm.run(self.experts, config, hidden * weights.to(hidden.dtype), ids, None, output)
        else:
            gemm.run(self.experts, config, hidden, ids, weights, output)


def frobenius_error(result, expected):
    return float((result - expected).norm() / expected.norm().clamp_min(1e-30))


def relative_error(result, expected):
    """The worst token's error, so that one wrong row cannot hide among thousands. NaN if anything is not finite."""
    return float(((result - expected).norm(dim=1) / expected.norm(dim=1).clamp_min(1e-30)).max())
