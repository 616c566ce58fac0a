"""Non-gated experts, whose w13 has one shard instead of two."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from serving.in_engine.fake_gpu.kernels import install_weight_kernels
from serving.in_engine.fake_gpu.layers import HIDDEN, engine_config, expert_layer, worker_context
from serving.in_engine.probes import ProbeFinding, check_cases, probe, raised_in
from serving.in_engine.probes.formats import FORMATS, config_for

_WIDTH = 256
_NEMOTRON_WIDTH = 1856
_BLOCK = 128
# These parameters have the same size for any number of shards.
_UNSHARDED = ("w13_weight_shape", "w13_g_idx", "w13_input")


@probe("w13-allocation", "Non-gated experts allocate two w13 shards, and never initialize the second")
def w13_allocation() -> ProbeFinding:
    cases = {format: (partial(config_for, format),) for format in FORMATS}
    cases["WNA16"] = (partial(config_for, "GPTQ", quantization="moe_wna16"),)
    for scheme in ("fp8_per_tensor", "fp8_per_block"):
        cases[f"online {scheme}"] = (partial(engine_config, quantization=scheme),)
    return check_cases(_check_allocation, cases, "weights, scales and biases have one shard")


def _check_allocation(make_config: Callable[[], Any]) -> str | None:
    with worker_context(make_config()) as config:
        gated, single = (_w13_sizes(config.quant_config, gated) for gated in (True, False))
    return "w13 has two shards" if any(size * 2 != gated[name] for name, size in single.items()) else None


def _w13_sizes(quant: Any, gated: bool) -> dict[str, int]:
    layer = expert_layer(quant, _WIDTH, gated=gated, has_bias=True)
    return {
        name: parameter.numel()
        for name, parameter in layer.named_parameters()
        if name.startswith("w13") and not name.startswith(_UNSHARDED) and parameter.ndim > 1
    }


@probe("w13-block-padding", "Online block FP8 misplaces the padding and scales of non-gated experts")
def w13_block_padding() -> ProbeFinding:
    return check_cases(_check_padding, {"Nemotron-3 Nano": ()}, "w13 has 1920 rows, 15 scale blocks and a zero tail")


def _check_padding() -> str | None:
    torch.manual_seed(0)
    up = torch.randn(_NEMOTRON_WIDTH, HIDDEN, dtype=torch.bfloat16)
    with worker_context(engine_config(quantization="fp8_per_block", moe_backend="triton")) as config:
        layer = expert_layer(config.quant_config, _NEMOTRON_WIDTH, gated=False, num_experts=1)
        for name in ("w13_weight", "w2_weight"):
            # Simulates uninitialized memory.
            stale = torch.full(getattr(layer, name).shape, 1e4)
            setattr(layer, name, torch.nn.Parameter(stale, requires_grad=False))
        layer.w13_weight[0, :_NEMOTRON_WIDTH] = up
        layer.quant_method.process_weights_after_loading(layer)
    weight, scales = layer.w13_weight[0].float(), layer.w13_weight_scale_inv[0]
    blocks = math.ceil(_NEMOTRON_WIDTH / _BLOCK)
    if (len(weight), len(scales)) != (blocks * _BLOCK, blocks):
        return f"w13 has {len(weight)} rows and {len(scales)} scale blocks"
    if weight[_NEMOTRON_WIDTH:].any():
        return "the padding is not zero"
    restored = (weight * scales.repeat_interleave(_BLOCK, 0).repeat_interleave(_BLOCK, 1))[:_NEMOTRON_WIDTH]
    # E4M3 keeps three bits of mantissa.
    return None if torch.allclose(restored, up.float(), rtol=2**-3, atol=1e-3) else "rows of the weight are lost"


@probe("marlin-mxfp4-single-shard", "Marlin's MXFP4 repack assumes two shards, so non-gated experts fail to load")
def marlin_mxfp4_single_shard() -> ProbeFinding:
    install_weight_kernels()
    return check_cases(_check_repack, {"non-gated": (False,), "gated": (True,)}, "every weight and scale is repacked")


def _check_repack(gated: bool) -> str | None:
    with worker_context(config_for("compressed-tensors MXFP4", moe_backend="marlin")) as config:
        layer = expert_layer(config.quant_config, _WIDTH, gated=gated)
        if layer.w13_weight_packed.shape[1] != _WIDTH * (2 if gated else 1):
            return "w13 is allocated with two shards"
        stored = [tensor.data.random_(120, 128).clone() for tensor in (layer.w13_weight_packed, layer.w13_weight_scale)]
        try:
            layer.quant_method.process_weights_after_loading(layer)
        except AssertionError as error:
            if raised_in(error, "prepare_moe_fp4_layer_for_marlin"):
                return "the repack asserts that w13 has another shape"
            raise
    for before, after in zip(stored, (layer.w13_weight, layer.w13_weight_scale), strict=True):
        if not torch.equal(before.flatten().bincount(), after.data.contiguous().view(torch.uint8).flatten().bincount()):
            return "the repack loses values"
    return None
