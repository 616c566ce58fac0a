"""What a parser plugin needs from the code that calls it."""

import asyncio
import json
import os
import sys
import tempfile
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any
from unittest import mock

from serving.in_engine.probes import ProbeFinding, absent, present, probe
from serving.in_engine.probes.api.truncated_tool_calls import CALL, TOOL, call_tokenizer, chat_server


class _PluginParser:
    pass


def _select_parser(*_: object) -> type:
    return _PluginParser


@probe("parser-plugins", "Tool-call parsers alter arguments and drop text")
def parser_plugins() -> ProbeFinding:
    from vllm.parser.parser_manager import ParserManager

    info = Path(tempfile.mkdtemp(), "probe_plugin-1.dist-info")
    info.mkdir()
    (info / "entry_points.txt").write_text(f"[vllm.parsers]\nprobe_plugin = {__name__}:_select_parser\n")
    sys.path.append(str(info.parent))
    os.environ["VLLM_PLUGINS"] = "probe_plugin"
    chosen = ParserManager.get_parser("hermes", enable_auto_tools=True)
    return absent("the plugin's parser is used") if chosen is _PluginParser else present("the plugin is ignored")


def _request(**fields: Any) -> Any:
    from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest

    return ChatCompletionRequest(messages=[{"role": "user", "content": "Hello"}], tools=[TOOL], **fields)


async def _outputs(steps: int) -> AsyncIterator[Any]:
    from vllm.outputs import CompletionOutput, RequestOutput

    for step in range(1, steps + 1):
        output = CompletionOutput(0, "Hi", [1], None, None, finish_reason="stop" if step == steps else None)
        yield RequestOutput("id", None, [0, 2], None, [output], step == steps)


def _server_and_parser() -> tuple[Any, Any]:
    from vllm.entrypoints.openai.chat_completion.serving import OpenAIServingChat

    server, parser = chat_server(OpenAIServingChat, call_tokenizer()), mock.Mock()
    parser.parse.return_value = None, "Hi", []
    parser.parse_delta.return_value = None
    parser.count_reasoning_tokens.return_value = 0
    server.parser_cls, server._include_reasoning_tokens_details = mock.Mock(return_value=parser), True
    return server, parser


@probe("parser-sees-prompt", "Only streams notice that the prompt opened reasoning")
def parser_sees_prompt() -> ProbeFinding:
    server, parser = _server_and_parser()
    arguments: tuple[Any, ...] = _request(), _outputs(1), "id", "model", [], call_tokenizer(), mock.Mock()
    asyncio.run(server.chat_completion_full_generator(*arguments, parser=parser))
    told = mock.call([0, 2]) in parser.set_prompt_token_ids.call_args_list
    return absent("the parser gets the prompt") if told else present("only a stream's parser gets the prompt")


@probe("stream-copies-tokens", "Each streamed step copies all tokens (speed only)")
def stream_copies_tokens() -> ProbeFinding:
    server, parser = _server_and_parser()
    request = _request(stream=True, stream_options={"include_usage": True, "continuous_usage_stats": True})

    async def stream() -> None:
        arguments: tuple[Any, ...] = request, _outputs(2), "id", "model", [], call_tokenizer(), mock.Mock()
        async for _ in server.chat_completion_stream_generator(*arguments):
            pass

    asyncio.run(stream())
    first, second = (call.args[0] for call in parser.count_reasoning_tokens.call_args_list)
    return absent("one list grows") if first is second else present("each step has a copy")


@probe("text-closes-call", "On `/v1/responses`, following text truncates a streamed call")
def text_closes_call() -> ProbeFinding:
    from vllm.entrypoints.generate.base.protocol import DeltaMessage
    from vllm.entrypoints.openai.responses.streaming_events import split_delta

    first, _ = split_delta(DeltaMessage(content="Done.", tool_calls=[{"index": 0, "function": {"arguments": "}"}}]))
    return absent("the call ends first") if first.tool_calls else present("the text comes first")


@probe("cut-call-on-messages", "`/v1/messages` fails on a truncated call")
def cut_call_on_messages() -> ProbeFinding:
    from vllm.entrypoints.anthropic.serving import AnthropicServingMessages
    from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionResponse

    message = {"role": "assistant", "tool_calls": [{"function": {"name": "delete", "arguments": '{"path": "ol'}}]}
    choice = {"index": 0, "message": message, "finish_reason": "length"}
    response = ChatCompletionResponse(model="model", choices=[choice], usage={})
    try:
        converted = AnthropicServingMessages.messages_full_converter(mock.Mock(), response)
    except json.JSONDecodeError:
        return present("the arguments are decoded as complete JSON")
    return absent(f"stop_reason is '{converted.stop_reason}'")


@probe("omni-forced-call", "vllm-omni's forced calls have no grammar", needs="omni")
def omni_forced_call() -> ProbeFinding:
    from vllm import SamplingParams
    from vllm.outputs import CompletionOutput
    from vllm_omni.entrypoints.openai.serving_chat import OmniOpenAIServingChat
    from vllm_omni.outputs import OmniRequestOutput

    async def outputs() -> AsyncIterator[Any]:
        output = CompletionOutput(0, "".join(CALL), [0, 1, 2], None, None, finish_reason="stop")
        yield OmniRequestOutput(prompt_token_ids=[0], outputs=[output], final_output_type="text")

    server = chat_server(OmniOpenAIServingChat, call_tokenizer())
    request = _request(tool_choice={"type": "function", "function": {"name": "delete"}}, modalities=["text"])
    request = server.parser_cls(call_tokenizer(), request.tools).adjust_request(request)
    if server._apply_request_overrides(SamplingParams(), request).structured_outputs is None:
        return present("the text stage gets no grammar")
    arguments: tuple[Any, ...] = request, outputs(), "id", "model", [], call_tokenizer(), mock.Mock()
    [call] = asyncio.run(server.chat_completion_full_generator(*arguments)).choices[0].message.tool_calls
    return present("the arguments have the tags") if CALL[0] in call.function.arguments else absent("a parsed call")
