"""Whether a request that would crash the engine is rejected with a 4xx status instead."""

import contextlib
import os
from types import SimpleNamespace
from typing import Any
from unittest import mock

from serving.in_engine.fake_gpu.layers import TINY_MOE, engine_config
from serving.in_engine.probes import ProbeFinding, check_cases, combine_cases, import_or_skip, probe

VOCABULARY = 4096
HELLO = [{"role": "user", "content": "Hello"}]


def _config() -> Any:
    return engine_config(TINY_MOE | {"vocab_size": VOCABULARY, "eos_token_id": VOCABULARY - 1})


@probe("request-limits", "A `logit_bias` of 1,025 entries, or another value over a worker's limit, crashes the engine")
def request_limits() -> ProbeFinding:
    from vllm.v1.engine.input_processor import InputProcessor

    os.environ["VLLM_USE_V2_MODEL_RUNNER"] = "1"  # the default on a GPU, in releases that have both runners
    processor = InputProcessor(_config())
    processor.generation_config_fields["eos_token_id"] = VOCABULARY - 1
    limits = {
        "logit_bias": (1024, lambda count: {"logit_bias": dict.fromkeys(range(count), 1.0)}),
        "allowed_token_ids": (1024, lambda count: {"allowed_token_ids": list(range(count))}),
        "stop_token_ids": (127, lambda count: {"stop_token_ids": list(range(count)), "min_tokens": 1}),
        "seed": (2**63 - 2, lambda seed: {"seed": seed, "n": 2}),
        "max_tokens": (2**31 - 1 - 128, lambda count: {"max_tokens": count}),
        "top_k": (2**64 - 1, lambda count: {"top_k": count}),
    }

    def check(limit: int, fields: Any) -> str | None:
        if not _accepts(processor, fields(limit)):
            return "rejected within the limit"
        return "reaches the engine core one past the limit" if _accepts(processor, fields(limit + 1)) else None

    return check_cases(check, limits, "accepted at the limit, and rejected one past it")


def _accepts(processor: Any, fields: dict[str, Any]) -> bool:
    from vllm.exceptions import VLLMValidationError
    from vllm.sampling_params import SamplingParams

    try:
        processor.process_inputs(
            "0", {"type": "token", "prompt_token_ids": [1]}, SamplingParams(**fields), ["generate"]
        )
    except VLLMValidationError:
        return False
    return True


@probe("wide-request-fields", "More than 128 `stop_token_ids`, or a `priority` beyond 32 bits, is rejected")
def wide_request_fields() -> ProbeFinding:
    from pydantic import ValidationError
    from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest

    def check(fields: dict[str, Any]) -> str | None:
        try:
            ChatCompletionRequest(messages=HELLO, **fields).to_sampling_params(1, {})
        except ValidationError:
            return "rejected"
        return None

    cases = {"stop_token_ids": ({"stop_token_ids": list(range(200))},), "priority": ({"priority": 2**40},)}
    return check_cases(check, cases, "accepted")


@probe("schema-array-bounds", "A schema with a huge `minItems` hangs the server and exhausts its memory")
def schema_array_bounds() -> ProbeFinding:
    from vllm.exceptions import VLLMValidationError
    from vllm.sampling_params import SamplingParams, StructuredOutputsParams
    from vllm.v1.structured_output.backend_guidance import validate_guidance_grammar

    def is_compiled(items: int) -> bool:
        schema = StructuredOutputsParams(json={"type": "array", "minItems": items})
        with mock.patch("llguidance.LLMatcher", wraps=import_or_skip("llguidance").LLMatcher) as matcher:
            matcher.validate_grammar.return_value = ""
            with contextlib.suppress(VLLMValidationError):
                validate_guidance_grammar(SamplingParams(structured_outputs=schema), None)
            return bool(matcher.validate_grammar.called)

    problems = {
        "at the limit": None if is_compiled(2**18) else "is rejected",
        "past the limit": "is unrolled" if is_compiled(2**18 + 1) else None,
    }
    return combine_cases(problems, "compiled only up to the limit")


@probe("malformed-requests", "A malformed request gets a 500 instead of a 400")
def malformed_requests() -> ProbeFinding:
    from fastapi import FastAPI
    from fastapi.testclient import TestClient
    from vllm.entrypoints.openai.chat_completion.api_router import router
    from vllm.entrypoints.serve.exception_handling.register import init_exception_handler

    app = FastAPI()
    app.state.args = SimpleNamespace(log_error_stack=False)
    app.include_router(router)
    init_exception_handler(app)
    body = {"messages": HELLO, "tools": [{}], "tool_choice": {"type": "function", "function": {"name": "f"}}}
    status = TestClient(app, raise_server_exceptions=False).post("/v1/chat/completions", json=body).status_code
    return combine_cases({"an empty tool": None if status == 400 else f"gets a {status}"}, "gets a 400")


@probe("omni-stage-limits", "vllm-omni passes sampling parameters to later stages without validation", needs="omni")
def omni_stage_limits() -> ProbeFinding:
    from vllm.exceptions import VLLMValidationError
    from vllm_omni.entrypoints.openai.serving_chat import OmniOpenAIServingChat

    server = object.__new__(OmniOpenAIServingChat)
    server.engine_client = mock.Mock(stage_configs=[], default_sampling_params_list=[])
    server.engine_client.engine.stage_vllm_configs = [_config()] * 2

    def check(valid: dict[str, Any], invalid: dict[str, Any]) -> str | None:
        server._to_sampling_params_list([{}, valid])
        try:
            server._to_sampling_params_list([{}, invalid])
        except VLLMValidationError:
            return None
        return "reaches the second stage"

    cases = {
        "a token id outside the vocabulary": ({"logit_bias": {VOCABULARY - 1: 1.0}}, {"logit_bias": {VOCABULARY: 1.0}}),
        "a value of the wrong type": ({"seed": 1}, {"seed": "one"}),
    }
    return check_cases(check, cases, "rejected")
