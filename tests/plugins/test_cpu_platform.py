"""The CPU platform against Transformers. The slow tests share a small random MoE, served on each pin."""

import contextlib
import json
import math
import os
from collections import Counter
from types import SimpleNamespace

import openai
import pytest

from serving.catalog.pin import current_pin
from serving.catalog.recipes import load_recipe
from serving.plugins.cpu import select_platform
from testkit.terminal import PATCHBAY, running_stack
from tests.in_engine.case_runner import TEXT_PINS
from tests.plugins.transformers_reference import build_small_moe

slow = pytest.mark.slow

PROMPTS = ["Experts take turns, and each of them sees a window of only eight tokens at a time. " * 4, "Hello"]
MAX_TOKENS = 24
# Below 1 it rewards repeats, which a random model would not make by itself.
PENALTY = 0.3
# The first prompt needs chunked prefill, and the KV cache is small enough for a large batch to cause preemption.
OPTIONS = {"max-num-batched-tokens": 48, "max-num-seqs": 32, "num-gpu-blocks-override": 16}
OPTIONS |= {"enable-auto-tool-choice": True, "tool-call-parser": "hermes"}


def test_the_plugin_is_inactive_unless_enabled(monkeypatch):
    monkeypatch.delenv("PATCHBAY_CPU_PLATFORM", raising=False)
    assert select_platform() is None
    monkeypatch.setenv("PATCHBAY_CPU_PLATFORM", "1")
    assert select_platform().endswith("TorchCpuPlatform")


@slow
def test_an_embedding_model_is_rejected_at_startup(tmp_path):
    command = [*PATCHBAY, "up", "--port", "{port}", "--", "--runner", "pooling"]
    with running_stack(command, tmp_path) as stack:
        stack.wait_for("The first error there")
    assert "this is an embedding, scoring or classifying model" in stack.output
    assert "is ready" not in stack.output


@pytest.fixture(scope="module")
def saved_moe(tmp_path_factory, stock_python):
    folder = tmp_path_factory.mktemp("moe")
    tokenizer = load_recipe("demo").checkpoint
    long, short = build_small_moe(stock_python, tokenizer, folder / "my weights", PROMPTS, MAX_TOKENS, PENALTY)
    (folder / "mine.yaml").write_text(f"checkpoint: ./my weights\noptions: {json.dumps(OPTIONS)}\ngpus:\n  cpu:\n")
    return folder, long, short


@pytest.fixture(scope="module", params=TEXT_PINS)
def moe(request, saved_moe):
    folder, long, short = saved_moe
    # A model this small loses more to waiting threads than it gains.
    environment = os.environ | {"OMP_NUM_THREADS": "1", "PATCHBAY_VLLM": request.param}
    with running_stack([*PATCHBAY, "up", folder / "mine.yaml", "--port", "{port}"], folder, environment) as stack:
        stack.wait_for("mine is ready")
        with openai.OpenAI(base_url=f"{stack.url}/v1", api_key="none", max_retries=0) as client:
            yield SimpleNamespace(client=client, long=long, short=short, vllm=request.param)


def complete(moe, prompt="Hello", **fields):
    fields = {"temperature": 0, "max_tokens": MAX_TOKENS, "return_token_ids": True} | fields
    return moe.client.completions.create(model="mine", prompt=prompt, extra_body=fields)


def tokens(moe, prompt="Hello", **fields):
    return [choice.token_ids for choice in complete(moe, prompt, **fields).choices]


@slow
def test_a_users_recipe_for_a_moe_folder_matches_transformers(moe):
    assert tokens(moe, PROMPTS) == [moe.long["greedy"], moe.short["greedy"]]


@slow
def test_a_cached_prefix_gives_the_same_tokens(moe):
    _, again = (complete(moe, PROMPTS[0]) for _ in range(2))
    assert again.usage.prompt_tokens_details.cached_tokens == 64
    assert again.choices[0].token_ids == moe.long["greedy"]


@slow
def test_preempted_requests_resume_with_the_same_tokens(moe):
    # Twelve fit while each has one block. All reach their second block within a few steps.
    [alone] = tokens(moe, max_tokens=40)
    assert tokens(moe, ["Hello"] * 12, max_tokens=40) == [alone] * 12


@slow
def test_prompt_and_output_logprobs_match_transformers(moe):
    choices = complete(moe, PROMPTS, echo=True, logprobs=1, return_token_ids=False).choices
    for choice, reference in zip(choices, (moe.long, moe.short), strict=True):
        assert choice.logprobs.token_logprobs[1:] == pytest.approx(reference["logprobs"], abs=1e-3)


