"""Run by an engine on the stand-in GPU: real decoders of vLLM, with their own layers and with the fused ones."""

import dataclasses
import json
import logging
import os
import sys
from types import SimpleNamespace
from unittest import mock

import torch
from vllm.config import CUDAGraphMode
from vllm.forward_context import set_forward_context
from vllm.model_executor.model_loader.utils import initialize_model, process_weights_after_loading
from vllm.v1.worker.workspace import init_workspace_manager

from serving.in_engine.fake_gpu.layers import engine_config, worker_context
from serving.in_engine.probes import absent
from serving.plugins.hopper.runtime import compile_kernel
from serving.plugins.hopper.step.attention import Attention
from serving.plugins.hopper.step.heads import Heads
from serving.plugins.hopper.step.vllm_step import FUSED, NAME, run_step
from testkit.layers.random_layer import relative_error
from testkit.layers.random_weights import fill
from tests.gpu import fused_layer_cases
from tests.gpu.in_engine.varied_worker import vary_gains
from tests.gpu.small_decoders import MROPE, WINDOW, gemma, qwen
from tests.plugins import vllm_emulation
from tests.plugins.hopper_cases import switch_on

PAGE, PROMPTS = 16, (WINDOW + 9, 5)
IN_BF16 = "*.self_attn*"


def _config(hf_config, **options):
    # The stand-in has none of vLLM's compiled norms and activations.
    native = {"compilation_config": {"custom_ops": ["none"]}, "attention_backend": "TRITON_ATTN"}
    config = engine_config(hf_config, **native | options)
    priorities = config.kernel_config.ir_op_priority
    vars(priorities).update({operation.name: ["native"] for operation in dataclasses.fields(priorities)})
    return config


def _decoder(config):
    model = initialize_model(config)
    fill(model)
    vary_gains(model)
    process_weights_after_loading(model, config.model_config, torch.device("cpu"))
    for layer in _attentions(model.model):
        for name, scale in {"_q_scale": 0.02, "_k_scale": 0.05, "_v_scale": 0.03}.items():
            getattr(layer, name).fill_(scale)
        vllm_emulation.install_backend(layer)
    return model.model


def _attentions(decoder):
    return [layer.self_attn.attn for layer in decoder.layers]


