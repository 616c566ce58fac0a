"""Runs in an engine, on the fake GPU. Each function reports what vLLM does, for a test to check."""

import hashlib
import json
import os
import sys

import torch

from serving.in_engine.fake_gpu.cuda_platform import B200, H200, RTX5090, set_capability
from serving.in_engine.fake_gpu.kernels import install_weight_kernels
from serving.in_engine.fake_gpu.layers import (
    HIDDEN,
    TINY_MOE,
    engine_config,
    expert_layer,
    load_shard,
    modelopt,
    worker_context,
)
from serving.in_engine.probes import absent
from serving.in_engine.probes.engine.nvfp4_backends import nvfp4_backend_variables
from serving.in_engine.probes.formats import config_for
from serving.in_engine.reference import CheckpointError
from serving.in_engine.reference.formats import dequantize

# GPU, format, backend, width, gated: layers that stock vLLM prepares correctly.
UNAFFECTED_LAYERS = [
    (B200, "ModelOpt NVFP4", "auto", 176, True),
    (B200, "ModelOpt NVFP4", "cutlass", 704, True),
    (B200, "ModelOpt NVFP4", "flashinfer_cutedsl", 768, True),
    (RTX5090, "ModelOpt NVFP4", "auto", 768, True),
    (RTX5090, "ModelOpt NVFP4", "auto", 464, False),
    (RTX5090, "compressed-tensors NVFP4", "auto", 704, True),
    (H200, "ModelOpt NVFP4", "marlin", 176, True),
    (H200, "compressed-tensors FP8", "marlin", 176, True),
    (H200, "compressed-tensors MXFP4", "marlin", 256, True),
    (H200, "ModelOpt MXFP8", "marlin", 352, True),
    (H200, "GPTQ", "marlin", 352, True),
    (H200, "AWQ", "marlin", 352, True),
]


def report(value):
    return absent(json.dumps(value))


def prepared_weights():
    install_weight_kernels()
    digests = {}
    for gpu, format, backend, width, gated in UNAFFECTED_LAYERS:
        set_capability(gpu)
        with worker_context(config_for(format, moe_backend=backend)) as config:
            layer = expert_layer(config.quant_config, width, gated=gated)
            torch.manual_seed(0)
            for parameter in layer.parameters():
                parameter.data.copy_(torch.randint(1, 100, parameter.shape) if parameter.ndim == 3 else torch.tensor(1))
            layer.quant_method.process_weights_after_loading(layer)
        digests[f"{gpu} {format} {backend} {width}"] = {
            name: [*parameter.shape, hashlib.sha256(parameter.detach().double().numpy().tobytes()).hexdigest()]
            for name, parameter in layer.named_parameters()
        }
    return report(digests)


def nan_scales():
    """Report how the engine and the reference model handle three NaN scales, for each content of their blocks."""
    set_capability(B200)
    outcomes = {}
    with worker_context(config_for("ModelOpt NVFP4", moe_backend="cutlass")) as config:
        for case, last_byte in {"zeros": 0x88, "one low code": 0x01, "one high code": 0x10}.items():
            layer = expert_layer(config.quant_config, 128)
            for parameter in layer.parameters():
                parameter.data.fill_(1)
            layer.w2_weight_scale.data.view(torch.uint8)[1, :3, 2] = 0x7F
            layer.w2_weight.data[1, :3, 16:24] = 0
            layer.w2_weight.data[1, 2, 23] = last_byte
            parts = {part: getattr(layer, f"w2_{part}")[1] for part in ("weight", "weight_scale", "weight_scale_2")}
            try:
                reference = dequantize("down_proj", parts).values.double().sum().item()
            except CheckpointError as error:
                reference = str(error)
            try:
                layer.quant_method.process_weights_after_loading(layer)
                engine = layer.w2_weight_scale[1].float().sum().item()
            except ValueError as error:
                engine = str(error)
            outcomes[case] = {"engine": engine, "reference": reference}
    return report(outcomes)


def flashinfer_required_on_hopper():
    os.environ["VLLM_USE_FLASHINFER_MOE_FP4"] = "1"
    outcomes = {}
    for algorithm in ("NVFP4", "W4A16_NVFP4"):
        with worker_context(engine_config(TINY_MOE | {"quantization_config": modelopt(algorithm)})) as config:
            try:
                outcomes[algorithm] = expert_layer(config.quant_config, 128).quant_method.nvfp4_backend.name
            except NotImplementedError as error:
                outcomes[algorithm] = str(error)
    return report(outcomes)


def backend_probe_without_flashinfer():
    sys.modules["flashinfer"] = None
    try:
        return report(nvfp4_backend_variables().verdict)
    except ImportError as error:
        return report(f"needs {error.name}")


def odd_scales_at_an_uneven_split():
    with worker_context(config_for("ModelOpt NVFP4")) as config:
        layer = expert_layer(config.quant_config, 704, tp_size=8)
    try:
        load_shard(layer, "w13_weight_scale", "w1", torch.ones(700, HIDDEN // 16).to(torch.float8_e4m3fn))
    except ValueError as error:
        return report(str(error))
    return report("loaded")
