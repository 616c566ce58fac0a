"""Checks a request to /v1/chat/completions."""

from serving.plugins.apis.features import EngineFeatures
from serving.plugins.apis.fields import (
    Json,
    allow_only,
    child,
    describe_tool,
    kind_of,
    mapping,
    objects,
    require_one_of,
    string,
    unsupported,
)
from serving.plugins.apis.speech import check_one_sequence

HINTS = frozenset(
    [
        "metadata",
        "store",
        "service_tier",
        "safety_identifier",
        "prediction",
        "prompt_cache_key",
        "prompt_cache_retention",
        "prompt_cache_options",
        "cache_control",
    ]
)
_MESSAGE = frozenset(["role", "content", "name", "task", "cache_control", "id"])
# SDKs and proxies add these to a response, and clients send them back.
_ECHOED = {"annotations", "parsed", "provider_specific_fields"}
_ASSISTANT = _MESSAGE | _ECHOED | {"tool_calls", "reasoning", "reasoning_content", "refusal"}
_MESSAGES = {"assistant": _ASSISTANT, "tool": _MESSAGE | {"tool_call_id"}, "developer": _MESSAGE | {"tools"}}
_MEDIA = ("image_url", "audio_url", "video_url", "input_audio", "file")
_FORMATS = {
    "text": ("type",),
    "json_object": ("type",),
    "json_schema": ("type", "json_schema"),
    "structural_tag": ("type", "format", "structures", "triggers"),
}


def adapt_chat(body: Json, features: EngineFeatures) -> bool:
    """Returns whether the body has changed."""
    allow_only(body, "", features.chat_fields | HINTS | {"modalities", "verbosity"})
    require_one_of(body, "", "verbosity", ["medium"], "Ask for the length in the prompt.")
    if "modalities" not in features.chat_fields:
        require_one_of(body, "", "modalities", [["text"]], "This model generates only text.")
    if features.omni:
        check_one_sequence(body)
    options = ("include_usage", "continuous_usage_stats", "include_obfuscation")
    allow_only(body.get("stream_options"), "stream_options", options)
    if wanted := mapping(body, "", "response_format"):
        allow_only(wanted, "response_format", _FORMATS[kind_of(wanted, "response_format", _FORMATS)])
        schema_fields = ("name", "description", "schema", "strict")
        allow_only(wanted.get("json_schema"), "response_format.json_schema", schema_fields)
    _check_tools(body)
    changes = [_drop_empty_tool_fields(body)]
    changes += [describe_tool(tool.get("function")) for tool, _ in objects(body, "", "tools")]
    changes += [_adapt_message(message, path) for message, path in objects(body, "", "messages")]
    return any(changes)


def _drop_empty_tool_fields(body: Json) -> bool:
    """The older vLLM release rejects an empty list of tools, and reads a null choice as 'none'."""
    empty = [name for name, value in (("tools", []), ("tool_choice", None)) if name in body and body[name] == value]
    for name in empty:
        del body[name]
    return bool(empty)


def _check_tools(body: Json) -> None:
    for tool, path in objects(body, "", "tools"):
        kind_of(tool, path, ["function"], "function")
        allow_only(tool, path, ("type", "function", "defer_loading", "cache_control"))
        function_fields = ("name", "description", "parameters", "strict", "defer_loading", "cache_control")
        allow_only(tool.get("function"), f"{path}.function", function_fields)
    if isinstance(choice := body.get("tool_choice"), dict):
        kind_of(choice, "tool_choice", ["function"], "function")
        allow_only(choice, "tool_choice", ("type", "function"))


def _adapt_message(message: Json, path: str) -> bool:
    allow_only(message, path, _MESSAGES.get(string(message, path, "role"), _MESSAGE))
    for call, where in objects(message, path, "tool_calls"):
        kind_of(call, where, ["function"], "function")
    content = message.get("content")
    for index, part in enumerate(content if isinstance(content, list) else ()):
        # vLLM rejects an unknown type, and passes a part's other fields to the chat template.
        if isinstance(part, dict) and part.get("type") == "text":
            where = f"{path}.content[{index}]"
            string(part, where, "text")
            if media := next((name for name in _MEDIA if part.get(name)), None):
                raise unsupported(child(where, media), "Give it a part of its own.")
    if not message.get("refusal"):
        return False
    parts = content if isinstance(content, list) else [{"type": "text", "text": content}] if content else []
    message["content"] = [*parts, {"type": "text", "text": string(message, path, "refusal")}]
    del message["refusal"]
    return True
