"""`patchbay eval`: runs every check against a server, and combines the results into a verdict."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from serving.errors import CouldNotTellError
from serving.evaluation.checks import (
    CheckResult,
    EvalTarget,
    chat_template,
    decoding,
    multimodal,
    speculative_decoding,
    speech,
    structured_output,
    teacher_forcing,
    tool_calls,
)
from serving.evaluation.limits import smallest_weakening
from serving.evaluation.server import HttpStatusError

FORMAT = 1
EXIT_CODES = {"pass": 0, "fail": 1, "unknown": 3}


class EvalCheck(NamedTuple):
    run: Callable[[EvalTarget], CheckResult]
    usual_cause: str


CHECKS = {
    "template": EvalCheck(
        chat_template.check_template, "a chat template or tokenizer that differs from the checkpoint's or recipe's"
    ),
    "texts": EvalCheck(
        teacher_forcing.check_texts,
        "wrong scales, routing or shards; different weights; or a reference for another GPU or KV cache dtype",
    ),
    "long": EvalCheck(
        teacher_forcing.check_long_text,
        "if the short texts pass, wrong RoPE settings, attention windows or KV cache scales",
    ),
    "decoding": EvalCheck(
        decoding.check_decoding, "a bug in a small-batch kernel, a CUDA graph, the KV cache or the sampler"
    ),
    "schemas": EvalCheck(structured_output.check_schemas, "a reasoning parser that never enables the grammar"),
    "tools": EvalCheck(tool_calls.check_tool_calls, "a --tool-call-parser for another model"),
    "arguments": EvalCheck(
        tool_calls.check_arguments, "a tool parser that guesses types, ends a value at a tag, or has no grammar"
    ),
    "streaming": EvalCheck(tool_calls.check_streaming, "a tool parser that drops or holds back text around a tag"),
    "image": EvalCheck(
        multimodal.check_image, "an encoder whose weights were not loaded, or a template that drops the image"
    ),
    "sound": EvalCheck(
        multimodal.check_audio, "an encoder whose weights were not loaded, or a template that drops the audio"
    ),
    "speech": EvalCheck(
        speech.check_speech, "wrong weights or kernels in the first stage that fails, or text lost before the talker"
    ),
    "draft": EvalCheck(
        speculative_decoding.check_draft, "a draft model whose weights were not loaded, or that is for another model"
    ),
}


@dataclass(frozen=True)
class Evaluation:
    target: EvalTarget
    results: dict[str, CheckResult]

    @property
    def verdict(self) -> str:
        outcomes = {result.outcome for result in self.results.values()}
        return next((outcome for outcome in ("fail", "unknown") if outcome in outcomes), "pass")

    def with_unknown(self, name: str, error: CouldNotTellError) -> "Evaluation":
        return Evaluation(self.target, self.results | {name: CheckResult("unknown", str(error))})

    def as_json(self) -> dict[str, Any]:
        reference, server = self.target.reference, self.target.server
        reference_json = reference and reference.model_dump(
            include={"checkpoint", "revision", "gpu", "fp8_cache", "fp8_prefill"}
        )
        return {
            "format": FORMAT,
            "verdict": self.verdict,
            "url": str(server.address),
            "model": server.model,
            "reference": reference_json,
            "smallest_weakening": reference and round(smallest_weakening(reference), 3),
            "parts": [
                {
                    "name": name,
                    "outcome": result.outcome,
                    "summary": result.summary,
                    "measures": [dataclasses.asdict(measure) for measure in result.measures],
                    "usual_cause": CHECKS[name].usual_cause if result.outcome == "fail" else None,
                }
                for name, result in self.results.items()
            ],
        }


def error_json(error: CouldNotTellError) -> dict[str, Any]:
    return {"format": FORMAT, "verdict": "unknown", "error": str(error), "parts": []}


def evaluate(target: EvalTarget, on_result: Callable[[str, CheckResult], None] = lambda *_: None) -> Evaluation:
    if target.reference:
        chat_template.require_same_vocabulary(target.server, target.reference)
    results = {}
    for name, check in CHECKS.items():
        results[name] = _run_check(check, target)
        on_result(name, results[name])
    return Evaluation(target, results)


def _run_check(check: EvalCheck, target: EvalTarget) -> CheckResult:
    try:
        return check.run(target)
    except HttpStatusError as error:
        return CheckResult("fail" if error.is_engine_failure else "unknown", str(error))
    except CouldNotTellError as error:
        return CheckResult("unknown", str(error))
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        return CheckResult("unknown", f"A response is not in vLLM's format: {error!r}")
