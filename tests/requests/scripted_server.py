"""Run by an engine's interpreter: vLLM's real API server, with a script in place of the model.

POST /script sets the model folder, its options and the output, which is generated one token per step. `outputs` maps
a text to the output for a prompt that contains it.
POST /recorded returns what reached the engine for the last request.
"""

import copy
import functools
import sys
from unittest import mock

import uvicorn
from fastapi import Request
from starlette.datastructures import State
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.entrypoints.launchers.api_server.app_state import init_app_state
from vllm.entrypoints.launchers.app import build_app
from vllm.model_executor.models import registry
from vllm.outputs import CompletionOutput, RequestOutput
from vllm.renderers import renderer_from_config
from vllm.sampling_params import RequestOutputKind
from vllm.v1.engine.input_processor import InputProcessor
from vllm.v1.structured_output.backend_guidance import GuidanceBackend
from vllm.v1.structured_output.backend_xgrammar import XgrammarBackend
from vllm.v1.structured_output.request import get_structured_output_key

from tests.catalog.parse_in_engine import serve_parser

TASKS = ("generate",)
script, recorded, engines, states = {}, {}, {}, {}


class ScriptedEngine:
    errored = False

    def __init__(self, args):
        # Otherwise each model class is inspected in a new interpreter.
        with mock.patch.object(registry, "_run_in_subprocess", lambda inspect: inspect()):
            self.vllm_config = AsyncEngineArgs.from_cli_args(args).create_engine_config()
        self.model_config = self.vllm_config.model_config
        self.renderer = renderer_from_config(self.vllm_config)
        self.renderer.warmup = lambda *_, **__: None  # it would process the largest media that the model takes
        self.input_processor = InputProcessor(self.vllm_config, self.renderer)

    def check_admission(self, *_, **__):
        pass

    async def check_health(self):
        pass

    async def is_tracing_enabled(self):
        return False

    async def generate(self, prompt, params, request_id, *_, reasoning_ended=None, **__):
        tokenizer = self.renderer.tokenizer
        request = self.input_processor.process_inputs(request_id, prompt, params, supported_tasks=TASKS)
        shown = tokenizer.decode(request.prompt_token_ids)
        written = next((output for text, output in script["outputs"].items() if text in shown), script["output"])
        tokens = tokenizer.encode(written, add_special_tokens=False)
        recorded.update(
            prompt=shown,
            reasoning_ended=reasoning_ended,
            thinking_budget=params.thinking_token_budget,
            media_keys=[(item.mm_hash, item.identifier) for item in request.mm_features or ()],
            grammar_allows=self.grammar_allows(request.sampling_params, tokens),
        )
        steps = [[token] for token in tokens] if params.output_kind == RequestOutputKind.DELTA else [tokens]
        for number, step in enumerate(steps, start=1):
            text = tokenizer.decode(step, skip_special_tokens=params.skip_special_tokens)
            last = number == len(steps)
            output = CompletionOutput(
                0, text, step, None, None, finish_reason=script["finish_reason"] if last else None
            )
            yield RequestOutput(request_id, None, request.prompt_token_ids, None, [output], last, num_cached_tokens=0)

    def grammar_allows(self, params, tokens):
        if (wanted := params.structured_outputs) is None:
            return True
        grammar = self.backend(wanted._backend).compile_grammar(*get_structured_output_key(wanted))
        return grammar.accept_tokens("", tokens) and grammar.accept_tokens("", [self.renderer.tokenizer.eos_token_id])

    @functools.cache  # noqa: B019 - an engine lives as long as the process
    def backend(self, name):
        kind = {"xgrammar": XgrammarBackend, "guidance": GuidanceBackend}[name]
        return kind(self.vllm_config, self.renderer.tokenizer, self.model_config.get_vocab_size())


parser = serve_parser(omni=False)
app = build_app(parser.parse_args(["serve"]), TASKS)


@app.post("/script")
async def set_script(request: Request):
    script.update(await request.json())
    if (key := tuple(script["arguments"])) not in states:
        # An engine writes its reasoning parser into a default that every parse shares.
        args = copy.deepcopy(parser.parse_args(["serve", *key]))
        args.model = args.model_tag
        state = State({"args": args})
        if args.model not in engines:
            engines[args.model] = ScriptedEngine(args)
        await init_app_state(engines[args.model], state, args, TASKS)
        states[key] = state
    app.state = states[key]
    recorded.clear()


@app.post("/recorded")
async def get_recorded():
    return recorded


@app.post("/forced-call-misfits")
async def get_misfits(request: Request):
    from tests.requests.forced_calls_in_engine import misfits

    return misfits(**await request.json())


@app.post("/pipeline")
async def get_pipeline(request: Request):
    from tests.requests.pipeline_in_engine import topk_source_by_layer

    return topk_source_by_layer((await request.json())["folder"])


@app.post("/first-pixel")
async def get_first_pixel(request: Request):
    from vllm.multimodal.media import MediaConnector

    return MediaConnector().fetch_image((await request.json())["url"]).getpixel((0, 0))


uvicorn.run(app, host="127.0.0.1", port=int(sys.argv[1]), lifespan="off", access_log=False)
