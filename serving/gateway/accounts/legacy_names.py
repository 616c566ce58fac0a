"""Gives the usage that is stored under a position, such as `env-1`, to the key that held it at the upgrade.

No row is rewritten. The store notes each position's owner once, and the owner reads both names. That also covers a
spool that comes late, and a gateway of the earlier version that is still writing.
"""

from collections.abc import Mapping
from typing import Self

import msgspec

from serving.gateway.accounts.store import Batch, Store

NOTE = "numbered-names"
# Follows the name of a later key that really is called `env-1`, to keep its rows apart.
_SUFFIX = "\x1f"


class Renames:
    def __init__(self, owners: Mapping[str, str]) -> None:
        self.owners = dict(owners)
        self._former: dict[str, list[str]] = {}
        for position, name in owners.items():
            self._former.setdefault(name, []).append(position)

    @classmethod
    def decode(cls, note: str | None) -> Self:
        return cls(msgspec.json.decode(note or "{}", type=dict[str, str]))

    async def settle(self, store: Store) -> Self:
        """Those of the store, which are these if it has none yet."""
        return self.decode(await store.note(NOTE) or await store.note(NOTE, msgspec.json.encode(self.owners).decode()))

    def stored(self, name: str) -> str:
        return name + _SUFFIX if name in self.owners else name

    def former(self, name: str) -> list[str]:
        return self._former.get(name, [])

    def owner(self, stored: str) -> str:
        return self.owners.get(stored) or stored.removesuffix(_SUFFIX)

    def for_store(self, batch: Batch) -> Batch:
        if batch.numbered or not self.owners:
            return batch
        hours = [(hour, self.stored(key), model, counts) for hour, key, model, counts in batch.hours]
        return Batch(batch.writer, batch.number, hours)
