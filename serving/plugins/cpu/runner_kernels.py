"""PyTorch versions of the kernels with which vLLM's standalone CPU runner prepares inputs and records outputs.

The runner keeps each request's state in one row of its tables. `rows` gives that row for each request of the batch,
and `starts` where each request's tokens begin in the batch. vLLM rejects speculative decoding on this runner, so a
request has no draft tokens and samples at most one token per step.
"""

from collections.abc import Callable

import torch
from torch import Tensor


def _row_of_each_token(rows: Tensor, starts: Tensor) -> Tensor:
    return rows.long().repeat_interleave(starts[: len(rows) + 1].diff())


def _token_rows_and_positions(rows: Tensor, starts: Tensor, computed: Tensor) -> tuple[Tensor, Tensor]:
    """Return the row of each token in the batch, and its position in its request."""
    counts = starts[: len(rows) + 1].diff()
    shifts = (computed[rows] - starts[: len(rows)]).repeat_interleave(counts)
    return _row_of_each_token(rows, starts), torch.arange(len(shifts)) + shifts


def prepare_prefill_inputs(
    input_ids: Tensor,
    _next_for_drafts: Tensor,
    rows: Tensor,
    starts: Tensor,
    tokens: Tensor,
    _prefill_lengths: Tensor,
    computed: Tensor,
) -> None:
    # Decoding requests are written too; `combine_sampled_tokens` then overwrites them.
    token_rows, positions = _token_rows_and_positions(rows, starts, computed)
    input_ids[: len(positions)] = tokens[token_rows, positions]


def combine_sampled_tokens(
    input_ids: Tensor,
    rows: Tensor,
    last_sampled: Tensor,
    starts: Tensor,
    seq_lens: Tensor,
    prefill_lengths: Tensor,
    drafts: Tensor,
    _logit_starts: Tensor,
    logit_count: int,
    sampled_each_step: int,
) -> Tensor:
    """Write each decoding request's last sampled token as its input. Return the indices that need logits."""
    if drafts.numel() or logit_count != len(rows) or sampled_each_step != 1:
        raise NotImplementedError("Patchbay's CPU platform samples one token per step, with no draft tokens.")
    logits_indices = starts[1 : len(rows) + 1].long() - 1
    decoding = seq_lens[: len(rows)] > prefill_lengths[rows]
    input_ids[logits_indices[decoding]] = last_sampled[rows[decoding], 0].to(input_ids.dtype)
    return logits_indices


def prepare_pos_seq_lens(rows: Tensor, starts: Tensor, computed: Tensor, positions: Tensor, seq_lens: Tensor) -> None:
    _, token_positions = _token_rows_and_positions(rows, starts, computed)
    positions[: len(token_positions)] = token_positions
    seq_lens[: len(rows)] = computed[rows] + starts[: len(rows) + 1].diff()
    seq_lens[len(rows) :] = 0


def prepare_mrope_positions(
    positions: Tensor,
    prompt_positions: Tensor,
    shifts: Tensor,
    rows: Tensor,
    starts: Tensor,
    prefill_lengths: Tensor,
    computed: Tensor,
) -> None:
    """M-RoPE: a prompt's tokens have a stored position on each axis, and later tokens continue from there."""
    token_rows, plain = _token_rows_and_positions(rows, starts, computed)
    stored = prompt_positions.unflatten(0, (-1, len(positions)))[token_rows, :, plain].T
    positions[:, : len(plain)] = torch.where(plain < prefill_lengths[token_rows], stored, plain + shifts[token_rows])


def gather_block_table(block_table: Tensor, output: Tensor, rows: Tensor, block_counts: Tensor, padded: int) -> None:
    # Beyond its count, a row still holds the blocks of an earlier request.
    owned = torch.arange(block_table.shape[1]) < block_counts[rows].unsqueeze(1)
    output[: len(rows)] = block_table[rows] * owned
    output[len(rows) : padded] = 0


def compute_slot_mapping(
    block_table: Tensor,
    slots: Tensor,
    rows: Tensor,
    starts: Tensor,
    positions: Tensor,
    block_size: int,
    enabled: bool,
    padding: int,
) -> None:
    slots.fill_(padding)
    if enabled:
        token_rows = _row_of_each_token(rows, starts)
        token_positions = positions[: len(token_rows)]
        slots[: len(token_positions)] = (
            block_table[token_rows, token_positions // block_size].long() * block_size + token_positions % block_size
        )


def get_prompt_logprobs_token_ids(
    _count: int, starts: Tensor, rows: Tensor, computed: Tensor, tokens: Tensor
) -> Tensor:
    """Return the next token for each position in the batch. vLLM discards those past the end of a prompt."""
    token_rows, positions = _token_rows_and_positions(rows, starts, computed)
    return tokens[token_rows, (positions + 1).clamp_max(tokens.shape[1] - 1)].long()


def post_update(
    rows: Tensor,
    computed: Tensor,
    last_sampled: Tensor,
    token_counts: Tensor | None,
    sampled: Tensor,
    sampled_counts: Tensor,
    _rejected_drafts: Tensor,
    starts: Tensor | None,
    tokens: Tensor,
    totals: Tensor,
) -> None:
    if token_counts is not None or sampled.shape[1] != 1:
        raise NotImplementedError("Patchbay's CPU platform records one token per step, and keeps no token counts.")
    present = rows >= 0
    if starts is not None:
        computed[rows[present]] += starts[: len(rows) + 1].diff()[present]
    # A request in the middle of a chunked prefill has sampled nothing.
    advanced = present & (sampled_counts > 0)
    rows, new = rows[advanced], sampled[advanced, 0]
    last_sampled[rows, 0] = new.to(last_sampled.dtype)
    tokens[rows, totals[rows]] = new.to(tokens.dtype)
    totals[rows] += 1


RUNNER_KERNELS: dict[str, Callable[..., object]] = {
    "prepare_prefill_inputs_cpu": prepare_prefill_inputs,
    "combine_sampled_and_draft_tokens_cpu": combine_sampled_tokens,
    "prepare_pos_seq_lens_cpu": prepare_pos_seq_lens,
    "prepare_mrope_positions_cpu": prepare_mrope_positions,
    "gather_block_table_cpu": gather_block_table,
    "compute_slot_mapping_cpu": compute_slot_mapping,
    "get_prompt_logprobs_token_ids_cpu": get_prompt_logprobs_token_ids,
    "post_update_cpu": post_update,
}
