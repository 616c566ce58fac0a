"""Which fields of a chat request vllm-omni reads."""

import asyncio
from typing import Any
from unittest import mock

from serving.in_engine.probes import ProbeFinding, check_cases, probe
from serving.in_engine.probes.api.truncated_tool_calls import call_tokenizer, chat_server

_SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
# A request's fields, the sampling parameter that they set, and its value.
_FIELDS: dict[str, tuple[dict[str, Any], str, Any]] = {
    "max_completion_tokens": ({"max_completion_tokens": 16}, "max_tokens", 16),
    "logit_bias": ({"logit_bias": {"1": 5}}, "logit_bias", {1: 5.0}),
    "logprobs": ({"logprobs": True, "top_logprobs": 2}, "logprobs", 2),
    "repetition_penalty": ({"repetition_penalty": 1.0}, "repetition_penalty", 1.0),
    "bad_words": ({"bad_words": ["no"]}, "bad_words", ["no"]),
    "stop": ({"stop": "END"}, "stop", ["END"]),
    "the stage's max_tokens": ({}, "max_tokens", 99),
    "the stage's seed": ({}, "seed", 7),
    "the stage's penalty": ({}, "repetition_penalty", 1.1),
}


def _server() -> Any:
    from vllm_omni.entrypoints.openai.serving_chat import OmniOpenAIServingChat

    return chat_server(OmniOpenAIServingChat, call_tokenizer())


def _request(**fields: Any) -> Any:
    from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest

    return ChatCompletionRequest(messages=[{"role": "user", "content": "Hello"}], **fields)


@probe("omni-chat-fields", "vllm-omni ignores `response_format`, `max_completion_tokens` and more", needs="omni")
def omni_chat_fields() -> ProbeFinding:
    from vllm import SamplingParams

    server, stage = _server(), SamplingParams(max_tokens=99, seed=7, repetition_penalty=1.1)

    def check(fields: dict[str, Any], name: str, expected: Any) -> str | None:
        value = getattr(server._apply_request_overrides(stage, _request(**fields)), name)
        return None if getattr(value, "json", value) == expected else "does not reach the text stage"

    wanted = {"type": "json_schema", "json_schema": {"name": "place", "schema": _SCHEMA}}
    cases = _FIELDS | {"response_format": ({"response_format": wanted}, "structured_outputs", _SCHEMA)}
    return check_cases(check, cases, "reaches the text stage")


class _RenderReachedError(Exception):
    """Stops a request that passed validation."""


@probe("omni-media-options", "vllm-omni's chat route has no limit on media options", needs="omni")
def omni_media_options() -> ProbeFinding:
    from vllm.exceptions import VLLMValidationError

    server = _server()
    server.renderer.render_chat_async = mock.AsyncMock(side_effect=_RenderReachedError)
    server._needs_multistage_multimodal_split = lambda: False

    def is_accepted(fields: dict[str, Any]) -> bool:
        request = _request(**fields)
        try:
            asyncio.run(server._preprocess_chat(request, request.messages, None, "auto"))
        except VLLMValidationError:
            return False
        except _RenderReachedError:
            pass
        return True

    def check(field: str, ordinary: Any, costly: Any) -> str | None:
        if not is_accepted({field: ordinary}):
            return "an ordinary value is rejected"
        return "any value is accepted" if is_accepted({field: costly}) else None

    cases = {
        "pixels": ("mm_processor_kwargs", {"min_pixels": 2**12}, {"min_pixels": 2**40}),
        "frames": ("media_io_kwargs", {"video": {"num_frames": 16}}, {"video": {"num_frames": 10**6}}),
    }
    return check_cases(check, cases, "only costly values are rejected")
