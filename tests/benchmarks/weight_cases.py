"""Run by an engine on the fake GPU: the benchmark's weights in vLLM's own models, with a few narrow layers."""

import json
import sys
import tempfile
from pathlib import Path
from unittest import mock

import torch
from vllm.model_executor.model_loader.utils import initialize_model

from serving.in_engine.fake_gpu.cuda_platform import CudaToCpuMode
from serving.in_engine.fake_gpu.layers import engine_config, worker_context
from serving.in_engine.probes import absent
from serving.in_engine.probes.router_weight.fake_kernels import install_humming_gpu
from testkit.checkpoints.formats import BLOCK_FP8, COMPRESSED_FP8, MODELOPT_NVFP4
from testkit.checkpoints.random_models import gemma, qwen3_thinker_text, qwen36
from testkit.layers.random_layer import dequantize
from testkit.layers.random_weights import fill

NARROW = {"hidden_size": 256, "num_experts": 8, "vocab_size": 512}
PROJECTIONS = ("_proj.weight", "_qkvz.weight", "lm_head.weight", "w13_weight", "w2_weight")
TEXT_MODELS = {
    "gemma4": {"architectures": ["Gemma4ForCausalLM"], "model_type": "gemma4_text"},
    "qwen3_5_moe": {"architectures": ["Qwen3_5MoeForCausalLM"], "layer_types": ["linear_attention"]},
}


def _gain(tensors, stem):
    weight = tensors[stem].flatten(0, -2)
    if weight.dtype == torch.uint8:
        parts = weight, tensors[f"{stem}_scale"].flatten(0, -2), tensors[f"{stem}_scale_2"].flatten()[0]
        weight = dequantize([part[None] for part in parts])
    elif weight.dtype == torch.float8_e4m3fn:
        weight = weight.float() * tensors.get(f"{stem}_scale", tensors.get(f"{stem}_scale_inv")).float().mean()
    return round(float(weight.float().square().sum(1).mean().sqrt()), 3)


def _filled(folder):
    config = json.loads((folder / "config.json").read_text())
    if "text_config" in config:
        text = config["text_config"] | TEXT_MODELS[config["model_type"]]
        config = text | {"quantization_config": config["quantization_config"]}
    config |= NARROW | {"num_hidden_layers": 1}
    install_humming_gpu()
    # Gemma imports the compiler's passes, which need the compiled kernels.
    sys.modules["vllm.compilation.backends"] = mock.MagicMock()
    with worker_context(engine_config(config)) as engine, CudaToCpuMode():
        model = initialize_model(engine)
    for name, parameter in model.named_parameters():
        if (parameter.ndim > 1 or name.endswith(("A_log", "input_scale"))) and parameter.is_floating_point():
            parameter.data.fill_(torch.nan)
    fill(model)
    tensors = {name: parameter.data for name, parameter in model.named_parameters()}
    (router,) = (tensor for name, tensor in tensors.items() if name.endswith((".gate.weight", "router.proj.weight")))
    projections = [name for name in tensors if name.endswith(PROJECTIONS)]
    seen = {
        "not finite": [name for name, tensor in tensors.items() if not tensor.float().isfinite().all()],
        "gains": {name: _gain(tensors, name) for name in projections},
        "experts": str(next(tensors[name].dtype for name in projections if "w13" in name)),
        "final norm": sorted(set(model.model.norm.weight.tolist())),
        "router": router[:, :4].tolist(),
    }
    return absent(json.dumps(seen))


def qwen_nvfp4():
    return _filled(qwen3_thinker_text(Path(tempfile.mkdtemp())))


def qwen_fp8():
    return _filled(qwen3_thinker_text(Path(tempfile.mkdtemp()), BLOCK_FP8))


def qwen36_nvfp4():
    return _filled(qwen36(Path(tempfile.mkdtemp())))


def qwen36_fp8():
    return _filled(qwen36(Path(tempfile.mkdtemp()), BLOCK_FP8))


def gemma_nvfp4(storage=MODELOPT_NVFP4):
    return _filled(gemma(Path(tempfile.mkdtemp()), 1, storage))


def gemma_fp8():
    return gemma_nvfp4(COMPRESSED_FP8)
