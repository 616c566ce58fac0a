"""Run by the omni engine's interpreter, in a launch plan's environment: tries media URLs with upstream's own code."""

import asyncio
import json
import sys

from vllm.connections import global_http_connection
from vllm.exceptions import VLLMError
from vllm.multimodal.media import MediaConnector
from vllm_omni.config.omni_config import VllmOmniConfig
from vllm_omni.engine.stage_init_utils import _project_omni_stage_engine_args
from vllm_omni.model_executor.models.qwen3_omni.pipeline import QWEN3_OMNI_PIPELINE

from tests.catalog.parse_in_engine import serve_parser


def allowed_domains(arguments):
    """Returns the domains that the engine's input processing is given. In vllm-omni that is the first stage."""
    omni = "--omni" in arguments
    parsed = serve_parser(omni).parse_args(arguments)
    if not omni:
        return parsed.allowed_media_domains
    given = {name: value for name, value in parsed.get_explicit_kwargs_dict().items() if name != "stage_overrides"}
    config = VllmOmniConfig.from_pipeline_config(QWEN3_OMNI_PIPELINE, cli_overrides=given)
    return _project_omni_stage_engine_args(config.stage_configs[0]).get("allowed_media_domains")


async def loads(domains, url):
    # media_io_kwargs is the one field of a request that reaches the connector.
    lifted = {"allowed_media_domains": ["127.0.0.1"], "allow_redirects": True}
    connector = MediaConnector({"image": lifted}, allowed_media_domains=domains)
    try:
        return (await connector.fetch_image_async(url)).size == (1, 1)
    except (ValueError, OSError, RuntimeError, VLLMError):
        return False


async def main():
    outcomes = {}
    for name, case in json.load(sys.stdin).items():
        domains = allowed_domains(case["arguments"])
        outcomes[name] = [await loads(domains, url) for url in case["urls"]]
    await (await global_http_connection.get_async_client()).close()
    print(json.dumps(outcomes))


asyncio.run(main())
