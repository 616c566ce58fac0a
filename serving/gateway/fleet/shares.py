"""Ranks one model's requests, so that keys get it in proportion to their weights when it is full.

This is start-time fair queueing. Each key has a level: the tokens that it has asked for, over its weight. A request
ranks at its key's level, and a key that has been idle is lifted to near the level of the requests now being answered.

Levels fade, and one is held as the time at which it will have faded to a single token. So a rank is close to the
time of day, stays small, and means much the same to an engine whichever gateway it came through.
"""

from math import exp, log
from time import time
from typing import Protocol

from serving.gateway.api.usage import Usage

_FADING_SECONDS = 60
# Replicas work through their queues at different speeds, so a newcomer starts a little ahead of the fastest.
_HEAD_START_SECONDS = 3
_OUTPUT_WEIGHT, _CACHED_WEIGHT = 2, 0.1
_FIRST_EXPECTED_OUTPUT, _LEARNING_RATE = 64, 0.2
# vLLM's priority is a 32-bit number. Batch keys get its upper half, and the count wraps once in three years.
_STEPS_A_SECOND, _BATCH = 10, 2**30


class Sharer(Protocol):
    name: str
    weight: float
    batch: bool


class _Share:
    __slots__ = ("claims", "expected_output", "last_rank", "level")

    def __init__(self) -> None:
        self.claims = 0
        self.expected_output: float = _FIRST_EXPECTED_OUTPUT
        self.level = self.last_rank = 0.0

    def add(self, tokens: float, now: float) -> None:
        tokens += exp((self.level - now) / _FADING_SECONDS)
        self.level = now + _FADING_SECONDS * log(tokens) if tokens > 1 else now


class Claim:
    """One request's rank. It is charged a guess, which `settle` puts right."""

    __slots__ = ("_answered", "_guess", "_made", "_share", "_weight", "rank")

    def __init__(self, share: _Share, answered: list[float], key: Sharer, prompt_tokens: int, sequences: int) -> None:
        self._share, self._answered, self._weight = share, answered, key.weight
        self._made = now = time()
        self._guess = prompt_tokens + _OUTPUT_WEIGHT * share.expected_output * sequences
        if share.level < now:
            share.level = now
        if share.level < (floor := answered[key.batch] - _HEAD_START_SECONDS):
            share.level = floor
        # A key's requests keep their order, whatever it has been refunded.
        if not share.claims or share.last_rank < share.level:
            share.last_rank = share.level
        self.rank = key.batch, share.last_rank
        share.claims += 1
        share.add(self._guess / key.weight, now)

    @property
    def priority(self) -> int:
        batch, level = self.rank
        return batch * _BATCH + int(level * _STEPS_A_SECOND) % _BATCH

    def settle(self, usage: Usage | None, *, answered: bool) -> None:
        now, (batch, level) = time(), self.rank
        cost = usage.prompt - (1 - _CACHED_WEIGHT) * usage.cached + _OUTPUT_WEIGHT * usage.completion if usage else 0
        self._share.add((cost - self._guess * exp((self._made - now) / _FADING_SECONDS)) / self._weight, now)
        self._share.claims -= 1
        if usage and answered:
            self._share.expected_output += _LEARNING_RATE * (usage.completion - self._share.expected_output)
            if level > self._answered[batch]:
                self._answered[batch] = level


class Shares:
    def __init__(self) -> None:
        self._shares: dict[tuple[str, bool], _Share] = {}
        self._answered = [0.0, 0.0]
        """The highest level of a request that an engine has finished, for other keys and for batch keys."""

    def claim(self, key: Sharer, prompt_tokens: int, sequences: int = 1) -> Claim:
        if (share := self._shares.get(whose := (key.name, key.batch))) is None:
            share = self._shares[whose] = _Share()
        return Claim(share, self._answered, key, prompt_tokens, sequences)
