"""Llama 4's router weight scales each expert's input: exactly once, and nothing else."""

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from vllm.v1.worker.workspace import init_workspace_manager

from serving.in_engine.probes import Finding, judge, probe
from serving.in_engine.probes.router_weight_kernels import Kernels
from serving.in_engine.stand_ins import gpu
from serving.in_engine.stand_ins.layers import building
from serving.in_engine.sweep.cases import Case
from serving.in_engine.sweep.layer import Layer, relative_error

TOLERANCE = 0.02
ONCE = "the layer matches float32 with the router weight on its input"


def llama4(format: str, backend: str = "auto", *, width: int = 256) -> Case:
    return Case(format, backend, router_weight="input", width=width, hidden=512, experts=4)


@probe("router-weight-marlin", "Marlin scales Llama 4's expert input by the router weight twice")
def marlin() -> Finding:
    with _running():
        formats = ("nvfp4", "int4", "fp8-channel")
        return judge({format: _fault(Layer(llama4(format, "marlin")), Kernels.marlin) for format in formats}, ONCE)


@probe("router-weight-modular", "CUTLASS and FlashInfer apply Llama 4's router weight again after prepare()")
def modular() -> Finding:
    with _running():
        faults = {
            "CUTLASS FP8": _fault(Layer(llama4("fp8-channel", "cutlass")), Kernels.cutlass),
            "CUTLASS W4A8": _fault(Layer(llama4("int4-fp8")), Kernels.cutlass),
            "FlashInfer CUTLASS": _fault(Layer(llama4("bf16", "flashinfer_cutlass")), Kernels.flashinfer),
        }
        gpu.become(gpu.B200)
        torch.ops._C.mxfp4_experts_quant_supported = lambda _: True
        faults["CUTLASS NVFP4"] = _fault(Layer(llama4("nvfp4", "cutlass")), Kernels.cutlass)
        faults["CUTLASS MXFP4"] = _fault(Layer(llama4("mxfp4")), Kernels.cutlass)
    return judge(faults, ONCE)


@probe("router-weight-humming", "Humming is selected for Llama 4, then asserts in the first forward pass")
def humming() -> Finding:
    faults = {}
    with _running():
        for gemm in ("indexed", "grouped"):
            os.environ["VLLM_HUMMING_MOE_GEMM_TYPE"] = gemm
            faults[gemm] = _fault(Layer(llama4("nvfp4", "humming")), Kernels.humming)
    return judge(faults, ONCE)


@probe("router-weight-humming-method", "--quantization humming puts Llama 4's router weight on the output")
def humming_method() -> Finding:
    with _running():
        return judge({"INT4": _fault(Layer(llama4("int4"), "humming"), Kernels.humming)}, ONCE)


@probe("router-weight-lora", "A LoRA adapter on Llama 4's experts gets the router weight in the wrong place")
def lora() -> Finding:
    with _running():
        return judge({"Triton": _fault(Layer(llama4("bf16", "triton")), Kernels.triton_with_lora)}, ONCE)


@contextlib.contextmanager
def _running() -> Iterator[None]:
    with building(), torch.no_grad():
        init_workspace_manager(torch.device("cpu"))
        torch.manual_seed(0)
        yield


def _fault(layer: Layer, stand_in: Callable[[Kernels], Any]) -> str | None:
    hidden_states, logits = layer.draw_batch(16)
    layer.load([(hidden_states, logits)])
    kernels = Kernels(layer, logits.argmax(1))
    kernels.common()
    stand_in(kernels)
    layer.prepare_kernel()

    def error(logits: Any) -> float:
        return relative_error(layer.forward(hidden_states, logits), layer.reference(hidden_states, logits))

    # A weight of 1 on the output leaves nothing to get wrong, unless the stand-ins are at fault.
    with mock.patch.object(layer.experts, "apply_router_weight_on_input", False):
        if not (control := error(logits + 12)) <= TOLERANCE:
            raise RuntimeError(f"the stand-in kernels do not fit this release: they are off by {control:.2f}")
    try:
        found = error(logits)
    except AssertionError:
        return "it asserts in the forward pass"
    return None if found <= TOLERANCE else f"relative error {found:.2f}"
