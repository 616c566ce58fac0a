"""Forward passes on fake kernels. Llama 4's router weight must scale each expert's input exactly once."""

import os
from collections.abc import Callable, Mapping
from typing import Any
from unittest import mock

import torch
from vllm.v1.worker.workspace import init_workspace_manager

from serving.in_engine.fake_gpu import cuda_platform
from serving.in_engine.fake_gpu.layers import worker_context
from serving.in_engine.probes import ProbeFinding, check_cases, probe
from serving.in_engine.probes.router_weight.fake_kernels import FakeKernels, install_humming_gpu
from serving.in_engine.sweep.layer import SweepLayer, relative_error
from serving.messages.sweep import Case

TOLERANCE = 0.02

InstallKernels = Callable[[FakeKernels], None]


def llama4(format: str, backend: str = "auto", *, width: int = 256) -> Case:
    return Case(format, backend, router_weight="input", width=width, hidden=512, experts=4)


@probe("router-weight-marlin", "Marlin scales Llama 4's expert input by the router weight twice")
def marlin() -> ProbeFinding:
    formats = ("nvfp4", "int4", "fp8-channel")
    return _run_cases(_check_forward, {format: (llama4(format, "marlin"), FakeKernels.marlin) for format in formats})


@probe("router-weight-modular", "CUTLASS and FlashInfer apply Llama 4's router weight again after prepare()")
def modular() -> ProbeFinding:
    def on_gpu(capability: cuda_platform.Capability, case: Case, install_kernels: InstallKernels) -> str | None:
        cuda_platform.set_capability(capability)
        return _check_forward(case, install_kernels)

    torch.ops._C.mxfp4_experts_quant_supported = lambda capability: capability >= 100
    cases = {
        "CUTLASS FP8": (cuda_platform.H200, llama4("fp8-channel", "cutlass"), FakeKernels.cutlass),
        "CUTLASS W4A8": (cuda_platform.H200, llama4("int4-fp8"), FakeKernels.cutlass),
        "FlashInfer CUTLASS": (cuda_platform.H200, llama4("bf16", "flashinfer_cutlass"), FakeKernels.flashinfer),
        "CUTLASS NVFP4": (cuda_platform.B200, llama4("nvfp4", "cutlass"), FakeKernels.cutlass),
        "CUTLASS MXFP4": (cuda_platform.B200, llama4("mxfp4-mxfp4", "cutlass"), FakeKernels.cutlass),
    }
    return _run_cases(on_gpu, cases)


@probe("router-weight-humming", "Humming is selected for Llama 4, then crashes in the first forward pass")
def humming() -> ProbeFinding:
    def with_gemm(kind: str) -> str | None:
        os.environ["VLLM_HUMMING_MOE_GEMM_TYPE"] = kind
        return _check_forward(llama4("nvfp4", "humming"), FakeKernels.humming)

    install_humming_gpu()
    return _run_cases(with_gemm, {kind: (kind,) for kind in ("indexed", "grouped")})


@probe("router-weight-humming-method", "--quantization humming applies Llama 4's router weight to the output")
def humming_method() -> ProbeFinding:
    install_humming_gpu()
    return _run_cases(_check_forward, {"INT4": (llama4("int4"), FakeKernels.humming, "humming")})


@probe("router-weight-lora", "A LoRA adapter on Llama 4's experts gets the router weight in the wrong place")
def lora() -> ProbeFinding:
    return _run_cases(_check_forward, {"Triton": (llama4("bf16", "triton"), FakeKernels.triton_with_lora)})


def _run_cases(check: Callable[..., str | None], cases: Mapping[str, tuple[Any, ...]]) -> ProbeFinding:
    with worker_context(), torch.no_grad():
        init_workspace_manager(torch.device("cpu"))
        torch.manual_seed(0)
        return check_cases(check, cases, "the layer matches float32 with the router weight on its input")


def _check_forward(case: Case, install_kernels: InstallKernels, quantization: str | None = None) -> str | None:
    layer = SweepLayer(case, quantization)
    hidden_states, logits = layer.draw_batch(16)
    layer.load([(hidden_states, logits)])
    kernels = FakeKernels(layer, logits.argmax(1))
    kernels.common()
    install_kernels(kernels)
    layer.prepare_kernel()

    def error(logits: Any) -> float:
        return relative_error(layer.forward(hidden_states, logits), layer.reference(hidden_states, logits))

    # Control: a router weight of 1 on the output cannot show the bug, so an error here is in the fake kernels.
    with mock.patch.object(layer.experts, "apply_router_weight_on_input", False):
        if not (control := error(logits + 12)) <= TOLERANCE:
            raise RuntimeError(f"the fake kernels do not match this release: relative error {control:.2f}")
    try:
        found = error(logits)
    except AssertionError:
        return "an assertion fails in the forward pass"
    return None if found <= TOLERANCE else f"relative error {found:.2f}"
