"""Has the server's own prefill rescore what it decoded. The two take different kernels, graphs and cache paths."""

import statistics
from dataclasses import replace
from typing import Any, NamedTuple

from serving.evaluation.checks import CheckResult, EvalTarget, Measure, result_from_measures
from serving.evaluation.corpus import load_corpus
from serving.evaluation.limits import MAX_4_BIT_DECODE_ERROR, MAX_16_BIT_DECODE_ERROR, small_sample_limit
from serving.evaluation.responses import CompletionResponse, MalformedResponseError
from serving.evaluation.server import COMPLETIONS, Server


class _Round(NamedTuple):
    name: str
    streams: int
    tokens: int
    temperature: float


# Drawn tokens are as surprising as a text's, so the floor applies. Greedy ones show a sampler that picks wrongly.
_ROUNDS = (
    _Round("1 stream", 1, 64, 1),
    _Round("8 streams", 8, 20, 1),
    _Round("8 greedy streams", 8, 10, 0),
    _Round("64 streams", 64, 6, 1),
)
_OPENING_TOKENS = 12
# A checkpoint's own sampling defaults would otherwise apply.
_UNFILTERED = {"top_p": 1, "top_k": 0, "min_p": 0, "repetition_penalty": 1, "presence_penalty": 0, "ignore_eos": True}


def check_decoding(target: EvalTarget) -> CheckResult:
    server, reference = target.server, target.reference
    texts = [server.tokenize(text) for text in load_corpus().texts]
    floor = reference.floor if reference else None
    limit = small_sample_limit(floor) if floor else MAX_16_BIT_DECODE_ERROR
    measures = [
        Measure(
            f"mean error at {each.name}", statistics.fmean(_errors(server, texts, each)), floor and floor.mean, limit
        )
        for each in _ROUNDS
    ]
    result = result_from_measures("Decoded tokens, rescored by the server's own prefill.", measures)
    if not floor and result.outcome == "fail" and max(measure.value for measure in measures) < MAX_4_BIT_DECODE_ERROR:
        summary = "Decoding differs from prefill as quantized activations could make it. A reference would tell."
        return replace(result, outcome="unknown", summary=summary)
    return result


def _errors(server: Server, texts: list[list[int]], each: _Round) -> list[float]:
    # One request, so that its streams run together. Their lengths differ, as in real traffic.
    prompts = [texts[n % len(texts)][: _OPENING_TOKENS + n // len(texts)] for n in range(each.streams)]
    fields: dict[str, Any] = {"max_tokens": each.tokens, "temperature": each.temperature, **_UNFILTERED}
    reply = server.post(
        COMPLETIONS, CompletionResponse, prompt=prompts, logprobs=0, return_token_ids=True, seed=0, **fields
    )
    choices = sorted(reply["choices"], key=lambda choice: choice["index"])
    if [choice["index"] for choice in choices] != list(range(len(prompts))):
        raise MalformedResponseError(COMPLETIONS, "it does not have one choice for each prompt")
    if not all(1 < len(one["token_ids"]) == len(one["logprobs"]["token_logprobs"]) <= each.tokens for one in choices):
        raise MalformedResponseError(COMPLETIONS, f"a choice does not have {each.tokens} tokens with log-probabilities")
    whole = [prompt + choice["token_ids"] for prompt, choice in zip(prompts, choices, strict=True)]
    errors = []
    for choice, rescored in zip(choices, server.score(whole), strict=True):
        # The first token came from a prefill.
        decoded = choice["logprobs"]["token_logprobs"][1:]
        again, best = rescored.logprobs[-len(decoded) :], rescored.best[-len(decoded) :]
        for said, right, likeliest in zip(decoded, again, best, strict=True):
            errors.append(max(abs(said - right), 0 if each.temperature else likeliest - right))
    return errors
