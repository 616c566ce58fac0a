"""Runs in the omni engine: its real app, request builder and output processor around a fake thinker stage.

It reads the launch arguments from stdin, and prints each request's status and reported usage.
"""

import asyncio
import json
import sys
from types import SimpleNamespace
from unittest import mock

from starlette.responses import JSONResponse
from starlette.testclient import TestClient
from vllm import SamplingParams
from vllm.renderers import renderer_from_config
from vllm.v1.engine import FinishReason
from vllm.v1.engine.input_processor import InputProcessor
from vllm.v1.metrics.stats import PrefillStats
from vllm_omni.engine import OmniEngineCoreOutput
from vllm_omni.engine.async_omni_engine import AsyncOmniEngine
from vllm_omni.entrypoints.async_omni import AsyncOmni
from vllm_omni.entrypoints.openai.api_server import build_openai_app
from vllm_omni.outputs.output_processor import MultimodalOutputProcessor

from serving.in_engine.fake_gpu.layers import engine_config
from tests.catalog.parse_in_engine import serve_parser

config = engine_config()
engine = mock.Mock(prompt_transform_func=None, supported_tasks=("generate",))
engine.stage_metadata = [SimpleNamespace(stage_type="llm")]
engine._scope_stage0_multimodal_cache_to_replica = lambda _, prompt: (None, prompt)
engine.input_processor = InputProcessor(config, renderer_from_config(config))
outputs = MultimodalOutputProcessor(None, log_stats=False)
client = object.__new__(AsyncOmni)
client.request_states, client._abort = {}, mock.AsyncMock()


def think(request, tokens):
    outputs.add_request(request, None)
    finish = FinishReason.LENGTH if tokens == request.params.max_tokens else None
    prefill = PrefillStats(num_prompt_tokens=len(request.prompt_token_ids))
    output = OmniEngineCoreOutput(request.request_id, [7] * tokens, finish_reason=finish, prefill_stats=prefill)
    outputs.process_outputs([output])


async def generate(call):
    name, stop_after = call.query_params["name"], int(call.query_params.get("stop-after", 99))
    prompt = {"type": "token", "prompt_token_ids": [1] * 10}
    params = [SamplingParams(max_tokens=20, detokenize=False)]
    request = AsyncOmniEngine._build_add_request_message(engine, name, prompt, sampling_params_list=params).prompt
    client.request_states[name] = None
    # The orchestrator's thread does not have the request's context.
    await asyncio.get_running_loop().run_in_executor(None, think, request, min(request.params.max_tokens, stop_after))
    return JSONResponse(request.cache_salt)


app = build_openai_app(serve_parser(omni=True).parse_args(json.load(sys.stdin)), ("generate",))
app.state.engine_client = client
app.add_route("/think", generate)
server = TestClient(app, headers={"authorization": "Bearer secret"})


def ask(name, query="", **given):
    headers = {f"x-patchbay-{key.replace('_', '-')}": value for key, value in (given | {"usage_id": name}).items()}
    return server.get(f"/think?name={name}&{query}", headers=headers)


def usage(response):
    return [response.status_code, response.headers.get("x-patchbay-usage")]


results = {
    "whole": usage(ask("whole")),
    "capped": usage(ask("capped", token_limit="15")),
    "too long": usage(ask("long", token_limit="10")),
    "unfinished": usage(ask("unfinished", "stop-after=3")),
    "aborted": [call.args[0] for call in client._abort.await_args_list],
    "salts": len({ask(f"salt-{number}", cache_scope=scope).json() for number, scope in enumerate("aab")}),
    "no key": TestClient(app).get("/think?name=x").status_code,
}
print(json.dumps(results))
