"""Turns dry load problems into findings with remedies."""

import re
from collections.abc import Iterable

from serving.messages.dry_load import LAYER_PARTITION, Kind, Problem
from serving.preflight.checkpoints.reader import Checkpoint
from serving.preflight.diagnosis.ignore_lists import explain_by_ignore_list
from serving.preflight.diagnosis.removed_options import replacement_for, was_removed
from serving.preflight.report import NEW_EXPORT, Finding, RootCause

_MATCH_CONFIG = f"{NEW_EXPORT} its tensors must have the shapes and types that its config.json describes."
# Default remedies, used when no change to the command or config was found or tried.
_REMEDIES: dict[Kind, str] = {
    "adapter": f"{NEW_EXPORT} train or convert the adapter for this base model, or merge it into the model.",
    "backend": "Use another GPU, or a checkpoint in a format that this GPU has kernels for.",
    "config": "The message names the flag or the checkpoint's setting that vLLM rejects.",
    "context": "Use more GPU memory, or a smaller checkpoint.",
    "dtype": _MATCH_CONFIG,
    "flag": "`vllm serve --help=all` lists the flags and their values.",
    "kernel": "Use another GPU or another release of vLLM.",
    "media": "Raise --max-num-batched-tokens, which needs more GPU memory.",
    "memory": "Use more GPU memory, or a smaller checkpoint.",
    "not-loaded": f"{NEW_EXPORT} it must hold every tensor of the layers that the message names.",
    "not-simulated": "This is a limit of the check and says nothing about the checkpoint. Start it on a GPU to know.",
    "processor": "Copy the original model's processor files, such as preprocessor_config.json, into the checkpoint.",
    "shape": _MATCH_CONFIG,
    "template": "Copy the original model's chat_template.jinja into the checkpoint, or name it with --chat-template.",
    "tokenizer": "Copy the original model's tokenizer files into the checkpoint, or name that model with --tokenizer.",
    "unused-tensor": (
        f"{NEW_EXPORT} leave the tensor out if the answers do not depend on it, "
        "or give it the name that it has in the architecture of config.json."
    ),
    "variable": "Unset it.",
    "width": "Use another GPU, or a checkpoint in another format.",
}


def advise(problem: Problem, checkpoint: Checkpoint) -> Finding:
    """Returns the finding for a problem that has no known root cause."""
    finding = _finding(problem, problem.kind, problem.message, remedy_for(problem))
    explain_by_ignore_list(problem, checkpoint, finding)
    return finding


def advise_on_cause(cause: RootCause) -> Finding:
    first = cause.symptoms[0]
    finding = _finding(first, cause.kind, f"{cause.message}\n{first.message}", cause.remedy)
    finding.pattern, finding.count = cause.pattern, len(cause.symptoms)
    return finding


def _finding(problem: Problem, kind: str, message: str, remedy: str) -> Finding:
    return Finding(
        kind=kind,
        severity=problem.severity,
        message=message,
        remedy=remedy,
        stage=problem.stage,
        tensor=problem.tensor,
        raised_at=problem.raised_at,
    )


def remedy_for(problem: Problem) -> str:
    if re.search(r"trust.remote.code", problem.message):
        return (
            "If you trust the checkpoint's code, add --trust-remote-code. That was not tried, since it runs the code."
        )
    if problem.kind == "config" and problem.subject == LAYER_PARTITION:
        return f"Use the newest vLLM, or set {LAYER_PARTITION} so that each stage starts at a layer with an indexer."
    if problem.kind in ("flag", "variable") and problem.subject:
        if was_removed(problem.subject):
            replacement = replacement_for(problem.subject)
            return f"It was removed. Use {replacement}." if replacement else "It was removed. Leave it out."
        if problem.suggestion:
            return f"Did you mean {problem.suggestion}?"
    if problem.severity == "warning" and problem.kind in ("adapter", "unused-tensor"):
        return "If the answers depend on it, vLLM does not support this variant."
    return _REMEDIES[problem.kind]


def normalize_message(message: str) -> str:
    """Masks layer, expert and shard numbers, so that repeats of one problem compare equal."""
    return re.sub(r"(?<=[.-])\d+", "N", message)


def merge_repeats(findings: Iterable[Finding]) -> list[Finding]:
    """Merges repeated findings and sorts them by severity, faults first."""
    groups: dict[tuple[object, ...], Finding] = {}
    for finding in findings:
        first = groups.setdefault((finding.kind, finding.stage, normalize_message(finding.message)), finding)
        first.count += finding.count * (first is not finding)
    return sorted(groups.values(), key=lambda finding: ("fault", "unknown", "warning").index(finding.severity))
