"""PyTorch versions of the sampling kernels of vLLM's CPU runners.

In the standalone runner, `logits[i]` belongs to the request whose sampling parameters are in row `rows[i]`
of the runner's tables.
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor


def gumbel_sample(
    logits: Tensor,
    rows: Tensor,
    temperatures: Tensor,
    seeds: Tensor,
    positions: Tensor,
    apply_temperature: bool,
    is_drafting: bool,
    _use_float64: bool,
) -> Tensor:
    """Sample with the Gumbel-max trick. The noise depends only on the seed and position, not on the batch."""
    if is_drafting:
        raise NotImplementedError("Patchbay's CPU platform samples no draft tokens.")
    chosen = logits.argmax(dim=-1)
    settings = zip(temperatures[rows].tolist(), seeds[rows].tolist(), positions.tolist(), strict=True)
    for line, (temperature, seed, position) in enumerate(settings):
        if temperature:
            # The position comes first: it always fills one word of NumPy's key, so no two pairs share a key.
            noise = np.random.default_rng([position, seed % 2**64]).gumbel(size=logits.shape[1])
            scores = logits[line].double() / (temperature if apply_temperature else 1)
            chosen[line] = (scores + torch.from_numpy(noise)).argmax()
    return chosen


def gumbel_argmax(logits: Tensor, seeds: Tensor) -> Tensor:
    """The V1 runner's sampler. It has applied the temperature, and draws a seed for each request at each step."""
    noise = np.stack([np.random.default_rng(seed).gumbel(size=logits.shape[1]) for seed in seeds.tolist()])
    return (logits.double() + torch.from_numpy(noise)).argmax(dim=-1)


def apply_logit_bias(
    logits: Tensor,
    rows: Tensor,
    positions: Tensor,
    allowed_counts: Tensor,
    allowed_ids: Tensor,
    bias_counts: Tensor,
    bias_ids: Tensor,
    biases: Tensor,
    min_lengths: Tensor,
    stop_counts: Tensor,
    may_stop_early: Tensor,
    stop_ids: Tensor,
    _any_may_stop_early: bool,
) -> None:
    """Applies `allowed_token_ids`, `logit_bias` and `min_tokens`."""
    for line, row, position in zip(logits, rows.tolist(), positions.tolist(), strict=True):
        if count := int(allowed_counts[row]):
            allowed = allowed_ids[row, :count]
            kept = line[allowed]
            line.fill_(-torch.inf)
            line[allowed] = kept
        if count := int(bias_counts[row]):
            line[bias_ids[row, :count]] += biases[row, :count]
        if (count := int(stop_counts[row])) and position + 1 < min_lengths[row]:
            stops = stop_ids[row, :count]
            kept = line[stops]
            line[stops] = -torch.inf
            # A finished grammar allows only a stop token, which then overrides `min_tokens`.
            if may_stop_early[row] and line.isneginf().all():
                line[stops] = kept


SAMPLING_KERNELS: dict[str, Callable[..., object]] = {
    "gumbel_sample_cpu": gumbel_sample,
    "apply_logit_bias_cpu": apply_logit_bias,
    "fused_gumbel_argmax": gumbel_argmax,
    "greedy_argmax": lambda logits: logits.argmax(dim=-1),
}
