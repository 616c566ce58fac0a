"""Turns vllm-omni's spoken chat response into OpenAI's, and counts its audio tokens."""

import json
import math
import time
import uuid
from collections.abc import Awaitable, Callable

from starlette.types import Send

from serving.plugins.apis.body_editor import BodyEditor
from serving.plugins.apis.fields import Json
from serving.plugins.apis.speech import SpeechRequest
from serving.plugins.metering.request import current_request

# Qwen3-Omni's talker generates one token for each frame of this length.
_MILLISECONDS_PER_TOKEN = 80
_EVENT = b"data: "


class SpeechEditor(BodyEditor):
    def __init__(self, send: Send, request: SpeechRequest) -> None:
        super().__init__(send)
        self._request, self._metered = request, current_request.get()
        self._id = f"audio_{uuid.uuid4().hex}"
        self._samples = self._tokens = 0
        self.extra_audio_fields: Callable[[], Awaitable[Json]] | None = None

    async def send_whole(self, response: Json) -> None:
        if self.extra_audio_fields and (audio := response["choices"][0]["message"].get("audio")):
            audio.update(await self.extra_audio_fields())
        await super().send_whole(response)

    def edit_whole(self, response: Json) -> None:
        for choice in response["choices"]:
            message = choice["message"]
            self._count(choice)
            if audio := message.get("audio"):
                audio.update(id=self._id, transcript=message.get("content") or "", expires_at=_expires_at())
                if not self._request.with_text:
                    message["content"] = None
        self._add_usage(response["usage"])

    def edited_event(self, event: bytes) -> bytes:
        if not event.startswith(_EVENT + b"{") or "choices" not in (chunk := json.loads(event[len(_EVENT) :])):
            return event + b"\n\n"
        if is_audio := chunk.pop("modality", None) == "audio" and chunk["choices"]:
            chunk.pop("usage", None)  # It has no output tokens, and comes whether or not it was asked for.
        for choice in chunk["choices"]:
            self._count(choice)
            delta, audio = choice["delta"], {}
            if is_audio:
                choice.pop("token_ids", None)
                delta.pop("role", None)
            keeps_content = self._request.with_text and not is_audio
            if content := delta.get("content") if keeps_content else delta.pop("content", None):
                audio["data" if is_audio else "transcript"] = content
            if choice.get("finish_reason"):
                audio["expires_at"] = _expires_at()
            if audio:
                delta["audio"] = {"id": self._id, **audio}
        if usage := chunk.get("usage"):
            self._add_usage(usage)
        return _EVENT + json.dumps(chunk).encode() + b"\n\n"

    def _count(self, choice: Json) -> None:
        if not (waveform := choice.get("audio_metadata")):
            return
        self._samples += waveform["frame_count"]
        tokens = math.ceil(self._samples * 1000 / (waveform["sample_rate_hz"] * _MILLISECONDS_PER_TOKEN))
        if self._metered:
            self._metered.meter.count_speech(tokens - self._tokens)
        self._tokens = tokens

    def _add_usage(self, usage: Json) -> None:
        counts = {"text_tokens": usage["completion_tokens"], "audio_tokens": self._tokens}
        usage["completion_tokens_details"] = (usage.get("completion_tokens_details") or {}) | counts
        usage["completion_tokens"] += self._tokens
        usage["total_tokens"] += self._tokens


def _expires_at() -> int:
    """Speech is not stored, so its id expires at once."""
    return int(time.time())