def _step(config, decoder, counts, lengths, mode=CUDAGraphMode.NONE):
    draw, tables = torch.Generator().manual_seed(sum(lengths)), torch.arange(8).view(2, 4)
    places = [torch.arange(length - count, length) for count, length in zip(counts, lengths, strict=True)]
    slots = torch.cat([table[own // PAGE] * PAGE + own % PAGE for table, own in zip(tables, places, strict=True)])
    positions = torch.cat(places)
    if config.model_config.uses_mrope:
        positions = torch.stack([positions, positions // 2, 3 * positions])
    starts, names = torch.tensor([0, *counts]).cumsum(0), [layer.layer_name for layer in _attentions(decoder)]
    metadata = SimpleNamespace(query_start_loc=starts, seq_lens=torch.tensor(lengths), block_table=tables, causal=True)
    metadata.max_query_len = max(counts)
    options = {"slot_mapping": dict.fromkeys(names, slots), "cudagraph_runtime_mode": mode, "num_tokens": len(slots)}
    with set_forward_context(dict.fromkeys(names, metadata), config, **options), torch.inference_mode():
        return decoder(torch.randint(0, 1024, slots.shape, generator=draw), positions, None, None).float()


def _prompts_and_a_token(config, decoder):
    for layer in _attentions(decoder):
        layer.kv_cache = torch.zeros(8, layer.num_kv_heads, PAGE, 2 * layer.head_size, dtype=layer.kv_cache_torch_dtype)
    return _step(config, decoder, PROMPTS, PROMPTS), _step(config, decoder, (1, 1), [length + 1 for length in PROMPTS])


def _switch_on():
    switch_on()
    vllm_emulation.install()
    # Gemma imports it for a tag, and it would look up every compiled kernel.
    sys.modules["vllm.compilation.backends"] = mock.MagicMock()
    init_workspace_manager(torch.device("cpu"))


def _calls(owner, method):
    return mock.patch.object(owner, method, autospec=True, side_effect=getattr(owner, method))


def differences():
    """By model: from vLLM's own layers in a prompt and in the next token, and how often two of the kernels ran."""
    _switch_on()
    from serving.plugins.hopper.step import vllm_routed

    cases = {
        "Qwen": _config(qwen(IN_BF16)),
        "Qwen with M-RoPE": _config(qwen(IN_BF16, rope_parameters=MROPE)),
        "Gemma": _config(gemma()),
        "Gemma with an FP8 cache": _config(gemma(), kv_cache_dtype="fp8"),
    }
    seen = {}
    for case, config in cases.items():
        with worker_context(config), _calls(Heads, "prepare") as prepare, _calls(Attention, "attend") as attend:
            decoder = _decoder(config)
            # So that the prompts take vLLM's router, and the next token Patchbay's.
            with mock.patch.object(vllm_routed, "MOST_TOKENS", 2):
                ours = _prompts_and_a_token(config, decoder)
            FUSED[decoder] = None
            errors = list(map(relative_error, ours, _prompts_and_a_token(config, decoder)))
            seen[case] = {"errors": errors, "calls": [prepare.call_count, attend.call_count]}
    return absent(json.dumps(seen))


def steps_taken():
    """By graph mode, with graphs for up to 8 tokens: whether 2 tokens and 38 took the fused layers."""
    _switch_on()
    with worker_context(_config(qwen(IN_BF16))) as config:
        decoder, seen = _decoder(config), {}
        _prompts_and_a_token(config, decoder)
        config.compilation_config.max_cudagraph_capture_size = 8
        for mode in (CUDAGraphMode.NONE, CUDAGraphMode.PIECEWISE, CUDAGraphMode.FULL):
            for counts in ((1, 1), PROMPTS):
                with _calls(Heads, "prepare") as prepare:
                    _step(config, decoder, counts, PROMPTS, mode)
                seen.setdefault(mode.name, []).append(prepare.called)
    return absent(json.dumps(seen))


def refusals():
    """By case: whether the layers are fused, and what the plugin logged of them."""
    _switch_on()
    cases = {
        "NVFP4 attention": (qwen(), {}),
        "a bias": (qwen(IN_BF16, attention_bias=True), {}),
        "heads of this shape": (qwen(IN_BF16, head_dim=64), {}),
        "this rotary embedding": (qwen(IN_BF16, rope_parameters=MROPE | {"mrope_interleaved": False}), {}),
        "a cache in int8": (qwen(IN_BF16), {"kv_cache_dtype": "int8_per_token_head"}),
        "this routing": (qwen(IN_BF16, shared_expert_intermediate_size=64), {}),
        "--linear-backend": (gemma(), {"linear_backend": "marlin"}),
        "a soft cap": (gemma(attn_logit_softcapping=30.0), {}),
        "embeddings for each layer": (gemma(hidden_size_per_layer_input=64, vocab_size_per_layer_input=1024), {}),
        "switched off": (qwen(IN_BF16), {}),
    }
    from serving.plugins.hopper import vllm_linear

    vllm_linear.unpack_marlin, seen = mock.Mock(), {}
    for case, (hf_config, options) in cases.items():
        os.environ["VLLM_DISABLED_KERNELS"] = NAME if case == "switched off" else ""
        with worker_context(_config(hf_config, **options)) as config:
            decoder = _decoder(config)
            with mock.patch.object(logging.getLogger("vllm.patchbay"), "handle") as handle:
                run_step(decoder, None, None)
        seen[case] = [bool(FUSED[decoder]), [call.args[0].getMessage() for call in handle.call_args_list]]
    return absent(json.dumps(seen))


def compiled():
    """One variant of each kernel."""
    variants = {variant.name: variant for variant in fused_layer_cases.variants()}
    return absent(
        json.dumps({name: compile_kernel(name, each.preamble)[1:4].decode() for name, each in variants.items()})
    )
