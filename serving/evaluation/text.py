"""An evaluation in words."""

from collections.abc import Sequence

from serving.evaluation.evaluating import PARTS, Evaluation
from serving.evaluation.limits import sensitivity
from serving.evaluation.parts import Result
from serving.evaluation.tasks import Score
from serving.messages.reference import FP8_SWITCH

WORDS = {"pass": "pass", "fail": "FAIL", "unknown": "could not tell", "absent": "not offered"}


def part_lines(name: str, result: Result) -> list[str]:
    lines = [f"{name:9} {WORDS[result.outcome]:15} {result.summary}"]
    lines += [f"{'':10}{'' if measure.holds else 'over':16}{measure}" for measure in result.measures]
    if result.outcome == "fail":
        lines.append(f"{'':26}The usual cause: {PARTS[name].usual_cause}.")
    return lines


def score_lines(scores: Sequence[Score]) -> list[str]:
    lines = [str(score) for score in scores]
    if any(score.cut_answers for score in scores):
        lines.append(
            "Answers that are cut short can lower a score. Raise --max-tokens, or the server's --max-model-len."
        )
    return lines


def closing_lines(evaluation: Evaluation) -> list[str]:
    verdict, reference = evaluation.verdict, evaluation.subject.reference
    named = ", ".join(name for name, result in evaluation.results.items() if result.outcome == verdict)
    lines = [f"Verdict: {WORDS[verdict]}" + ("." if verdict == "pass" else f" ({named}).")]
    if reference:
        lines.append(f"The floor is that of {reference.checkpoint!r} on {reference.target}. {sensitivity(reference)}")
        if reference.fp8_prefill:
            lines.append(f"Unless the server has {FP8_SWITCH}=1, make the reference again to find smaller faults.")
    return lines
