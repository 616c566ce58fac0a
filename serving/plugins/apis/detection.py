"""Reads the running vLLM's features from its request classes and settings."""

import os
from pathlib import Path
from typing import Any

from vllm.entrypoints.anthropic.protocol import AnthropicMessagesRequest
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.entrypoints.openai.responses import utils as responses_utils
from vllm.entrypoints.openai.responses.protocol import ResponsesRequest

from serving.plugins.apis.features import EngineFeatures

# Declared for vLLM's render routes, or for gpt-oss alone.
_UNREAD = frozenset(
    [
        "mm_payload",
        "return_mm_kwargs",
        "return_token_offsets",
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
# Its other models read these, and Qwen3-Omni does not.
_UNREAD_BY_QWEN3_OMNI = frozenset(["language", "instructions", "ref_audio", "extra_body"])


def _voices(state: Any) -> frozenset[str] | None:
    chat = getattr(state, "openai_serving_chat", None)
    if chat is None or "audio" not in state.engine_client.output_modalities:
        return None
    config = state.engine_client.model_config.hf_config
    if config.model_type != "qwen3_omni_moe":
        return None
    return frozenset(name.lower() for name in config.talker_config.speaker_id or ())


def _chat_template(given: str | None, handler: Any) -> str:
    if given:  # Unlike `Path.is_file`, `isfile` accepts a text of any length.
        return Path(given).read_text() if os.path.isfile(given) else given  # noqa: PTH113
    renderer = handler and handler.renderer
    return str(getattr(renderer and renderer.tokenizer, "chat_template", ""))


def read_features(state: Any) -> EngineFeatures:
    """`state` is that of the API server's app, once it has started."""
    omni = _OMNI_CHAT if getattr(state.args, "omni", False) else frozenset()
    if (voices := _voices(state) if omni else None) is not None:
        omni -= _UNREAD_BY_QWEN3_OMNI
    handler = getattr(state, "anthropic_serving_messages", None)  # absent for a pooling model
    return EngineFeatures(
        chat_fields=frozenset(ChatCompletionRequest.model_fields) - _UNREAD | omni,
        responses_fields=frozenset(ResponsesRequest.model_fields) - _UNREAD,
        messages_fields=frozenset(AnthropicMessagesRequest.model_fields) - _UNREAD,
        context_length=handler and handler.model_config.max_model_len,
        custom_tools=hasattr(responses_utils, "tool_search_names"),
        hosted_tools=bool(state.args.tool_server),
        tool_references="tool_reference" in _chat_template(state.args.chat_template, handler),
        omni=bool(omni),
        voices=voices,
    )
