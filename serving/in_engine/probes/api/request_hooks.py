"""Whether a plugin can count a request's tokens and isolate its cache keys."""

import asyncio
import inspect
import sys
import tempfile
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from serving.in_engine.fake_gpu.layers import engine_config
from serving.in_engine.probes import ProbeFinding, combine_cases, probe

_scope = ContextVar("scope", default="")
_counted: list[int] = []


class PluginHooks:
    def cache_scope(self) -> str:
        return _scope.get()

    def admit(self, request: Any) -> Any:
        request.cache_salt = "probe_plugin"
        return request

    def observer(self, request: Any, parent: Any) -> Any:
        return lambda output, _: _counted.extend(output.new_token_ids)


@probe("request-hooks", "Aborted requests are not billed, and all clients share the caches")
def request_hooks() -> ProbeFinding:
    from vllm.v1.engine.output_processor import OutputProcessor

    request = _admitted_request()
    problems = {
        "a request": None if request.cache_salt == "probe_plugin" else "does not reach the plugin",
        "its output": _check_tokens_counted(OutputProcessor, request),
        "a media key": None if asyncio.run(_media_key("a")) != asyncio.run(_media_key("b")) else "has no scope",
    }
    return combine_cases(problems, "passes through the plugin")


@probe("omni-request-hooks", "The omni engine reports no token counts to the gateway", needs="omni")
def omni_request_hooks() -> ProbeFinding:
    from vllm_omni.outputs.output_processor import MultimodalOutputProcessor

    return combine_cases(
        {"a stage's output": _check_tokens_counted(MultimodalOutputProcessor, _admitted_request())}, "is counted"
    )


def _admitted_request() -> Any:
    from vllm import SamplingParams
    from vllm.renderers import renderer_from_config
    from vllm.v1.engine.input_processor import InputProcessor

    info = Path(tempfile.mkdtemp(), "probe_plugin-1.dist-info")
    info.mkdir()
    (info / "entry_points.txt").write_text(f"[vllm.request_hooks]\nprobe_plugin = {__name__}:PluginHooks\n")
    sys.path.insert(0, str(info.parent))

    config = engine_config()
    processor = InputProcessor(config, renderer_from_config(config))
    prompt = {"type": "token", "prompt_token_ids": [1, 2]}
    request = processor.process_inputs("mine", prompt, SamplingParams(detokenize=False), supported_tasks=("generate",))
    processor.assign_request_id(request)
    return request


def _check_tokens_counted(output_processor: Any, request: Any) -> str | None:
    from vllm.v1.engine import EngineCoreOutput

    stats = {"log_stats", "collect_stats"} & inspect.signature(output_processor).parameters.keys()
    processor = output_processor(None, **dict.fromkeys(stats, False))
    processor.add_request(request, None)
    processor.process_outputs([EngineCoreOutput(request.request_id, [7])])
    return None if _counted == [7] else "does not reach the plugin"


async def _media_key(scope: str) -> Any:
    from vllm.multimodal.hasher import MultiModalHasher
    from vllm.utils.async_utils import make_async

    _scope.set(scope)
    return await make_async(MultiModalHasher.hash_kwargs)("blake3", image=b"the same")
