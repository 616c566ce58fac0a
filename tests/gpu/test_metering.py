"""Per-request token counts against vLLM's own, in the cases that need a GPU: omni and speculative decoding."""

import pytest

from testkit.checkpoints import random_models
from testkit.engines.random_stack import needs_hopper, serving_random_weights
from testkit.terminal import engine_of
from tests.plugins.metered_client import MeteredCall, metric

pytestmark = needs_hopper

CHAT = "/v1/chat/completions"


@pytest.mark.parametrize("recipe", ["qwen3-omni", "gemma-4-mtp"])
def test_counts_and_limits_hold(recipe, tmp_path, monkeypatch):
    body = {"model": recipe, "messages": [{"role": "user", "content": "Hello"}], "ignore_eos": True}
    if recipe == "qwen3-omni":
        folder, flags, body["modalities"] = random_models.qwen3_omni(tmp_path), [], ["text"]
    else:
        folder = random_models.gemma(tmp_path / "weights")
        flags = ["--speculative-config.model", random_models.gemma_draft(tmp_path / "draft")]
    with serving_random_weights(recipe, folder, *flags) as served:
        url, headers = engine_of(served.log)
        monkeypatch.setenv("VLLM_API_KEY", headers["Authorization"].removeprefix("Bearer "))

        complete = MeteredCall(url, CHAT, body | {"max_tokens": 9}, cache_scope="a")
        prompt = complete.json()["usage"]["prompt_tokens"]
        assert complete.counts()[:2] == (prompt, 9)

        limited = MeteredCall(url, CHAT, body | {"max_tokens": 99, "stream": True}, token_limit=prompt + 6, sequences=1)
        assert limited.read().counts()[:2] == (prompt, 6)
        assert MeteredCall(url, CHAT, body, token_limit=prompt - 1).read().status == 429

        before = metric(url, "generation_tokens_total")
        abandoned = MeteredCall(url, CHAT, body | {"max_tokens": 2000})
        abandoned.wait_for_output()
        abandoned.connection.close()
        assert 0 < abandoned.counts()[1] < 2000

        if recipe == "qwen3-omni":
            stages = [{"max_tokens": 8, "ignore_eos": True}, {"max_tokens": 30}, {"max_tokens": 65536}]
            spoken = MeteredCall(url, CHAT, body | {"modalities": ["audio"], "sampling_params_list": stages})
            counted_prompt, output = spoken.read().counts()[:2]
            assert counted_prompt == prompt
            assert 8 < output <= 8 + 30, "the thinker's tokens and the talker's frames"
        else:
            assert metric(url, "generation_tokens_total") - before == abandoned.counts()[1]
            assert metric(url, "spec_decode_num_draft_tokens_total") > 0
