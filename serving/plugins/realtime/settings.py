"""A session's settings, in the shape of OpenAI's session object. What is not used is rejected by name."""

from collections.abc import Collection

from serving.plugins.apis.fields import (
    Json,
    RequestError,
    allow_only,
    child,
    kind_of,
    mapping,
    objects,
    require_one_of,
    string,
    unsupported_value,
)
from serving.plugins.realtime.input_audio import MAX_SILENCE_MS
from serving.plugins.realtime.pcm import FORMAT, RATE

_GENERATION = ("instructions", "output_modalities", "tools", "tool_choice", "parallel_tool_calls", "max_output_tokens")
# `model` is chosen when the session opens, and clients send a session object back with its read-only fields.
_HINTS = ("type", "model", "tracing", "id", "object")
_SERVER_VAD = {
    "type": "server_vad",
    "threshold": 0.5,
    "prefix_padding_ms": 300,
    "silence_duration_ms": 500,
    "create_response": True,
    "interrupt_response": True,
}
_DEFAULTS: Json = {
    "instructions": "",
    "output_modalities": ["audio"],
    "tools": [],
    "tool_choice": "auto",
    "max_output_tokens": "inf",
    "truncation": "auto",
}


def default_settings() -> Json:
    audio = {"input": {"format": FORMAT, "turn_detection": _SERVER_VAD}, "output": {"format": FORMAT}}
    return _DEFAULTS | {"audio": audio}


def session_settings(current: Json, given: Json, voices: Collection[str]) -> Json:
    """Returns the settings after a `session.update`. A rejected one changes nothing."""
    path = "session"
    allow_only(given, path, (*_GENERATION, *_HINTS, "audio", "truncation"))
    require_one_of(given, path, "type", ["realtime"])
    require_one_of(given, path, "truncation", ["auto", "disabled"], "Use 'auto' or 'disabled'.")
    settings = _with_generation(current, given, path, voices)
    settings["truncation"] = given.get("truncation") or current["truncation"]
    audio = mapping(given, path, "audio")
    allow_only(audio, "session.audio", ("input", "output"))
    heard, where = mapping(audio, "session.audio", "input"), "session.audio.input"
    allow_only(heard, where, ("format", "turn_detection"))
    _check_format(heard, where)
    if "turn_detection" in heard:
        settings["audio"]["input"] = {"format": FORMAT, "turn_detection": _turn_detection(heard, where)}
    return settings


def response_settings(session: Json, given: Json, voices: Collection[str]) -> Json:
    """Returns the settings of one `response.create`."""
    allow_only(given, "response", (*_GENERATION, "audio", "conversation", "input", "metadata"))
    allow_only(given.get("audio"), "response.audio", ["output"])
    require_one_of(given, "response", "conversation", ["auto", "none"])
    settings = _with_generation(session, given, "response", voices)
    return settings | {"conversation": given.get("conversation") or "auto", "metadata": given.get("metadata")}


def chat_fields(settings: Json) -> Json:
    """Returns the fields of the chat request that generates a response, except for its messages."""
    fields: Json = {"stream": True, "stream_options": {"include_usage": True}}
    fields["modalities"] = settings["output_modalities"]
    if fields["modalities"] == ["audio"]:
        fields["audio"] = {"format": "pcm16", "voice": settings["audio"]["output"].get("voice")}
    if settings["max_output_tokens"] != "inf":
        fields["max_completion_tokens"] = settings["max_output_tokens"]
    choice = settings["tool_choice"]
    if settings["tools"] or choice not in ("auto", "none"):
        fields["tools"] = list(map(_as_chat_function, settings["tools"])) or None
        fields["tool_choice"] = _as_chat_function(choice) if isinstance(choice, dict) else choice
        fields["parallel_tool_calls"] = settings.get("parallel_tool_calls", True)
    return fields


def _as_chat_function(flat: Json) -> Json:
    return {"type": "function", "function": {name: value for name, value in flat.items() if name != "type"}}


def _with_generation(current: Json, given: Json, path: str, voices: Collection[str]) -> Json:
    string(given, path, "instructions", "")
    require_one_of(given, path, "output_modalities", [["audio"], ["text"]], "Use ['audio'] or ['text'].")
    require_one_of(given, path, "parallel_tool_calls", [True, False])
    if given.get("max_output_tokens") not in (None, "inf"):
        whole_number(given, path, "max_output_tokens", 1, 2**31)
    _check_tools(given, path)
    spoken, where = mapping(mapping(given, path, "audio"), f"{path}.audio", "output"), f"{path}.audio.output"
    allow_only(spoken, where, ("format", "voice", "speed"))
    require_one_of(spoken, where, "speed", [1])
    _check_format(spoken, where)
    audio = dict(current["audio"])
    if spoken.get("voice") is not None:
        voice = {"voice": string(spoken, where, "voice").lower()}
        require_one_of(voice, where, "voice", voices, f"Use one of: {', '.join(sorted(voices))}.")
        audio["output"] = audio["output"] | voice
    return current | {name: given[name] for name in _GENERATION if given.get(name) is not None} | {"audio": audio}


def _check_tools(given: Json, path: str) -> None:
    if not isinstance(given.get("tools"), list | None):
        raise RequestError(f"{path}.tools", f"'{path}.tools' must be a list.", "invalid_type")
    for tool, where in objects(given, path, "tools"):
        kind_of(tool, where, ["function"], "function")
        allow_only(tool, where, ("type", "name", "description", "parameters"))
        string(tool, where, "name")
    if isinstance(choice := given.get("tool_choice"), dict):
        kind_of(choice, where := f"{path}.tool_choice", ["function"])
        allow_only(choice, where, ("type", "name"))
        string(choice, where, "name")
    else:
        require_one_of(given, path, "tool_choice", ["auto", "none", "required"])


def _check_format(owner: Json, path: str) -> None:
    given, where, advice = mapping(owner, path, "format"), f"{path}.format", "Use 'audio/pcm' at 24000 Hz."
    require_one_of(given, where, "type", [FORMAT["type"]], advice)
    require_one_of(given, where, "rate", [RATE], advice)


def _turn_detection(owner: Json, path: str) -> Json | None:
    if owner["turn_detection"] is None:
        return None
    given, where = mapping(owner, path, "turn_detection"), f"{path}.turn_detection"
    kind_of(given, where, ["server_vad"], "server_vad")
    allow_only(given, where, _SERVER_VAD)
    detection: Json = _SERVER_VAD | {name: given[name] for name in _SERVER_VAD if given.get(name) is not None}
    if not (isinstance(threshold := detection["threshold"], int | float) and 0 <= threshold <= 1):
        raise unsupported_value(f"{where}.threshold", ascii(threshold), "Use a number from 0 to 1.")
    for name in ("prefix_padding_ms", "silence_duration_ms"):
        whole_number(detection, where, name, 0, MAX_SILENCE_MS)
    for name in ("create_response", "interrupt_response"):
        require_one_of(detection, where, name, [True, False])
    return detection


def whole_number(owner: Json, path: str, name: str, least: int, most: int) -> int:
    if not (isinstance(value := owner.get(name), int) and least <= value <= most):
        where = child(path, name)
        raise RequestError(where, f"'{where}' must be an integer from {least} to {most}.", "invalid_value")
    return value
