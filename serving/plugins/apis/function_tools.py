"""Presents custom tools and tool search as functions, to a vLLM release whose Responses API has only those."""

import json
from typing import Any

from serving.plugins.apis.fields import Json, mapping, objects, paragraphs, string

_SEARCH = "tool_search"
_INPUT_SCHEMA = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}
_QUERY_SCHEMA = {"type": "object", "properties": {"query": {"type": "string"}}, "required": ["query"]}


def _loads(arguments: str) -> Any:
    try:
        return json.loads(arguments or "{}")
    except (ValueError, RecursionError):
        return arguments


def _custom_input(arguments: str) -> str:
    parsed = _loads(arguments)
    return text if isinstance(parsed, dict) and isinstance(text := parsed.get("input"), str) else arguments


class FunctionTools:
    """Rewrites one request in place, and translates the calls in its response back."""

    def __init__(self, body: Json) -> None:
        self._kinds: dict[tuple[str | None, str], str] = {}
        """The original type of each rewritten tool, by namespace and name."""
        self._one_call = body.get("parallel_tool_calls") is False
        self._output: list[Json] = []
        self._open: Json | None = None
        self._skipping = False
        self._sequence_number = 0
        items = [item for item, _ in objects(body, "", "input")]
        tools = [tool for owner in (body, *items) for tool, _ in objects(owner, "", "tools")]
        if tools:
            body["tools"] = self._merge(tools)
        if items:
            body["input"] = [self._lower_item(item) for item in items if item.get("type") != "additional_tools"]
        if isinstance(choice := body.get("tool_choice"), dict):
            body["tool_choice"] = choice | {"type": "function"}

    def _merge(self, tools: list[Json], namespace: str | None = None) -> list[Json]:
        """Returns one definition for each name, since a conversation can declare a tool again."""
        merged: dict[str, Json] = {}
        for tool in tools:
            name = string(tool, "tools", "name", string(tool, "tools", "type"))
            if tool["type"] == "namespace":
                members = self._merge(tool["tools"], name) + merged.get(name, {}).get("tools", [])
                merged[name] = tool | {"tools": list({member["name"]: member for member in members}.values())}
            else:
                merged[name] = self._lower_tool(tool, namespace, name)
        return list(merged.values())

    def _lower_tool(self, tool: Json, namespace: str | None, name: str) -> Json:
        if tool["type"] not in ("custom", _SEARCH):
            return tool
        self._kinds[namespace, name] = tool["type"]
        description = string(tool, "tools", "description", "")
        if (wanted := mapping(tool, "tools", "format")).get("type") == "grammar":
            grammar = f"Write `input` in this {wanted.get('syntax')} grammar:\n{wanted.get('definition')}"
            description = paragraphs(description, grammar)
        parameters = _INPUT_SCHEMA if tool["type"] == "custom" else tool.get("parameters") or _QUERY_SCHEMA
        return {"type": "function", "name": name, "description": description, "parameters": parameters}

    def _lower_item(self, item: Json) -> Json:
        kind, call_id = item.get("type"), item.get("call_id") or item.get("id")
        if kind == "custom_tool_call_output":
            return {"type": "function_call_output", "call_id": call_id, "output": item.get("output")}
        if kind == "tool_search_output":
            found = json.dumps(item.get("tools"), ensure_ascii=False)
            return {"type": "function_call_output", "call_id": call_id, "output": found}
        if kind not in ("custom_tool_call", "tool_search_call"):
            return item
        arguments = {"input": item.get("input")} if kind == "custom_tool_call" else item.get("arguments")
        call = {"type": "function_call", "call_id": call_id, "arguments": json.dumps(arguments, ensure_ascii=False)}
        return call | {"name": item.get("name", _SEARCH), "namespace": item.get("namespace")}

    def _restore_item(self, item: Json) -> Json | None:
        """Returns None for a call that `parallel_tool_calls` excludes."""
        if item["type"] != "function_call":
            return item
        if self._one_call and any("call_id" in earlier for earlier in self._output):
            return None
        kind, kept = self._kinds.get((item.get("namespace"), item["name"])), ("id", "call_id", "status")
        call = {name: item.get(name) for name in kept}
        if kind == _SEARCH:
            return call | {"type": "tool_search_call", "execution": "client", "arguments": _loads(item["arguments"])}
        if kind == "custom":
            call |= {"type": "custom_tool_call", "name": item["name"], "namespace": item.get("namespace")}
            return call | {"input": _custom_input(item["arguments"]) if item["arguments"] else ""}
        return item

    def restore_output(self, output: list[Json]) -> list[Json]:
        """A stream's items are kept, since vLLM gives those of its final response new call ids."""
        if not self._output:
            for item in output:
                self._output += filter(None, [self._restore_item(item)])
        return list(self._output)

    def restore_event(self, event: Json) -> list[Json]:
        events = self._translate(event)
        for each in events:
            each["sequence_number"] = self._sequence_number
            self._sequence_number += 1
        return events

    def _translate(self, event: Json) -> list[Json]:
        if "output_index" not in event:
            return [event]
        event["output_index"] = len(self._output)
        if "item" in event:
            self._open = event["item"] = self._restore_item(event["item"])
            self._skipping = self._open is None
        if self._skipping:
            return []
        item = self._open or {}
        if event["type"].startswith("response.function_call_arguments") and item.get("type") != "function_call":
            return []
        if event["type"] != "response.output_item.done":
            return [event]
        self._output.append(item)
        if item["type"] != "custom_tool_call":
            return [event]
        where = {"output_index": event["output_index"], "item_id": item["id"]}
        return [
            {"type": "response.custom_tool_call_input.delta", "delta": item["input"], **where},
            {"type": "response.custom_tool_call_input.done", "input": item["input"], **where},
            event,
        ]
