"""Whether a request may set media options."""

import asyncio
from types import SimpleNamespace
from typing import Any
from unittest import mock

from serving.in_engine.probes import ProbeFinding, check_cases, import_or_skip, probe


class _RenderReachedError(Exception):
    """The request passed validation and reached the renderer."""


@probe("request-media-options", "Requests with `mm_processor_kwargs` or `media_io_kwargs` are rejected")
def request_media_options() -> ProbeFinding:
    cases = {
        "mm_processor_kwargs": ({"mm_processor_kwargs": {"max_soft_tokens": 560, "use_audio_in_video": True}},),
        "media_io_kwargs": ({"media_io_kwargs": {"video": {"num_frames": 16}}},),
    }
    return check_cases(_check_accepted, cases, "ordinary values are accepted")


def _check_accepted(fields: dict[str, Any]) -> str | None:
    online = import_or_skip("vllm.renderers.online_renderer")
    from vllm.exceptions import VLLMValidationError
    from vllm.renderers.hf import HfRenderer

    from serving.in_engine.fake_gpu.layers import call_with_supported_args, engine_config

    config = engine_config()
    renderer = HfRenderer(config, None)
    renderer.render_cmpl_async = mock.Mock(side_effect=_RenderReachedError)
    options = {"request_logger": None, "chat_template": None, "chat_template_content_format": "auto"}
    server = call_with_supported_args(
        online.OnlineRenderer, model_config=config.model_config, renderer=renderer, **options
    )
    request = SimpleNamespace(build_tok_params=lambda _: None, **fields)
    try:
        asyncio.run(server.preprocess_cmpl(request, ["Hello"]))
    except VLLMValidationError:
        return "rejected with any value"
    except _RenderReachedError:
        return None
    raise RuntimeError("The request was neither rejected nor rendered.")
