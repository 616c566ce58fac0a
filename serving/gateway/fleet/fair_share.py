"""Ranks one model's requests, so that keys share a saturated model in proportion to their weights.

This is start-time fair queueing. Each key has a level: the tokens that it has recently used or queued, divided by its
weight. A request ranks at its key's level, and an idle key is raised to near the level of the requests being served.

Usage decays exponentially, and a rank is the monotonic time at which its level will have decayed to one token. The
priority sent to vLLM is the rank in wall-clock time, so that priorities from different gateways are comparable.
"""

from math import exp, log
from time import monotonic, time
from typing import Protocol

from serving.gateway.api.usage import Usage

MAX_SEQUENCES, MAX_TOKENS = 2**16, 2**32
"""A larger request counts as this large."""

_DECAY_SECONDS = 60
# Replicas work through their queues at different speeds, so a newly active key starts a little ahead of the fastest.
_HEAD_START_SECONDS = 3
_OUTPUT_WEIGHT, _CACHED_WEIGHT = 2, 0.1
_INITIAL_OUTPUT_TOKENS, _LEARNING_RATE = 64, 0.2
# vLLM's priority is a 32-bit number. Batch keys get its upper half, and the count wraps once in three years.
_PRIORITY_STEPS_PER_SECOND, _BATCH_PRIORITY_OFFSET = 10, 2**30
_MAX_CLOCK_LAG_SECONDS = 600

Rank = tuple[bool, float]
"""Whether the key is a batch key, and a time. The lowest is served first."""


class WeightedKey(Protocol):
    name: str
    weight: float
    batch: bool


class _KeyShare:
    """One key's recent usage, in tokens."""

    __slots__ = ("claimed", "expected_output", "last_rank", "served", "updated", "used")

    def __init__(self, now: float) -> None:
        self.claimed = 0
        """The estimated cost of its in-flight requests."""
        self.used = 0.0
        self.served = 0.0
        """The part of `used` that is from completed requests."""
        self.updated = self.last_rank = now
        self.expected_output: float = _INITIAL_OUTPUT_TOKENS

    def decay(self, now: float) -> None:
        factor, self.updated = exp((self.updated - now) / _DECAY_SECONDS), now
        self.used *= factor
        self.served *= factor


def _as_time(level: float, now: float) -> float:
    return now + _DECAY_SECONDS * log(level) if level > 1 else now


class Claim:
    """One request's rank. Its key is charged an estimate until `settle` replaces that with the actual cost."""

    __slots__ = (
        "_estimate",
        "_fair_share",
        "_prompt_tokens",
        "_share",
        "_weight",
        "key",
        "rank",
        "sequences",
        "started",
    )

    def __init__(
        self,
        fair_share: "FairShare",
        share: _KeyShare,
        key: WeightedKey,
        prompt_tokens: int,
        sequences: int,
        now: float,
    ) -> None:
        self._fair_share, self._share, self._weight = fair_share, share, key.weight
        if not (0 <= prompt_tokens <= MAX_TOKENS and 1 <= sequences <= MAX_SEQUENCES):
            prompt_tokens, sequences = min(max(prompt_tokens, 0), MAX_TOKENS), min(max(sequences, 1), MAX_SEQUENCES)
        self.key, self.sequences, self._prompt_tokens = key.name, sequences, prompt_tokens
        self.started = False
        """Whether it has been given a slot on a replica."""
        # vLLM gives all of a request's sequences one priority, so the request ranks as its last sequence would.
        earlier = 0.0
        if sequences > 1:
            output = max(share.expected_output, _INITIAL_OUTPUT_TOKENS)
            earlier = (sequences - 1) * (prompt_tokens / sequences + _OUTPUT_WEIGHT * output)
        self._estimate = int(earlier + prompt_tokens / sequences + _OUTPUT_WEIGHT * share.expected_output) + 1
        rank = _as_time((share.used + share.claimed + earlier) / key.weight, now)
        # A key's requests keep their order, even after one has cost less than its estimate.
        if not share.claimed or share.last_rank < rank:
            share.last_rank = rank
        self.rank: Rank = key.batch, share.last_rank
        share.claimed += self._estimate

    @property
    def priority(self) -> int:
        batch, rank = self.rank
        return (
            batch * _BATCH_PRIORITY_OFFSET
            + int((rank + self._fair_share.clock_offset) * _PRIORITY_STEPS_PER_SECOND) % _BATCH_PRIORITY_OFFSET
        )

    def settle(self, usage: Usage | None, *, answered: bool) -> None:
        """Charge the actual cost. Call it once. A request that started and did not complete costs its whole prompt."""
        now, fair_share, share = monotonic(), self._fair_share, self._share
        prompt, output, cached = usage or (0, 0, 0)
        answered = answered and prompt > 0
        if self.started and not answered:
            prompt = max(prompt, self._prompt_tokens)
        if prompt + output > MAX_TOKENS or cached > prompt:
            prompt, output, cached = min(prompt, MAX_TOKENS), min(output, MAX_TOKENS), min(cached, prompt, MAX_TOKENS)
        cost = prompt - (1 - _CACHED_WEIGHT) * cached + _OUTPUT_WEIGHT * output
        share.decay(now)
        share.used += cost
        share.claimed -= self._estimate
        fair_share.unsettled -= 1
        if answered:
            share.served += cost
            share.expected_output += _LEARNING_RATE * (output / self.sequences - share.expected_output)
            batch, rank = self.rank
            # Work that a key has only queued must not raise the other keys' levels.
            highest = fair_share.answered[batch]
            if rank > highest and (served := _as_time(share.served / self._weight, now)) > highest:
                fair_share.answered[batch] = rank if rank < served else served


class FairShare:
    def __init__(self) -> None:
        now = monotonic()
        self._shares: dict[tuple[str, bool], _KeyShare] = {}
        self.unsettled = 0
        self.answered = [now, now]
        """The highest rank of a request that an engine has finished, for other keys and for batch keys."""
        self.clock_offset = time() - now
        self._clock_agreed = now

    def claim(self, key: WeightedKey, prompt_tokens: int, sequences: int = 1) -> Claim:
        """Rank a new request. `prompt_tokens` is the total over all its sequences."""
        now = monotonic()
        self._update_clock_offset(now)
        if (share := self._shares.get(share_id := (key.name, key.batch))) is None:
            share = self._shares[share_id] = _KeyShare(now)
        share.decay(now)
        floor = key.weight * exp((self.answered[key.batch] - _HEAD_START_SECONDS - now) / _DECAY_SECONDS)
        if share.used + share.claimed < floor:
            share.used = floor - share.claimed
        self.unsettled += 1
        return Claim(self, share, key, prompt_tokens, sequences, now)

    def _update_clock_offset(self, now: float) -> None:
        """Follow a wall-clock step, but defer it while requests are in flight, since it would reorder vLLM's queue."""
        offset = time() - now
        if abs(offset - self.clock_offset) < 1 / _PRIORITY_STEPS_PER_SECOND:
            self._clock_agreed = now
        elif not self.unsettled or now - self._clock_agreed > _MAX_CLOCK_LAG_SECONDS:
            self.clock_offset, self._clock_agreed = offset, now
