"""Holds a request's worst case against its key's budgets, so that requests in progress cannot overspend them."""

import asyncio
import random

import msgspec

from serving.gateway.accounts.accounting import Accounting
from serving.gateway.accounts.callers import Caller
from serving.gateway.api.demand import Demand
from serving.gateway.api.errors import ApiError
from serving.gateway.wire.deadline import wait_for_event

# A request that sets no limit gets a part of what is left, so that the key's next requests need not wait for it.
_PARTS_WHEN_ALONE, _PARTS = 2, 16
_MIN_DEFAULT_MAX_TOKENS = 4096
_POLL_SECONDS = 0.2


class TokenReservation(msgspec.Struct, frozen=True, gc=False):
    tokens: int
    token_limit: int
    """For prompt and output together, which a metered engine enforces."""
    max_tokens: int | None = None
    """For each sequence, if that is less than the request asks for."""


def plan_reservation(caller: Caller, demand: Demand, context: int | None) -> TokenReservation:
    """Raises `ApiError` if the request does not fit a budget even with no other in progress."""
    budget = caller.budgets[0]
    left = int(budget.left())
    for other in caller.budgets[1:]:
        if other.left() < left:
            budget, left = other, int(other.left())
    if left < 1:
        raise budget.refusal()
    sequences, wanted = demand.sequences, demand.max_output(context)
    affordable = (left - demand.prompt_tokens) // sequences
    if affordable < min(wanted, 1):
        message = (
            f"This request needs about {demand.prompt_tokens + sequences} tokens before any reply, and this key has "
            f"{left} left of its budget of {budget.limit} a {budget.span}. It resets at {budget.resets_at}."
        )
        raise ApiError(429, "budget_exceeded", message, retry_after=budget.seconds_to_reset())
    granted = min(wanted, affordable)
    if demand.max_tokens is None:
        parts = _PARTS if caller.reserved or caller.reserved_elsewhere else _PARTS_WHEN_ALONE
        granted = min(granted, max(left // parts // sequences, _MIN_DEFAULT_MAX_TOKENS))
    tokens = min(demand.max_prompt(context) + sequences * granted, left)
    if demand.beam_search:  # which runs its prompt again for each token
        return TokenReservation(left, left, granted if granted < wanted else None)
    if context and tokens >= sequences * context:
        return TokenReservation(sequences * context, left)
    return TokenReservation(tokens, tokens, granted) if granted < wanted else TokenReservation(tokens, left)


def _fits(caller: Caller, more: int) -> bool:
    """As of the last `plan_reservation`, or word from the store."""
    held = caller.reserved + caller.reserved_elsewhere + more
    for budget in caller.budgets:  # noqa: SIM110 - a generator costs more
        if held > budget.level:
            return False
    return True


class _Queue:
    def __init__(self) -> None:
        self.length = 0
        self.front = asyncio.Lock()
        self.released = asyncio.Event()


class Reservations:
    """A request that fits the budget, but not beside the key's other requests, waits for those to end."""

    def __init__(self, accounting: Accounting) -> None:
        self._accounting = accounting
        self._queues: dict[Caller, _Queue] = {}

    async def reserve(
        self, caller: Caller, demand: Demand, context: int | None, timeout: float
    ) -> TokenReservation | None:
        """None for a key with no budget. All others are for the caller to `release`."""
        if caller not in self._queues and (reservation := await self._try(caller, demand, context)):
            return reservation
        queue = self._queues.setdefault(caller, _Queue())
        queue.length += 1
        try:
            async with asyncio.timeout(timeout), queue.front:
                while caller.budgets:  # A reload can remove them.
                    if reservation := await self._try(caller, demand, context):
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

    async def _try(self, caller: Caller, demand: Demand, context: int | None) -> TokenReservation | None:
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
