"""The `finish_reason` of a chat completion that `max_tokens` truncates after a tool call has begun."""

import asyncio
import inspect
import json
from collections.abc import AsyncIterator
from typing import Any
from unittest import mock

from serving.in_engine.fake_gpu.layers import call_with_supported_args, engine_config
from serving.in_engine.probes import ProbeFinding, check_cases, import_or_skip, probe

CALL = ("<tool_call>", '{"name": "delete", "arguments": {"path": "old"}}', "</tool_call>")
TOOL = {"type": "function", "function": {"name": "delete", "parameters": {"type": "object", "properties": {}}}}
_OK_DETAIL = "finish_reason is 'length'"


@probe("cut-tool-call", "A tool call truncated by `max_tokens` finishes with `tool_calls`, not `length`")
def cut_tool_call() -> ProbeFinding:
    chat = import_or_skip("vllm.entrypoints.openai.chat_completion.serving").OpenAIServingChat
    return check_cases(
        _check_finish_reason, {"non-streaming": (chat, False, None), "streaming": (chat, True, None)}, _OK_DETAIL
    )


@probe("omni-cut-tool-call", "In vllm-omni, a truncated tool call finishes with `tool_calls` or `stop`", needs="omni")
def omni_cut_tool_call() -> ProbeFinding:
    from vllm_omni.entrypoints.openai.serving_chat import OmniOpenAIServingChat

    cases = {
        "non-streaming": (False, ["text"]),
        "streaming": (True, ["text"]),
        "with speech": (True, ["text", "audio"]),
    }
    return check_cases(
        _check_finish_reason, {name: (OmniOpenAIServingChat, *case) for name, case in cases.items()}, _OK_DETAIL
    )


def call_tokenizer() -> Any:
    from tokenizers import Tokenizer, models
    from transformers import PreTrainedTokenizerFast

    vocabulary = {piece: number for number, piece in enumerate(CALL)}
    return PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.WordLevel(vocabulary, CALL[1])))


def chat_server(chat: Any, tokenizer: Any) -> Any:
    from vllm.renderers.online_renderer import OnlineRenderer

    config, renderer = engine_config(), mock.Mock(tokenizer=tokenizer)
    engine = mock.Mock(vllm_config=config, model_config=config.model_config, renderer=renderer, request_states={})
    options = {"request_logger": None, "chat_template": None, "chat_template_content_format": "auto"}
    tools = {"enable_auto_tools": True, "tool_parser": "hermes"}
    online = call_with_supported_args(
        OnlineRenderer, model_config=config.model_config, renderer=renderer, **options, **tools
    )
    if "chat_template" not in inspect.signature(OnlineRenderer).parameters:
        options = {"request_logger": None}
    return chat(engine, mock.Mock(), "assistant", online_renderer=online, **options, **tools)


async def _outputs(stream: bool, modalities: list[str] | None) -> AsyncIterator[Any]:
    """Yield the truncated tool call, and then the final audio output if audio was requested."""
    from vllm.outputs import CompletionOutput, RequestOutput

    def output(text: str, tokens: list[int], reason: str | None, modality: str = "text") -> Any:
        outputs = [CompletionOutput(0, text, tokens, None, None, finish_reason=reason)]
        if modalities is None:
            return RequestOutput("id", None, [0], None, outputs, bool(reason))
        from vllm_omni.outputs import OmniRequestOutput

        return OmniRequestOutput(prompt_token_ids=[0], outputs=outputs, final_output_type=modality)

    if stream:
        yield output(CALL[0], [0], None)
        yield output(CALL[1], [1], None)
        yield output(CALL[2], [2], "length")
    else:
        yield output("".join(CALL), [0, 1, 2], "length")
    if "audio" in (modalities or ()):
        yield output("", [], "stop", "audio")


async def _choices(chat: Any, stream: bool, modalities: list[str] | None) -> list[dict[str, Any]]:
    from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest

    tokenizer = call_tokenizer()
    server = chat_server(chat, tokenizer)
    fields = {"tools": [TOOL], "tool_choice": "auto", "stream": stream, "modalities": modalities}
    request = ChatCompletionRequest(messages=[{"role": "user", "content": "Hello"}], **fields)
    arguments: tuple[Any, ...] = (request, _outputs(stream, modalities), "id", "model", [], tokenizer, mock.Mock())
    if not stream:
        parser = {} if modalities else {"parser": server.parser_cls(tokenizer, request.tools)}
        return list((await server.chat_completion_full_generator(*arguments, **parser)).model_dump()["choices"])
    events = [event.removeprefix("data: ") async for event in server.chat_completion_stream_generator(*arguments)]
    return [choice for event in events[:-1] for choice in json.loads(event)["choices"]]


def _check_finish_reason(chat: Any, stream: bool, modalities: list[str] | None) -> str | None:
    choices = asyncio.run(_choices(chat, stream, modalities))
    if not any(choice["delta" if stream else "message"].get("tool_calls") for choice in choices):
        raise RuntimeError("The parser found no call.")
    [reason] = (choice["finish_reason"] for choice in choices if choice.get("finish_reason"))
    return None if reason == "length" else f"finish_reason is '{reason}'"
