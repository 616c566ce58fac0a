"""Reserves a request's worst-case tokens from its key's budgets, so that in-flight requests cannot overspend them."""

import asyncio
import random

import msgspec

from serving.gateway.accounts.accounting import Accounting
from serving.gateway.accounts.callers import Caller
from serving.gateway.api.demand import Demand
from serving.gateway.api.errors import ApiError
from serving.gateway.wire.deadline import wait_for_event

# A request without max_tokens reserves a fraction of the remaining budget, so that the key's next requests can run.
_DIVISOR_WHEN_IDLE, _DIVISOR_WHEN_BUSY = 2, 16
_MIN_DEFAULT_MAX_TOKENS = 4096
_POLL_SECONDS = 0.2


class TokenReservation(msgspec.Struct, frozen=True, gc=False):
    tokens: int
    token_limit: int
    """The limit on prompt and output tokens together, which a metered engine enforces."""
    max_tokens: int | None = None
    """The output limit per sequence, if it is lower than the request's own."""


def plan_reservation(caller: Caller, demand: Demand, context: int | None) -> TokenReservation:
    """Returns what to reserve. Raises a 429 if the request exceeds a budget even with no other in flight."""
    budget = caller.budgets[0]
    left = int(budget.left())
    for other in caller.budgets[1:]:
        if other.left() < left:
            budget, left = other, int(other.left())
    if left < 1:
        raise budget.error()
    sequences, wanted = demand.sequences, demand.max_output(context)
    affordable = (left - demand.prompt_tokens) // sequences
    if affordable < min(wanted, 1):
        message = (
            f"This request needs about {demand.prompt_tokens + sequences} tokens before any output, and this key has "
            f"{left} left of its budget of {budget.limit} a {budget.span}. It resets at {budget.resets_at}."
        )
        raise ApiError(429, "budget_exceeded", message, retry_after=budget.seconds_to_reset())
    granted = min(wanted, affordable)
    if demand.max_tokens is None:
        divisor = _DIVISOR_WHEN_BUSY if caller.reserved or caller.reserved_elsewhere else _DIVISOR_WHEN_IDLE
        granted = min(granted, max(left // divisor // sequences, _MIN_DEFAULT_MAX_TOKENS))
    tokens = min(demand.max_prompt(context) + sequences * granted, left)
    if demand.beam_search:  # Beam search resubmits the prompt for each token.
        return TokenReservation(left, left, granted if granted < wanted else None)
    if context and tokens >= sequences * context:
        return TokenReservation(sequences * context, left)
    return TokenReservation(tokens, tokens, granted) if granted < wanted else TokenReservation(tokens, left)


def _fits(caller: Caller, more: int) -> bool:
    """Whether `more` tokens fit every budget, as of the last `plan_reservation` or sync."""
    held = caller.reserved + caller.reserved_elsewhere + more
    for budget in caller.budgets:  # noqa: SIM110 - a generator costs more
        if held > budget.level:
            return False
    return True


class _WaitQueue:
    def __init__(self) -> None:
        self.length = 0
        self.front = asyncio.Lock()
        self.released = asyncio.Event()


class Reservations:
    """Queues a request that fits the budget only once the key's other requests have ended."""

    def __init__(self, accounting: Accounting) -> None:
        self._accounting = accounting
        self._queues: dict[Caller, _WaitQueue] = {}

    async def reserve(
        self, caller: Caller, demand: Demand, context: int | None, timeout: float
    ) -> TokenReservation | None:
        """Returns a reservation, which the caller must `release`, or None if the key has no budget."""
        if caller not in self._queues and (reservation := await self._try_reserve(caller, demand, context)):
            return reservation
        queue = self._queues.setdefault(caller, _WaitQueue())
        queue.length += 1
        try:
            async with asyncio.timeout(timeout), queue.front:
                while caller.budgets:  # A reload can remove them.
                    if reservation := await self._try_reserve(caller, demand, context):
                        return reservation
                    await wait_for_event(queue.released, _POLL_SECONDS * random.uniform(0.5, 1.5))
                    if self._accounting.sync_required:
                        await self._accounting.sync_limits(caller, entering=False)
                return None
        except TimeoutError:
            message = "This key's requests in progress hold the rest of its budget. Try again when they have ended."
            raise ApiError(429, "rate_limit_exceeded", message, retry_after=5) from None
        finally:
            queue.length -= 1
            if not queue.length:
                del self._queues[caller]

    async def _try_reserve(self, caller: Caller, demand: Demand, context: int | None) -> TokenReservation | None:
        reservation = plan_reservation(caller, demand, context)
        if not _fits(caller, reservation.tokens):
            return None
        caller.reserved += reservation.tokens
        if not self._accounting.sync_required:
            return reservation
        # Of two gateways that reserve at once, the later one sees both reservations, and backs off.
        kept = False
        try:
            await self._accounting.sync_limits(caller, entering=False)
            kept = _fits(caller, 0)
        finally:
            if not kept:
                caller.reserved -= reservation.tokens
                self._accounting.schedule_sync(caller)
        return reservation if kept else None

    def release(self, caller: Caller, tokens: int) -> None:
        caller.reserved -= tokens
        if queue := self._queues.get(caller):
            queue.released.set()
