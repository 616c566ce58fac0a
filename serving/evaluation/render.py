"""Renders an evaluation as lines of text."""

from collections.abc import Sequence

from serving.evaluation.checks import CheckResult
from serving.evaluation.limits import describe_sensitivity
from serving.evaluation.runner import CHECKS, Evaluation
from serving.evaluation.tasks import Score
from serving.messages.reference import FP8_SWITCH

OUTCOME_LABELS = {"pass": "pass", "fail": "FAIL", "unknown": "could not tell", "absent": "not offered"}


def result_lines(name: str, result: CheckResult) -> list[str]:
    lines = [f"{name:9} {OUTCOME_LABELS[result.outcome]:15} {result.summary}"]
    lines += [f"{'':10}{'' if measure.passed else 'over':16}{measure}" for measure in result.measures]
    if result.outcome == "fail":
        lines.append(f"{'':26}The usual cause: {CHECKS[name].usual_cause}.")
    return lines


def score_lines(scores: Sequence[Score]) -> list[str]:
    lines = [str(score) for score in scores]
    if any(score.cut_answers for score in scores):
        lines.append("Truncated answers can lower a score. Raise --max-tokens, or the server's --max-model-len.")
    return lines


def verdict_lines(evaluation: Evaluation) -> list[str]:
    verdict, reference = evaluation.verdict, evaluation.target.reference
    named = ", ".join(name for name, result in evaluation.results.items() if result.outcome == verdict)
    lines = [f"Verdict: {OUTCOME_LABELS[verdict]}" + ("." if verdict == "pass" else f" ({named}).")]
    if reference:
        lines.append(
            f"The noise floor is for {reference.checkpoint!r} on {reference.target}. {describe_sensitivity(reference)}"
        )
        if reference.fp8_prefill:
            lines.append(f"Unless the server has {FP8_SWITCH}=1, make the reference again to find smaller faults.")
    return lines
