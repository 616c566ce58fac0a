"""The store's latest budget totals, saved for a restart while the store is down and for a store that loses data."""

import contextlib
from pathlib import Path

import msgspec

from serving.gateway.accounts.files import locked, write_atomically
from serving.gateway.accounts.periods import MONTH


class Snapshot(msgspec.Struct):
    store_id: str = ""
    owners: dict[str, str] | None = None
    """The owner of each positional key name. See `legacy_names`."""
    spent: dict[str, dict[str, int]] = {}
    """Tokens spent by each key that has a budget, for the current day and month."""

    def for_day(self, day: str) -> tuple[dict[str, int], dict[str, int]]:
        """Returns the spending of that day and of its month, and drops all other periods."""
        self.spent = {period: self.spent.get(period, {}) for period in (day, day[:MONTH])}
        return self.spent[day], self.spent[day[:MONTH]]

    def copy(self) -> "Snapshot":
        return Snapshot(self.store_id, self.owners, {period: dict(keys) for period, keys in self.spent.items()})


class SnapshotFile:
    """The snapshot on disk. Gateways with the same store and data folder share the file."""

    def __init__(self, data: Path, label: str) -> None:
        self._path = data / "spent" / f"{label}-1.json"

    def load(self) -> Snapshot:
        with contextlib.suppress(OSError, ValueError, msgspec.DecodeError):
            return msgspec.json.decode(self._path.read_bytes(), type=Snapshot)
        return Snapshot()

    def save(self, snapshot: Snapshot) -> None:
        """Write the snapshot, keeping the higher total wherever the file has one too."""
        with locked(self._path.parent):
            saved = self.load()
            for period, keys in snapshot.spent.items():
                for key, tokens in saved.spent.get(period, {}).items():
                    keys[key] = max(tokens, keys.get(key, 0))
            write_atomically(self._path, msgspec.json.encode(snapshot))
