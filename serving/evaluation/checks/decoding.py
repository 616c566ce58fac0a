"""Compares decode log-probabilities with the server's own prefill, which uses other kernels, graphs and cache paths."""

import statistics
from dataclasses import replace
from typing import Any, NamedTuple

from serving.evaluation.checks import CheckResult, EvalTarget, Measure, result_from_measures
from serving.evaluation.corpus import load_corpus
from serving.evaluation.limits import MAX_4_BIT_DECODE_ERROR, MAX_16_BIT_DECODE_ERROR, small_sample_limit
from serving.evaluation.responses import CompletionResponse, MalformedResponseError
from serving.evaluation.server import COMPLETIONS, Server


class _Batch(NamedTuple):
    name: str
    streams: int
    tokens: int
    temperature: float


# Sampled tokens are about as likely as a real text's, so the noise floor applies. Greedy ones expose sampler bugs.
_BATCHES = (
    _Batch("1 stream", 1, 64, 1),
    _Batch("8 streams", 8, 20, 1),
    _Batch("8 greedy streams", 8, 10, 0),
    _Batch("64 streams", 64, 6, 1),
)
_PROMPT_TOKENS = 12
# A checkpoint's own sampling defaults would otherwise apply.
_NEUTRAL_SAMPLING = {
    "top_p": 1,
    "top_k": 0,
    "min_p": 0,
    "repetition_penalty": 1,
    "presence_penalty": 0,
    "ignore_eos": True,
}


def check_decoding(target: EvalTarget) -> CheckResult:
    server, reference = target.server, target.reference
    texts = [server.tokenize(text) for text in load_corpus().texts]
    floor = reference.floor if reference else None
    limit = small_sample_limit(floor) if floor else MAX_16_BIT_DECODE_ERROR
    measures = [
        Measure(
            f"mean error at {batch.name}", statistics.fmean(_errors(server, texts, batch)), floor and floor.mean, limit
        )
        for batch in _BATCHES
    ]
    result = result_from_measures("Decoded tokens, rescored by the server's own prefill.", measures)
    if not floor and result.outcome == "fail" and max(measure.value for measure in measures) < MAX_4_BIT_DECODE_ERROR:
        summary = "Decode differs from prefill, but quantized activations could explain it. A reference would tell."
        return replace(result, outcome="unknown", summary=summary)
    return result


def _errors(server: Server, texts: list[list[int]], batch: _Batch) -> list[float]:
    # One request, so that its streams run together. Their lengths differ, as in real traffic.
    prompts = [texts[n % len(texts)][: _PROMPT_TOKENS + n // len(texts)] for n in range(batch.streams)]
    fields: dict[str, Any] = {"max_tokens": batch.tokens, "temperature": batch.temperature, **_NEUTRAL_SAMPLING}
    response = server.post(
        COMPLETIONS, CompletionResponse, prompt=prompts, logprobs=0, return_token_ids=True, seed=0, **fields
    )
    choices = sorted(response["choices"], key=lambda choice: choice["index"])
    if [choice["index"] for choice in choices] != list(range(len(prompts))):
        raise MalformedResponseError(COMPLETIONS, "it does not have one choice for each prompt")
    if not all(
        1 < len(choice["token_ids"]) == len(choice["logprobs"]["token_logprobs"]) <= batch.tokens for choice in choices
    ):
        raise MalformedResponseError(
            COMPLETIONS, f"a choice does not have {batch.tokens} tokens with log-probabilities"
        )
    sequences = [prompt + choice["token_ids"] for prompt, choice in zip(prompts, choices, strict=True)]
    errors = []
    for choice, rescored in zip(choices, server.score(sequences), strict=True):
        # The first token came from a prefill.
        decoded = choice["logprobs"]["token_logprobs"][1:]
        prefilled, best = rescored.logprobs[-len(decoded) :], rescored.best[-len(decoded) :]
        for from_decode, from_prefill, top in zip(decoded, prefilled, best, strict=True):
            errors.append(max(abs(from_decode - from_prefill), 0 if batch.temperature else top - from_prefill))
    return errors
