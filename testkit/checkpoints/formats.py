"""How each exporter stores a linear layer of `rows` outputs and `columns` inputs, and what it puts in config.json."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass

SCALAR = ("F32", ())


@dataclass(frozen=True)
class Format:
    tensors: Callable[[int, int], dict]
    settings: dict
    ignore_key: str = "ignore"

    def apply(self, config, tensors, layers, ignore=()):
        """Quantize the linear layers whose names match the regular expression `layers`."""
        stored = {}
        for name, (dtype, shape) in tensors.items():
            layer = name.removesuffix(".weight")
            if layer != name and len(shape) == 2 and re.search(layers, layer):
                stored |= {f"{layer}.{part}": entry for part, entry in self.tensors(*shape).items()}
            else:
                stored[name] = (dtype, shape)
        return config | {"quantization_config": self.settings | {self.ignore_key: list(ignore)}}, stored


def _modelopt(algorithm, **extra):
    return {"quant_method": "modelopt", "quant_algo": algorithm, "producer": {"name": "modelopt"}, **extra}


def _compressed(storage, weights, activations=None):
    group = {"targets": ["Linear"], "weights": weights | {"symmetric": True}, "input_activations": activations}
    return {
        "quant_method": "compressed-tensors",
        "format": storage,
        "quantization_status": "compressed",
        "config_groups": {"group_0": group},
    }


MODELOPT_NVFP4 = Format(
    lambda rows, columns: {
        "weight": ("U8", (rows, columns // 2)),
        "weight_scale": ("F8_E4M3", (rows, columns // 16)),
        "weight_scale_2": SCALAR,
        "input_scale": SCALAR,
    },
    _modelopt("NVFP4", group_size=16),
)
MODELOPT_W4A16 = Format(
    lambda rows, columns: {k: v for k, v in MODELOPT_NVFP4.tensors(rows, columns).items() if k != "input_scale"},
    _modelopt("W4A16_NVFP4", group_size=16),
)
MODELOPT_FP8 = Format(
    lambda rows, columns: {"weight": ("F8_E4M3", (rows, columns)), "weight_scale": SCALAR, "input_scale": SCALAR},
    _modelopt("FP8"),
)
BLOCK_FP8 = Format(
    lambda rows, columns: {
        "weight": ("F8_E4M3", (rows, columns)),
        "weight_scale_inv": ("F32", (math.ceil(rows / 128), math.ceil(columns / 128))),
    },
    {"quant_method": "fp8", "activation_scheme": "dynamic", "fmt": "e4m3", "weight_block_size": [128, 128]},
    "modules_to_not_convert",
)
COMPRESSED_FP8 = Format(
    lambda rows, columns: {"weight": ("F8_E4M3", (rows, columns)), "weight_scale": ("BF16", (rows, 1))},
    _compressed(
        "float-quantized",
        {"num_bits": 8, "type": "float", "strategy": "channel"},
        {"num_bits": 8, "type": "float", "strategy": "token", "dynamic": True},
    ),
)
COMPRESSED_INT4 = Format(
    lambda rows, columns: {
        "weight_packed": ("I32", (rows, columns // 8)),
        "weight_scale": ("BF16", (rows, columns // 128)),
        "weight_shape": ("I64", (2,)),
    },
    _compressed("pack-quantized", {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 128}),
)
_FP4_GROUPS = {"num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": 16}
COMPRESSED_NVFP4 = Format(
    lambda rows, columns: {
        "weight_packed": ("U8", (rows, columns // 2)),
        "weight_scale": ("F8_E4M3", (rows, columns // 16)),
        "weight_global_scale": ("F32", (1,)),
        "input_global_scale": ("F32", (1,)),
    },
    _compressed("nvfp4-pack-quantized", _FP4_GROUPS, _FP4_GROUPS | {"dynamic": "local"}),
)
COMPRESSED_MXFP4 = Format(
    lambda rows, columns: {
        "weight_packed": ("U8", (rows, columns // 2)),
        "weight_scale": ("U8", (rows, columns // 32)),
    },
    _compressed("mxfp4-pack-quantized", {"num_bits": 4, "type": "float", "strategy": "group", "group_size": 32}),
)
AWQ = Format(
    lambda rows, columns: {
        "qweight": ("I32", (columns, rows // 8)),
        "qzeros": ("I32", (columns // 128, rows // 8)),
        "scales": ("F16", (columns // 128, rows)),
    },
    {"quant_method": "awq", "bits": 4, "group_size": 128, "version": "gemm", "zero_point": True},
    "modules_to_not_convert",
)
GPTQ = Format(
    lambda rows, columns: {
        "qweight": ("I32", (columns // 8, rows)),
        "qzeros": ("I32", (columns // 128, rows // 8)),
        "scales": ("F16", (columns // 128, rows)),
        "g_idx": ("I32", (columns,)),
    },
    {"quant_method": "gptq", "bits": 4, "group_size": 128, "desc_act": False, "sym": True},
    "modules_to_not_convert",
)


# The layers that NVIDIA's Qwen3.6 has in each format. Its W4A16 layers store input scales, which nothing reads.
QWEN36_FP8 = r"language_model\..*\.(in_proj_(qkv|z)|out_proj|[qkvo]_proj)\b"
QWEN36_NVFP4 = r"language_model\..*\.(experts|shared_expert)\.|^lm_head"


def qwen36_mixed(config):
    """Adds the settings of NVIDIA's MIXED_PRECISION export of Qwen3.6, which name each quantized layer."""
    mixers = {
        "linear_attention": [f"linear_attn.{name}" for name in ("in_proj_qkv", "in_proj_z", "out_proj")],
        "full_attention": [f"self_attn.{name}_proj" for name in "qkvo"],
    }
    moe = ["mlp.experts", *(f"mlp.shared_expert.{name}_proj" for name in ("gate", "up", "down"))]
    layers = {f"model.language_model.layers.{n}": kind for n, kind in enumerate(config["text_config"]["layer_types"])}
    fp8 = sorted(f"{layer}.{name}" for layer, kind in layers.items() for name in mixers[kind])
    nvfp4 = sorted(["lm_head", *(f"{layer}.{name}" for layer in layers for name in moe)])

    def group(targets, **sizes):
        scheme = {"dynamic": False, "type": "float", **sizes}
        return {"input_activations": scheme, "weights": scheme, "targets": targets}

    settings = _modelopt(
        "MIXED_PRECISION",
        config_groups={"group_0": group(fp8, num_bits=8), "group_1": group(nvfp4, num_bits=4, group_size=16)},
        quantized_layers={name: {"quant_algo": "FP8"} for name in fp8}
        | {name: {"quant_algo": "W4A16_NVFP4", "group_size": 16} for name in nvfp4},
        ignore=["mtp.layers.0*", "mtp*"],
    )
    return config | {"quantization_config": settings}
