"""Makes an engine report a stream's usage, and hides it from a client that did not ask for it."""

import json
import re

from serving.gateway.api import values
from serving.gateway.api.json_body import Fields

_INCLUDE_USAGE = b'{"include_usage":true}'

_EVENT = re.compile(rb"[^\n]*(?:\n(?!\r?\n)[^\n]*)*(?:\n\r?\n)?")
# Inside a JSON string the quotes would be escaped, so generated text cannot pass for any of these.
_NO_CHOICES = re.compile(rb'"choices": ?\[\]')
_USAGE = re.compile(rb', ?"usage": ?\{(?:[^{}]|\{(?:[^{}]|\{[^{}]*\})*\})*\}')
_FINGERPRINT = re.compile(rb',"system_fingerprint":"(?:[^"\\]|\\.)*"')
USAGE_MARKER, FINISH_MARKER = b'"prompt_tokens"', b'"finish_reason":"'
"""`UsageFilter` does not change an event that contains neither."""


def options_with_usage(fields: Fields) -> bytes | None:
    """Returns `stream_options` with `include_usage` set, or None if the client has set it already."""
    if not (given := values.mapping(fields, "stream_options")):
        return _INCLUDE_USAGE
    try:
        if values.BOOLEAN.validate_python(given.get("include_usage")):
            return None
    except ValueError:
        raise values.invalid_field("stream_options.include_usage", "a boolean") from None
    # Without include_usage, vLLM would have ignored it.
    given.pop("continuous_usage_stats", None)
    return json.dumps(given | {"include_usage": True}).encode()


def has_final_usage(events: bytes) -> bool:
    """Whether the last event is the final usage chunk of a chat or completion stream."""
    last = events[events.rfind(b"\ndata") + 1 :]
    return USAGE_MARKER in last and bool(_NO_CHOICES.search(last))


class UsageFilter:
    """Removes usage from a stream.

    With `include_usage`, vLLM moves `system_fingerprint` from the chunk with `finish_reason` to the usage chunk. The
    former is held until the next event, so that the fingerprint can be moved back.
    """

    __slots__ = ("held_chunk",)

    def __init__(self) -> None:
        self.held_chunk = b""

    def __call__(self, events: bytes) -> bytes:
        if not self.held_chunk and events.rfind(USAGE_MARKER) < 0 and events.rfind(FINISH_MARKER) < 0:
            return events
        return b"".join([self._filter_event(event) for event in _EVENT.findall(events) if event])

    def _filter_event(self, event: bytes) -> bytes:
        held = self.flush()
        if USAGE_MARKER in event:
            if _NO_CHOICES.search(event):
                fingerprint = _FINGERPRINT.search(event)
                if fingerprint and held and not _FINGERPRINT.search(held):
                    start, brace, end = held.rpartition(b"}")
                    return start + fingerprint[0] + brace + end
                return held
            event = _USAGE.sub(b"", event)
        if FINISH_MARKER in event:
            self.held_chunk = event
            return held
        return held + event

    def flush(self) -> bytes:
        held, self.held_chunk = self.held_chunk, b""
        return held
