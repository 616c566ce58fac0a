"""Checks a request to /v1/messages, and rewrites the parts that vLLM would drop into ones that it reads."""

import json
from collections.abc import Collection

from serving.plugins.apis.features import EngineFeatures
from serving.plugins.apis.fields import (
    Json,
    RequestError,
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
)

HINTS = frozenset(["metadata", "service_tier", "speed", "cache_control"])
_TOOL_FIELDS = frozenset(
    [
        "type",
        "name",
        "description",
        "input_schema",
        "strict",
        "defer_loading",
        "input_examples",
        "allowed_callers",
        "cache_control",
        "eager_input_streaming",
    ]
)
_BLOCK_FIELDS = {
    kind: frozenset(["type", "cache_control", *names.split()])
    for kind, names in {
        "text": "text citations parsed_output",
        "image": "source",
        "document": "source title context citations",
        "search_result": "source title content citations",
        "tool_use": "id name input caller",
        "tool_result": "tool_use_id content is_error",
        "tool_reference": "tool_name name",
        "thinking": "thinking signature",
        "tool_addition": "tool",
        "tool_removal": "tool",
    }.items()
}
_CONTENT = ("text", "image", "document", "search_result")
_BLOCKS_BY_ROLE = {
    "user": (*_CONTENT, "tool_result"),
    "assistant": ("text", "thinking", "tool_use"),
    "system": ("text", "tool_addition", "tool_removal"),
}


def adapt_messages(body: Json, features: EngineFeatures) -> bool:
    """Returns whether the body may have changed."""
    allow_only(body, "", features.messages_fields | HINTS | {"context_management"})
    allow_only(body.get("tool_choice"), "tool_choice", ("type", "name", "disable_parallel_tool_use"))
    output = mapping(body, "", "output_config")
    allow_only(output, "output_config", ("effort", "format"))
    allow_only(output.get("format"), "output_config.format", ("type", "schema"))
    _check_context_management(mapping(body, "", "context_management"))
    if isinstance(limit := body.get("max_tokens"), int) and features.context_length:
        # This API requires the field, so agents send one large value to every model.
        body["max_tokens"] = min(limit, features.context_length)
    _adapt_thinking(body)
    tools = {_adapt_tool(tool, path): tool for tool, path in objects(body, "", "tools")}
    blocks = _Blocks(tools, features)
    blocks.adapt(body, "", "system", ["text"])
    for message, path in objects(body, "", "messages"):
        allow_only(message, path, ("role", "content"))
        require_one_of(message, path, "role", _BLOCKS_BY_ROLE)
        blocks.adapt(message, path, "content", _BLOCKS_BY_ROLE[string(message, path, "role")])
    return True


def _check_context_management(settings: Json) -> None:
    """Accept only the edit that removes nothing, which Claude Code sends."""
    allow_only(settings, "context_management", ["edits"])
    for edit, path in objects(settings, "context_management", "edits"):
        kind = string(edit, path, "type")
        if not kind.startswith("clear_thinking") or edit.get("keep") not in ("all", {"type": "all"}):
            raise unsupported(path, "Edit the conversation in the client.")


def _adapt_thinking(body: Json) -> None:
    if not (thinking := mapping(body, "", "thinking")):
        return
    allow_only(thinking, "thinking", ("type", "budget_tokens", "display"))
    kind = kind_of(thinking, "thinking", ("enabled", "disabled", "adaptive", "between_tools"))
    if kind == "between_tools":  # The older vLLM release lacks this type, and the newer reads it the same way.
        body["thinking"] = {"type": "disabled"}
    if kind != "enabled":
        return
    body["chat_template_kwargs"] = {"enable_thinking": True} | mapping(body, "", "chat_template_kwargs")
    budget, limit = thinking.get("budget_tokens"), body.get("max_tokens")
    if isinstance(budget, int) and isinstance(limit, int) and budget >= limit - 1:
        del body["thinking"]  # `max_tokens` is as tight a limit, and needs no reasoning parser.


