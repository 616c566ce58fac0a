"""Experts that are quantized to NVFP4 while they load."""

from typing import Any
from unittest import mock

import torch

from serving.in_engine.fake_gpu.cuda_platform import B200, CudaToCpuMode, set_capability
from serving.in_engine.fake_gpu.layers import engine_config, expert_layer, worker_context
from serving.in_engine.probes import ProbeFinding, check_cases, import_or_skip, probe


@probe("online-nvfp4-rounding", "Online NVFP4 rounds scaled weights to BF16 before it quantizes them")
def online_nvfp4_rounding() -> ProbeFinding:
    set_capability(B200)
    return check_cases(_check_quantizer_input, {"nvfp4_per_token": ()}, "the quantizer gets the exact weights")


def _check_quantizer_input() -> str | None:
    online = import_or_skip("vllm.model_executor.layers.quantization.online.nvfp4")
    seen = []

    def record(values: Any, global_scale: Any, **_: Any) -> tuple[Any, Any]:
        seen.append((values.float() * global_scale).flatten())
        rows, columns = values.shape
        return torch.zeros(rows, columns // 2, dtype=torch.uint8), torch.zeros(rows, columns // 16)

    torch.manual_seed(0)
    with worker_context(engine_config(quantization="nvfp4_per_token")) as config:
        layer = expert_layer(config.quant_config, 128)
        weights = {name: torch.randn(getattr(layer, name).shape) for name in ("w13_weight", "w2_weight")}
        for name, weight in weights.items():
            setattr(layer, name, torch.nn.Parameter(weight.clone(), requires_grad=False))
        with mock.patch.object(online, "scaled_fp4_quant", record), CudaToCpuMode():
            layer.quant_method._quantize_weights(layer)
    exact = [weight.float() / getattr(layer, f"{name}_scale_2")[:, None, None] for name, weight in weights.items()]
    expected = torch.cat([scaled.flatten() for scaled in exact])
    error = float((torch.cat(seen) - expected).norm() / expected.norm())
    return None if error < 1e-5 else f"the quantizer gets weights with a relative error of {error:.4f}"
