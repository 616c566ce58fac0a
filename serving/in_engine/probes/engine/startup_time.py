"""Work in an engine's start that no request needs."""

from typing import Any
from unittest import mock

import torch

from serving.in_engine.fake_gpu.layers import engine_config, worker_context
from serving.in_engine.probes import Finding, absent, check_cases, probe

_LARGEST_GRAPH = 512
_SPACED_GRAPHS = 23


@probe("unused-router-warm-up", "Each start compiles router kernels that the model cannot call (start time only)")
def unused_router_warm_up() -> Finding:
    cases = {"BF16 logits": (None, False), "float32 logits": (torch.float32, True)}
    return check_cases(_wrong_warm_up, cases, "the kernels are compiled only for a gate that calls them")


def _wrong_warm_up(logits: Any, calls_them: bool) -> str | None:
    from vllm.model_executor.kernels.linear.cute_dsl import ll_bf16
    from vllm.model_executor.layers.fused_moe.router.gate_linear import GateLinear
    from vllm.model_executor.warmup import kernel_warmup

    with worker_context(), mock.patch.multiple(ll_bf16, is_available=lambda: True, ll_bf16_gemm_kernel=mock.Mock()):
        gate = GateLinear(256, 8, out_dtype=logits, params_dtype=torch.bfloat16)
        assert gate.allow_ll_bf16_gemm == calls_them
        kernel_warmup._warmup_ll_bf16_router_gemm(gate)
        compiled = ll_bf16.ll_bf16_gemm_kernel.warmup.called
    return None if compiled == calls_them else f"they are {'' if compiled else 'not '}compiled"


@probe("dense-prefill-graphs", "On Hopper, prefill's own CUDA graphs are as many as decode's (start time only)")
def dense_prefill_graphs() -> Finding:
    if not hasattr(engine_config().compilation_config, "prefill_cudagraph_capture_token_sizes"):
        return absent("prefill has no graph sizes of its own")
    draft = {"method": "ngram", "num_speculative_tokens": 2, "prompt_lookup_max": 3}
    cases = {
        "default": ({}, True),
        "chosen sizes": ({"max_cudagraph_capture_size": _LARGEST_GRAPH}, False),
        "piecewise only": ({"compilation_config": {"cudagraph_mode": "PIECEWISE"}}, False),
        "a draft": ({"speculative_config": draft}, False),
    }
    return check_cases(
        _wrong_spacing, cases, "prefill's graphs are spaced out, unless decode uses them or they were chosen"
    )


def _wrong_spacing(arguments: dict[str, Any], spaced: bool) -> str | None:
    config = engine_config(enforce_eager=False, max_num_seqs=512, max_num_batched_tokens=8192, **arguments)
    # The core resolves it again.
    config.__post_init__()
    graphs = config.compilation_config
    prefill, decode = graphs.prefill_cudagraph_capture_token_sizes, graphs.decode_cudagraph_capture_request_sizes
    if max(prefill) < _LARGEST_GRAPH or len(decode) <= _SPACED_GRAPHS:
        return f"graphs are lost: prefill's end at {max(prefill)} tokens, and decode has {len(decode)}"
    return None if (len(prefill) <= _SPACED_GRAPHS) == spaced else f"prefill has {len(prefill)} graphs"
