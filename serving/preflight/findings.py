"""Puts a check's findings together: each cause once, and first, with the remedy that passed."""

from collections.abc import Iterator, Mapping, Sequence

from serving.messages.dry_load import DryLoadResult, Severity
from serving.preflight.cause import NEW_EXPORT, Cause
from serving.preflight.checkpoints.reader import Checkpoint
from serving.preflight.deployment import Deployment
from serving.preflight.diagnosis.advice import advise, advise_on_cause, likeness
from serving.preflight.diagnosis.expert_consistency import uneven_experts
from serving.preflight.diagnosis.root_causes import unheld_message
from serving.preflight.remedies.candidates import first_fault
from serving.preflight.remedies.patch_attribution import WHOLE_SERIES
from serving.preflight.remedies.search import Search
from serving.preflight.report import Finding


def tell_of_missing_tokenizer(
    deployment: Deployment, checkpoints: Mapping[str, Checkpoint], outcome: DryLoadResult
) -> None:
    """Says so plainly, in place of what the libraries make of it."""
    source = checkpoints[deployment.plan.option("tokenizer") or deployment.plan.checkpoint]
    if source.is_sketch and not deployment.switched_on("skip-tokenizer-init"):
        outcome.notes.append(f"{source.name} has no tokenizer, so serving it needs --tokenizer.")
    for problem in outcome.problems:
        if problem.kind == "tokenizer" and not source.has_tokenizer:
            problem.message, problem.raised_at = f"{source.name} has no tokenizer.", None


def findings_of(
    outcome: DryLoadResult, causes: Sequence[Cause], checkpoint: Checkpoint, search: Search, cures: Mapping[str, str]
) -> list[Finding]:
    # This rule names the missing tensors, which says more than the parameters that they leave unfilled.
    uneven = list(uneven_experts(checkpoint.tensors))
    unheld = set(checkpoint.unheld)
    told = dict(_told(outcome, causes, checkpoint, bool(uneven)))
    findings = list(told.values())
    for problem in outcome.problems:
        if (finding := told.get(id(problem))) is None:
            continue
        if finding.severity == "fault" and not uneven:
            _say_what_was_tried(finding, search, is_first=problem is first_fault(outcome))
        if cure := cures.get(likeness(problem.message)):
            _name_cure(finding, cure)
    if unheld and not any(finding.kind == "index" for finding in findings):
        needed = any(finding.tensor in unheld for finding in uneven)
        remedy = f"{NEW_EXPORT} write them to the shards." if needed else "Check that no file is from another revision."
        severity: Severity = "fault" if needed else "warning"
        findings.insert(0, Finding(kind="index", severity=severity, message=unheld_message(checkpoint), remedy=remedy))
    index = [finding for finding in findings if finding.kind == "index"]
    return [*index, *(f for f in uneven if f.tensor not in unheld), *(f for f in findings if f.kind != "index")]


def _told(
    outcome: DryLoadResult, causes: Sequence[Cause], checkpoint: Checkpoint, experts_named: bool
) -> Iterator[tuple[int, Finding]]:
    """Each finding, with the id of the problem that it stands for."""
    by_symptom = {id(symptom): cause for cause in causes for symptom in cause.symptoms}
    for problem in outcome.problems:
        if cause := by_symptom.get(id(problem)):
            if problem is cause.symptoms[0]:
                yield id(problem), advise_on_cause(cause)
        elif not (experts_named and problem.kind == "not-loaded" and "it lacks expert" in problem.message):
            yield id(problem), advise(problem, checkpoint)


def _say_what_was_tried(finding: Finding, search: Search, *, is_first: bool) -> None:
    if search.found and is_first:
        finding.command, finding.changes = search.command, search.changes
    if search.found and finding.kind == "processor":
        finding.remedy += " The command below serves text alone."
    elif search.found and finding.kind != "flag":
        spelt_out = "\n".join([_introduction(search), *map(str, search.changes)])
        finding.remedy = spelt_out if is_first else "The remedy of the first finding cures this too."
    elif search.out_of_time:
        finding.remedy = f"No remedy passed in the {search.seconds:g} s allowed. --remedy-seconds allows more."
    elif search.tried and is_first and not search.found:
        finding.remedy = f"{finding.remedy} These were tried, and do not pass: {' | '.join(search.tried)}"


def _introduction(search: Search) -> str:
    if any(edit.rename for edit in search.changes):
        return f"{NEW_EXPORT} the weights can stay as they are, under other names."
    names = " and ".join(dict.fromkeys(edit.checkpoint for edit in search.changes))
    settings = [f"the settings in {names}, or in a copy of it"] * bool(names)
    command = [f"the command: {search.new_flags}"] * bool(search.command)
    return f"Change {', and '.join(settings + command)}."


def _name_cure(finding: Finding, cure: str) -> None:
    finding.patch = None if cure == WHOLE_SERIES else cure
    by = f"the patch {cure} cures" if finding.patch else "the patches together cure"
    finding.remedy = f"Use Patchbay's engine: {by} this. With stock vLLM: {finding.remedy}"
