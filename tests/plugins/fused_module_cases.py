"""As fused_model_cases.py, for the models that vLLM does not compile, and for Gemma-4's draft model."""

import inspect
import json
from types import SimpleNamespace
from unittest import mock

import torch
from triton.runtime.interpreter import InterpretedFunction
from triton.runtime.jit import JITFunction
from vllm.config import CUDAGraphMode, replace
from vllm.forward_context import set_forward_context
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.platforms import current_platform

from serving.in_engine.fake_gpu.layers import checkpoint_folder, worker_context
from serving.in_engine.probes import absent
from serving.plugins.hopper.ops.attention.decode import DecodeAttention
from serving.plugins.hopper.ops.attention.sparse_mla import SelectedTokens, SparseMla
from serving.plugins.hopper.vllm.step import FUSED_DECODERS
from testkit.layers import reference_ops as reference
from testkit.layers.attention_inputs import mla_tokens, randn_bf16
from testkit.layers.random_layer import relative_error
from tests.gpu import small_decoders
from tests.plugins import vllm_emulation
from tests.plugins.fused_model_cases import calls, enable_fused_layers, loaded, small_config
from tests.plugins.hopper_cases import plugin_log

LENGTHS, NEW_TOKENS = (150, 20), 3
POSITIONS = torch.cat([torch.arange(length - NEW_TOKENS, length) for length in LENGTHS])
ROW_REQUESTS = torch.arange(len(POSITIONS), dtype=torch.int32) // NEW_TOKENS


def _unfused(*modules):
    return mock.patch.dict(FUSED_DECODERS, dict.fromkeys(modules))


def qwen3_next_block():
    """By tokens: the error against vLLM's block. The first two take the GEMVs."""
    enable_fused_layers()
    from vllm.model_executor.models.qwen3_next import Qwen3NextSparseMoeBlock

    with worker_context(small_config(small_decoders.qwen3_next_block())) as config, plugin_log() as lines:
        block = Qwen3NextSparseMoeBlock(config, "model.layers.0.mlp")
        loaded(config, block)
        errors = {}
        for tokens in (1, 2, 9):
            hidden = randn_bf16(tokens, config.model_config.get_hidden_size())
            with set_forward_context(None, config), torch.inference_mode():
                fused = block(hidden).float()
            with set_forward_context(None, config), torch.inference_mode(), _unfused(block):
                errors[tokens] = relative_error(fused, block(hidden).float())
    return absent(json.dumps({"errors": errors, "log": lines[-1]}))


def gemma_draft():
    """For a step with draft tokens, outside and inside a capture: the error, and the packs of the decode kernel."""
    enable_fused_layers()
    draft = {"method": "mtp", "model": checkpoint_folder(small_decoders.gemma_draft()), "num_speculative_tokens": 2}
    with worker_context(small_config(small_decoders.gemma(), speculative_config=draft)) as config:
        initialize_model(config)
        draft_config = replace(config, model_config=config.speculative_config.draft_model_config)
        model, seen = loaded(draft_config, initialize_model(draft_config)), {}
        layers = [layer.self_attn.attn for layer in model.model.layers]
        for layer in layers:
            layer.kv_cache = randn_bf16(20, layer.num_kv_heads, 16, 2 * layer.head_size)
            vllm_emulation.install_backend(layer)
        metadata = SimpleNamespace(
            query_start_loc=torch.arange(3).int() * NEW_TOKENS,
            seq_lens=torch.tensor(LENGTHS).int(),
            block_table=torch.arange(20).int().view(2, 10),
            max_query_len=NEW_TOKENS,
            causal=True,
        )
        inputs = {"hidden_states": randn_bf16(len(POSITIONS), 256), "inputs_embeds": randn_bf16(len(POSITIONS), 256)}
        context = set_forward_context({layer.layer_name: metadata for layer in layers}, config, slot_mapping={})
        with context, torch.inference_mode(), plugin_log() as lines:
            with _unfused(model):
                expected = model(input_ids=None, positions=POSITIONS, **inputs)[1].float()
            for capturing in (False, True):
                torch.cuda.is_current_stream_capturing = lambda capturing=capturing: capturing
                with calls(DecodeAttention, "run") as decode:
                    error = relative_error(model(input_ids=None, positions=POSITIONS, **inputs)[1].float(), expected)
                seen[f"{capturing=}"] = {"error": error, "packs": [call.args[0].pack for call in decode.call_args_list]}
    return absent(json.dumps(seen | {"log": lines}))


