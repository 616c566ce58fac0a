"""Non-blocking output, for writers that must not stall or fail when the destination does."""

import atexit
import io
import os
import sys
import threading
from collections.abc import Callable
from functools import partial

MAX_PENDING_BYTES = 8 * 2**20
_RETRY_SECONDS = 1
_CLOSE_SECONDS = 2


class BackgroundWriter:
    """Writes from a background thread to `sink`, which returns the number of bytes written.

    Failed writes are retried. New data is dropped while the buffer is full.
    """

    def __init__(self, sink: Callable[[bytes], int], on_error: Callable[[OSError], None] = lambda _: None) -> None:
        """`on_error` is called for the first of consecutive failures."""
        self._sink, self._on_error = sink, on_error
        self._pending = bytearray()
        self._changed = threading.Condition()
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def write(self, data: bytes) -> None:
        with self._changed:
            if len(self._pending) + len(data) <= MAX_PENDING_BYTES:
                self._pending += data
                self._changed.notify()

    def close(self) -> None:
        """Flush pending data, waiting only briefly for it."""
        with self._changed:
            self._closing.set()
            self._changed.notify()
        self._thread.join(_CLOSE_SECONDS)

    def _run(self) -> None:
        failing = False
        while data := self._wait_for_data():
            last_try = self._closing.is_set()
            try:
                written = self._sink(data)
            except OSError as error:
                if not failing:
                    self._on_error(error)
                if last_try:
                    return
                failing = True
                self._closing.wait(_RETRY_SECONDS)
            else:
                failing = False
                with self._changed:
                    del self._pending[:written]

    def _wait_for_data(self) -> bytes:
        with self._changed:
            self._changed.wait_for(lambda: self._pending or self._closing.is_set())
            return bytes(self._pending)


class _Stream(io.FileIO):
    def __init__(self, descriptor: int, writer: BackgroundWriter) -> None:
        super().__init__(descriptor, "w", closefd=False)
        self._writer = writer

    def write(self, data: bytes) -> int:  # type: ignore[override]
        self._writer.write(data)
        return len(data)


def unblock_standard_streams() -> None:
    """Make printing never raise or block, even when stdout or stderr is a closed, full or unread pipe."""
    out = BackgroundWriter(partial(os.write, 1))
    # When both go to the same file, sharing a writer keeps their output in order.
    err = out if os.path.sameopenfile(1, 2) else BackgroundWriter(partial(os.write, 2))
    for writer in {out, err}:
        atexit.register(writer.close)
    sys.stdout, sys.stderr = (
        io.TextIOWrapper(stream, errors="backslashreplace", write_through=True)
        for stream in (_Stream(1, out), _Stream(2, err))
    )


def warn(text: str) -> None:
    sys.stderr.write(f"patchbay: warning: {text}\n")
