"""Kernel selection for a layer whose router weight applies to the input."""

import inspect
import os

from serving.in_engine.fake_gpu import cuda_platform
from serving.in_engine.fake_gpu.layers import worker_context
from serving.in_engine.probes import ProbeFinding, absent, combine_cases, present, probe
from serving.in_engine.probes.router_weight.cpu_forward import llama4
from serving.in_engine.sweep.layer import SweepLayer
from serving.in_engine.sweep.measurement import is_backend_rejection

# The FlashInfer function behind each format's monolithic TRT-LLM class.
_TRTLLM_KERNELS = {
    "bf16": "trtllm_bf16_moe",
    "fp8-tensor": "trtllm_fp8_per_tensor_scale_moe",
    "nvfp4": "trtllm_fp4_block_scale_moe",
    "int4": "trtllm_mxint4_block_scale_moe",
}


@probe("router-weight-selection", "Llama 4 gets kernels that cannot apply the router weight to the input")
def selection() -> ProbeFinding:
    os.environ["VLLM_USE_FLASHINFER_MOE_INT4"] = "1"
    with worker_context():
        problems = {"two experts per token": _check_top_2_rejected()}
        cuda_platform.set_capability(cuda_platform.B200)
        problems |= {f"{format} on B200": _check_kernel_scales_input(format) for format in _TRTLLM_KERNELS}
    return combine_cases(problems, "a kernel that cannot scale its input is not selected")


def _check_top_2_rejected() -> str | None:
    try:
        SweepLayer(llama4("fp8-channel", "triton"), top_k=2)
    except ValueError as error:
        if is_backend_rejection(error):
            return None
        raise
    return "accepted, though prepare() can scale the input only with top-1 routing"


def _check_kernel_scales_input(format: str) -> str | None:
    import flashinfer.fused_moe

    # TRT-LLM's INT4 kernel needs groups of 32, which this width gets.
    layer = SweepLayer(llama4(format, width=288 if format == "int4" else 256))
    if not layer.experts.quant_method.is_monolithic:
        return None
    parameters = inspect.signature(getattr(flashinfer.fused_moe, _TRTLLM_KERNELS[format])).parameters
    if "routing_logits" not in parameters:
        raise RuntimeError(f"cannot read the parameters of FlashInfer's {_TRTLLM_KERNELS[format]}")
    if "use_routing_scales_on_input" in parameters:
        return None
    return "gets a TRT-LLM kernel that routes by itself and has no option to scale its input"


@probe("router-weight-marlin-choice", "INT4 Llama 4 does not get Marlin, because its router weight is on the input")
def marlin_choice() -> ProbeFinding:
    with worker_context():
        on_input, on_output = (
            _kernel_name(SweepLayer(llama4("int4"), apply_router_weight_on_input=side)) for side in (True, False)
        )
    loses_marlin = "Marlin" in on_output and "Marlin" not in on_input
    return (present if loses_marlin else absent)(f"It gets {on_input}; with the weight on the output, {on_output}.")


def _kernel_name(layer: SweepLayer) -> str:
    method = layer.experts.quant_method
    return str(getattr(method, "experts_cls", type(method)).__name__)
