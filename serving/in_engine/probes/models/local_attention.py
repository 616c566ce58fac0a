"""The metadata of Llama 4's chunked local attention."""

from unittest import mock

import torch

from serving.in_engine.probes import ProbeFinding, absent, present, probe

CHUNK, BLOCK, TOKENS = 32, 16, 48


@probe("local-attention-query-length", "Llama 4 gives FlashAttention 4 a NumPy scalar, which its compiler rejects")
def local_attention_query_length() -> ProbeFinding:
    from vllm.v1.attention.backend import CommonAttentionMetadata
    from vllm.v1.attention.backends import utils

    starts = torch.tensor([0, TOKENS], dtype=torch.int32)
    batch = CommonAttentionMetadata(
        query_start_loc=starts,
        query_start_loc_cpu=starts,
        seq_lens=starts[1:],
        num_reqs=1,
        num_actual_tokens=TOKENS,
        max_query_len=TOKENS,
        max_seq_len=TOKENS,
        block_table_tensor=torch.arange(4)[None],
        slot_mapping=torch.arange(TOKENS),
    )
    with mock.patch.object(utils, "async_tensor_h2d", lambda values, **_: torch.as_tensor(values)):
        local, _ = utils.make_local_attention_virtual_batches(CHUNK, batch, BLOCK)
    lengths = {"max_query_len": local.max_query_len, "max_seq_len": local.max_seq_len}
    assert set(lengths.values()) == {CHUNK}
    if wrong_types := [
        f"{name} is a {type(value).__name__}" for name, value in lengths.items() if type(value) is not int
    ]:
        return present(", ".join(wrong_types))
    return absent("its lengths are Python integers")
