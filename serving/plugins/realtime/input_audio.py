"""The input audio buffer, and the detection of turns in it."""

from collections.abc import Callable
from dataclasses import dataclass

from serving.plugins.apis.fields import Json, RequestError
from serving.plugins.realtime.pcm import BYTES_PER_MS

Scorer = Callable[[bytes], float]
"""Returns the probability of speech in a stream's next frame."""

FRAME_BYTES = 32 * BYTES_PER_MS
MAX_TURN_MS = 600_000
MAX_SILENCE_MS = 30_000
# A cough or a click is shorter, and must not interrupt a response.
_MIN_SPEECH_BYTES = 2 * FRAME_BYTES
# Speech goes on while its probability is above this part of the threshold.
_HYSTERESIS = 0.7


@dataclass(frozen=True)
class SpeechStarted:
    start_ms: int


@dataclass(frozen=True)
class SpeechStopped:
    end_ms: int
    audio: bytes


class InputAudio:
    """Positions are in bytes since the start of the session."""

    def __init__(self, score: Scorer) -> None:
        self._score = score
        self._audio = bytearray()
        self._start = self._scored = 0
        self._speaking = False
        self._run = 0
        """How long the frames have disagreed with `_speaking`."""

    def append(self, audio: bytes, detection: Json | None) -> list[SpeechStarted | SpeechStopped]:
        if len(self._audio) + len(audio) > MAX_TURN_MS * BYTES_PER_MS:
            message = f"A turn is limited to {MAX_TURN_MS // 60_000} minutes of audio. Commit or clear the buffer."
            raise RequestError("audio", message, "input_audio_buffer_full")
        self._audio += audio
        end, events = self._start + len(self._audio), []
        if detection is None:
            self._scored, self._speaking, self._run = end & ~1, False, 0
            return []
        while self._scored + FRAME_BYTES <= end:
            frame = bytes(self._audio[(at := self._scored - self._start) : at + FRAME_BYTES])
            self._scored += FRAME_BYTES
            if event := self._detect(self._score(frame), detection):
                events.append(event)
        if not self._speaking:
            self._take_until(self._scored - MAX_SILENCE_MS * BYTES_PER_MS)
        return events

    def take(self) -> bytes:
        """Empty the buffer, except for half a sample."""
        self._scored, self._speaking, self._run = (self._start + len(self._audio)) & ~1, False, 0
        return self._take_until(self._scored)

    def _detect(self, probability: float, detection: Json) -> SpeechStarted | SpeechStopped | None:
        is_speech = probability >= detection["threshold"] * (_HYSTERESIS if self._speaking else 1)
        self._run = 0 if is_speech == self._speaking else self._run + FRAME_BYTES
        needed = detection["silence_duration_ms"] * BYTES_PER_MS if self._speaking else _MIN_SPEECH_BYTES
        if self._run < max(needed, FRAME_BYTES):
            return None
        changed_at, self._speaking, self._run = self._scored - self._run, is_speech, 0
        if not is_speech:
            return SpeechStopped(self._scored // BYTES_PER_MS, self._take_until(self._scored))
        self._take_until(changed_at - detection["prefix_padding_ms"] * BYTES_PER_MS)
        return SpeechStarted(self._start // BYTES_PER_MS)

    def _take_until(self, position: int) -> bytes:
        taken = bytes(self._audio[: max(position - self._start, 0)])
        del self._audio[: len(taken)]
        self._start += len(taken)
        return taken
