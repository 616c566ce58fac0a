"""NaN among the block scales of an NVFP4 checkpoint."""

from typing import Any

import torch
from vllm.model_executor.layers.linear import MergedColumnParallelLinear

from serving.in_engine.fake_gpu.cuda_platform import B200, set_capability
from serving.in_engine.fake_gpu.layers import HIDDEN, expert_layer, worker_context
from serving.in_engine.probes import ProbeFinding, check_cases, probe
from serving.in_engine.probes.formats import config_for

_WIDTH = 128
_NAN_BYTES = (0x7F, 0xFF)
# Bytes of two FP4 codes: 0 and -0, and what ModelOpt stores after dividing a block by NaN.
_ZEROS, _OVERWRITTEN = 0x80, 0x77
_MODELOPT = "ModelOpt NVFP4"


@probe("nan-block-scales", "A NaN block scale is misreported as 'never loaded', or reaches the kernel")
def nan_block_scales() -> ProbeFinding:
    set_capability(B200)
    cases: dict[str, tuple[Any, ...]] = {
        f"{format} {scales}": (_check_nan_scale, format, scales)
        for format in (_MODELOPT, "compressed-tensors NVFP4", "Quark NVFP4")
        for scales in ("weight_scale", "w13_weight_scale", "w2_weight_scale")
    }
    cases["unloaded shard"] = (_check_unloaded_shard,)
    return check_cases(
        lambda check, *arguments: check(*arguments),
        cases,
        "NaN is rejected unless its block is zero, and so is an unloaded scale",
    )


def _layer_of_ones(quant: Any, *, experts: bool) -> Any:
    layer = expert_layer(quant, _WIDTH) if experts else _linear(quant)
    for parameter in layer.parameters():
        parameter.data.fill_(1)
    return layer


def _linear(quant: Any) -> Any:
    return MergedColumnParallelLinear(HIDDEN, [_WIDTH, _WIDTH], bias=False, quant_config=quant, prefix="mlp.gate_up")


def _load_error(layer: Any) -> str | None:
    try:
        layer.quant_method.process_weights_after_loading(layer)
    except (RuntimeError, ValueError) as error:
        if "never loaded" in str(error) or "NaN" in str(error):
            return str(error)
        raise
    return None


def _check_nan_scale(format: str, scales: str) -> str | None:
    weight = scales.removesuffix("_scale") + ("_packed" if format.startswith("compressed-tensors") else "")
    with worker_context(config_for(format, moe_backend="cutlass")) as config:
        harmless, damaged = (_layer_of_ones(config.quant_config, experts=scales != "weight_scale") for _ in range(2))
        for layer, codes in ((harmless, _ZEROS), (damaged, _OVERWRITTEN)):
            # The second block of two rows.
            getattr(layer, scales).data.view(torch.uint8).flatten(0, -2)[-2:, 1] = torch.tensor(_NAN_BYTES)
            getattr(layer, weight).data.flatten(0, -2)[-2:, 8:16] = codes
        if _load_error(harmless):
            return "a NaN scale is rejected, even for a block of zeros"
        prepared = getattr(harmless, scales).float()
        if prepared.isnan().any():
            return "NaN reaches the kernel"
        if int((prepared != 1).sum()) > len(_NAN_BYTES):
            return "the repair changes other scales"
        error_message = _load_error(damaged)
    if error_message is None:
        return "a block whose weights are lost is accepted"
    return None if "mlp." in error_message else "the error does not name the layer"


def _check_unloaded_shard() -> str | None:
    with worker_context(config_for(_MODELOPT)) as config:
        layer = _linear(config.quant_config)
        layer.input_scale.data.fill_(1)
        layer.weight_scale_2.data.fill_(1)
        layer.weight.data.zero_()
        layer.weight_scale.weight_loader(layer.weight_scale, torch.ones(_WIDTH, HIDDEN // 16), 0)
        return None if "never loaded" in (_load_error(layer) or "") else "is accepted"
