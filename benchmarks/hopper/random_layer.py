"""A random NVFP4 expert layer on the GPU, in a checkpoint's format, with its float32 reference."""

from dataclasses import dataclass

import torch
from torch.nn import functional

from serving.plugins.hopper.experts import Experts, run_experts
from serving.plugins.hopper.layout import pack_projection
from serving.plugins.hopper.tiling import Activation

E2M1 = (0, 0.5, 1, 1.5, 2, 3, 4, 6)


@dataclass(frozen=True)
class Shape:
    experts: int
    width: int
    hidden: int
    top_k: int
    activation: Activation = Activation.SILU
    weight_on_input: bool = False


SHAPES = {
    "qwen3-omni": Shape(128, 768, 2048, 8),
    "gemma-4": Shape(128, 704, 2816, 8, Activation.GELU_TANH),
    "glm-5.3-tp8": Shape(256, 256, 6144, 8),
    "llama-4": Shape(16, 8192, 5120, 1, weight_on_input=True),
    "nemotron-3": Shape(128, 1856, 2688, 6, Activation.RELU2),
}


def _random_projection(experts, rows, columns):
    values = torch.randint(0, 256, (experts, rows, columns // 2), dtype=torch.uint8, device="cuda")
    # Every E4M3 number that is not negative, with zero and the subnormal ones.
    scales = torch.randint(0, 127, (experts, rows, columns // 16), dtype=torch.uint8, device="cuda")
    global_scales = (0.5 + torch.rand(experts, device="cuda")) / (300 * columns**0.5)
    return values, scales.view(torch.float8_e4m3fn), global_scales


class RandomLayer:
    def __init__(self, shape, expert_map=None):
        self.shape = shape
        gated = shape.activation.gated
        self._up = _random_projection(shape.experts, shape.width * (1 + gated), shape.hidden)
        self._down = _random_projection(shape.experts, shape.hidden, shape.width)
        self._values = torch.tensor([*E2M1, *(-value for value in E2M1)], device="cuda")
        up, down = pack_projection(*self._up, gated=gated), pack_projection(*self._down)
        self.experts = Experts(up, down, shape.activation, expert_map)

    def batch(self, tokens, skew=0.0):
        """Hidden states, chosen experts and router weights. With a skew, low-numbered experts are favoured."""
        count = self.experts.global_count
        scores = torch.rand(tokens, count, device="cuda") - skew * torch.arange(count, device="cuda") / count
        ids = scores.topk(self.shape.top_k).indices.int()
        hidden = torch.randn(tokens, self.shape.hidden, dtype=torch.bfloat16, device="cuda")
        return hidden, ids, 0.1 + 0.8 * torch.rand(ids.shape, device="cuda")

    def forward(self, schedule, hidden, ids, weights, output):
        if self.shape.weight_on_input:
            hidden, weights = hidden * weights.to(hidden.dtype), None
        run_experts(self.experts, schedule, hidden, ids, weights, output)

    def _matrix(self, projection, expert):
        values, scales, global_scale = (tensor[expert] for tensor in projection)
        codes = torch.stack([values & 15, values >> 4], -1).flatten(1).long()
        return self._values[codes] * scales.float().repeat_interleave(16, 1) * global_scale

    def reference(self, hidden, ids, weights):
        shape, total = self.shape, torch.zeros_like(hidden, dtype=torch.float32)
        for chosen in ids[ids >= 0].unique().tolist():
            expert = chosen if self.experts.expert_map is None else int(self.experts.expert_map[chosen])
            if expert < 0:
                continue
            tokens, choices = torch.where(ids == chosen)
            weight = weights[tokens, choices].unsqueeze(1)
            inner = (hidden[tokens].float() * (weight if shape.weight_on_input else 1)) @ self._matrix(
                self._up, expert
            ).T
            first, second = inner[:, : shape.width], inner[:, shape.width :]
            match shape.activation:
                case Activation.SILU:
                    inner = functional.silu(first) * second
                case Activation.GELU_TANH:
                    inner = functional.gelu(first, approximate="tanh") * second
                case Activation.RELU2:
                    inner = functional.relu(first) ** 2
            total[tokens] += inner @ self._matrix(self._down, expert).T * (1 if shape.weight_on_input else weight)
        return total


def relative_error(result, expected):
    """Of the worst token, so that one wrong row cannot hide among thousands. NaN if anything is not finite."""
    return float(((result - expected).norm(dim=1) / expected.norm(dim=1).clamp_min(1e-30)).max())
