"""One request's account: its place under the key's limits, its reservation, its rank, and what it is charged."""

import msgspec

from serving.gateway.accounts.accounting import Accounting
from serving.gateway.accounts.callers import Caller
from serving.gateway.accounts.reservations import Reservations, TokenReservation
from serving.gateway.api.demand import Demand
from serving.gateway.api.usage import Usage
from serving.gateway.fleet.fair_share import Claim
from serving.gateway.fleet.pool import Pool
from serving.gateway.relay.request import RequestContext


class RequestCharge(msgspec.Struct, gc=False):
    _accounting: Accounting
    _reservations: Reservations
    _request: RequestContext
    caller: Caller
    reservation: TokenReservation | None = None
    answered: bool = False
    """An engine ran it to its end."""
    _claim: Claim | None = None
    _active: bool = False

    @property
    def shared(self) -> bool:
        """Whether other gateways hold the key to the same limits."""
        return self._accounting.sync_required and self.caller.limited

    @property
    def max_tokens(self) -> int | None:
        """The limit for each sequence, if the key's budget has lowered it."""
        return self._request.max_tokens

    async def admit(self) -> None:
        if self._accounting.sync_required and self.caller.limited:
            await self._accounting.sync_limits(self.caller, entering=True)
        self.caller.admit()
        self._active = True

    async def reserve(self, pool: Pool, demand: Demand, timeout: float) -> Claim:
        """Hold its worst case on this model against the key's budgets, and rank it in the model's queue."""
        caller = self.caller
        if caller.budgets:
            self.reservation = await self._reservations.reserve(caller, demand, pool.max_model_len, timeout)
            self._request.max_tokens = self.reservation.max_tokens if self.reservation else None
        self._claim = pool.fair_share.claim(caller, demand.prompt_tokens, demand.sequences)
        return self._claim

    def count(self, total: Usage, *, estimated: bool = False) -> None:
        """Charge what this running total adds to the last."""
        request = self._request
        if (before := request.usage) is None:
            self._accounting.count(self.caller, request.model, 1, total, estimated=estimated)
        elif (total := Usage(*map(max, total, before))) != before:
            more = Usage(*(now - then for now, then in zip(total, before, strict=True)))
            self._accounting.count(self.caller, request.model, 0, more, estimated=estimated)
        request.usage, request.estimated = total, estimated

    def release(self) -> None:
        """Undo `reserve`."""
        if claim := self._claim:
            self._claim = None
            claim.settle(self._request.usage, answered=self.answered and not self._request.estimated)
        if reservation := self.reservation:
            self.reservation = None
            self._reservations.release(self.caller, reservation.tokens)

    def leave(self) -> None:
        """It no longer counts towards the key's concurrency."""
        if self._active:
            self._active = False
            self.caller.release()

    def close(self) -> None:
        if self._active or self._claim:
            self.leave()
            self.release()
            if self._accounting.sync_required and self.caller.limited:
                self._accounting.schedule_sync(self.caller)

    async def sync_limits(self) -> None:
        """Awaited before a reply ends, since the client's next request may go to another gateway."""
        await self._accounting.sync_limits(self.caller, entering=False)
