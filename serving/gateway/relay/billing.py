"""Per-request accounting: rate limits, the token reservation, the fair-share claim and the final charge."""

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
    """What one request holds against its key's limits, and what it has been charged."""

    _accounting: Accounting
    _reservations: Reservations
    _request: RequestContext
    caller: Caller
    reservation: TokenReservation | None = None
    answered: bool = False
    """An engine ran the request to completion."""
    _claim: Claim | None = None
    _active: bool = False

    @property
    def shared(self) -> bool:
        """Whether the key's limits are shared with other gateways."""
        return self._accounting.sync_required and self.caller.limited

    @property
    def max_tokens(self) -> int | None:
        """The output limit per sequence, if the key's budget has lowered it."""
        return self._request.max_tokens

    async def admit(self) -> None:
        if self._accounting.sync_required and self.caller.limited:
            await self._accounting.sync_limits(self.caller, entering=True)
        self.caller.admit()
        self._active = True

    async def reserve(self, pool: Pool, demand: Demand, timeout: float) -> Claim:
        """Reserve the request's worst-case tokens on this model from the key's budgets. Returns its queue claim."""
        caller = self.caller
        if caller.budgets:
            self.reservation = await self._reservations.reserve(caller, demand, pool.max_model_len, timeout)
            self._request.max_tokens = self.reservation.max_tokens if self.reservation else None
        self._claim = pool.fair_share.claim(caller, demand.prompt_tokens, demand.sequences)
        return self._claim

    def count(self, total: Usage, *, estimated: bool = False) -> None:
        """Charge the difference between this running total and the previous one."""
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

    def release_concurrency(self) -> None:
        """Stop counting the request towards the key's concurrency limit."""
        if self._active:
            self._active = False
            self.caller.release()

    def close(self) -> None:
        if self._active or self._claim:
            self.release_concurrency()
            self.release()
            if self._accounting.sync_required and self.caller.limited:
                self._accounting.schedule_sync(self.caller)

    async def sync_limits(self) -> None:
        """Sync with the store before the response ends, since the client's next request may go to another gateway."""
        await self._accounting.sync_limits(self.caller, entering=False)
