"""Runs dry loads of modified deployments, within a time limit, to find one that passes."""

import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from serving.messages.dry_load import DryLoadJob, DryLoadResult
from serving.preflight.checkpoints.reader import Checkpoint
from serving.preflight.deployment import Deployment
from serving.preflight.diagnosis.root_causes import find_causes, missing_mtp_layer
from serving.preflight.edits import Edit, merge_edits
from serving.preflight.remedies.candidates import find_working, first_fault, propose_candidates
from serving.preflight.remedies.edited_copies import write_copy
from serving.preflight.report import RootCause
from serving.preflight.session import Session


@dataclass
class SearchResult:
    """The result of a search. If `found`, `command` and `changes` passed. `tried` describes each attempt."""

    seconds: float
    found: bool = False
    command: str | None = None
    new_flags: str = ""
    changes: list[Edit] = field(default_factory=list)
    tried: list[str] = field(default_factory=list)
    timed_out: bool = False


class RemedySearch:
    def __init__(self, deployment: Deployment, checkpoints: Mapping[str, Checkpoint], scratch: Path) -> None:
        self._deployment, self._originals, self._scratch = deployment, checkpoints, scratch
        self._copies: dict[str, Checkpoint] = {}

    def job(self, deployment: Deployment) -> DryLoadJob:
        checkpoints = {name: self._checkpoint(deployment, name) for name in self._originals}
        job = deployment.job({name: checkpoint.folder for name, checkpoint in checkpoints.items()})
        return replace(
            job,
            header_only=checkpoints[deployment.plan.option("tokenizer") or deployment.plan.checkpoint].is_header_only,
        )

    def causes(self, deployment: Deployment, outcome: DryLoadResult) -> list[RootCause]:
        """Returns the root causes of the faults. A separate draft model is diagnosed against its own checkpoint."""
        if not deployment.draft:
            checkpoint = self._checkpoint(deployment, deployment.plan.checkpoint)
            if missing := missing_mtp_layer(outcome.problems, checkpoint):
                return [*find_causes([each for each in outcome.problems if not each.in_draft], checkpoint), missing]
            return list(find_causes(outcome.problems, checkpoint))
        return [
            cause
            for name, in_draft in ((deployment.plan.checkpoint, False), (deployment.draft[0], True))
            for cause in find_causes(
                [problem for problem in outcome.problems if problem.in_draft == in_draft],
                self._checkpoint(deployment, name),
            )
        ]

    def find_remedy(
        self, outcome: DryLoadResult, session: Session, seconds: float, progress: Callable[[str], None], *, stock: bool
    ) -> SearchResult:
        search, deadline = SearchResult(seconds), time.monotonic() + seconds

        def load(other: Deployment) -> DryLoadResult:
            if (remaining := deadline - time.monotonic()) <= 0:
                raise TimeoutError
            change = other.changes_from(self._deployment)
            progress(f"Trying a remedy, with {remaining:.0f} s of {seconds:g} s left: {change}")
            result = session.load(replace(self.job(other), seconds=remaining))
            if time.monotonic() > deadline and not result.stages:
                raise TimeoutError
            search.tried.append(change)
            return result

        try:
            working = find_working(self._deployment, outcome, load, self._proposals)
        except TimeoutError:
            working, search.timed_out = None, True
        if working:
            search.found, search.changes = True, list(working.edits)
            search.new_flags = replace(working, edits=()).changes_from(self._deployment)
            search.command = working.command(stock=stock) if working.plan.flags != self._deployment.plan.flags else None
        return search

    def _proposals(self, deployment: Deployment, outcome: DryLoadResult) -> Iterator[Deployment]:
        fault = first_fault(outcome)
        causes = (cause for cause in self.causes(deployment, outcome) if cause.symptoms[0] is fault)
        if cause := next(causes, None):
            yield from (replace(deployment, edits=merge_edits([*deployment.edits, edit])) for edit in cause.edits)
        else:
            yield from propose_candidates(deployment, outcome)

    def _checkpoint(self, deployment: Deployment, name: str) -> Checkpoint:
        if not (edits := [edit for edit in deployment.edits if edit.checkpoint == name]):
            return self._originals[name]
        if (key := repr(edits)) not in self._copies:
            # Keep the folder's name, because vLLM recognizes some draft models by it.
            folder = Path(tempfile.mkdtemp(dir=self._scratch), self._originals[name].folder.name)
            self._copies[key] = write_copy(self._originals[name], edits, folder)
        return self._copies[key]
