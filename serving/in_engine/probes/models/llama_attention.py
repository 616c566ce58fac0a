"""Llama 4's attention: the metadata of its chunked layers, and the temperature of the others."""

from typing import Any
from unittest import mock

import torch

from serving.in_engine.fake_gpu.layers import TINY_MOE, engine_config, worker_context
from serving.in_engine.probes import ProbeFinding, absent, present, probe

CHUNK, BLOCK, TOKENS, PAGES = 32, 16, 48, 5


@probe("local-attention-query-length", "Llama 4 gives FlashAttention 4 a NumPy scalar, which its compiler rejects")
def local_attention_query_length() -> ProbeFinding:
    from vllm.v1.attention.backends import utils

    with mock.patch.object(utils, "async_tensor_h2d", lambda values, **_: torch.as_tensor(values)):
        local, _ = utils.make_local_attention_virtual_batches(CHUNK, _batch([0, TOKENS], [TOKENS]), BLOCK)
    lengths = {"max_query_len": local.max_query_len, "max_seq_len": local.max_seq_len}
    assert set(lengths.values()) == {CHUNK}
    if wrong_types := [
        f"{name} is a {type(value).__name__}" for name, value in lengths.items() if type(value) is not int
    ]:
        return present(", ".join(wrong_types))
    return absent("its lengths are Python integers")


@probe("local-attention-graphs", "Llama 4 decodes without a full CUDA graph (speed only)")
def local_attention_graphs() -> ProbeFinding:
    from vllm.model_executor.layers.attention.chunked_local_attention import create_chunked_local_attention_backend
    from vllm.v1.attention.backend import AttentionCGSupport
    from vllm.v1.attention.backends.triton_attn import TritonAttentionBackend
    from vllm.v1.kv_cache_interface import AttentionSpec

    builder_class = create_chunked_local_attention_backend(TritonAttentionBackend, CHUNK).get_builder_cls()
    spec = AttentionSpec(block_size=BLOCK, num_kv_heads=1, head_size=128, dtype=torch.bfloat16)
    with worker_context(engine_config(enforce_eager=False, max_num_seqs=4)) as config:
        if builder_class.get_cudagraph_support(config, spec) == AttentionCGSupport.NEVER:
            return present("its chunked attention supports none")
        builder = builder_class(spec, [], config, torch.device("cpu"))
    # A graph reads the tensors that it was captured with. The last request is padding.
    captured = builder.build(0, _batch([0, 1, 2, 3, 4], [1, 1, 1, 1]))
    builder.build(0, _batch([0, 1, 2, 3, 3], [CHUNK, CHUNK + 1, 2 * CHUNK + BLOCK, 0]))
    seen = captured.seq_lens.tolist(), captured.block_table[:3].tolist()
    if seen != ([CHUNK, 1, BLOCK, 0], [[0, 1], [7, 8], [14, 14]]):
        return present(f"a replayed graph would read the lengths and pages {seen}")
    return absent("a replayed graph reads each request's last chunk")


@probe("llama-temperature", "Llama 4's attention temperature depends on `max-model-len`")
def llama_temperature() -> ProbeFinding:
    from vllm.model_executor.model_loader.utils import initialize_model

    llama = TINY_MOE | {"architectures": ["Llama4ForCausalLM"], "model_type": "llama4_text", "no_rope_layers": [0]}
    llama |= {"num_local_experts": 2, "intermediate_size_mlp": 128, "max_position_embeddings": 65536}
    for tuned, length in ((True, 16384), (False, 65536)):
        with worker_context(engine_config(llama | {"attn_temperature_tuning": tuned}, max_model_len=length)) as config:
            if bool(initialize_model(config).model.layers[0].self_attn.attn_temperature_tuning) != tuned:
                return present(f"at {length} tokens, it ignores attn_temperature_tuning={tuned}")
    return absent("it follows the checkpoint's config")


def _batch(query_starts: list[int], lengths: list[int]) -> Any:
    from vllm.v1.attention.backend import CommonAttentionMetadata

    starts = torch.tensor(query_starts, dtype=torch.int32)
    return CommonAttentionMetadata(
        query_start_loc=starts,
        query_start_loc_cpu=starts,
        seq_lens=torch.tensor(lengths, dtype=torch.int32),
        num_reqs=len(lengths),
        num_actual_tokens=query_starts[-1],
        max_query_len=int(starts.diff().max()),
        max_seq_len=max(lengths),
        block_table_tensor=torch.arange(PAGES * len(lengths), dtype=torch.int32).view(-1, PAGES),
        slot_mapping=torch.arange(query_starts[-1]),
    )
