"""The `quantization_config` of each checkpoint format that the probes build layers for."""

from typing import Any

from serving.in_engine.fake_gpu.layers import TINY_MOE, engine_config, modelopt


def _compressed_tensors(layout: str, weights: dict[str, Any], inputs: dict[str, Any] | None) -> dict[str, Any]:
    group = {"targets": ["Linear"], "weights": {"symmetric": True} | weights, "input_activations": inputs}
    return {"quant_method": "compressed-tensors", "format": layout, "config_groups": {"group_0": group}, "ignore": []}


def _quark(dtype: str, scheme: str) -> dict[str, Any]:
    weight = {"dtype": dtype, "qscheme": scheme, "is_dynamic": False, "symmetric": True}
    return _quark_export(weight, weight | {"is_dynamic": scheme == "per_channel"})


def _quark_nvfp4() -> dict[str, Any]:
    values = {"dtype": "fp4", "qscheme": "per_group", "group_size": 16, "is_dynamic": False}
    scales = {"dtype": "fp8_e4m3", "qscheme": "per_tensor", "is_dynamic": False}
    return _quark_export([values, scales], [values | {"is_dynamic": True}, scales])


def _quark_export(weight: Any, inputs: Any) -> dict[str, Any]:
    return {
        "quant_method": "quark",
        "export": {"kv_cache_group": [], "pack_method": "reorder"},
        "global_quant_config": {"weight": weight, "input_tensors": inputs},
        "layer_quant_config": {},
        "layer_type_quant_config": {},
        "exclude": [],
    }


_FP8 = {"num_bits": 8, "type": "float"}
_INT8 = {"num_bits": 8, "type": "int"}
_PER_TOKEN = {"strategy": "token", "dynamic": True}
_NVFP4 = {"num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": 16}
_MXFP4 = {"num_bits": 4, "type": "float", "strategy": "group", "group_size": 32, "scale_dtype": "torch.uint8"}
_MXFP8 = _MXFP4 | {"num_bits": 8}
_INT4 = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 32}

FORMATS: dict[str, dict[str, Any]] = {
    "FP8": {"quant_method": "fp8", "activation_scheme": "dynamic"},
    "block FP8": {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]},
    "GPTQ": {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": True, "desc_act": False},
    "AWQ": {"quant_method": "awq", "bits": 4, "group_size": 32, "zero_point": True, "version": "gemm"},
    "ModelOpt FP8": modelopt("FP8"),
    "ModelOpt NVFP4": modelopt("NVFP4"),
    "ModelOpt MXFP8": modelopt("MXFP8"),
    "Quark FP8": _quark("fp8_e4m3", "per_tensor"),
    "Quark NVFP4": _quark_nvfp4(),
    "Quark INT8": _quark("int8", "per_channel"),
    "compressed-tensors FP8": _compressed_tensors("float-quantized", _FP8 | {"strategy": "channel"}, _FP8 | _PER_TOKEN),
    "compressed-tensors INT8": _compressed_tensors(
        "int-quantized", _INT8 | {"strategy": "channel"}, _INT8 | _PER_TOKEN
    ),
    "compressed-tensors INT4": _compressed_tensors("pack-quantized", _INT4, None),
    "compressed-tensors NVFP4": _compressed_tensors("nvfp4-pack-quantized", _NVFP4, _NVFP4 | {"dynamic": "local"}),
    "compressed-tensors MXFP4": _compressed_tensors("mxfp4-pack-quantized", _MXFP4, None),
    "compressed-tensors MXFP8": _compressed_tensors("mxfp8-quantized", _MXFP8, _MXFP8 | {"dynamic": True}),
    "AutoRound MXFP4": {
        "quant_method": "auto-round",
        "packing_format": "auto_round:llm_compressor",
        "data_type": "mx_fp",
        "bits": 4,
        "group_size": 32,
        "sym": True,
    },
}


def config_for(format: str, **engine_args: Any) -> Any:
    """Return the VllmConfig of a tiny checkpoint in this format."""
    return engine_config(TINY_MOE | {"quantization_config": FORMATS[format]}, **engine_args)
