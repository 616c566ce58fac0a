"""What the running vLLM reads by itself. It differs between releases."""

from dataclasses import dataclass


@dataclass(frozen=True)
class EngineFeatures:
    chat_fields: frozenset[str]
    responses_fields: frozenset[str]
    messages_fields: frozenset[str]
    context_length: int | None
    custom_tools: bool
    """Responses handles client tool search, and custom tools inside a namespace too."""
    hosted_tools: bool
    """A tool server runs built-in tools."""
    tool_references: bool
    """The chat template expands `tool_reference` parts."""
    omni: bool = False
    """vllm-omni serves the chat route."""
    voices: frozenset[str] | None = None
    """The voices of a model that chats in text and speech."""
