"""Runs in the omni engine: its real app and chat route, in front of fake stages, which would need a GPU.

The stages say "Hello." in seven frames. They make a call if there are tools and no result yet, and speak without end
if the system prompt says "endless". POST /requests returns what they were given since it was last called.
"""

import asyncio
import json
import sys
from types import SimpleNamespace
from unittest import mock

import torch
import uvicorn
from transformers import Qwen3OmniMoeConfig
from vllm import SamplingParams
from vllm.outputs import CompletionOutput
from vllm_omni.entrypoints.openai.api_server import build_openai_app, remove_route_from_app, router
from vllm_omni.entrypoints.openai.serving_chat import OmniOpenAIServingChat
from vllm_omni.outputs import OmniRequestOutput

from serving.in_engine.probes.api.truncated_tool_calls import call_tokenizer, chat_server
from tests.catalog.parse_in_engine import serve_parser

PROMPT, WORDS, FRAMES, SAMPLES_PER_FRAME = [0] * 40, ("Hel", "lo."), (1, 2, 4), 1920
CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
requests = []


def text(words, reason):
    output = CompletionOutput(0, "".join(words), [1] * len(words), None, None, finish_reason=reason)
    return OmniRequestOutput(prompt_token_ids=PROMPT, outputs=[output], final_output_type="text", stage_id=0)


def speech(frames, reason):
    output = CompletionOutput(0, "", [], None, None, finish_reason=reason)
    output.multimodal_output = {"audio": torch.full((frames * SAMPLES_PER_FRAME,), 0.5)}
    return OmniRequestOutput(prompt_token_ids=[0], outputs=[output], final_output_type="audio", stage_id=2)


async def render(conversations, chat_params, *_, **__):
    [messages] = conversations
    calls = chat_params.chat_template_kwargs.get("tools") and messages[-1]["role"] != "tool"
    return [[]], [{"type": "token", "prompt_token_ids": PROMPT, "messages": messages, "calls": calls}]


async def outputs(prompt, streamed):
    words = (WORDS[0], WORDS[1] + CALL) if prompt["calls"] else WORDS
    if not streamed:
        yield text(words, "stop")
        yield speech(sum(FRAMES), "stop")
        return
    for output in (text(words[:1], None), speech(FRAMES[0], None), text(words[1:], "stop"), speech(FRAMES[1], None)):
        yield output
    while prompt["messages"][0]["content"] == "endless":
        await asyncio.sleep(0.1)
        yield speech(2, None)
    yield speech(FRAMES[2], "stop")


async def generate(*, prompt, sampling_params_list, output_modalities, **_):
    thinker = sampling_params_list[0]
    given = {
        "messages": json.loads(json.dumps(prompt["messages"], default=list)),
        "modalities": output_modalities,
        "speaker": prompt.get("additional_information", {}).get("speaker"),
        "max_tokens": thinker.max_tokens,
        "ignore_eos": thinker.ignore_eos,
        "grammar": thinker.structured_outputs is not None,
    }
    try:
        async for output in outputs(prompt, thinker.output_kind.name == "DELTA"):
            if output.final_output_type in output_modalities:
                yield output
    finally:
        requests.append(given)


port, *arguments = sys.argv[1:]
tokenizer = call_tokenizer()
chat = chat_server(OmniOpenAIServingChat, tokenizer)
chat.models = mock.Mock(lora_requests={}, model_name=lambda *_: "m")
chat.renderer.get_tokenizer, chat.renderer.render_chat_async = lambda: tokenizer, render
chat.model_config.hf_config = Qwen3OmniMoeConfig(talker_config={"speaker_id": {"Ethan": 1, "Aiden": 2}})
engine = chat.engine_client
engine.configure_mock(errored=False, generate=generate, output_modalities=["text", None, "audio"])
engine.stage_configs = [SimpleNamespace(is_comprehension=not n, stage_type="llm", engine_args={}) for n in range(3)]
engine.default_sampling_params_list = [SamplingParams(max_tokens=2048)] * 3
engine.resolve_entry_stage_id, engine.engine.stage_vllm_configs = lambda _: 0, []
engine.check_health = mock.AsyncMock()

app = build_openai_app(serve_parser(omni=True).parse_args(arguments), ("generate",))
for path, method in (("/v1/chat/completions", "POST"), ("/v1/models", "GET")):
    remove_route_from_app(app, path, {method})
app.get("/v1/models")(lambda: {"data": [{"id": "m", "max_model_len": 8192}]})
app.include_router(router)
app.state.engine_client, app.state.openai_serving_chat = engine, chat


@app.post("/requests")
async def ended_requests():
    return [requests.pop(0) for _ in range(len(requests))]


uvicorn.run(app, host="127.0.0.1", port=int(port), lifespan="off", access_log=False)
