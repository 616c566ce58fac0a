"""What a store last said, kept on disk for a restart while the store is down and for a store that loses data."""

import contextlib
from pathlib import Path

import msgspec

from serving.gateway.accounts.files import locked, replace
from serving.gateway.accounts.periods import MONTH


class Snapshot(msgspec.Struct):
    store_id: str = ""
    owners: dict[str, str] | None = None
    """Of numbered names. See `renames`."""
    spent: dict[str, dict[str, int]] = {}
    """The tokens of keys with budgets, for the current day and month."""

    def of(self, day: str) -> tuple[dict[str, int], dict[str, int]]:
        """That day's and its month's. Other periods are dropped."""
        self.spent = {period: self.spent.get(period, {}) for period in (day, day[:MONTH])}
        return self.spent[day], self.spent[day[:MONTH]]

    def copy(self) -> "Snapshot":
        return Snapshot(self.store_id, self.owners, {period: dict(keys) for period, keys in self.spent.items()})


class SnapshotFile:
    """The gateways that share a store and a data folder share one."""

    def __init__(self, data: Path, label: str) -> None:
        self._path = data / "spent" / f"{label}-1.json"

    def load(self) -> Snapshot:
        with contextlib.suppress(OSError, ValueError, msgspec.DecodeError):
            return msgspec.json.decode(self._path.read_bytes(), type=Snapshot)
        return Snapshot()

    def save(self, snapshot: Snapshot) -> None:
        with locked(self._path.parent):
            saved = self.load()
            for period, keys in snapshot.spent.items():
                for key, tokens in saved.spent.get(period, {}).items():
                    keys[key] = max(tokens, keys.get(key, 0))
            replace(self._path, msgspec.json.encode(snapshot))
