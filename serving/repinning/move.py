"""Moves the text engine to another vLLM release. Nothing in the checkout changes until the whole series is carried."""

import dataclasses
import json
import re
import shutil
from dataclasses import dataclass
from pathlib import Path

from serving.catalog.pin import Upstream, current_pin, pin_file, release_folder
from serving.catalog.releases import RELEASE_FILE
from serving.environments.building import Report, compile_lock, engine_python, locked_python
from serving.errors import UsageError
from serving.patching.installation import Installation, find_installation
from serving.patching.rebase import Conflict, continue_rebase, start_rebase
from serving.patching.series import SERIES_FILE, listed_files, read_series
from serving.patching.workbench import export_workbench, is_rebasing
from serving.repinning.forecast import PatchState, need_of
from serving.verify.probing import run_probes

_VERSION = re.compile(r"\d+(\.\d+)+[a-z0-9.]*")


@dataclass(frozen=True)
class Move:
    """`folder` holds the move while it is under way: the workbench, the new release's files and the probes' word."""

    vllm: str
    folder: Path
    report: Report

    def __post_init__(self) -> None:
        if not _VERSION.fullmatch(self.vllm):
            raise UsageError(f"'{self.vllm}' is not a version. Write it as {current_pin().vllm}.")

    @property
    def workbench(self) -> Path:
        return self.folder / "source"

    @property
    def is_under_way(self) -> bool:
        return self._states_file.exists()

    @property
    def _states_file(self) -> Path:
        return self.folder / "states.json"

    @property
    def _release(self) -> Path:
        return self.folder / "release"

    @property
    def _series(self) -> Path:
        return Upstream("vllm", self.vllm).patch_folder

    def start(self, source: str | None = None) -> Conflict | None:
        [old] = current_pin().upstreams("text", source)
        if old.version == self.vllm or ((self._series / SERIES_FILE).exists() and listed_files(self._series)):
            raise UsageError(f"vLLM {self.vllm} has a series already. `patchbay patches edit` changes it.")
        self.abandon()
        self._write_release(old.version)
        new_python = locked_python("text", self.vllm, self._release / "text.txt", self.report)
        self.report(f"Running the probes on stock vLLM {self.vllm}.")
        probes = {result.name: result for result in run_probes(new_python)}
        states = [need_of(patch, probes) for patch in read_series(old.patch_folder)]
        self.report(f"Rebasing the series of vLLM {old.version}.")
        old_python = engine_python(vllm=old.version, stock=True, report=self.report)
        unneeded = [state.patch for state in states if state.state == "not-needed"]
        conflict = start_rebase(_vllm_in(old_python), old.patch_folder, _vllm_in(new_python), self.workbench, unneeded)
        self._states_file.write_text(json.dumps([dataclasses.asdict(state) for state in states]))
        return conflict

    def go_on(self) -> Conflict | None:
        return continue_rebase(self.workbench)

    def abandon(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)

    def states(self) -> list[PatchState]:
        """What the probes said of each patch when the move began."""
        return [PatchState(**fields) for fields in json.loads(self._states_file.read_text())]

    def finish(self) -> list[PatchState]:
        """Write the series, the lock and the pin. Returns what became of each patch."""
        assert not is_rebasing(self.workbench)
        export_workbench(self.workbench, self._series)
        shutil.copytree(self._release, release_folder(self.vllm), dirs_exist_ok=True)
        _pin(self.vllm)
        carried = {patch.name for patch in read_series(self._series)}
        states = [
            state
            if state.patch in carried or state.state == "not-needed"
            else PatchState(state.patch, "left-out", f"skipped, renamed, or changes nothing here; {state.detail}")
            for state in self.states()
        ]
        self.abandon()
        return states

    def _write_release(self, source: str) -> None:
        """Files that the release already has, such as a lock made beforehand, are kept."""
        self._release.mkdir(parents=True)
        settings = (release_folder(source) / RELEASE_FILE).read_text()
        settings = re.sub(rf"(?m)^(base-image: .*){re.escape(source)}", rf"\g<1>{self.vllm}", settings)
        (self._release / RELEASE_FILE).write_text(settings)
        (self._release / "text.in").write_text(f"vllm[audio]=={self.vllm}\n")
        if release_folder(self.vllm).exists():
            shutil.copytree(release_folder(self.vllm), self._release, dirs_exist_ok=True)
        if not (self._release / "text.txt").exists():
            self.report(f"Locking vLLM {self.vllm}.")
            compile_lock(self._release / "text.in", self._release / "text.txt")


def _vllm_in(python: Path) -> Installation:
    installed = find_installation(python, "vllm")
    assert installed is not None
    return installed


def _pin(vllm: str) -> None:
    """The release that it replaces stays, for the recipes that name it."""
    older = ", ".join(version for version in current_pin().vllm_versions() if version != vllm)
    text = re.sub(r"(?m)^vllm: \S+", f"vllm: {vllm}", pin_file().read_text())
    pin_file().write_text(re.sub(r"(?m)^older-vllm: \[.*?\]", f"older-vllm: [{older}]", text))
    current_pin.cache_clear()
