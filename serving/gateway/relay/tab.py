"""One request's account: its place under the key's limits, its rank, and what it is charged."""

import msgspec

from serving.gateway.accounts.books import Books
from serving.gateway.accounts.callers import Caller
from serving.gateway.api.usage import Usage
from serving.gateway.fleet.shares import Claim
from serving.gateway.relay.call import Call

_NOTHING = Usage(0, 0, 0)


class Tab(msgspec.Struct, gc=False):
    _books: Books
    caller: Caller
    _call: Call
    _open: bool = False
    claim: Claim | None = None
    served: bool = False
    """An engine did work for it that the key answers for."""

    @property
    def shared(self) -> bool:
        """Whether other gateways hold the key to the same limits."""
        return self._books.consulted and self.caller.limited

    async def open(self) -> None:
        call, caller = self._call, self.caller
        call.key, call.caller = caller.name, caller
        if self._books.consulted and caller.limited:
            await self._books.consult(caller, entering=True)
        caller.enter()
        self._open = True

    def drop_claim(self) -> None:
        if claim := self.claim:
            call, self.claim = self._call, None
            claim.settle(call.usage, answered=not call.estimated)

    def close(self) -> bool:
        """Returns whether other gateways are about to be told."""
        if not self._open:
            return False
        call, caller, self._open = self._call, self.caller, False
        caller.leave()
        self.drop_claim()
        if self.served:
            self._books.count(caller, call.model, 1, call.usage or _NOTHING, estimated=call.estimated)
        if shared := self.shared:
            self._books.announce(caller)
        return shared

    async def told_everywhere(self) -> None:
        """Awaited before a reply ends, since the client's next request may go to another gateway."""
        await self._books.consult(self.caller, entering=False)
