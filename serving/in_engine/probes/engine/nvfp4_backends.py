"""MoE backend selection for NVFP4 experts."""

import importlib
import os
from typing import Any
from unittest import mock

from vllm import envs

from serving.in_engine.fake_gpu.cuda_platform import B200, H200, RTX5090, Capability, set_capability
from serving.in_engine.fake_gpu.layers import expert_layer, worker_context
from serving.in_engine.probes import ProbeFinding, absent, check_cases, present, probe, raised_in
from serving.in_engine.probes.engine.omni_stages import default_stages, qwen3_omni_folder
from serving.in_engine.probes.formats import config_for

_WIDTH = 256
_REJECTED = "an error"


def _variables(use: str, backend: str | None = None) -> dict[str, str]:
    return {"VLLM_USE_FLASHINFER_MOE_FP4": use} | ({"VLLM_FLASHINFER_MOE_BACKEND": backend} if backend else {})


@probe("nvfp4-backend-variables", "VLLM_USE_FLASHINFER_MOE_FP4 and VLLM_FLASHINFER_MOE_BACKEND are ignored")
def nvfp4_backend_variables() -> ProbeFinding:
    # Without FlashInfer its backends are rejected, which must not be mistaken for the bug.
    importlib.import_module("flashinfer")
    cases = {
        "throughput on B200": (B200, _variables("1", "throughput"), "FLASHINFER_CUTLASS"),
        "latency on B200": (B200, _variables("1", "latency"), "FLASHINFER_TRTLLM"),
        "latency on RTX 5090": (RTX5090, _variables("1", "latency"), "FLASHINFER_CUTLASS"),
        "masked_gemm on B200": (B200, _variables("1", "masked_gemm"), "FLASHINFER_CUTEDSL"),
        "1 on B200": (B200, _variables("1"), "FLASHINFER_TRTLLM"),
        "1 on H200": (H200, _variables("1"), _REJECTED),
        "0 on B200": (B200, _variables("0"), "VLLM_CUTLASS"),
        "--moe-backend marlin": (B200, _variables("1", "throughput"), "MARLIN", "marlin"),
    }
    return check_cases(_check_backend, cases, "they affect only NVFP4 experts, and are in the compile cache key")


def _check_backend(gpu: Capability, variables: dict[str, str], expected: str, flag: str = "auto") -> str | None:
    set_capability(gpu)
    with worker_context(config_for("ModelOpt NVFP4", moe_backend=flag)) as config:
        bf16_backend = _bf16_backend() if flag == "auto" else None
        with mock.patch.dict(os.environ, variables):
            if (chosen := _nvfp4_backend(config.quant_config)) != expected:
                return f"gives {chosen}, not {expected}"
            if bf16_backend and _bf16_backend() != bf16_backend:
                return "BF16 experts change backend too"
            unhashed = sorted(set(variables) - set(envs.compile_factors()))
    return f"the compile cache key lacks {', '.join(unhashed)}" if unhashed else None


def _nvfp4_backend(quant: Any) -> str:
    try:
        return str(expert_layer(quant, _WIDTH).quant_method.nvfp4_backend.name)
    except (NotImplementedError, ValueError) as error:
        if raised_in(error, "select_nvfp4_moe_backend"):
            return _REJECTED
        raise


def _bf16_backend() -> str:
    return str(expert_layer(None, _WIDTH).quant_method.unquantized_backend.name)


@probe("omni-forced-triton", "vllm-omni forces the Triton MoE backend, which NVFP4 experts reject", needs="omni")
def omni_forced_triton() -> ProbeFinding:
    set_capability(B200)
    config = _thinker_stage_config()
    with worker_context(config):
        nvfp4, bf16 = _nvfp4_backend(config.quant_config), _bf16_backend()
    if nvfp4 == _REJECTED and config.kernel_config.moe_backend == "triton":
        return present("The Thinker's stage sets moe_backend to triton, and its NVFP4 experts reject that")
    if nvfp4 == _REJECTED:
        raise RuntimeError("NVFP4 experts find no backend, for a reason other than Triton")
    return absent(f"NVFP4 experts get {nvfp4} and BF16 experts {bf16}")


def _thinker_stage_config() -> Any:
    """Return the VllmConfig that `vllm serve --omni` gives the first stage, with the default deploy file."""
    from vllm_omni.engine.stage_init_utils import build_vllm_config

    folder = qwen3_omni_folder()
    return build_vllm_config(default_stages(folder)[0], folder)[0]
