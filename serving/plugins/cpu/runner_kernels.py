"""PyTorch versions of the kernels with which vLLM's standalone CPU runner lays out a batch and records its results.

The runner keeps each request's state in one row of its tables. `rows` gives that row for each request of the batch,
and `starts` where each request's tokens begin in the batch. vLLM refuses speculation on this runner, so a request
has no draft and samples at most one token a step.
"""

from collections.abc import Callable

import torch
from torch import Tensor


def _row_of_each_token(rows: Tensor, starts: Tensor) -> Tensor:
    return rows.long().repeat_interleave(starts[: len(rows) + 1].diff())


def _place_tokens(rows: Tensor, starts: Tensor, computed: Tensor) -> tuple[Tensor, Tensor]:
    """The row of each token in the batch, and its position in its request."""
    counts = starts[: len(rows) + 1].diff()
    shifts = (computed[rows] - starts[: len(rows)]).repeat_interleave(counts)
    return _row_of_each_token(rows, starts), torch.arange(len(shifts)) + shifts


def feed_prompts(
    input_ids: Tensor,
    _next_for_drafts: Tensor,
    rows: Tensor,
    starts: Tensor,
    tokens: Tensor,
    _prefill_lengths: Tensor,
    computed: Tensor,
) -> None:
    # Decoding requests are written too; `feed_last_sampled` has the last word on them.
    token_rows, positions = _place_tokens(rows, starts, computed)
    input_ids[: len(positions)] = tokens[token_rows, positions]


def feed_last_sampled(
    input_ids: Tensor,
    rows: Tensor,
    last_sampled: Tensor,
    starts: Tensor,
    lengths: Tensor,
    prefill_lengths: Tensor,
    drafts: Tensor,
    _logit_starts: Tensor,
    logit_count: int,
    sampled_each_step: int,
) -> Tensor:
    """Returns the places in the batch whose logits are wanted."""
    if drafts.numel() or logit_count != len(rows) or sampled_each_step != 1:
        raise NotImplementedError("Patchbay's CPU platform samples one token a step, with no draft.")
    last_places = starts[1 : len(rows) + 1].long() - 1
    decoding = lengths[: len(rows)] > prefill_lengths[rows]
    input_ids[last_places[decoding]] = last_sampled[rows[decoding], 0].to(input_ids.dtype)
    return last_places


def number_positions(rows: Tensor, starts: Tensor, computed: Tensor, positions: Tensor, lengths: Tensor) -> None:
    _, own = _place_tokens(rows, starts, computed)
    positions[: len(own)] = own
    lengths[: len(rows)] = computed[rows] + starts[: len(rows) + 1].diff()
    lengths[len(rows) :] = 0


def number_multimodal_positions(
    positions: Tensor,
    prompt_positions: Tensor,
    shifts: Tensor,
    rows: Tensor,
    starts: Tensor,
    prefill_lengths: Tensor,
    computed: Tensor,
) -> None:
    """M-RoPE: a prompt's tokens have a stored position on each axis, and later tokens count on from there."""
    token_rows, plain = _place_tokens(rows, starts, computed)
    stored = prompt_positions.unflatten(0, (-1, len(positions)))[token_rows, :, plain].T
    positions[:, : len(plain)] = torch.where(plain < prefill_lengths[token_rows], stored, plain + shifts[token_rows])


def gather_blocks(block_table: Tensor, output: Tensor, rows: Tensor, block_counts: Tensor, padded: int) -> None:
    # Beyond its count, a row still holds the blocks of an earlier request.
    owned = torch.arange(block_table.shape[1]) < block_counts[rows].unsqueeze(1)
    output[: len(rows)] = block_table[rows] * owned
    output[len(rows) : padded] = 0


def map_slots_by_row(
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
        own = positions[: len(token_rows)]
        slots[: len(own)] = block_table[token_rows, own // block_size].long() * block_size + own % block_size


def following_tokens(_count: int, starts: Tensor, rows: Tensor, computed: Tensor, tokens: Tensor) -> Tensor:
    """The token that each place in the batch predicts. vLLM drops what lies beyond a prompt."""
    token_rows, positions = _place_tokens(rows, starts, computed)
    return tokens[token_rows, (positions + 1).clamp_max(tokens.shape[1] - 1)].long()


def record_step(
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
        raise NotImplementedError("Patchbay's CPU platform records one token a step, and keeps no token counts.")
    present = rows >= 0
    if starts is not None:
        computed[rows[present]] += starts[: len(rows) + 1].diff()[present]
    # A request in the middle of its prompt has sampled nothing.
    advanced = present & (sampled_counts > 0)
    rows, new = rows[advanced], sampled[advanced, 0]
    last_sampled[rows, 0] = new.to(last_sampled.dtype)
    tokens[rows, totals[rows]] = new.to(tokens.dtype)
    totals[rows] += 1


RUNNER_KERNELS: dict[str, Callable[..., object]] = {
    "prepare_prefill_inputs_cpu": feed_prompts,
    "combine_sampled_and_draft_tokens_cpu": feed_last_sampled,
    "prepare_pos_seq_lens_cpu": number_positions,
    "prepare_mrope_positions_cpu": number_multimodal_positions,
    "gather_block_table_cpu": gather_blocks,
    "compute_slot_mapping_cpu": map_slots_by_row,
    "get_prompt_logprobs_token_ids_cpu": following_tokens,
    "post_update_cpu": record_step,
}
