"""What `patchbay eval` does: runs every part against a server, and gives the verdict."""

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
    structured_output,
    teacher_forcing,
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
        chat_template.check_template, "another chat template or tokenizer than the checkpoint's or the recipe's"
    ),
    "texts": EvalCheck(
        teacher_forcing.check_texts,
        "wrong scales, routing or shards; other weights; or a reference that was made for another card or cache type",
    ),
    "long": EvalCheck(
        teacher_forcing.check_long_text, "if the short texts pass, wrong rotary settings, windows or cache scales"
    ),
    "decoding": EvalCheck(
        decoding.check_decoding, "a fault in a small-batch kernel, a CUDA graph, the KV cache or the sampler"
    ),
    "schemas": EvalCheck(structured_output.check_schemas, "a reasoning parser that never hands over to the grammar"),
    "tools": EvalCheck(structured_output.check_tool_calls, "a --tool-call-parser that is not this model's"),
    "image": EvalCheck(
        multimodal.check_image, "an encoder whose weights were not loaded, or a template that drops the image"
    ),
    "sound": EvalCheck(
        multimodal.check_audio, "an encoder whose weights were not loaded, or a template that drops the sound"
    ),
    "draft": EvalCheck(
        speculative_decoding.check_draft, "a draft whose weights were not loaded, or that is for another model"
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
        made = reference and reference.model_dump(include={"checkpoint", "revision", "gpu", "fp8_cache", "fp8_prefill"})
        return {
            "format": FORMAT,
            "verdict": self.verdict,
            "url": str(server.address),
            "model": server.model,
            "reference": made,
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


def evaluate(target: EvalTarget, report: Callable[[str, CheckResult], None] = lambda *_: None) -> Evaluation:
    if target.reference:
        chat_template.require_same_vocabulary(target.server, target.reference)
    results = {}
    for name, part in CHECKS.items():
        results[name] = _result_of(part, target)
        report(name, results[name])
    return Evaluation(target, results)


def _result_of(part: EvalCheck, target: EvalTarget) -> CheckResult:
    try:
        return part.run(target)
    except HttpStatusError as error:
        return CheckResult("fail" if error.is_a_fault else "unknown", str(error))
    except CouldNotTellError as error:
        return CheckResult("unknown", str(error))
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        return CheckResult("unknown", f"A reply lacks what vLLM's would have: {error!r}")
