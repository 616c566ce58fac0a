"""What `patchbay eval` does: runs every part against a server, and gives the verdict."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from serving.errors import CouldNotTellError
from serving.evaluation.limits import smallest_weakening
from serving.evaluation.parts import Result, Subject, decoding, draft, forced, media, structured, template
from serving.evaluation.server import RefusedError

FORMAT = 1
EXIT_CODES = {"pass": 0, "fail": 1, "unknown": 3}


class Part(NamedTuple):
    run: Callable[[Subject], Result]
    usual_cause: str


PARTS = {
    "template": Part(template.template, "another chat template or tokenizer than the checkpoint's or the recipe's"),
    "texts": Part(
        forced.texts,
        "wrong scales, routing or shards; other weights; or a reference that was made for another card or cache type",
    ),
    "long": Part(forced.long_text, "if the short texts pass, wrong rotary settings, windows or cache scales"),
    "decoding": Part(decoding.decoding, "a fault in a small-batch kernel, a CUDA graph, the KV cache or the sampler"),
    "schemas": Part(structured.schemas, "a reasoning parser that never hands over to the grammar"),
    "tools": Part(structured.tool_calls, "a --tool-call-parser that is not this model's"),
    "image": Part(media.image, "an encoder whose weights were not loaded, or a template that drops the image"),
    "sound": Part(media.sound, "an encoder whose weights were not loaded, or a template that drops the sound"),
    "draft": Part(draft.draft, "a draft whose weights were not loaded, or that is for another model"),
}


@dataclass(frozen=True)
class Evaluation:
    subject: Subject
    results: dict[str, Result]

    @property
    def verdict(self) -> str:
        outcomes = {result.outcome for result in self.results.values()}
        return next((outcome for outcome in ("fail", "unknown") if outcome in outcomes), "pass")

    def with_unknown(self, name: str, error: CouldNotTellError) -> "Evaluation":
        return Evaluation(self.subject, self.results | {name: Result("unknown", str(error))})

    def as_json(self) -> dict[str, Any]:
        reference, server = self.subject.reference, self.subject.server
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
                    "usual_cause": PARTS[name].usual_cause if result.outcome == "fail" else None,
                }
                for name, result in self.results.items()
            ],
        }


def unevaluated(error: CouldNotTellError) -> dict[str, Any]:
    return {"format": FORMAT, "verdict": "unknown", "error": str(error), "parts": []}


def evaluate(subject: Subject, report: Callable[[str, Result], None] = lambda *_: None) -> Evaluation:
    if subject.reference:
        template.require_same_vocabulary(subject.server, subject.reference)
    results = {}
    for name, part in PARTS.items():
        results[name] = _result_of(part, subject)
        report(name, results[name])
    return Evaluation(subject, results)


def _result_of(part: Part, subject: Subject) -> Result:
    try:
        return part.run(subject)
    except RefusedError as error:
        return Result("fail" if error.is_a_fault else "unknown", str(error))
    except CouldNotTellError as error:
        return Result("unknown", str(error))
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        return Result("unknown", f"A reply lacks what vLLM's would have: {error!r}")
