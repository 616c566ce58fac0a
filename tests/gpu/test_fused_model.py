"""Small models on the fused layers, under CUDA graphs and in long prompts, against vLLM's compiled layers.

One engine has both: a short prefill runs in piecewise CUDA graphs, which use vLLM's own layers.
"""

import json
import random
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from serving.catalog.pin import current_pin
from serving.environments.builder import engine_python
from serving.plugins.hopper.precision import FP8_PREFILL_ENV
from testkit.engines.random_engine import started
from testkit.engines.random_stack import FUSED_DRAFT, FUSED_LAYERS, needs_hopper
from tests.gpu.small_decoders import gemma, gemma_draft, glm, llama, qwen

pytestmark = needs_hopper

FLAGS = ("--skip-tokenizer-init", "--no-enable-prefix-caching", "--max-model-len", "4096", "--max-num-seqs", "16")
FLAGS += (
    "--max-cudagraph-capture-size",
    "256",
    "--worker-extension-cls",
    "tests.gpu.in_engine.varied_worker.Extension",
)
FP8_CACHE = ("--kv-cache-dtype", "fp8")
# All experts are selected, or there is only one, so that rounding cannot change the routing.
GLM = glm(num_experts_per_tok=4, index_topk=2048, num_nextn_predict_layers=1)
# The config, more flags, and the limit of the mean difference. vLLM rounds the queries of an FP8 cache to 8 bits.
MODELS = {
    "qwen": (qwen(), (), 0.02),
    "gemma": (gemma(), FP8_CACHE, 0.05),
    "llama": (llama(num_local_experts=1), (), 0.02),
    "gemma with a draft": (gemma(), FP8_CACHE, 0.05),
    "glm with a draft": (GLM, FP8_CACHE, 0.05),
}
# Most of a random draft model's tokens are accepted, so that every row of a verification step is scored.
DRAFT = {"method": "mtp", "num_speculative_tokens": 4}
DRAFT |= {"rejection_sample_method": "synthetic", "synthetic_acceptance_length": 4}
TEXT_PINS = [vllm for variant, vllm in current_pin().engines() if variant == "text"]
CASES = [
    (model, vllm) for model in MODELS for vllm in TEXT_PINS if "draft" not in model or vllm != current_pin().omni_vllm
]
# Decoding crosses the end of Llama's first chunk, and the number of tokens that GLM selects.
LENGTHS, NEW_TOKENS = (1, 2, 15, 16, 30, 33, 70, 120, 150, 200, 2030, 2500), 40


def draft_flags(model, folder):
    if not model.startswith("gemma"):
        return "--speculative-config", json.dumps(DRAFT | {"moe_backend": "triton"})
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(gemma_draft()))
    return "--speculative-config", json.dumps(DRAFT | {"model": str(folder), "draft_lm_head_quantization": "fp8"})


def complete(engine, prompt, tokens):
    """Returns all tokens, and the log-probability of each after the first."""
    settings = {"ignore_eos": True, "return_token_ids": True, "logprobs": 0, "prompt_logprobs": 0, "seed": 0}
    settings["return_tokens_as_token_ids"] = True
    (choice,) = json.loads(engine.post("/v1/completions", prompt=prompt, max_tokens=tokens, **settings))["choices"]
    scored = zip(prompt[1:], choice["prompt_logprobs"][1:], strict=True)
    given = [entries[str(token)]["logprob"] for token, entries in scored]
    return prompt + choice["token_ids"], given + choice["logprobs"]["token_logprobs"]


def assert_close(title, ours, theirs, limit):
    gaps = [abs(a - b) for a, b in zip(ours, theirs, strict=True)]
    print(f"{title}: mean {statistics.fmean(gaps):.4f}, worst {max(gaps):.3f}, spread {statistics.stdev(theirs):.2f}")
    assert statistics.stdev(theirs) > 0.5
    assert statistics.fmean(gaps) < limit
    assert max(gaps) < 10 * limit


@pytest.mark.parametrize(("model", "vllm"), CASES)
def test_decoded_tokens_and_long_prompts_score_as_short_prompts_do(model, vllm, tmp_path, monkeypatch):
    config, flags, limit = MODELS[model]
    if (model, vllm) == ("gemma", current_pin().omni_vllm):
        flags += ("--attention-backend", "TRITON_ATTN")
    flags += draft_flags(model, tmp_path / "draft") if "draft" in model else ()
    (tmp_path / "config.json").write_text(json.dumps(config))
    monkeypatch.setenv(FP8_PREFILL_ENV, "0")
    prompts = [random.Random(length).choices(range(1024), k=length) for length in LENGTHS]
    python, log = engine_python(vllm=vllm), tmp_path / "engine.log"
    with started(python, tmp_path, 0.5, FLAGS + flags, log) as engine, ThreadPoolExecutor(len(prompts)) as pool:
        engine.wait(time.monotonic() + 900)
        runs = {"together": list(pool.map(lambda prompt: complete(engine, prompt, NEW_TOKENS), prompts))}
        runs["alone"] = [complete(engine, prompt, NEW_TOKENS) for prompt in prompts]
        for title, results in runs.items():
            decoded = [value for _, values in results for value in values[-NEW_TOKENS:]]
            scored = [value for tokens, _ in results for value in complete(engine, tokens, 1)[1][-NEW_TOKENS - 1 : -1]]
            assert_close(f"{model}, decoded {title}", decoded, scored, limit)
        tokens, values = runs["alone"][-1]
        assert_close(f"{model}, a long prompt", values[:249], complete(engine, tokens[:250], 1)[1][:249], limit)
    assert FUSED_LAYERS in (text := log.read_text())
    assert (FUSED_DRAFT in text) == (model == "gemma with a draft")
    assert "Capturing CUDA graphs (FULL)" in text
