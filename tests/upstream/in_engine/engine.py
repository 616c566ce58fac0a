"""A script in place of the model, between vLLM's own input processor and grammar masks."""

import time

from vllm.outputs import CompletionOutput, RequestOutput
from vllm.renderers import renderer_from_config
from vllm.sampling_params import RequestOutputKind
from vllm.v1.engine.input_processor import InputProcessor
from vllm.v1.request import Request
from vllm.v1.structured_output import StructuredOutputManager

TASKS = ("generate",)


class ScriptedEngine:
    errored = False

    def __init__(self, config):
        self.vllm_config, self.model_config = config, config.model_config
        self.renderer = renderer_from_config(config)
        self.renderer.warmup = lambda *_, **__: None  # it would process the largest media that the model takes
        self.input_processor = InputProcessor(config, self.renderer)
        self._grammars = StructuredOutputManager(config)
        self.output, self.request = "", None

    def check_admission(self, *_, **__):
        pass

    async def is_tracing_enabled(self):
        return False

    async def generate(self, prompt, params, request_id, *_, reasoning_ended=None, reasoning_parser_kwargs=None, **__):
        self.request = request = self.input_processor.process_inputs(request_id, prompt, params, supported_tasks=TASKS)
        request.reasoning_ended, request.reasoning_parser_kwargs = reasoning_ended, reasoning_parser_kwargs
        tokenizer = self.renderer.tokenizer
        tokens = tokenizer.encode(self.output, add_special_tokens=False)
        if params.structured_outputs:
            tokens = self._apply_grammar_mask(Request.from_engine_core_request(request, None), tokens)
        steps = [[token] for token in tokens] if params.output_kind == RequestOutputKind.DELTA else [tokens]
        for number, step in enumerate(steps, start=1):
            text, last = tokenizer.decode(step, skip_special_tokens=params.skip_special_tokens), number == len(steps)
            output = CompletionOutput(0, text, step, None, None, finish_reason="stop" if last else None)
            yield RequestOutput(request_id, None, request.prompt_token_ids, None, [output], last, num_cached_tokens=0)

    def _apply_grammar_mask(self, request, tokens):
        """Return the scripted tokens, less each one that the grammar's mask forbids at its step."""
        self._grammars.grammar_init(request)
        while request.structured_output_request.grammar is None:
            time.sleep(0.001)  # it is compiled in a thread
        for token in tokens:
            mask = self._grammars.grammar_bitmask({request.request_id: request}, [request.request_id], {})[0]
            if int(mask[token // 32]) >> token % 32 & 1:
                request.append_output_token_ids(token)
                assert self._grammars.accept_tokens(request, [token])
        return list(request.output_token_ids)
