"""The check itself: read the headers, do the dry load, and look for remedies."""

import tempfile
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path

from serving.environments.building import chosen_python, chosen_vllm, engine_python
from serving.errors import DoesNotFitError, EngineError, PatchError
from serving.messages.dry_load import Job, Outcome
from serving.patching.diffs import ConflictError
from serving.preflight.advice import advise, grouped, likeness
from serving.preflight.alternatives import find_working, first_fault
from serving.preflight.checkpoint import Checkpoint, open_checkpoint
from serving.preflight.cures import WHOLE_SERIES, find_cures
from serving.preflight.deployment import Deployment
from serving.preflight.experts import uneven_experts
from serving.preflight.overlays import PatchedViews
from serving.preflight.report import Finding, FindingError, Report
from serving.preflight.session import Engine, Session

OpenSession = Callable[[Engine, Deployment, Sequence[str]], AbstractContextManager[Session]]


def open_session(engine: Engine, deployment: Deployment, without: Sequence[str]) -> Session:
    return Session(engine, deployment.gpu, {**deployment.overrides.environment, **deployment.plan.env}, without)


class Check:
    """`without` names the libraries that the target lacks. `progress` is told of each step that takes a while."""

    def __init__(
        self,
        deployment: Deployment,
        *,
        stock: bool = False,
        without: Sequence[str] = (),
        progress: Callable[[str], None] = lambda _: None,
        sessions: OpenSession = open_session,
    ) -> None:
        self._deployment, self._stock, self._without = deployment, stock, without
        self._progress, self._sessions = progress, sessions
        checkpoint = deployment.overrides.checkpoint or deployment.recipe.checkpoint
        self._report = Report(checkpoint=checkpoint, gpu=deployment.gpu_spelling, stock=stock)
        self.log = ""

    def run(self) -> Report:
        report = self._report
        try:
            report.gpu_count, report.vllm = self._deployment.plan.gpu_count, self._deployment.plan.vllm
            with tempfile.TemporaryDirectory(prefix="patchbay-") as scratch:
                self._check(Path(scratch))
        except FindingError as error:
            report.findings.append(error.finding)
        except DoesNotFitError as error:
            report.findings.append(Finding(kind="layout", message=str(error), remedy="Choose another layout or GPU."))
        except (EngineError, PatchError) as error:
            remedy = "The check needs a working engine. `patchbay engine install` builds one."
            report.findings.append(Finding(kind="engine", severity="unknown", message=str(error), remedy=remedy))
        report.findings = grouped(report.findings)
        return report

    def _check(self, scratch: Path) -> None:
        deployment, report = self._deployment, self._report
        checkpoints = dict(self._open_checkpoints(scratch / "hub"))
        for checkpoint in checkpoints.values():
            report.findings += checkpoint.findings
        if report.findings:
            return
        checkpoint = checkpoints[deployment.plan.checkpoint]
        folders = {name: opened.folder for name, opened in checkpoints.items()}
        engine = self._engine(scratch)
        self._progress("Loading the model on a stand-in GPU, without its weights.")
        with self._sessions(engine, deployment, self._without) as session:
            outcome = session.load(deployment.job(folders))
            self.log = session.log()

            def load(other: Deployment) -> Outcome:
                self._progress(f"Trying: {other.command(stock=self._stock)}")
                return session.load(other.job(folders))

            working = find_working(deployment, outcome, load)
        cures = self._cures(engine, deployment.job(folders), outcome, scratch) if self._stock else {}
        self._record(outcome, checkpoint, working, cures)

    def _open_checkpoints(self, scratch: Path) -> Iterator[tuple[str, Checkpoint]]:
        deployment = self._deployment
        with_code, with_weights = (
            deployment.switched_on("trust-remote-code"),
            deployment.value("load-format") != "dummy",
        )
        for name, revision in filter(None, [(deployment.plan.checkpoint, deployment.plan.revision), deployment.draft]):
            self._progress(f"Reading the headers of {name}.")
            yield name, open_checkpoint(name, revision, scratch, with_code=with_code, with_weights=with_weights)

    def _engine(self, scratch: Path) -> Engine:
        variant, vllm = self._deployment.plan.engine, self._deployment.plan.vllm
        if self._stock and (python := chosen_python()) and chosen_vllm() == vllm:
            # An image has only its patched engine, so the stock one is a view of it with the patches undone.
            return Engine(
                python=python, variant=variant, stock=True, overlay=PatchedViews(python).write(scratch / "stock", [])
            )
        return Engine(python=engine_python(variant, vllm=vllm, stock=self._stock), variant=variant, stock=self._stock)

    def _cures(self, engine: Engine, job: Job, outcome: Outcome, scratch: Path) -> dict[str, str]:
        views = PatchedViews(engine.python)

        def load_with(names: Collection[str]) -> Outcome | None:
            self._progress(f"Trying with the patch {min(names)}." if len(names) == 1 else "Trying with every patch.")
            try:
                overlay = views.write(Path(tempfile.mkdtemp(dir=scratch), "packages"), names)
            except ConflictError:
                return None
            with self._sessions(replace(engine, overlay=overlay), self._deployment, self._without) as session:
                return session.load(job)

        return find_cures(outcome.problems, views.patches, load_with)

    def _record(
        self, outcome: Outcome, checkpoint: Checkpoint, working: Deployment | None, cures: dict[str, str]
    ) -> None:
        report = self._report
        report.stages, report.notes = outcome.stages, outcome.notes + checkpoint.notes
        report.gpu_count = len({device for stage in outcome.stages for device in stage.devices}) or report.gpu_count
        report.findings += uneven_experts(checkpoint.tensors)
        # That rule names the missing tensors, which says more than the parameters that they leave unfilled.
        named = bool(report.findings)
        for problem in outcome.problems:
            if named and problem.kind == "not-loaded" and "it lacks expert" in problem.message:
                continue
            finding = advise(problem, checkpoint)
            if cure := cures.get(likeness(problem.message)):
                _name_cure(finding, cure)
            if working and problem is first_fault(outcome):
                finding.command = working.command(stock=self._stock)
            report.findings.append(finding)


def _name_cure(finding: Finding, cure: str) -> None:
    finding.patch = None if cure == WHOLE_SERIES else cure
    by = f"the patch {cure} cures" if finding.patch else "the patches together cure"
    finding.remedy = f"Use Patchbay's engine: {by} this. With stock vLLM: {finding.remedy}"
