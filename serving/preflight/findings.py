"""Assembles a check's findings: one for each root cause, with the remedy that passed."""

from collections.abc import Iterator, Mapping, Sequence

from serving.messages.dry_load import DryLoadResult, Severity
from serving.preflight.checkpoints.reader import Checkpoint
from serving.preflight.deployment import Deployment
from serving.preflight.diagnosis.advice import advise, advise_on_cause, normalize_message
from serving.preflight.diagnosis.expert_consistency import inconsistent_experts
from serving.preflight.diagnosis.root_causes import missing_tensors_message
from serving.preflight.remedies.candidates import first_fault
from serving.preflight.remedies.patch_attribution import WHOLE_SERIES
from serving.preflight.remedies.search import SearchResult
from serving.preflight.report import NEW_EXPORT, Finding, RootCause


def explain_missing_tokenizer(
    deployment: Deployment, checkpoints: Mapping[str, Checkpoint], outcome: DryLoadResult
) -> None:
    """Replaces the libraries' obscure errors about a missing tokenizer with a plain message or note."""
    source = checkpoints[deployment.plan.option("tokenizer") or deployment.plan.checkpoint]
    if source.is_header_only and not deployment.is_enabled("skip-tokenizer-init"):
        outcome.notes.append(f"{source.name} has no tokenizer, so serving it needs --tokenizer.")
    for problem in outcome.problems:
        if problem.kind == "tokenizer" and not source.has_tokenizer:
            problem.message, problem.raised_at = f"{source.name} has no tokenizer.", None


def collect_findings(
    outcome: DryLoadResult,
    causes: Sequence[RootCause],
    checkpoint: Checkpoint,
    search: SearchResult,
    fixes: Mapping[str, str],
) -> list[Finding]:
    """Turns the dry load's problems into findings, with index and expert inconsistencies first."""
    # These findings name the missing tensors, which is more useful than naming the unloaded parameters.
    inconsistent = list(inconsistent_experts(checkpoint.tensors))
    missing_tensors = set(checkpoint.missing_tensors)
    by_problem = dict(_findings_by_problem(outcome, causes, checkpoint, bool(inconsistent)))
    findings = list(by_problem.values())
    for problem in outcome.problems:
        if (finding := by_problem.get(id(problem))) is None:
            continue
        if finding.severity == "fault" and not inconsistent:
            _add_search_result(finding, search, is_first=problem is first_fault(outcome))
        if patch := fixes.get(normalize_message(problem.message)):
            _add_fixing_patch(finding, patch)
    if missing_tensors and not any(finding.kind == "index" for finding in findings):
        needed = any(finding.tensor in missing_tensors for finding in inconsistent)
        remedy = f"{NEW_EXPORT} write them to the shards." if needed else "Check that no file is from another revision."
        severity: Severity = "fault" if needed else "warning"
        findings.insert(
            0, Finding(kind="index", severity=severity, message=missing_tensors_message(checkpoint), remedy=remedy)
        )
    index = [finding for finding in findings if finding.kind == "index"]
    return [
        *index,
        *(f for f in inconsistent if f.tensor not in missing_tensors),
        *(f for f in findings if f.kind != "index"),
    ]


def _findings_by_problem(
    outcome: DryLoadResult, causes: Sequence[RootCause], checkpoint: Checkpoint, experts_named: bool
) -> Iterator[tuple[int, Finding]]:
    """Yields each finding with the id of its problem. A root cause is yielded once, for its first symptom."""
    by_symptom = {id(symptom): cause for cause in causes for symptom in cause.symptoms}
    for problem in outcome.problems:
        if cause := by_symptom.get(id(problem)):
            if problem is cause.symptoms[0]:
                yield id(problem), advise_on_cause(cause)
        elif not (experts_named and problem.kind == "not-loaded" and "it lacks expert" in problem.message):
            yield id(problem), advise(problem, checkpoint)


def _add_search_result(finding: Finding, search: SearchResult, *, is_first: bool) -> None:
    if search.found and is_first:
        finding.command, finding.changes = search.command, search.changes
    if search.found and finding.kind == "processor":
        finding.remedy += " The command below serves text alone."
    elif search.found and finding.kind != "flag":
        instructions = "\n".join([_remedy_summary(search), *map(str, search.changes)])
        finding.remedy = instructions if is_first else "The remedy of the first finding fixes this too."
    elif search.timed_out:
        finding.remedy = f"No remedy passed in the {search.seconds:g} s allowed. --remedy-seconds allows more."
    elif search.tried and is_first and not search.found:
        finding.remedy = f"{finding.remedy} These changes were tried and failed: {' | '.join(search.tried)}"


def _remedy_summary(search: SearchResult) -> str:
    if any(edit.rename for edit in search.changes):
        return f"{NEW_EXPORT} the weights can stay as they are, under other names."
    names = " and ".join(dict.fromkeys(edit.checkpoint for edit in search.changes))
    settings = [f"the settings in {names}, or in a copy of it"] * bool(names)
    command = [f"the command: {search.new_flags}"] * bool(search.command)
    return f"Change {', and '.join(settings + command)}."


def _add_fixing_patch(finding: Finding, patch: str) -> None:
    finding.patch = None if patch == WHOLE_SERIES else patch
    by = f"the patch {patch} fixes" if finding.patch else "the patches together fix"
    finding.remedy = f"Use Patchbay's engine: {by} this. With stock vLLM: {finding.remedy}"
