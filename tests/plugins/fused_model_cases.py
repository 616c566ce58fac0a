"""Runs in an engine, on the fake GPU: vLLM's real decoders, with their own layers and with the fused ones."""

import dataclasses
import json
import os
import sys
import tempfile
from functools import partial
from types import SimpleNamespace
from unittest import mock

import torch
from vllm.config import CompilationMode, CUDAGraphMode, set_current_vllm_config
from vllm.distributed import parallel_state
from vllm.distributed.device_communicators.shm_broadcast import MessageQueue
from vllm.forward_context import set_forward_context
from vllm.model_executor.model_loader.utils import initialize_model, process_weights_after_loading
from vllm.platforms import current_platform
from vllm.v1.worker.workspace import init_workspace_manager

from serving.in_engine.fake_gpu.layers import engine_config, worker_context
from serving.in_engine.fork_pool import run_in_forks
from serving.in_engine.probes import absent
from serving.in_engine.probes.formats import FORMATS
from serving.plugins.hopper.jit.compiler import compile_cubin
from serving.plugins.hopper.ops.attention.decode import DecodeAttention
from serving.plugins.hopper.ops.attention.qk_norm_rope import QkNormRope
from serving.plugins.hopper.ops.moe.bf16 import Bf16Moe
from serving.plugins.hopper.vllm.step import FUSED_DECODERS, KERNEL_NAME, run_step
from testkit.layers.random_layer import relative_error
from testkit.layers.random_weights import fill
from testkit.layers.vllm_layers import COMPRESSED
from tests.gpu import fused_layer_cases
from tests.gpu.in_engine.varied_worker import vary_gains
from tests.gpu.small_decoders import MROPE, WINDOW, gemma, llama, qwen, talker
from tests.plugins import vllm_emulation
from tests.plugins.hopper_cases import enable_plugin, plugin_log

PAGE, PROMPTS = 16, (WINDOW + 9, 5)
IN_BF16, ALL_REDUCE = "*.self_attn*", "tensor_model_parallel_all_reduce"


def small_config(hf_config, **options):
    # The fake GPU has none of vLLM's compiled norms and activations.
    native = {"compilation_config": {"custom_ops": ["none"]}, "attention_backend": "TRITON_ATTN"}
    config = engine_config(hf_config, **native | options)
    priorities = config.kernel_config.ir_op_priority
    vars(priorities).update({operation.name: ["native"] for operation in dataclasses.fields(priorities)})
    return config


def loaded(config, model, edit_weights=lambda _model: None):
    fill(model)
    vary_gains(model)
    edit_weights(model)
    process_weights_after_loading(model, config.model_config, torch.device("cpu"))
    return model


def _decoder(config, edit_weights=lambda _model: None):
    model = loaded(config, initialize_model(config), edit_weights)
    for layer in _attentions(model.model):
        for name, scale in {"_q_scale": 0.02, "_k_scale": 0.05, "_v_scale": 0.03}.items():
            getattr(layer, name).fill_(scale)
        vllm_emulation.install_backend(layer)
    return model.model


def _attentions(decoder):
    return [layer.self_attn.attn for layer in decoder.layers]


