"""Counts the tokens of one HTTP request or WebSocket, and keeps them within its limit."""

import asyncio
import threading
from dataclasses import dataclass, field
from typing import Any


class TokenLimitError(Exception):
    """The prompts do not fit in the limit."""


@dataclass(eq=False, slots=True, weakref_slot=True)
class SequenceReservation:
    """The worst-case tokens of one vLLM request, held until all its sequences have finished."""

    meter: "Meter"
    request_id: str
    params: list[Any] = field(default_factory=list)
    """The objects whose id() finds this reservation, kept alive so that no other object reuses the id."""
    tokens: int = 0
    counted: int = 0
    unfinished: int = 0

    def observe(self, output: Any, is_prefilling: bool) -> None:
        """Count an EngineCoreOutput as vLLM's own counters do. vllm-omni calls this from another thread."""
        meter, tokens = self.meter, len(output.new_token_ids)
        meter.output_tokens += tokens
        if is_prefilling and (prefill := output.prefill_stats) is not None:
            meter.prompt_tokens += prefill.num_prompt_tokens
            meter.cached_tokens += prefill.num_cached_tokens
            tokens += prefill.num_prompt_tokens
        self.counted += tokens
        if output.finish_reason is not None:
            meter.finish_sequence(self)


class Meter:
    """Token counts and reservations. `max_prompts` caps the expected prompts, in case a route renders one twice."""

    def __init__(self, limit: int | None = None, max_prompts: int | None = None) -> None:
        self.limit = limit
        self.prompt_tokens = self.output_tokens = self.cached_tokens = 0
        self.limit_error: str | None = None
        self.closed = False
        """No more requests are admitted."""
        self.final = asyncio.Event()
        self._unfinished: set[SequenceReservation] = set()
        self._reserved = 0
        self._max_prompts = max_prompts
        self._rendered = self._waiting_prompts = self._waiting_tokens = 0
        self._sessions: dict[str, SequenceReservation] = {}
        self._lock = threading.Lock()

    def expect(self, prompt_tokens: int) -> None:
        """Record a rendered prompt. vLLM renders a whole batch first, so tokens can be set aside for later prompts."""
        with self._lock:
            self._rendered += 1
            if self._max_prompts is None or self._rendered <= self._max_prompts:
                self._waiting_prompts += 1
                self._waiting_tokens += prompt_tokens

    def check_expected(self) -> None:
        """Raise `TokenLimitError` unless the rendered prompts fit, with one output token each."""
        self._available_after(self._waiting_tokens + self._waiting_prompts)

    def reserve(
        self, request_id: str, prompt_tokens: int, max_tokens: int, n: int = 1, *, resumable: bool = False
    ) -> tuple[SequenceReservation, int]:
        """Reserve `n` sequences, and return the `max_tokens` that each may have. Pooling has 0."""
        with self._lock:
            self._waiting_prompts = max(self._waiting_prompts - 1, 0)
            self._waiting_tokens = max(self._waiting_tokens - prompt_tokens, 0) if self._waiting_prompts else 0
            if self.limit is not None:
                min_tokens = min(max_tokens, 1)
                sequences = n * (1 + self._waiting_prompts)
                available = self._available_after(n * (prompt_tokens + self._waiting_tokens) + sequences * min_tokens)
                # A session's next input chunk can arrive while this one runs, so half is left for it.
                max_tokens = min(max_tokens, min_tokens + available // (2 if resumable else sequences))
            reservation = SequenceReservation(self, request_id)
            if resumable:
                reservation = self._sessions.setdefault(request_id, reservation)
            tokens = n * (prompt_tokens + max_tokens)
            reservation.tokens += tokens
            reservation.unfinished += n
            self._reserved += tokens
            self._unfinished.add(reservation)
        return reservation, max_tokens

    def finish_sequence(self, reservation: SequenceReservation) -> None:
        with self._lock:
            reservation.unfinished -= 1
            if reservation.unfinished == 0:
                self._reserved -= reservation.tokens - reservation.counted
                reservation.tokens = reservation.counted
                self._unfinished.discard(reservation)

    def count_speech(self, tokens: int) -> None:
        """Speech has no reservation, so it limits only what is admitted after it."""
        with self._lock:
            self.output_tokens += tokens
            self._reserved += tokens

    def release(self) -> list[str]:
        """Free what the requests that may still be running have not used, and return their ids."""
        with self._lock:
            request_ids = [reservation.request_id for reservation in {*self._unfinished, *self._sessions.values()}]
            for reservation in self._unfinished:
                self._reserved -= reservation.tokens - reservation.counted
                reservation.tokens = reservation.counted
            self._unfinished.clear()
            self._sessions.clear()
            self._waiting_prompts = self._waiting_tokens = 0
        return request_ids

    def _available_after(self, needed: int) -> int:
        if self.limit is None:
            return 0
        if (left := self.limit - self._reserved) < needed:
            self.limit_error = (
                f"This request needs at least {self._reserved + needed} tokens, "
                f"and the key's budget has {self.limit} left for it."
            )
            raise TokenLimitError(self.limit_error)
        return left - needed
