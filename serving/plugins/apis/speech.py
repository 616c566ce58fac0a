"""Checks the parts of a chat request that differ under vllm-omni, and rewrites OpenAI's `audio` parameter for it."""

from collections.abc import Collection
from dataclasses import dataclass

from serving.plugins.apis.fields import Json, allow_only, mapping, objects, require_one_of, string, unsupported

_MODALITIES = (["text"], ["audio"], ["text", "audio"], ["audio", "text"])
_FORMATS = ("wav", "mp3", "flac", "opus", "pcm16", "pcm")
_STREAMED_FORMATS = ("pcm16", "pcm")
_VOICE_FIELDS = ("voice", "speaker")


@dataclass(frozen=True)
class SpeechRequest:
    with_text: bool
    """The words go in `content`, as well as in the transcript."""


def check_one_sequence(body: Json) -> None:
    """vllm-omni's stages pass one sequence along for each request."""
    require_one_of(body, "", "n", [1], "Send one request for each choice.")
    require_one_of(body, "", "use_beam_search", [False])


def adapt_speech(body: Json, voices: Collection[str]) -> SpeechRequest | None:
    """Returns None for a request for text alone. vllm-omni's own default is every modality."""
    require_one_of(body, "", "modalities", [[], *_MODALITIES], "Use 'text', 'audio' or both.")
    modalities, audio = body.get("modalities") or ["text"], mapping(body, "", "audio")
    for message, path in objects(body, "", "messages"):
        _replace_earlier_speech(message, path)
    if "audio" not in modalities:
        if given := next((name for name in ("audio", *_VOICE_FIELDS) if body.get(name)), None):
            raise unsupported(given, "Add 'audio' to 'modalities', or remove it.")
        body["modalities"] = modalities
        return None
    allow_only(audio, "audio", ("voice", "format"))
    _choose_voice(body, audio, voices)
    if body.get("stream"):
        require_one_of(audio, "audio", "format", _STREAMED_FORMATS, "A stream has only 'pcm16'.")
    require_one_of(audio, "audio", "format", _FORMATS, f"Use one of: {', '.join(_FORMATS)}.")
    body["audio"] = {"format": audio.get("format") or ("pcm16" if body.get("stream") else "wav")}
    # Without the text, a response would have no transcript, tool calls or usage.
    body["modalities"] = ["text", "audio"]
    return SpeechRequest(with_text="text" in modalities)


def _choose_voice(body: Json, audio: Json, voices: Collection[str]) -> None:
    """vllm-omni reads the voice only from the top level."""
    chosen = None
    for owner, path, name in ((audio, "audio", "voice"), *((body, "", name) for name in _VOICE_FIELDS)):
        if owner.get(name) is None:
            continue
        voice = string(owner, path, name).strip().lower()
        require_one_of({name: voice}, path, name, voices, f"Use one of: {', '.join(sorted(voices))}.")
        if chosen not in (None, voice):
            raise unsupported(name, "The request names another voice too.")
        chosen = voice
    body["voice"] = chosen


def _replace_earlier_speech(message: Json, path: str) -> None:
    """Speech is not stored, so an assistant message needs its words."""
    if message.get("role") != "assistant" or not (audio := mapping(message, path, "audio")):
        return
    del message["audio"]
    message["content"] = message.get("content") or string(audio, f"{path}.audio", "transcript", "")
    if not (message["content"] or message.get("tool_calls")):
        raise unsupported(f"{path}.audio", "Speech is not stored, so send its transcript as 'content'.")
