"""The shipped recipes on a real GPU, from the `openai` client through the gateway to the patched engine.

A recipe starts with its own settings, so it takes the whole GPU.
"""

import math

import pytest
import yaml

from serving.catalog.recipes import RECIPES
from testkit.checkpoints import random_models
from testkit.engines.random_stack import FUSED_LAYERS, HOPPER_EXPERTS, SMALL, needs_hopper, serving_random_weights

pytestmark = needs_hopper

TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": {"type": "object", "properties": {}}}}]
# A PNG of 64 by 64 black pixels.
PNG = "iVBORw0KGgoAAAANSUhEUgAAAEAAAABAAQAAAACCEkxzAAAAD0lEQVR42mNgGAWjgHwAAAJAAAHgTR1EAAAAAElFTkSuQmCC"
PICTURE = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{PNG}"}}


def chat(served, model, content="Hello", **extra):
    body = {"ignore_eos": True, "return_token_ids": True}
    messages = [{"role": "user", "content": content}]
    return served.client.chat.completions.create(
        model=model, messages=messages, max_tokens=16, temperature=0, extra_body=body, **extra
    )


def assert_finite_logprobs(response):
    assert response.usage.completion_tokens == 16
    assert all(math.isfinite(token.logprob) and token.logprob > -100 for token in response.choices[0].logprobs.content)


@pytest.mark.parametrize(
    ("recipe", "build", "turn", "has_vision"),
    [
        ("gemma-4", random_models.gemma, "<|turn>user\nHello<turn|>", True),
        ("llama-4", random_models.llama, "<|header_start|>user<|header_end|>\n\nHello<|eot|>", True),
        ("nemotron-3", random_models.nemotron, "<|im_start|>user\nHello<|im_end|>", False),
    ],
    ids=["gemma-4", "llama-4", "nemotron-3"],
)
def test_a_recipe_serves_on_the_hopper_kernels(recipe, build, turn, has_vision, tmp_path):
    with serving_random_weights(recipe, build(tmp_path)) as served:
        assert HOPPER_EXPERTS in served.log.read_text()
        assert (FUSED_LAYERS in served.log.read_text()) == (recipe == "gemma-4")
        whole = chat(served, recipe, logprobs=True, tools=TOOLS)
        assert_finite_logprobs(whole)
        prompt = served.text_of(whole.prompt_token_ids)
        assert turn in prompt
        assert ("weather" in prompt) == (recipe != "nemotron-3"), "only the recipes' own templates list the tools"
        assert list(chat(served, recipe, stream=True, tools=TOOLS))[-1].choices[0].finish_reason == "length"
        if has_vision:
            with_image = chat(served, recipe, [PICTURE], logprobs=True)
            assert_finite_logprobs(with_image)
            assert with_image.usage.prompt_tokens > 144, "an image is at least that many tokens"


@pytest.mark.parametrize("draft", ["GLM-5.3", "Glm4MoeMTP"])
def test_an_mtp_draft_proposes_tokens(draft, tmp_path):
    recipe = yaml.safe_load((RECIPES / "glm-5.3.yaml").read_text())
    recipe["gpus"] = {"h200": recipe["gpus"]["h200"][0] | {"count": 1}}
    (tmp_path / "glm.yaml").write_text(yaml.safe_dump(recipe))
    folder = random_models.glm(tmp_path / "weights", sparse_attention=draft == "GLM-5.3")
    flags = [] if draft == "GLM-5.3" else [*SMALL, "--enforce-eager"]
    with serving_random_weights(tmp_path / "glm.yaml", folder, *flags) as served:
        assert HOPPER_EXPERTS in served.log.read_text()
        assert_finite_logprobs(chat(served, "glm", logprobs=True))
        # Longer than 2,048 tokens, so that the sparse attention indexer has to select.
        assert_finite_logprobs(chat(served, "glm", "Hello " * 500, logprobs=True))
        assert served.engine_metric("vllm:spec_decode_num_draft_tokens_total") > 0


def test_gemmas_draft_proposes_tokens(tmp_path):
    flags = ["--speculative-config.model", random_models.gemma_draft(tmp_path / "draft")]
    with serving_random_weights("gemma-4-mtp", random_models.gemma(tmp_path / "weights"), *flags) as served:
        assert FUSED_LAYERS in served.log.read_text()
        # The second is past the sliding window of the layers whose KV cache the draft reads.
        for content in ("Hello", "Hello " * 300, [PICTURE]):
            assert_finite_logprobs(chat(served, "gemma-4-mtp", content, logprobs=True))
        assert served.engine_metric("vllm:spec_decode_num_draft_tokens_total") > 0
