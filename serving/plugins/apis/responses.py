"""Checks a request to /v1/responses, and rewrites the parts that vLLM would drop into ones that it reads."""

import mimetypes

from serving.plugins.apis.features import EngineFeatures
from serving.plugins.apis.fields import (
    Json,
    allow_only,
    decode_text_file,
    describe_tool,
    kind_of,
    mapping,
    objects,
    paragraphs,
    require_one_of,
    string,
    unsupported,
    unsupported_value,
)

HINTS = frozenset(
    [
        "metadata",
        "client_metadata",
        "service_tier",
        "safety_identifier",
        "prompt_cache_key",
        "prompt_cache_retention",
        "prompt_cache_options",
        "stream_options",
    ]
)
_VERBOSITY = {"low": "Keep your answers brief.", "medium": "", "high": "Give detailed answers."}
_FORMATS = {"text": (), "json_object": (), "json_schema": ("name", "description", "schema", "strict")}
_TOOL_FIELDS = {
    kind: frozenset(["type", "description", *names.split()])
    for kind, names in {
        "function": "name parameters strict defer_loading allowed_callers",
        "custom": "name format defer_loading allowed_callers",
        "namespace": "name tools",
        "tool_search": "execution parameters",
    }.items()
}
_HOSTED_TOOLS = ("web_search_preview", "code_interpreter", "mcp")
_ITEM_FIELDS = {
    kind: frozenset(["type", "id", "status", "created_by", "caller", *names.split()])
    for kind, names in {
        "message": "role content phase",
        "reasoning": "content summary",
        "function_call": "call_id name namespace arguments parsed_arguments",
        "function_call_output": "call_id name namespace output",
        "custom_tool_call": "call_id name namespace input",
        "custom_tool_call_output": "call_id name output",
        "tool_search_call": "call_id execution arguments",
        "tool_search_output": "call_id execution tools",
        "additional_tools": "role tools",
        "agent_message": "author recipient content",
    }.items()
}
_TEXT_PARTS = {"output_text": "text", "input_text": "text", "text": "text", "refusal": "refusal"}
_REASONING_PARTS = {"reasoning_text": "text", "summary_text": "text", "text": "text"}


def adapt_responses(body: Json, features: EngineFeatures) -> None:
    allow_only(body, "", features.responses_fields | HINTS)
    reasoning = mapping(body, "", "reasoning")
    allow_only(reasoning, "reasoning", ("effort", "summary", "generate_summary", "context"))
    require_one_of(reasoning, "reasoning", "context", ("auto", "all_turns"))
    _adapt_text(body)
    _adapt_tools(body, "", features)
    if isinstance(choice := body.get("tool_choice"), dict):
        kind_of(choice, "tool_choice", ("function", "custom"))
        allow_only(choice, "tool_choice", ("type", "name"))
    for item, path in objects(body, "", "input"):
        _adapt_item(item, path, features)


def _adapt_text(body: Json) -> None:
    text = mapping(body, "", "text")
    allow_only(text, "text", ("format", "verbosity"))
    if wanted := mapping(text, "text", "format"):
        allow_only(wanted, "text.format", ("type", *_FORMATS[kind_of(wanted, "text.format", _FORMATS)]))
    require_one_of(text, "text", "verbosity", _VERBOSITY)
    if request := _VERBOSITY[text.get("verbosity") or "medium"]:
        body["instructions"] = paragraphs(string(body, "", "instructions", ""), request)


def _adapt_tools(owner: Json, path: str, features: EngineFeatures) -> None:
    if isinstance(owner.get("tools"), list):
        offered = [(tool, where) for tool, where in objects(owner, path, "tools") if not _is_offline_search(tool)]
        hosted = _HOSTED_TOOLS if features.hosted_tools else ()
        owner["tools"] = [tool if tool.get("type") in hosted else _adapted_tool(tool, where) for tool, where in offered]


def _is_offline_search(tool: Json) -> bool:
    """Codex offers this by default. It may search only the provider's own index, and there is none."""
    return tool.get("type") == "web_search" and tool.get("external_web_access") is False


def _adapted_tool(tool: Json, path: str, kinds: tuple[str, ...] = tuple(_TOOL_FIELDS)) -> Json:
    if tool.get("type") == "web_search":
        advice = 'This server does not search the web. In Codex, set web_search = "disabled".'
        raise unsupported_value(f"{path}.type", "web_search", advice)
    kind = kind_of(tool, path, kinds)
    allow_only(tool, path, _TOOL_FIELDS[kind])
    require_one_of(tool, path, "allowed_callers", [["direct"]])
    if kind == "tool_search" and tool.get("execution") != "client":
        raise unsupported_value(f"{path}.execution", tool.get("execution") or "server", "Use 'client'.")
    if kind != "tool_search":  # which has a default
        describe_tool(tool)
    if kind != "namespace":
        return tool
    members = [_adapted_tool(*member, ("function", "custom")) for member in objects(tool, path, "tools")]
    if members:  # The model sees only the members.
        description = paragraphs(string(tool, path, "description", ""), string(members[0], path, "description", ""))
        members[0] = members[0] | {"description": description}
    return tool | {"tools": members}


def _adapt_item(item: Json, path: str, features: EngineFeatures) -> None:
    kind = kind_of(item, path, _ITEM_FIELDS, "message" if "role" in item else "item_reference")
    allow_only(item, path, _ITEM_FIELDS[kind])
    if kind == "reasoning":
        _join_parts(item, path, "content", _REASONING_PARTS, "reasoning_text")
        _join_parts(item, path, "summary", _REASONING_PARTS, "summary_text")
    elif kind == "message" and item.get("role") == "assistant":
        item["type"] = kind
        _join_parts(item, path, "content", _TEXT_PARTS, "output_text")
        if item.get("content") == []:  # The older vLLM release expects a part.
            item["content"] = [{"type": "output_text", "text": ""}]
    elif kind == "message":
        _adapt_parts(item, path, "content")
    elif kind.endswith("call_output"):
        _adapt_parts(item, path, "output")
    else:
        _adapt_tools(item, path, features)


def _join_parts(item: Json, path: str, name: str, text_fields: dict[str, str], kind: str) -> None:
    """vLLM reads only the first part of what the model wrote."""
    parts = objects(item, path, name)
    if texts := [string(part, where, text_fields[kind_of(part, where, text_fields)]) for part, where in parts]:
        item[name] = [{"type": kind, "text": "\n".join(texts)}]


def _adapt_parts(item: Json, path: str, name: str) -> None:
    if isinstance(item.get(name), list):
        item[name] = [_adapted_part(part, where) for part, where in objects(item, path, name)]


def _adapted_part(part: Json, path: str) -> Json:
    kind = kind_of(part, path, ("input_text", "input_image", "input_file", "input_audio"))
    if kind == "input_image":
        allow_only(part, path, ("type", "image_url", "detail", "uuid", "prompt_cache_breakpoint"))
        return part | {"detail": "auto"}
    if kind == "input_text":
        allow_only(part, path, ("type", "text", "prompt_cache_breakpoint"))
    if kind != "input_file":
        return part
    for name in ("file_id", "file_url"):
        if part.get(name):
            raise unsupported(f"{path}.{name}", "Send the file in 'file_data'.")
    filename, data = string(part, path, "filename", ""), string(part, path, "file_data")
    header, _, data = data.rpartition(",")
    media_type = header.removeprefix("data:").partition(";")[0] or mimetypes.guess_type(filename)[0] or "text/plain"
    text = decode_text_file(media_type, data, path)
    return {"type": "input_text", "text": paragraphs(filename and f"File: {filename}", text)}
