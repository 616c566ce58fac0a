"""Compares the ledger with the counters of GPU-only engines: speculative decoding, and vllm-omni's stages."""

import asyncio
import contextlib
import os

import pytest

from testkit.checkpoints import random_models
from testkit.engines.cpu import Engine
from testkit.engines.random_stack import SMALL, needs_hopper
from testkit.terminal import PATCHBAY
from tests.gateway.accounts.random_requests import KEYS, TEXT, assert_ledger_follows_counters, counter_deltas, counters
from tests.gateway.harness import chat, model
from tests.gpu.test_omni import STAGE_LIMITS
from tests.gpu.test_serving import PICTURE

pytestmark = needs_hopper


@pytest.fixture
def gateway_and_engine(serve, new_port, tmp_path):
    @contextlib.asynccontextmanager
    async def start(recipe, folder, *flags):
        port = new_port()
        command = [*PATCHBAY, "serve", recipe, "--checkpoint", folder, "--port", port, "--", "--load-format", "dummy"]
        engine = Engine(tmp_path / "engine.log", port, [*map(str, command), *map(str, flags)], os.environ)
        with engine.process:
            await asyncio.to_thread(engine.ready)
            yield await serve(models={recipe: model(engine)}, keys=KEYS, key="plain"), engine

    return start


async def assert_caches_are_separate(gateway, **fields):
    async def ask(key, content):
        return await gateway.post(chat(content, None, max_tokens=2, **fields), key=key)

    text = {"type": "text", "text": TEXT * 3}
    content = [PICTURE | {"uuid": "logo"}, text]
    responses = [await ask(key, content) for key in ("plain", "plain", "budget")]
    assert [response.status for response in responses] == [200] * 3, responses
    by_id = [{"type": "image_url", "image_url": None, "uuid": "only-plain"}, text]
    assert (await ask("plain", [PICTURE | {"uuid": "only-plain"}, text])).status == 200
    assert (await ask("budget", by_id)).status == 400
    return [
        (response.json["usage"].get("prompt_tokens_details") or {}).get("cached_tokens", 0) for response in responses
    ]


async def test_with_speculative_decoding(gateway_and_engine, tmp_path):
    draft = ["--speculative-config.model", random_models.gemma_draft(tmp_path / "draft")]
    weights = random_models.gemma(tmp_path / "weights")
    async with gateway_and_engine("gemma-4-mtp", weights, *draft, *SMALL) as (gateway, engine):
        await assert_ledger_follows_counters(gateway, engine, "gemma-4-mtp")
        first, again, other = await assert_caches_are_separate(gateway)
        assert first == other == 0 < again


async def test_with_speech_stages(gateway_and_engine, tmp_path):
    async with gateway_and_engine("qwen3-omni", random_models.qwen3_omni(tmp_path / "weights")) as (gateway, engine):
        await assert_ledger_follows_counters(gateway, engine, "qwen3-omni", modalities=["text"])
        before, used = counters(engine), await gateway.used()
        spoken = chat(TEXT, None, modalities=["text", "audio"], sampling_params_list=STAGE_LIMITS)
        speech = (await gateway.post(spoken)).json["usage"]["completion_tokens_details"]["audio_tokens"]
        more = [now - then for now, then in zip(await gateway.used(), used, strict=True)]
        prompt, cached, text = counter_deltas(before, engine)
        assert speech > 0
        assert more == [1, prompt, cached, text + speech, 0, 0]
        assert (await assert_caches_are_separate(gateway, modalities=["text"]))[2] == 0
