"""Records which request bodies were in flight when a replica crashed."""

from collections import Counter, OrderedDict
from dataclasses import dataclass
from time import monotonic

MAX_CRASHES = 2
MAX_RECORDS = 16384
_REMEMBERED_SECONDS = 3600
_MAX_DOUBLINGS = 4
_MAX_CRASHES_REMEMBERED = 8

Fingerprint = tuple[str, str, str, int, int]
"""The model, key, path, body length and a CRC of the body's ends. With it, most bodies need no full hash."""


@dataclass(eq=False)
class Crash:
    """One crash of one replica, shared by the records of all the requests that were in flight."""

    url: str
    sole_suspect: "CrashRecord | None" = None
    """The only suspected body that was in flight on the replica, if there was just one."""
    cause: "CrashRecord | None" = None


class CrashRecord:
    """The crashes during which one body was in flight."""

    __slots__ = ("blocked_until", "blocks", "crashes", "forget_at", "reported", "run_seconds")

    def __init__(self) -> None:
        self.crashes: list[Crash] = []
        self.run_seconds = 0.0
        """The longest time that the request had been running at a crash."""
        self.blocks = 0
        self.blocked_until = 0.0
        """Until this time, a `fatal` body is rejected, and any other may run only on the replicas that crashed."""
        self.reported = False
        self.forget_at = monotonic() + _REMEMBERED_SECONDS

    @property
    def suspicion(self) -> int:
        """The number of its crashes that are not attributed to another body."""
        return sum([crash.cause in (None, self) for crash in self.crashes])

    @property
    def fatal(self) -> bool:
        """Whether the latest crash is attributed to this body."""
        return bool(self.crashes) and self.crashes[-1].cause is self

    @property
    def urls(self) -> list[str]:
        return [crash.url for crash in self.crashes]

    def add(self, crash: Crash, run_seconds: float, block_seconds: float) -> None:
        """Count a crash once, however many copies of the body were in flight."""
        if crash in self.crashes:
            return
        now, was_blocked = monotonic(), self.fatal and monotonic() < self.blocked_until
        self.crashes = [*self.crashes[1 - _MAX_CRASHES_REMEMBERED :], crash]
        self.run_seconds = max(self.run_seconds, run_seconds)
        # Two crashes can be confirmed in either order.
        alone = any(each.sole_suspect is self for each in self.crashes[-MAX_CRASHES:])
        if was_blocked or (alone and len(self.crashes) >= MAX_CRASHES):
            for each in self.crashes:
                each.cause = self
        if len(self.crashes) >= MAX_CRASHES and not was_blocked:
            self.blocked_until = now + block_seconds * 2 ** min(self.blocks, _MAX_DOUBLINGS)
            self.blocks += self.fatal
            self.reported = False
        self.forget_at = max(now, self.blocked_until) + _REMEMBERED_SECONDS


class CrashRecords:
    """An LRU cache of crash records, by fingerprint and body hash."""

    def __init__(self) -> None:
        self._records: OrderedDict[tuple[Fingerprint, bytes], CrashRecord] = OrderedDict()
        self.fingerprints: Counter[Fingerprint] = Counter()

    def find(self, fingerprint: Fingerprint, digest: bytes) -> CrashRecord | None:
        if (record := self._records.get((fingerprint, digest))) is None:
            return None
        if monotonic() >= record.forget_at:
            self.forget(fingerprint, digest)
            return None
        self._records.move_to_end((fingerprint, digest))
        return record

    def open(self, fingerprint: Fingerprint, digest: bytes) -> CrashRecord:
        """Returns the body's record, creating it if needed."""
        if (record := self.find(fingerprint, digest)) is None:
            record = self._records[fingerprint, digest] = CrashRecord()
            self.fingerprints[fingerprint] += 1
            if len(self._records) > MAX_RECORDS:
                self.forget(*next(iter(self._records)))
        return record

    def forget(self, fingerprint: Fingerprint, digest: bytes) -> None:
        if record := self._records.pop((fingerprint, digest), None):
            record.crashes = []  # Break the reference cycles through its crashes.
            self.fingerprints[fingerprint] -= 1
            if not self.fingerprints[fingerprint]:
                del self.fingerprints[fingerprint]
