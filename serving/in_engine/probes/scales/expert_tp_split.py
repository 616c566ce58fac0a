"""Experts under tensor parallelism, where a rank's shard is not a whole number of scale blocks."""

from dataclasses import dataclass
from typing import Any

import torch

from serving.in_engine.fake_gpu.cuda_platform import B200, set_capability
from serving.in_engine.fake_gpu.layers import HIDDEN, expert_layer, load_shard, worker_context
from serving.in_engine.probes import ProbeFinding, check_cases, probe
from serving.in_engine.probes.formats import config_for

_RANKS = 8
_E2M1 = (0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6)
_E8M0_BIAS = 127
_OK_DETAIL = "the ranks' outputs sum to the unsharded output"


@dataclass(frozen=True)
class BlockFormat:
    """A block-scaled weight format. Blocks of 16 have E4M3 scales, and blocks of 32 have E8M0 scales."""

    weight: str
    bits: int
    block: int

    def random_matrix(self, rows: int, columns: int) -> tuple[Any, Any]:
        steps = torch.randint(1, 9, (rows, columns // self.block))
        scales = steps.to(torch.float8_e4m3fn) if self.block == 16 else (_E8M0_BIAS - steps).to(torch.uint8)
        if self.bits == 8:
            return torch.randn(rows, columns).to(torch.float8_e4m3fn), scales
        return torch.randint(0, 256, (rows, columns // 2), dtype=torch.uint8), scales

    def dequantize(self, stored: Any, scales: Any) -> Any:
        if self.bits == 4:
            stored = torch.tensor(_E2M1)[torch.stack([stored & 0xF, stored >> 4], dim=-1).flatten(1).long()]
        factors = scales.double() if self.block == 16 else (scales.double() - _E8M0_BIAS).exp2()
        factors = factors.repeat_interleave(self.block, dim=1)
        # Columns of a last, partial block have no scale; the kernels pad one of zero.
        return stored.double() * torch.nn.functional.pad(factors, (0, stored.shape[1] - factors.shape[1]))

    def loaded(self, layer: Any, fused: str) -> Any:
        return self.dequantize(getattr(layer, f"{fused}_{self.weight}")[0], getattr(layer, f"{fused}_weight_scale")[0])


@probe("nvfp4-split-blocks", "Tensor parallelism splits NVFP4 scale blocks, so experts load wrong scales")
def nvfp4_split_blocks() -> ProbeFinding:
    set_capability(B200)
    cases = {
        "Gemma-4 at TP8": ("ModelOpt NVFP4", BlockFormat("weight", 4, 16)),
        "Gemma-4 from compressed-tensors": ("compressed-tensors NVFP4", BlockFormat("weight_packed", 4, 16)),
        "Nemotron-3 Nano at TP8": ("ModelOpt NVFP4", BlockFormat("weight", 4, 16), 1856, False),
    }
    return check_cases(_check_rank_sum, cases, _OK_DETAIL)


@probe("mx-split-blocks", "Tensor parallelism splits MXFP4 and MXFP8 scale blocks, so experts load wrong scales")
def mx_split_blocks() -> ProbeFinding:
    formats = {
        "compressed-tensors MXFP4": BlockFormat("weight_packed", 4, 32),
        "compressed-tensors MXFP8": BlockFormat("weight", 8, 32),
        "AutoRound MXFP4": BlockFormat("weight_packed", 4, 32),
    }
    return check_cases(
        _check_rank_sum, {format: (format, block_format) for format, block_format in formats.items()}, _OK_DETAIL
    )


def _check_rank_sum(format: str, block_format: BlockFormat, width: int = 704, gated: bool = True) -> str | None:
    torch.manual_seed(0)
    shards = {shard: block_format.random_matrix(width, HIDDEN) for shard in (("w1", "w3") if gated else ("w1",))}
    down = block_format.random_matrix(HIDDEN, width)
    inputs = torch.randn(4, HIDDEN, dtype=torch.float64)
    w13 = torch.cat([block_format.dequantize(*shard) for shard in shards.values()])
    expected = expert_output(inputs, w13, block_format.dequantize(*down), gated)
    total = torch.zeros_like(expected)
    with worker_context(config_for(format)) as config:
        for rank in range(_RANKS):
            layer = expert_layer(config.quant_config, width, gated=gated, tp_size=_RANKS)
            layer.moe_config.moe_parallel_config.tp_rank = rank
            for parameter in layer.parameters():
                parameter.data.fill_(2)  # simulates uninitialized memory
            for shard, (stored, scales) in (shards | {"w2": down}).items():
                fused = "w2" if shard == "w2" else "w13"
                load_shard(layer, f"{fused}_{block_format.weight}", shard, stored)
                load_shard(layer, f"{fused}_weight_scale", shard, scales)
            total += expert_output(inputs, block_format.loaded(layer, "w13"), block_format.loaded(layer, "w2"), gated)
    error = float((total - expected).norm() / expected.norm())
    return None if error < 1e-9 else f"the sum over ranks has a relative error of {error:.2f}"


def expert_output(inputs: Any, w13: Any, w2: Any, gated: bool) -> Any:
    projected = inputs @ w13.T
    if gated:
        gate, up = projected.chunk(2, dim=-1)
        return (torch.nn.functional.silu(gate) * up) @ w2.T
    return projected.relu().square() @ w2.T
