"""Reads the tools and the `tool_choice` of a chat or Responses request."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionToolsParam
from vllm.tool_parsers.utils import iter_response_function_tool_dicts


def _input_grammars(tools: list[Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the name and `format` of each custom tool that has a grammar."""
    for tool in tools:
        if tool.type == "namespace":
            yield from _input_grammars(tool.tools, f"{tool.name}__")
        elif tool.type == "custom" and tool.format and tool.format.type == "grammar":
            yield prefix + tool.name, tool.format


@dataclass(frozen=True)
class RequestTools:
    functions: dict[str, dict[str, Any]]  # those that the model may call, by name
    forced: bool
    named: bool

    @classmethod
    def of(cls, request: Any) -> "RequestTools":
        choice = getattr(request, "tool_choice", "none")
        tools = [] if choice == "none" else getattr(request, "tools", None) or []
        if all(isinstance(tool, ChatCompletionToolsParam) for tool in tools):
            functions = {tool.function.name: vars(tool.function) for tool in tools}
        else:
            functions = {function["name"]: function for function in iter_response_function_tool_dicts(tools)}
            functions |= {name: functions[name] | {"format": wanted} for name, wanted in _input_grammars(tools)}
        if name := getattr(getattr(choice, "function", choice), "name", None):
            # A tool in a namespace is shown to the model as NAMESPACE__NAME.
            names = [name] if name in functions else [each for each in functions if each.endswith(f"__{name}")]
            return cls({each: functions[each] for each in names}, forced=True, named=True)
        return cls(functions, forced=getattr(choice, "mode", choice) == "required", named=False)

    @property
    def parameters(self) -> dict[str, Any]:
        return {name: function.get("parameters") for name, function in self.functions.items()}
