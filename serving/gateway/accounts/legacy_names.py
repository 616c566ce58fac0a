"""Attributes usage stored under a positional name, such as `env-1`, to the key in that position at the upgrade.

No row is rewritten. The store records each position's owner once, and the owner's usage is read under both names. That
also covers a spool that is sent late, and an older gateway that is still writing.
"""

from collections.abc import Mapping
from typing import Self

import msgspec

from serving.gateway.accounts.store import Batch, Store

LEGACY_NAMES_NOTE = "numbered-names"
# Appended to the name of a newer key that really is called `env-1`, to keep its rows separate.
_SUFFIX = "\x1f"


class LegacyKeyNames:
    def __init__(self, owners: Mapping[str, str]) -> None:
        self.owners = dict(owners)
        self._former: dict[str, list[str]] = {}
        for position, name in owners.items():
            self._former.setdefault(name, []).append(position)

    @classmethod
    def decode(cls, note: str | None) -> Self:
        return cls(msgspec.json.decode(note or "{}", type=dict[str, str]))

    async def register(self, store: Store) -> Self:
        """Returns the store's mapping, after saving this one if the store has none."""
        return self.decode(
            await store.note(LEGACY_NAMES_NOTE)
            or await store.note(LEGACY_NAMES_NOTE, msgspec.json.encode(self.owners).decode())
        )

    def stored_name(self, name: str) -> str:
        """Returns the name under which this key's new usage is stored."""
        return name + _SUFFIX if name in self.owners else name

    def former_names(self, name: str) -> list[str]:
        """Returns the positional names whose usage belongs to this key."""
        return self._former.get(name, [])

    def owner(self, stored_name: str) -> str:
        """Returns the key that a stored name belongs to."""
        return self.owners.get(stored_name) or stored_name.removesuffix(_SUFFIX)

    def for_store(self, batch: Batch) -> Batch:
        """Returns the batch with each key under its stored name."""
        if batch.numbered or not self.owners:
            return batch
        hours = [(hour, self.stored_name(key), model, counts) for hour, key, model, counts in batch.hours]
        return Batch(batch.writer, batch.number, hours)