def _step(config, decoder, counts, lengths, mode=CUDAGraphMode.NONE):
    draw, tables = torch.Generator().manual_seed(sum(lengths)), torch.arange(8).int().view(2, 4)
    places = [torch.arange(length - count, length) for count, length in zip(counts, lengths, strict=True)]
    slots = torch.cat(
        [table[own // PAGE].long() * PAGE + own % PAGE for table, own in zip(tables, places, strict=True)]
    )
    positions = torch.cat(places)
    if config.model_config.uses_mrope:
        positions = torch.stack([positions, positions // 2, 3 * positions])
    starts, names = torch.tensor([0, *counts]).cumsum(0).int(), [layer.layer_name for layer in _attentions(decoder)]
    metadata = SimpleNamespace(
        query_start_loc=starts, seq_lens=torch.tensor(lengths).int(), block_table=tables, causal=True
    )
    metadata.max_query_len = max(counts)
    options = {"slot_mapping": dict.fromkeys(names, slots), "cudagraph_runtime_mode": mode, "num_tokens": len(slots)}
    with set_forward_context(dict.fromkeys(names, metadata), config, **options), torch.inference_mode():
        return decoder(torch.randint(0, 1024, slots.shape, generator=draw), positions, None, None).float()


def _prefill_and_decode(config, decoder):
    for layer in _attentions(decoder):
        layer.kv_cache = torch.zeros(8, layer.num_kv_heads, PAGE, 2 * layer.head_size, dtype=layer.kv_cache_torch_dtype)
    return _step(config, decoder, PROMPTS, PROMPTS), _step(config, decoder, (1, 1), [length + 1 for length in PROMPTS])


def enable_fused_layers():
    enable_plugin()
    vllm_emulation.install()
    # Gemma imports it for a tag, and it would look up every compiled kernel.
    sys.modules["vllm.compilation.backends"] = mock.MagicMock()
    from serving.plugins.hopper.vllm import linear

    # Only a large batch needs it, and Triton's interpreter is slow.
    linear.dequantize_marlin = mock.Mock()
    init_workspace_manager(torch.device("cpu"))


def calls(owner, method):
    return mock.patch.object(owner, method, autospec=True, side_effect=getattr(owner, method))


def _errors(config, decoder):
    """The fused layers' error against vLLM's own, in a prefill and in the next decode step."""
    from serving.plugins.hopper.ops.moe import router

    # So that the prefill uses vLLM's router, and the decode step Patchbay's.
    with mock.patch.object(router, "MAX_TOKENS", 2):
        fused = _prefill_and_decode(config, decoder)
        with mock.patch.dict(FUSED_DECODERS, {decoder: None}):
            return list(map(relative_error, fused, _prefill_and_decode(config, decoder)))


def _mixed_decoder(config):
    """A Qwen with a dense second layer, or a Gemma whose second layer scales its experts' output."""
    decoder = _decoder(config)
    for module in decoder.layers[1].modules():
        if hasattr(module, "routed_experts"):
            module.routed_scaling_factor = 0.5
    return decoder


def _talker_decoder(config):
    decoder = _decoder(config)
    for layer in decoder.layers:
        vllm_emulation.install_bf16_experts(layer.mlp)
    return decoder


def _mixed_qwen(dense=(1,)):
    in_bf16 = [f"*.layers.{index}.mlp*" for index in dense]
    return qwen(IN_BF16, *in_bf16, num_hidden_layers=4, mlp_only_layers=list(dense), intermediate_size=128)


def differences():
    """By model: the errors against vLLM's own layers, how often two of the ops ran, and the plugin's last log lines."""
    enable_fused_layers()
    mixed_gemma = gemma(num_hidden_layers=4, layer_types=["sliding_attention"] * 3 + ["full_attention"])
    cases = {
        "Qwen": (_decoder, small_config(qwen(IN_BF16))),
        "Qwen with M-RoPE": (_decoder, small_config(qwen(IN_BF16, rope_parameters=MROPE))),
        "Gemma": (_decoder, small_config(gemma())),
        "Gemma with an FP8 cache": (_decoder, small_config(gemma(), kv_cache_dtype="fp8")),
        "Llama": (_decoder, small_config(llama())),
        "Llama with a dense layer": (_decoder, small_config(llama(interleave_moe_layer_step=2, use_qk_norm=False))),
        "the talker": (_talker_decoder, small_config(talker(), moe_backend="triton")),
        "mixed Qwen": (_mixed_decoder, small_config(_mixed_qwen())),
        "mixed Gemma": (_mixed_decoder, small_config(mixed_gemma)),
    }
    seen = {}
    for case, (build, config) in cases.items():
        with worker_context(config), calls(QkNormRope, "run") as rope, calls(DecodeAttention, "run") as decode:
            decoder = build(config)
            with plugin_log() as lines, calls(Bf16Moe, "run") as bf16_moe:
                errors = _errors(config, decoder)
            seen[case] = {"errors": errors, "calls": [rope.call_count, decode.call_count], "log": lines}
            seen[case]["BF16 expert calls"] = bf16_moe.call_count
    return absent(json.dumps(seen))


def _rank_errors(configs, store, rank):
    from serving.plugins.hopper.layers import norm
    from serving.plugins.hopper.models import gemma4, pre_norm

    platform, seen = type(current_platform), {}
    # Gloo's all-reduce, in place of NCCL's.
    communicator = "vllm.distributed.device_communicators.base_device_communicator.DeviceCommunicatorBase"
    with (
        set_current_vllm_config(configs["Qwen"]),
        mock.patch.object(platform, "is_cuda_alike", lambda _: False),
        mock.patch.object(platform, "get_device_communicator_cls", lambda _: communicator),
        mock.patch.object(MessageQueue, "create_from_process_group"),
    ):
        parallel_state.init_distributed_environment(2, rank, f"file://{store}", rank, "gloo")
        parallel_state.initialize_model_parallel(2, 1, backend="gloo")
    for case, config in configs.items():
        with worker_context(config):
            decoder = _decoder(config, partial(_vary_shards, rank))
            # The fake GPU lacks the kernel of a sharded embedding.
            embedding = decoder.embed_tokens
            embedding.forward = lambda ids, weight=embedding.weight: weight[ids % len(weight)]
            with calls(QkNormRope, "run") as rope:
                seen[case] = {"errors": _errors(config, decoder), "calls": rope.call_count, "without all-reduces": []}
            users = [(gemma4, "all_reduce")] if case == "Gemma" else [(norm, ALL_REDUCE), (pre_norm, ALL_REDUCE)]
            for module, name in users[config.compilation_config.pass_config.fuse_allreduce_rms :]:
                with mock.patch.object(module, name, lambda partial_sum: partial_sum):
                    seen[case]["without all-reduces"] += _errors(config, decoder)
    return seen


def _vary_shards(rank, model):
    """`fill` gives all ranks the same shards, whose sum a norm could not tell from one of them."""
    for name, weight in model.named_parameters():
        if name.endswith(("o_proj.weight", "down_proj.weight", "w2_weight")):
            weight.data = weight.data.roll(rank, -2) * (5 if "o_proj" in name else 1)


def two_ranks():
    """For each of two processes, by model: the errors with the all-reduces, and with each kind of them removed."""
    enable_fused_layers()
    # Higher optimization levels import compiler passes that need vLLM's compiled kernels.
    options = {"tensor_parallel_size": 2, "optimization_level": 0}
    configs = {
        "Qwen": small_config(qwen(IN_BF16), **options),
        "Qwen with expert parallelism": small_config(qwen(IN_BF16), enable_expert_parallel=True, **options),
        "Gemma": small_config(gemma(), **options),
        "Llama, through vLLM's fused all-reduce": small_config(llama(), **options),
    }
    configs["Llama, through vLLM's fused all-reduce"].compilation_config.pass_config.fuse_allreduce_rms = True
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory() as folder:
        ranks = run_in_forks([partial(_rank_errors, configs, f"{folder}/store", rank) for rank in range(2)], 2, 600)
    return absent(json.dumps(ranks, default=str))


def steps_taken():
    """By CUDA graph mode, with graphs for up to 8 tokens: whether 2 tokens and 38 ran on the fused layers."""
    enable_fused_layers()
    with worker_context(small_config(qwen(IN_BF16))) as config:
        decoder, seen = _decoder(config), {}
        _prefill_and_decode(config, decoder)
        config.compilation_config.max_cudagraph_capture_size = 8
        with calls(QkNormRope, "run") as rope:
            _step(config, decoder, (1, 1), PROMPTS)
        seen["nothing compiled"], config.compilation_config.mode = rope.called, CompilationMode.VLLM_COMPILE
        for mode in (CUDAGraphMode.NONE, CUDAGraphMode.PIECEWISE, CUDAGraphMode.FULL):
            for counts in ((1, 1), PROMPTS):
                with calls(QkNormRope, "run") as rope:
                    _step(config, decoder, counts, PROMPTS, mode)
                seen.setdefault(mode.name, []).append(rope.called)
        with calls(QkNormRope, "run") as rope, mock.patch("torch.cuda.is_current_stream_capturing", lambda: True):
            _step(config, decoder, (1, 1), PROMPTS)
        seen["NONE in a capture"] = rope.called
    return absent(json.dumps(seen))


def mixed_warm_ups():
    """For two warm-ups of one size: the fused layers that ran, and the difference from vLLM's own output."""
    enable_fused_layers()
    with worker_context(small_config(_mixed_qwen())) as config:
        decoder, seen = _decoder(config), []
        _prefill_and_decode(config, decoder)
        config.compilation_config.max_cudagraph_capture_size = 8
        config.compilation_config.mode = CompilationMode.VLLM_COMPILE
        with mock.patch.dict(FUSED_DECODERS, {decoder: None}):
            expected = _step(config, decoder, (1, 1), PROMPTS)
        for _ in range(2):
            with calls(QkNormRope, "run") as rope:
                error = relative_error(_step(config, decoder, (1, 1), PROMPTS), expected)
            seen.append([rope.call_count, error])
    return absent(json.dumps(seen))


def rejections():
    """By case: whether any layer is fused, and the plugin's log lines."""
    enable_fused_layers()
    in_compressed_tensors = FORMATS[COMPRESSED] | {"ignore": ["lm_head", "re:.*mlp.gate$"]}
    cases = {
        "NVFP4 attention": (qwen(), {}),
        "NVFP4 attention from compressed-tensors": (qwen() | {"quantization_config": in_compressed_tensors}, {}),
        "a bias": (qwen(IN_BF16, attention_bias=True), {}),
        "this head size": (qwen(IN_BF16, head_dim=64), {}),
        "this RoPE variant": (qwen(IN_BF16, rope_parameters=MROPE | {"mrope_interleaved": False}), {}),
        "a KV cache in int8": (qwen(IN_BF16), {"kv_cache_dtype": "int8_per_token_head"}),
        "shared experts": (qwen(IN_BF16, "*.shared_expert*", shared_expert_intermediate_size=64), {}),
        "--linear-backend": (gemma(), {"linear_backend": "marlin"}),
        "a soft cap": (gemma(attn_logit_softcapping=30.0), {}),
        "per-layer embeddings": (gemma(hidden_size_per_layer_input=64, vocab_size_per_layer_input=1024), {}),
        "half dense": (_mixed_qwen(dense=(0, 2)), {}),
        "disabled": (qwen(IN_BF16), {}),
    }
    seen = {}
    for case, (hf_config, options) in cases.items():
        os.environ["VLLM_DISABLED_KERNELS"] = KERNEL_NAME if case == "disabled" else ""
        with worker_context(small_config(hf_config, **options)) as config:
            model = initialize_model(config)
            for parameter in model.parameters():
                parameter.data.fill_(1)
            process_weights_after_loading(model, config.model_config, torch.device("cpu"))
            with plugin_log() as lines:
                run_step(model.model, None, None)
        seen[case] = [bool(FUSED_DECODERS[model.model]), lines]
    os.environ["VLLM_DISABLED_KERNELS"] = ""
    # As in some MTP models.
    other = torch.nn.ModuleDict({"layers": torch.nn.ModuleDict({"0": torch.nn.Linear(1, 1)})})
    with plugin_log() as lines:
        run_step(other, None, None)
    seen["layers in a dict"] = [bool(FUSED_DECODERS[other]), lines]
    return absent(json.dumps(seen))


def compiled():
    """Compiles one specialization of each kernel."""
    kernels = {kernel.name: kernel for kernel in fused_layer_cases.kernels()}
    return absent(
        json.dumps({name: compile_cubin(name, each.preamble)[1:4].decode() for name, each in kernels.items()})
    )
