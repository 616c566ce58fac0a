"""Detects the startup phase of an engine."""

import re
from collections.abc import Sequence
from pathlib import Path
from time import monotonic

from huggingface_hub.errors import HFValidationError

from serving.engine.checkpoints.hub import Hub

_MARKS = {
    "loading": re.compile(r"non-default args|Initializing a V1 LLM engine|Loading model|Starting to load model"),
    "compiling": re.compile(r"Starting torch\.compile|Dynamo bytecode|Compiling a graph"),
    "warming up": re.compile(r"Model loading took|torch\.compile took|KV cache size:"),
    "capturing graphs": re.compile(r"Capturing (\w+ )?CUDA graphs"),
}
_STALE_SECONDS = 60


def start_phase(log_lines: Sequence[str]) -> str | None:
    """Return the phase of the latest line that marks one, or None if no line does."""
    return next((phase for line in reversed(log_lines) for phase, mark in _MARKS.items() if mark.search(line)), None)


class DownloadMonitor:
    """Detects a download from growing files in the hub cache, because vLLM logs nothing about it."""

    def __init__(self, checkpoint: str) -> None:
        self._checkpoint, self._hub = checkpoint, Hub()
        self._sizes = self._measure()
        self._active_until = 0.0

    def is_active(self) -> bool:
        if (sizes := self._measure()) != self._sizes:
            self._sizes, self._active_until = sizes, monotonic() + _STALE_SECONDS
        return bool(sizes) and monotonic() < self._active_until

    def _measure(self) -> dict[Path, int]:
        try:
            parts = self._hub.folder(self._checkpoint).glob("blobs/*.incomplete")
            return {part: part.stat().st_size for part in parts}
        except (OSError, HFValidationError):  # A local path is not a valid hub id.
            return {}
