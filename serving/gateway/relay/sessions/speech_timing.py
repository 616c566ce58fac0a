"""Times the spoken responses of a realtime session."""

from time import monotonic

import msgspec

from serving.gateway.fleet.metrics import Metrics

# Base64 of 16-bit PCM at 24 kHz, the one format that the engine sends.
_CHARACTERS_PER_SECOND = 24_000 * 2 * 4 / 3


class _Event(msgspec.Struct):
    type: str
    delta: str = ""


_decode = msgspec.json.Decoder(_Event).decode


class SpeechTimer:
    """A response is timed from the client's `response.create`, or from the end of the speech that prompted it."""

    def __init__(self, metrics: Metrics, model: str) -> None:
        self._metrics, self._model = metrics, model
        self._asked: float | None = None
        self._started: float | None = None
        self._last_audio = self._audio_seconds = 0.0

    def from_client(self, message: str | bytes) -> None:
        if isinstance(message, str) and '"response.create"' in message:
            self._asked = monotonic()

    def from_engine(self, message: str | bytes) -> None:
        try:
            event = _decode(message)
        except (ValueError, RecursionError):
            return
        now = monotonic()
        if event.type == "input_audio_buffer.speech_stopped":
            self._asked = now
        elif event.type == "response.created":
            self._started, self._asked, self._audio_seconds = self._asked or now, None, 0.0
        elif self._started is None:
            return
        elif event.type == "response.output_audio.delta" and event.delta:
            if not self._audio_seconds:
                self._metrics.first_audio[self._model].observe(now - self._started)
            self._last_audio = now
            self._audio_seconds += len(event.delta) / _CHARACTERS_PER_SECOND
        elif event.type == "response.done":
            if self._audio_seconds:
                factor = (self._last_audio - self._started) / self._audio_seconds
                self._metrics.real_time_factor[self._model].observe(factor)
            self._started = None
