"""The shipped recipes on a real GPU, from the `openai` client through the gateway to the patched engine."""

import math
import re

import pytest
import yaml

from serving.catalog.pin import current_pin
from serving.catalog.recipes import RECIPES
from serving.engine.installation import find_installation
from tests.gpu import random_models
from tests.gpu.random_stack import SMALL, needs_hopper, serving_random_weights

pytestmark = needs_hopper

LOCK = current_pin().lock_file("text").read_text()
HELLO = [{"role": "user", "content": "Hello"}]
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": {"type": "object", "properties": {}}}}]


def chat(served, model, **extra):
    body = {"ignore_eos": True, "return_token_ids": True}
    return served.client.chat.completions.create(
        model=model, messages=HELLO, max_tokens=16, temperature=0, extra_body=body, **extra
    )


@pytest.mark.parametrize(
    ("recipe", "build", "turn"),
    [
        ("gemma-4", random_models.gemma, "<|turn>user\nHello<turn|>"),
        ("llama-4", random_models.llama, "<|header_start|>user<|header_end|>\n\nHello<|eot|>"),
        ("nemotron-3", random_models.nemotron, "<|im_start|>user\nHello<|im_end|>"),
    ],
    ids=["gemma-4", "llama-4", "nemotron-3"],
)
def test_a_recipe_serves_on_the_hopper_kernels(recipe, build, turn, tmp_path):
    with serving_random_weights(recipe, build(tmp_path), *SMALL, "--language-model-only") as served:
        whole = chat(served, recipe, logprobs=True, tools=TOOLS)
        chunks = list(chat(served, recipe, stream=True, tools=TOOLS))
        prompt = served.text_of(whole.prompt_token_ids)

    assert re.search(r"Using 'PLUGIN' NvFp4 MoE backend", served.log.read_text())
    assert turn in prompt
    assert ("weather" in prompt) == (recipe != "nemotron-3"), "only the recipes' own templates list the tools"
    assert whole.usage.completion_tokens == 16
    assert all(math.isfinite(token.logprob) and token.logprob > -100 for token in whole.choices[0].logprobs.content)
    assert chunks[-1].choices[0].finish_reason == "length"


@pytest.mark.parametrize("runner", ["V1", "V2"])
@pytest.mark.parametrize("draft", ["GLM-5.3", "Glm4MoeMTP"])
def test_an_mtp_draft_proposes_tokens(draft, runner, tmp_path, patched_python):
    if draft == "GLM-5.3" and f"torch=={find_installation(patched_python, 'torch').release}\n" not in LOCK:
        pytest.skip("the DeepGEMM in vLLM's wheel works only with the torch that it was built for")
    recipe = yaml.safe_load((RECIPES / "glm-5.3.yaml").read_text()) | {"gpus": {"h200": {"count": 1}}}
    (tmp_path / "glm.yaml").write_text(yaml.safe_dump(recipe))
    folder = random_models.glm(tmp_path / "weights", sparse_attention=draft == "GLM-5.3")
    environment = {"VLLM_USE_V2_MODEL_RUNNER": str(int(runner == "V2"))}
    with serving_random_weights(tmp_path / "glm.yaml", folder, *SMALL, "--enforce-eager", env=environment) as served:
        reply = chat(served, "glm")
        proposed = served.engine_metric("vllm:spec_decode_num_draft_tokens_total")

    assert ("Using V2 Model Runner" in served.log.read_text()) == (runner == "V2")
    assert reply.usage.completion_tokens == 16
    assert proposed > 0
