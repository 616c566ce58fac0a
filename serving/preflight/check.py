"""Runs a check: reads the checkpoint's headers, does the dry load and searches for remedies."""

import tempfile
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path

from serving.environments.builder import engine_python, external_python, external_vllm
from serving.errors import DoesNotFitError, EngineError, PatchError, UsageError
from serving.messages.dry_load import REMEDY_SECONDS, DryLoadJob, DryLoadResult
from serving.patching.diffs import ConflictError
from serving.preflight.checkpoints.reader import Checkpoint, open_auxiliary, open_checkpoint
from serving.preflight.deployment import Deployment
from serving.preflight.diagnosis.advice import merge_repeats
from serving.preflight.findings import collect_findings, explain_missing_tokenizer
from serving.preflight.remedies.overlays import PatchOverlays
from serving.preflight.remedies.patch_attribution import find_fixing_patches
from serving.preflight.remedies.search import RemedySearch
from serving.preflight.report import Finding, FindingError, Report
from serving.preflight.session import Engine, Session

OpenSession = Callable[[Engine, Deployment, Sequence[str]], AbstractContextManager[Session]]


def open_session(engine: Engine, deployment: Deployment, without: Sequence[str]) -> Session:
    return Session(engine, deployment.gpu, {**deployment.overrides.environment, **deployment.plan.env}, without)


class Check:
    """One check of one deployment.

    `without` lists libraries that the target host lacks. `progress` is called before each slow step. The remedy search
    takes at most `remedy_seconds`. With `stock`, the search for a fixing patch gets the same time again.
    """

    def __init__(
        self,
        deployment: Deployment,
        *,
        stock: bool = False,
        without: Sequence[str] = (),
        progress: Callable[[str], None] = lambda _: None,
        sessions: OpenSession = open_session,
        remedy_seconds: float = REMEDY_SECONDS,
    ) -> None:
        self._deployment, self._stock, self._without = deployment, stock, without
        self._progress, self._sessions, self._remedy_seconds = progress, sessions, remedy_seconds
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
        report.findings = merge_repeats(report.findings)
        return report

    def _check(self, scratch: Path) -> None:
        deployment, report = self._deployment, self._report
        checkpoints = dict(self._open_checkpoints(scratch / "hub"))
        for checkpoint in checkpoints.values():
            report.findings += checkpoint.findings
        if report.findings:
            return
        checkpoint = checkpoints[deployment.plan.checkpoint]
        remedy_search, engine = RemedySearch(deployment, checkpoints, scratch), self._engine(scratch)
        job = remedy_search.job(deployment)
        self._progress("Loading the model on a simulated GPU, without its weights.")
        with self._sessions(engine, deployment, self._without) as session:
            outcome = session.load(job)
            self.log = session.log()
            explain_missing_tokenizer(deployment, checkpoints, outcome)
            search = remedy_search.find_remedy(
                outcome, session, self._remedy_seconds, self._progress, stock=self._stock
            )
        fixes = self._fixing_patches(engine, job, outcome, scratch) if self._stock else {}
        report.stages = outcome.stages
        checkpoint_notes = (note for opened in checkpoints.values() for note in opened.notes)
        report.notes = list(dict.fromkeys([*outcome.notes, *checkpoint_notes, *report.notes]))
        report.gpu_count = len({device for stage in outcome.stages for device in stage.devices}) or report.gpu_count
        report.findings += collect_findings(
            outcome, remedy_search.causes(deployment, outcome), checkpoint, search, fixes
        )

    def _open_checkpoints(self, scratch: Path) -> Iterator[tuple[str, Checkpoint]]:
        deployment, progress = self._deployment, self._progress
        with_code, with_weights = (
            deployment.is_enabled("trust-remote-code"),
            deployment.plan.option("load-format") != "dummy",
        )
        models = dict(filter(None, [(deployment.plan.checkpoint, deployment.plan.revision), deployment.draft]))
        for name, revision in models.items():
            progress(f"Reading the headers of {name}.")
            yield (
                name,
                open_checkpoint(
                    name, revision, scratch, with_code=with_code, with_weights=with_weights, progress=progress
                ),
            )
        auxiliary: list[tuple[str, str, str | None]] = [("adapter", name, None) for name in deployment.adapters]
        if (tokenizer := deployment.plan.option("tokenizer")) and tokenizer not in models:
            auxiliary.append(("tokenizer", tokenizer, deployment.plan.option("tokenizer-revision")))
        for kind, name, revision in auxiliary:
            progress(f"Reading the {kind} {name}.")
            try:
                yield name, open_auxiliary(name, revision, scratch, with_code=with_code, progress=progress)
            except UsageError as error:
                raise FindingError(kind, f"The {kind} cannot be read: {error}", "Correct its path.") from None

    def _engine(self, scratch: Path) -> Engine:
        variant, vllm = self._deployment.plan.engine, self._deployment.plan.vllm
        if self._stock and (python := external_python()) and external_vllm() == vllm:
            # An image contains only the patched engine, so stock vLLM is an overlay with the patches reverted.
            return Engine(
                python=python, variant=variant, stock=True, overlay=PatchOverlays(python).write(scratch / "stock", [])
            )
        return Engine(python=engine_python(variant, vllm=vllm, stock=self._stock), variant=variant, stock=self._stock)

    def _fixing_patches(self, engine: Engine, job: DryLoadJob, outcome: DryLoadResult, scratch: Path) -> dict[str, str]:
        """Maps each normalized fault message to the patch that fixes it."""
        views, deadline = PatchOverlays(engine.python), time.monotonic() + self._remedy_seconds

        def load_with(names: Collection[str]) -> DryLoadResult | None:
            if (left := deadline - time.monotonic()) <= 0:
                self._report.notes.append("Not every patch was tried in the time that --remedy-seconds allows.")
                return None
            self._progress(f"Trying with the patch {min(names)}." if len(names) == 1 else "Trying with every patch.")
            try:
                overlay = views.write(Path(tempfile.mkdtemp(dir=scratch), "packages"), names)
            except ConflictError:
                return None
            with self._sessions(replace(engine, overlay=overlay), self._deployment, self._without) as session:
                return session.load(replace(job, seconds=left))

        return find_fixing_patches(outcome.problems, views.patches, load_with)