class _Indexer:
    """Replaces vLLM's scoring kernels: selects each row's last tokens, and records its arguments."""

    def __init__(self, original):
        self._signature, self.arguments = inspect.signature(original), []

    def __call__(self, *args, **kwargs):
        given = self._signature.bind(*args, **kwargs)
        given.apply_defaults()
        self.arguments.append({name: _snapshot(value) for name, value in given.arguments.items()})
        buffer = given.arguments["topk_indices_buffer"]
        buffer[: len(POSITIONS)] = (POSITIONS[:, None] - torch.arange(buffer.shape[1])).clamp_min(-1)


def _snapshot(value):
    return value.float().clone() if isinstance(value, torch.Tensor) else value


def _install_flash_mla(block):
    def forward_mqa(queries, cache, metadata, _layer):
        selected = SelectedTokens(
            block.topk_indices_buffer[: len(POSITIONS)], ROW_REQUESTS, metadata.block_table, cache
        )
        return reference.sparse_attention(block.scale, *queries, selected)[0].bfloat16(), None

    block.impl.forward_mqa, block.impl.record_logical_topk_ready = forward_mqa, lambda: None


def _glm_step(config, model, mode=CUDAGraphMode.NONE, decodes=True):
    table, blocks = torch.tensor([[4, 1, 3], [2, 0, 0]]).int(), [layer.self_attn for layer in model.layers]
    slots = table[ROW_REQUESTS.long(), POSITIONS // 64].long() * 64 + POSITIONS % 64
    torch.manual_seed(0)
    for block in blocks:
        block.kv_cache = mla_tokens(5 * 64).view(5, 64, -1)
    blocks[0].indexer.k_cache.kv_cache = torch.zeros(5, 64, 132, dtype=torch.uint8)
    blocks[0].topk_indices_buffer.fill_(0)
    metadata = SimpleNamespace(block_table=table, req_id_per_token=ROW_REQUESTS, shardq=None, prefill=None)
    metadata.num_actual_tokens, metadata.num_decode_tokens = len(POSITIONS), len(POSITIONS) * decodes
    names = [*(block.layer_name for block in blocks), blocks[0].indexer.k_cache.prefix]
    options = {"slot_mapping": dict.fromkeys(names, slots), "cudagraph_runtime_mode": mode, "num_tokens": len(slots)}
    with set_forward_context(dict.fromkeys(names, metadata), config, **options), torch.inference_mode():
        return model(None, POSITIONS, None, randn_bf16(len(POSITIONS), 256)).float()


def glm():
    """A step with draft tokens. vLLM's own Triton kernels run in the interpreter."""
    enable_fused_layers()
    from vllm.models.deepseek_v32 import attention

    from serving.plugins.hopper.layers import sparse_mla

    JITFunction.run = lambda kernel, *args, **options: InterpretedFunction(kernel.fn).run(*args, **options)
    JITFunction.__call__ = lambda function, *args, **options: InterpretedFunction(function.fn)(*args, **options)
    type(current_platform).is_arch_support_pdl = staticmethod(lambda: False)
    attention.sparse_attn_indexer = sparse_mla.sparse_attn_indexer = indexer = _Indexer(attention.sparse_attn_indexer)
    options = {"kv_cache_dtype": "fp8", "attention_backend": "FLASHMLA_SPARSE", "max_model_len": 256}
    with worker_context(small_config(small_decoders.glm(), **options)) as config:
        model = loaded(config, initialize_model(config)).model
        config.compilation_config.cudagraph_mode = CUDAGraphMode.FULL_AND_PIECEWISE
        for layer in model.layers:
            _install_flash_mla(layer.self_attn)
        with _unfused(*model.layers):
            expected = _glm_step(config, model)
        with plugin_log() as lines, calls(SparseMla, "run") as kernel:
            errors = [relative_error(_glm_step(config, model), expected) for _ in range(2)]
            seen = dict(zip(("warm-up error", "error"), errors, strict=True)) | {"log": lines}
            _glm_step(config, model, CUDAGraphMode.PIECEWISE)
            _glm_step(config, model, decodes=False)
    theirs, ours = indexer.arguments[:2]
    seen["indexer arguments that differ"] = [name for name in theirs if _differ(name, ours[name], theirs[name])]
    return absent(json.dumps(seen | {"calls": kernel.call_count}))


def _differ(name, ours, theirs):
    if not isinstance(theirs, torch.Tensor):
        return ours != theirs
    # A cache's bytes are equal unless rounding differs.
    return (ours != theirs).sum() > 50 if name == "kv_cache" else (ours - theirs).norm() > 0.02 * theirs.norm()
