"""Ranks one model's requests, so that keys get it in proportion to their weights when it is full.

This is start-time fair queueing. Each key has a level: the tokens that it has used lately or has asked for, over its
weight. A request ranks at its key's level, and an idle key is lifted to near the level of the requests being answered.

Use decays, and a rank is the time at which its level will have decayed to a single token. Ranks are in monotonic time.
vLLM's priority is the rank as a time of day, so it means much the same to an engine whichever gateway it came through.
"""

from math import exp, log
from time import monotonic, time
from typing import Protocol

from serving.gateway.api.usage import Usage

MAX_SEQUENCES, MAX_TOKENS = 2**16, 2**32
"""A larger request counts as this large."""

_DECAY_SECONDS = 60
# Replicas work through their queues at different speeds, so a newcomer starts a little ahead of the fastest.
_HEAD_START_SECONDS = 3
_OUTPUT_WEIGHT, _CACHED_WEIGHT = 2, 0.1
_USUAL_OUTPUT, _LEARNING_RATE = 64, 0.2
# vLLM's priority is a 32-bit number. Batch keys get its upper half, and the count wraps once in three years.
_STEPS_A_SECOND, _BATCH = 10, 2**30
_MAX_CLOCK_LAG_SECONDS = 600

Rank = tuple[bool, float]
"""Whether the key is a batch key, and a time. The lowest is served first."""


class Sharer(Protocol):
    name: str
    weight: float
    batch: bool


class _Share:
    """One key's account, in tokens."""

    __slots__ = ("claimed", "expected_output", "last_rank", "served", "updated", "used")

    def __init__(self, now: float) -> None:
        self.claimed = 0
        """The estimates of its unsettled requests."""
        self.used = 0.0
        self.served = 0.0
        """The part of `used` that engines have answered."""
        self.updated = self.last_rank = now
        self.expected_output: float = _USUAL_OUTPUT

    def decay(self, now: float) -> None:
        factor, self.updated = exp((self.updated - now) / _DECAY_SECONDS), now
        self.used *= factor
        self.served *= factor


def _as_time(level: float, now: float) -> float:
    return now + _DECAY_SECONDS * log(level) if level > 1 else now


class Claim:
    """One request's rank. Its key is charged an estimate, until `settle` replaces that with the cost."""

    __slots__ = ("_estimate", "_prompt_tokens", "_share", "_shares", "_weight", "key", "rank", "sequences", "started")

    def __init__(
        self, fair_share: "FairShare", share: _Share, key: Sharer, prompt_tokens: int, sequences: int, now: float
    ) -> None:
        self._shares, self._share, self._weight = fair_share, share, key.weight
        if not (0 <= prompt_tokens <= MAX_TOKENS and 1 <= sequences <= MAX_SEQUENCES):
            prompt_tokens, sequences = min(max(prompt_tokens, 0), MAX_TOKENS), min(max(sequences, 1), MAX_SEQUENCES)
        self.key, self.sequences, self._prompt_tokens = key.name, sequences, prompt_tokens
        self.started = False
        """It has been given a place on a replica."""
        # vLLM gives all of a request's sequences one priority, so the request ranks as its last sequence would.
        earlier = 0.0
        if sequences > 1:
            output = max(share.expected_output, _USUAL_OUTPUT)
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
        return batch * _BATCH + int((rank + self._shares.clock_offset) * _STEPS_A_SECOND) % _BATCH

    def settle(self, usage: Usage | None, *, answered: bool) -> None:
        """Call it once. A request that reached an engine and was not answered still costs its whole prompt."""
        now, fair_share, share = monotonic(), self._shares, self._share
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
            # Work that a key has only asked for must not lift the others.
            highest = fair_share.answered[batch]
            if rank > highest and (served := _as_time(share.served / self._weight, now)) > highest:
                fair_share.answered[batch] = rank if rank < served else served


class FairShare:
    def __init__(self) -> None:
        now = monotonic()
        self._shares: dict[tuple[str, bool], _Share] = {}
        self.unsettled = 0
        self.answered = [now, now]
        """The highest rank of a request that an engine has finished, for other keys and for batch keys."""
        self.clock_offset = time() - now
        self._clock_agreed = now

    def claim(self, key: Sharer, prompt_tokens: int, sequences: int = 1) -> Claim:
        """`prompt_tokens` is the total of all the sequences."""
        now = monotonic()
        self._follow_clock(now)
        if (share := self._shares.get(whose := (key.name, key.batch))) is None:
            share = self._shares[whose] = _Share(now)
        share.decay(now)
        floor = key.weight * exp((self.answered[key.batch] - _HEAD_START_SECONDS - now) / _DECAY_SECONDS)
        if share.used + share.claimed < floor:
            share.used = floor - share.claimed
        self.unsettled += 1
        return Claim(self, share, key, prompt_tokens, sequences, now)

    def _follow_clock(self, now: float) -> None:
        """A step of the clock would reorder the requests in vLLM's queue, so it is put off while there may be any."""
        offset = time() - now
        if abs(offset - self.clock_offset) < 1 / _STEPS_A_SECOND:
            self._clock_agreed = now
        elif not self.unsettled or now - self._clock_agreed > _MAX_CLOCK_LAG_SECONDS:
            self.clock_offset, self._clock_agreed = offset, now
