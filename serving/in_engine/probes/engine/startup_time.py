"""Unnecessary work during engine startup."""

from typing import Any
from unittest import mock

import torch

from serving.in_engine.fake_gpu.layers import engine_config, worker_context
from serving.in_engine.probes import ProbeFinding, absent, check_cases, probe

_MAX_GRAPH_TOKENS = 512
_MAX_SPARSE_GRAPHS = 23


@probe("unused-router-warm-up", "Startup compiles router kernels that the model never calls (startup time only)")
def unused_router_warm_up() -> ProbeFinding:
    cases = {"BF16 logits": (None, False), "float32 logits": (torch.float32, True)}
    return check_cases(_check_warm_up, cases, "the kernels are compiled only for a gate that calls them")


def _check_warm_up(logits: Any, calls_them: bool) -> str | None:
    from vllm.model_executor.kernels.linear.cute_dsl import ll_bf16
    from vllm.model_executor.layers.fused_moe.router.gate_linear import GateLinear
    from vllm.model_executor.warmup import kernel_warmup

    with worker_context(), mock.patch.multiple(ll_bf16, is_available=lambda: True, ll_bf16_gemm_kernel=mock.Mock()):
        gate = GateLinear(256, 8, out_dtype=logits, params_dtype=torch.bfloat16)
        assert gate.allow_ll_bf16_gemm == calls_them
        kernel_warmup._warmup_ll_bf16_router_gemm(gate)
        compiled = ll_bf16.ll_bf16_gemm_kernel.warmup.called
    return None if compiled == calls_them else f"they are {'' if compiled else 'not '}compiled"


@probe("dense-prefill-graphs", "On Hopper, prefill captures as many CUDA graphs as decode (startup time only)")
def dense_prefill_graphs() -> ProbeFinding:
    if not hasattr(engine_config().compilation_config, "prefill_cudagraph_capture_token_sizes"):
        return absent("prefill has no separate CUDA graph sizes")
    speculative = {"method": "ngram", "num_speculative_tokens": 2, "prompt_lookup_max": 3}
    cases = {
        "default": ({}, True),
        "explicit sizes": ({"max_cudagraph_capture_size": _MAX_GRAPH_TOKENS}, False),
        "piecewise only": ({"compilation_config": {"cudagraph_mode": "PIECEWISE"}}, False),
        "speculative decoding": ({"speculative_config": speculative}, False),
    }
    return check_cases(
        _check_graph_sizes, cases, "prefill has fewer graphs, unless decode uses them or they are explicit"
    )


def _check_graph_sizes(arguments: dict[str, Any], expect_sparse: bool) -> str | None:
    config = engine_config(enforce_eager=False, max_num_seqs=512, max_num_batched_tokens=8192, **arguments)
    # The engine core resolves the config a second time.
    config.__post_init__()
    graphs = config.compilation_config
    prefill, decode = graphs.prefill_cudagraph_capture_token_sizes, graphs.decode_cudagraph_capture_request_sizes
    if max(prefill) < _MAX_GRAPH_TOKENS or len(decode) <= _MAX_SPARSE_GRAPHS:
        return f"graphs are missing: prefill graphs end at {max(prefill)} tokens, and decode has {len(decode)}"
    return None if (len(prefill) <= _MAX_SPARSE_GRAPHS) == expect_sparse else f"prefill has {len(prefill)} graphs"
