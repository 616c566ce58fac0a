"""Compares the log-probabilities of running engines that have the same weights."""

import json
from typing import NamedTuple

from benchmarks.hopper.workloads import ROUND_SECONDS, Workload
from serving.engine.http import http_request
from serving.engine.ports import LOOPBACK

# The longest exceeds every CUDA graph, so it runs on fused layers alone. The others prefill on the compiled model.
PROMPT_LENGTHS = (2, 33, 200, 700, 1500)
DECODED_TOKENS = 64


class Scores(NamedTuple):
    prefill: list[float]
    decode: list[float]
    tokens: list[int]


def score(port, prompt):
    """Score a prompt and its greedy continuation. Asking for prompt log-probabilities bypasses the prefix cache."""
    settings = {"max_tokens": DECODED_TOKENS, "temperature": 0, "logprobs": 0, "prompt_logprobs": 0}
    settings |= dict.fromkeys(("ignore_eos", "return_token_ids", "return_tokens_as_token_ids"), True)
    body = json.dumps(settings | {"prompt": prompt}).encode()
    status, response = http_request(LOOPBACK, port, "/v1/completions", timeout=ROUND_SECONDS, json=body)
    if status != 200:
        raise ValueError(f"HTTP {status}: {response[:300]}")
    [choice] = json.loads(response)["choices"]
    scored = zip(prompt[1:], choice["prompt_logprobs"][1:], strict=True)
    prefill = [entries[str(token)]["logprob"] for token, entries in scored]
    return Scores(prefill, choice["logprobs"]["token_logprobs"], choice["token_ids"])


def difference(one, other):
    """Return the largest differences. Decode is compared only until the two choose different tokens."""
    pairs = enumerate(zip(one.tokens, other.tokens, strict=True))
    same = next((index for index, (a, b) in pairs if a != b), len(one.tokens))
    return {
        "prefill": max(abs(a - b) for a, b in zip(one.prefill, other.prefill, strict=True)),
        "decode": max((abs(a - b) for a, b in zip(one.decode[:same], other.decode, strict=False)), default=None),
        "same tokens": same,
    }


def logprob_differences(ports):
    """Return each engine's difference from the first, by prompt length. Requests run alone, as batching adds noise.

    The first engine is also compared with itself. Each engine autotunes its own compiled kernels, so a second engine
    with the first one's command is the control for that.
    """
    found = {name: {} for name in ports}
    for length in PROMPT_LENGTHS:
        [prompt] = Workload(1, length, DECODED_TOKENS).prompts("logprobs")
        baseline = score(next(iter(ports.values())), prompt)
        for name, port in ports.items():
            found[name][length] = difference(baseline, score(port, prompt))
    return found
