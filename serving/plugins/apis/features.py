"""What the running vLLM reads by itself. It differs between releases."""

from dataclasses import dataclass


@dataclass(frozen=True)
class EngineFeatures:
    chat_fields: frozenset[str]
    responses_fields: frozenset[str]
    messages_fields: frozenset[str]
    context_length: int | None
    reserves_output: bool
    """A prompt is rejected unless all of `max_tokens` fits after it."""
    custom_tools: bool
    """Responses handles custom tools, client tool search and `parallel_tool_calls`."""
    hosted_tools: bool
    """A tool server runs built-in tools."""
    tool_references: bool
    """The chat template expands `tool_reference` parts."""
