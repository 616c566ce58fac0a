"""Writes logs to stderr as JSON lines. Callers must never log a prompt, a user's response or a key."""

import contextlib
import json
import logging
import threading
from collections import deque
from collections.abc import Iterator
from datetime import UTC, datetime
from time import monotonic

import msgspec

_FLUSH_SECONDS = 0.1
_RATE_LIMIT_SECONDS = 10
_STDERR = 2
_encoder = msgspec.json.Encoder(enc_hook=str)

# A background thread writes these. If stderr blocks, the oldest lines are dropped and serving continues.
_pending: deque[bytes] = deque(maxlen=20_000)
_suppressed_until: dict[str, float] = {}


def _encode(line: object) -> bytes:
    try:
        return _encoder.encode(line)
    except UnicodeEncodeError:  # A lone surrogate, as from bytes that are not UTF-8. JSON can hold it as an escape.
        return json.dumps(msgspec.to_builtins(line, enc_hook=str), separators=(",", ":")).encode()


def log(event: str, level: str = "info", **fields: object) -> None:
    _pending.append(_encode({"time": datetime.now(UTC), "level": level, "event": event, **fields}))


def log_struct(line: msgspec.Struct) -> None:
    """A faster `log` for frequent events. The struct's first fields must be `time`, `level` and `event`."""
    _pending.append(_encode(line))


def log_rate_limited(event: str, **fields: object) -> None:
    """Log a warning at most once every ten seconds per event, for events that can occur thousands of times a second."""
    if (now := monotonic()) >= _suppressed_until.get(event, 0):
        _suppressed_until[event] = now + _RATE_LIMIT_SECONDS
        log(event, "warning", **fields)


def _flush() -> None:
    if lines := [_pending.popleft() for _ in range(len(_pending))]:
        with contextlib.suppress(OSError), open(_STDERR, "wb", closefd=False) as stderr:
            stderr.write(b"\n".join([*lines, b""]))


class _LibraryHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        log("message", record.levelname.lower(), logger=record.name, message=self.format(record))


@contextlib.contextmanager
def writing_logs() -> Iterator[None]:
    """Run the log writer until the block ends. Libraries' warnings are written in the same format."""
    logging.basicConfig(level=logging.WARNING, format="%(message)s", handlers=[_LibraryHandler()], force=True)
    finished = threading.Event()

    def write() -> None:
        while not finished.wait(_FLUSH_SECONDS):
            _flush()
        _flush()

    writer = threading.Thread(target=write, daemon=True)
    writer.start()
    try:
        yield
    finally:
        finished.set()
        writer.join(timeout=2)
