"""Reads the running vLLM's features from its request classes and settings."""

import os
from pathlib import Path
from typing import Any

from vllm.entrypoints.anthropic.protocol import AnthropicMessagesRequest
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.entrypoints.openai.responses import utils as responses_utils
from vllm.entrypoints.openai.responses.protocol import ResponsesRequest
from vllm.renderers import TokenizeParams

from serving.plugins.apis.features import EngineFeatures

# Declared for vLLM's render routes, or for gpt-oss alone.
_UNREAD = frozenset(
    [
        "mm_payload",
        "return_mm_kwargs",
        "return_token_offsets",
        "return_assistant_tokens_mask",
        "previous_input_messages",
    ]
)
# vllm-omni reads these without declaring them.
_OMNI_CHAT = frozenset(
    [
        "modalities",
        "audio",
        "speaker",
        "voice",
        "language",
        "instructions",
        "ref_audio",
        "sampling_params_list",
        "additional_information",
        "extra_body",
    ]
)


def _chat_template(given: str | None, handler: Any) -> str:
    if given:  # Unlike `Path.is_file`, `isfile` accepts a text of any length.
        return Path(given).read_text() if os.path.isfile(given) else given  # noqa: PTH113
    renderer = handler and handler.renderer
    return str(getattr(renderer and renderer.tokenizer, "chat_template", ""))


def read_features(state: Any) -> EngineFeatures:
    """`state` is that of the API server's app, once it has started."""
    omni = _OMNI_CHAT if getattr(state.args, "omni", False) else frozenset()
    handler = getattr(state, "anthropic_serving_messages", None)  # absent for a pooling model
    return EngineFeatures(
        chat_fields=frozenset(ChatCompletionRequest.model_fields) - _UNREAD | omni,
        responses_fields=frozenset(ResponsesRequest.model_fields) - _UNREAD,
        messages_fields=frozenset(AnthropicMessagesRequest.model_fields) - _UNREAD,
        context_length=handler and handler.model_config.max_model_len,
        reserves_output=TokenizeParams(max_total_tokens=2, max_output_tokens=1).max_input_tokens == 1,
        custom_tools=hasattr(responses_utils, "custom_tool_names"),
        hosted_tools=bool(state.args.tool_server),
        tool_references="tool_reference" in _chat_template(state.args.chat_template, handler),
    )