@slow
def test_penalties_count_prompt_and_output_tokens(moe):
    assert moe.short["penalised"] != moe.short["greedy"]
    assert tokens(moe, PROMPTS, repetition_penalty=PENALTY) == [moe.long["penalised"], moe.short["penalised"]]
    pair = {"allowed_token_ids": [500, 600], "max_tokens": 100}
    [spread] = tokens(moe, frequency_penalty=2, **pair)
    [lopsided] = tokens(moe, frequency_penalty=-2, **pair)
    assert min(spread.count(500), spread.count(600)) > 40
    assert min(lopsided.count(500), lopsided.count(600)) < 10


@slow
def test_samples_follow_the_models_distribution(moe):
    temperature, draws = 0.4, 600
    weights = {token: math.exp(logit / temperature) for token, logit in moe.short["likeliest"]}
    seen = Counter(first for [first] in tokens(moe, temperature=temperature, top_k=4, n=draws, max_tokens=1, seed=1))
    expected = {token: draws * weight / sum(weights.values()) for token, weight in weights.items()}
    assert seen.keys() == expected.keys()
    # Chi-squared with three degrees of freedom, at one chance in a thousand.
    assert sum((seen[token] - count) ** 2 / count for token, count in expected.items()) < 16.3


@slow
@pytest.mark.parametrize("narrowing", [{"top_k": 1}, {"top_p": 1e-6}, {"min_p": 1.0}], ids=str)
def test_the_narrowest_sampling_is_greedy(moe, narrowing):
    assert tokens(moe, temperature=1, **narrowing) == [moe.short["greedy"]]


@slow
def test_a_seeded_output_does_not_depend_on_the_batch(moe):
    [alone] = tokens(moe, temperature=2, seed=-7)
    assert tokens(moe, PROMPTS, temperature=2, seed=-7)[1] == alone
    assert len(set(alone)) == MAX_TOKENS, "each position has noise of its own"
    others = [*tokens(moe, temperature=2, seed=7), *tokens(moe, temperature=2, n=2)]
    assert len({tuple(response) for response in [alone, *others]}) == 4


@slow
def test_logit_bias_bad_words_and_min_tokens_are_applied(moe):
    assert tokens(moe, logit_bias={"500": 100}, max_tokens=3) == [[500] * 3]
    [held] = tokens(moe, logit_bias={"500": 100}, stop_token_ids=[500], min_tokens=5)
    assert held == [*moe.short["greedy"][:5], 500]
    [the] = complete(moe, " the", max_tokens=1).choices[0].prompt_token_ids
    assert tokens(moe, logit_bias={str(the): 100}, bad_words=["the"]) == [moe.short["greedy"]]


@slow
def test_a_finished_grammar_overrides_min_tokens(moe):
    [choice] = complete(moe, structured_outputs={"choice": ["red", "green"]}, min_tokens=10, temperature=1).choices
    assert (choice.text in ("red", "green"), choice.finish_reason) == (True, "stop")


@slow
def test_a_named_tool_is_called_with_arguments_that_fit_its_schema(moe):
    schema = {"type": "object", "properties": {"city": {"enum": ["Oslo"]}}, "required": ["city"]}
    tool = {"name": "weather", "parameters": schema | {"additionalProperties": False}, "strict": True}
    response = moe.client.chat.completions.create(
        model="mine",
        messages=[{"role": "user", "content": "Is it cold?"}],
        tools=[{"type": "function", "function": tool}],
        tool_choice={"type": "function", "function": {"name": "weather"}},
        temperature=0,
    )
    [call] = response.choices[0].message.tool_calls
    assert (call.function.name, json.loads(call.function.arguments)) == ("weather", {"city": "Oslo"})


@slow
@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("logit_bias", dict.fromkeys(range(1025), 1)),
        ("allowed_token_ids", list(range(1025))),
        ("stop_token_ids", list(range(100, 228))),
    ],
    ids=["logit_bias", "allowed_token_ids", "stop_token_ids"],
)
def test_a_long_list_for_the_sampler_causes_no_crash(moe, field, value):
    # The model's EOS token counts as a stop token. The older pin's sampler has no such limits.
    count = len(value) + (field == "stop_token_ids")
    rejected = pytest.raises(openai.BadRequestError, match=f"{field} has {count} tokens")
    with rejected if moe.vllm == current_pin().vllm_for("text") else contextlib.nullcontext():
        complete(moe, min_tokens=1, **{field: value})
    assert tokens(moe) == [moe.short["greedy"]]
