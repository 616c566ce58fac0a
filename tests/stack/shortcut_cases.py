"""Run by an engine's interpreter: what vLLM captures and warms up on a stand-in GPU, without and with shortcuts."""

import json
from unittest import mock

import torch

from serving.in_engine.stand_ins import gpu
from serving.in_engine.starter import build_only_needed_gates, capture_fewer_graphs

CASES = {
    "default": {"max_num_seqs": 512},
    "few requests": {"max_num_seqs": 64},
    "chosen": {"max_num_seqs": 512, "max_cudagraph_capture_size": 512},
    "piecewise": {"max_num_seqs": 512, "compilation_config": {"cudagraph_mode": "PIECEWISE"}},
    "draft": {"speculative_config": {"method": "ngram", "num_speculative_tokens": 2, "prompt_lookup_max": 3}},
}


def sizes():
    from serving.in_engine.stand_ins.layers import engine_config

    found = {}
    for name, arguments in json.loads(json.dumps(CASES)).items():
        config = engine_config(enforce_eager=False, max_num_batched_tokens=8192, **arguments)
        # The core resolves it again.
        config.__post_init__()
        graphs = config.compilation_config
        found[name] = [graphs.prefill_cudagraph_capture_token_sizes, graphs.decode_cudagraph_capture_request_sizes]
    return found


def warmed_gates():
    from vllm.model_executor.kernels.linear.cute_dsl import ll_bf16
    from vllm.model_executor.layers.fused_moe.router.gate_linear import GateLinear
    from vllm.model_executor.warmup import kernel_warmup

    from serving.in_engine.stand_ins.layers import building

    for name, logits in {"bfloat16": None, "float32": torch.float32}.items():
        with building(), mock.patch.multiple(ll_bf16, is_available=lambda: True, ll_bf16_gemm_kernel=mock.Mock()):
            kernel_warmup._warmup_ll_bf16_router_gemm(GateLinear(256, 8, out_dtype=logits, params_dtype=torch.bfloat16))
            if ll_bf16.ll_bf16_gemm_kernel.warmup.called:
                yield name


if __name__ == "__main__":
    gpu.install()
    sizes_before, gates_before = sizes(), [*warmed_gates()]
    build_only_needed_gates()
    capture_fewer_graphs()
    print(json.dumps({"sizes": [sizes_before, sizes()], "gates": [gates_before, [*warmed_gates()]]}))