def _adapt_tool(tool: Json, path: str) -> str:
    """Returns its name."""
    kind_of(tool, path, ["custom"], "custom")
    allow_only(tool, path, _TOOL_FIELDS)
    require_one_of(tool, path, "allowed_callers", [["direct"]])
    describe_tool(tool)
    if examples := tool.get("input_examples"):
        shown = f"Example inputs: {json.dumps(examples, ensure_ascii=False)}"
        tool["description"] = paragraphs(string(tool, path, "description", ""), shown)
    return string(tool, path, "name")


def _text(text: str) -> Json:
    return {"type": "text", "text": text}


class _Blocks:
    def __init__(self, tools: dict[str, Json], features: EngineFeatures) -> None:
        self._tools, self._features = tools, features

    def adapt(self, owner: Json, path: str, name: str, kinds: Collection[str]) -> None:
        """Replace a list of content blocks with blocks that vLLM reads."""
        if isinstance(owner.get(name), list):
            owner[name] = [new for each in objects(owner, path, name) for new in self._convert(*each, kinds)]

    def _convert(self, block: Json, path: str, kinds: Collection[str]) -> list[Json]:
        if block.get("type") == "redacted_thinking":
            # Claude Code recognizes this wording, and goes on without the block.
            message = f"'{path}': invalid data in redacted_thinking block. Only the model that wrote it can read it."
            raise RequestError(path, message, "unsupported_value")
        kind = kind_of(block, path, kinds)
        allow_only(block, path, _BLOCK_FIELDS[kind])
        if kind in ("document", "search_result"):
            return self._document(block, path)
        if kind == "tool_reference":
            return [self._tool_definition(block, path)]
        if kind == "tool_result":
            self._adapt_tool_result(block, path)
        elif kind == "image":
            kind_of(mapping(block, path, "source") or {"type": "null"}, f"{path}.source", ("base64", "url"), "base64")
        elif kind == "text":
            string(block, path, "text")
        return [block]

    def _adapt_tool_result(self, result: Json, path: str) -> None:
        kinds = [block.get("type") for block, _ in objects(result, path, "content")]
        # A template that expands references shows nothing else from the same result.
        if not (self._features.tool_references and all(kind == "tool_reference" for kind in kinds)):
            self.adapt(result, path, "content", (*_CONTENT, "tool_reference"))
        if result.get("is_error"):
            content = result.get("content") or []
            result["content"] = [_text("Error:"), *(content if isinstance(content, list) else [_text(content)])]

    def _tool_definition(self, reference: Json, path: str) -> Json:
        name = string(reference, path, "tool_name" if "tool_name" in reference else "name")
        tool = self._tools.get(name, {})
        shown = {"name": name, "description": tool.get("description"), "parameters": tool.get("input_schema")}
        return _text(json.dumps({key: value for key, value in shown.items() if value}, ensure_ascii=False))

    def _document(self, block: Json, path: str) -> list[Json]:
        """Returns a document or search result as text and images, after a heading with its title."""
        if mapping(block, path, "citations").get("enabled"):
            raise unsupported(f"{path}.citations")
        labels = ("title", "source") if block["type"] == "search_result" else ("title", "context")
        heading = "\n".join(f"{name.title()}: {string(block, path, name)}" for name in labels if block.get(name))
        owner, where = block, path
        if block["type"] == "document":
            owner, where = mapping(block, path, "source"), f"{path}.source"
            kind = kind_of(owner, where, ("text", "content", "base64"))
            if kind != "content":
                data = string(owner, where, "data")
                if kind == "base64":
                    data = decode_text_file(string(owner, where, "media_type"), data, path)
                return [_text(paragraphs(heading, data))]
        if not isinstance(owner.get("content"), list):
            return [_text(paragraphs(heading, string(owner, where, "content")))]
        self.adapt(owner, where, "content", ("text", "image"))
        return [_text(heading), *owner["content"]] if heading else list(owner["content"])
