"""NaN among the block scales of a ModelOpt NVFP4 checkpoint."""

from typing import Any

import torch
from vllm.model_executor.layers.linear import MergedColumnParallelLinear

from serving.in_engine.probes import Finding, examine, probe
from serving.in_engine.probes.formats import config_for
from serving.in_engine.stand_ins.gpu import B200, become
from serving.in_engine.stand_ins.layers import HIDDEN, building, expert_layer, load_shard

_WIDTH = 128
_NAN_BYTES = (0x7F, 0xFF)
_LARGEST_SCALE = 448.0


@probe("nan-block-scales", "A stray NaN block scale is refused as 'never loaded', or reaches the kernel")
def nan_block_scales() -> Finding:
    become(B200)
    cases = {"linear": (_stray_in_linear,), "experts": (_stray_in_experts,), "unloaded shard": (_unloaded_shard,)}
    with building(config_for("ModelOpt NVFP4", moe_backend="cutlass")) as config:
        return examine(
            lambda check: check(config.quant_config), cases, "NaN becomes 448, and an unloaded scale is refused"
        )


def _block_scales(rows: int, columns: int, *, strays: bool) -> Any:
    scales = torch.ones(rows, columns // 16).to(torch.float8_e4m3fn)
    if strays:
        scales.view(torch.uint8)[:2, 0] = torch.tensor(_NAN_BYTES)
    return scales


def _unrepaired(scales: Any) -> str | None:
    values = scales.float()
    if values.isnan().any():
        return "NaN reaches the kernel"
    clamped, untouched = int((values == _LARGEST_SCALE).sum()), int((values == 1).sum())
    return None if (clamped, untouched) == (2, values.numel() - 2) else "the repair gives other values than 448"


def _processed_linear(quant: Any, shards: list[Any]) -> Any | None:
    """A fused layer with these shards of scales loaded; None if vLLM refuses it as never loaded."""
    layer = MergedColumnParallelLinear(HIDDEN, [_WIDTH, _WIDTH], bias=False, quant_config=quant, prefix="gate_up_proj")
    layer.input_scale.data.fill_(1)
    layer.weight_scale_2.data.fill_(1)
    for shard, scales in enumerate(shards):
        layer.weight_scale.weight_loader(layer.weight_scale, scales, shard)
    try:
        layer.quant_method.process_weights_after_loading(layer)
    except RuntimeError as error:
        if "never loaded" in str(error):
            return None
        raise
    return layer


def _stray_in_linear(quant: Any) -> str | None:
    layer = _processed_linear(quant, [_block_scales(_WIDTH, HIDDEN, strays=strays) for strays in (False, True)])
    return "a loaded scale is refused as never loaded" if layer is None else _unrepaired(layer.weight_scale)


def _unloaded_shard(quant: Any) -> str | None:
    layer = _processed_linear(quant, [_block_scales(_WIDTH, HIDDEN, strays=False)])
    return None if layer is None else "is accepted"


def _stray_in_experts(quant: Any) -> str | None:
    layer = expert_layer(quant, _WIDTH)
    for parameter in layer.parameters():
        parameter.data.fill_(1)
    load_shard(layer, "w13_weight_scale", "w3", _block_scales(_WIDTH, HIDDEN, strays=True))
    load_shard(layer, "w2_weight_scale", "w2", _block_scales(HIDDEN, _WIDTH, strays=True))
    layer.quant_method.process_weights_after_loading(layer)
    return _unrepaired(layer.w13_weight_scale) or _unrepaired(layer.w2_weight_scale)
