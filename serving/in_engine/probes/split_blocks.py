"""NVFP4 experts under tensor parallelism, where a rank's even share is no whole number of scale blocks."""

from typing import Any

import torch

from serving.in_engine.probes import Finding, examine, probe
from serving.in_engine.probes.formats import config_for
from serving.in_engine.stand_ins.gpu import B200, become
from serving.in_engine.stand_ins.layers import HIDDEN, building, expert_layer, load_shard

_RANKS = 8
_BLOCK = 16
_E2M1 = (0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6)


@probe("nvfp4-split-blocks", "Tensor parallelism cuts through NVFP4 scale blocks, so experts load wrong scales")
def nvfp4_split_blocks() -> Finding:
    become(B200)
    cases = {
        "Gemma-4 at TP8": ("ModelOpt NVFP4", "weight", 704, True),
        "Gemma-4 from compressed-tensors": ("compressed-tensors NVFP4", "weight_packed", 704, True),
        "Nemotron-3 Nano at TP8": ("ModelOpt NVFP4", "weight", 1856, False),
    }
    return examine(_wrong_sum, cases, "the ranks' outputs add up to the whole expert's")


def _wrong_sum(format: str, weight: str, width: int, gated: bool) -> str | None:
    torch.manual_seed(0)
    shards = {shard: _random_matrix(width, HIDDEN) for shard in (("w1", "w3") if gated else ("w1",))}
    inputs = torch.randn(4, HIDDEN, dtype=torch.float64)
    down = _random_matrix(HIDDEN, width)
    wanted = _expert(inputs, torch.cat([_dequantize(*shard) for shard in shards.values()]), _dequantize(*down), gated)
    total = torch.zeros_like(wanted)
    with building(config_for(format)) as config:
        for rank in range(_RANKS):
            layer = expert_layer(config.quant_config, width, gated=gated, tp_size=_RANKS)
            layer.moe_config.moe_parallel_config.tp_rank = rank
            for parameter in layer.parameters():
                parameter.data.fill_(2)  # as memory that nothing has cleared
            for shard, (packed, scales) in (shards | {"w2": down}).items():
                fused = "w2" if shard == "w2" else "w13"
                load_shard(layer, f"{fused}_{weight}", shard, packed)
                load_shard(layer, f"{fused}_weight_scale", shard, scales)
            w13, w2 = (
                _dequantize(getattr(layer, f"{fused}_{weight}")[0], getattr(layer, f"{fused}_weight_scale")[0])
                for fused in ("w13", "w2")
            )
            total += _expert(inputs, w13, w2, gated)
    error = float((total - wanted).norm() / wanted.norm())
    return None if error < 1e-9 else f"the ranks' outputs add up with a relative error of {error:.2f}"


def _random_matrix(rows: int, columns: int) -> tuple[Any, Any]:
    packed = torch.randint(0, 256, (rows, columns // 2), dtype=torch.uint8)
    return packed, torch.randint(1, 9, (rows, columns // _BLOCK)).to(torch.float8_e4m3fn)


def _dequantize(packed: Any, scales: Any) -> Any:
    codes = torch.stack([packed & 0xF, packed >> 4], dim=-1).flatten(1).long()
    per_column = scales.double().repeat_interleave(_BLOCK, dim=1)
    # Columns of a last, partial block have no scale; the kernels pad one of zero.
    per_column = torch.nn.functional.pad(per_column, (0, codes.shape[1] - per_column.shape[1]))
    return torch.tensor(_E2M1, dtype=torch.float64)[codes] * per_column


def _expert(inputs: Any, w13: Any, w2: Any, gated: bool) -> Any:
    projected = inputs @ w13.T
    if gated:
        gate, up = projected.chunk(2, dim=-1)
        return (torch.nn.functional.silu(gate) * up) @ w2.T
    return projected.relu().square() @ w2.T
