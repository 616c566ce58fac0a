"""Moves a pin to another release. Nothing in the checkout changes until every series is rebased."""

import hashlib
import shutil
from dataclasses import dataclass
from pathlib import Path

import msgspec

from serving.catalog.paths import home
from serving.catalog.pin import VERSION, Pin, Upstream, Variant, current_pin, pin_file, release_folder
from serving.environments.builder import ReportProgress, engine_python, locked_python
from serving.errors import UsageError
from serving.patching.installation import Installation, find_installation
from serving.patching.patch_repo import export_patch_repo
from serving.patching.rebase import continue_rebase, start_rebase
from serving.patching.series import Patch, read_series
from serving.repinning.patch_states import PatchState, assess_need, state_after_rebase
from serving.repinning.pin_files import prepare_release_folder, replace_pin
from serving.verify.probe_runner import ProbeResult, run_probes


@dataclass(frozen=True)
class PausedRebase:
    patch: Patch
    need: PatchState
    files: list[Path]


class _MoveState(msgspec.Struct):
    """Saved between runs. `carried` has each series' old and new upstream. `probes` ran on the new stock release."""

    carried: list[tuple[Upstream, Upstream]]
    probes: dict[str, ProbeResult]


class PinMove:
    """Moves the text pin to `vllm`, or, if `vllm_omni` is given, the omni pin to both versions."""

    def __init__(self, vllm: str, vllm_omni: str | None, report: ReportProgress) -> None:
        for version in [vllm, vllm_omni] if vllm_omni else [vllm]:
            if not VERSION.fullmatch(version):
                raise UsageError(f"'{version}' is not a version. Write it as {current_pin().vllm}.")
        self._vllm, self._report = vllm, report
        self._variant: Variant = "omni" if vllm_omni else "text"
        changes = {"omni_vllm": vllm, "vllm_omni": vllm_omni} if vllm_omni else {"vllm": vllm}
        self.target: Pin = current_pin().model_copy(update=changes)
        checkout = hashlib.sha256(bytes(pin_file())).hexdigest()[:8]
        self._folder = home() / "rebase" / "-".join(filter(None, (vllm, vllm_omni, checkout)))
        self._release, self._state_file = self._folder / "release", self._folder / "progress.json"

    @property
    def in_progress(self) -> bool:
        return self._state_file.exists()

    def start(self, source: str | None = None) -> None:
        """Lock and probe the new release, and start rebasing the series of `source` (default: the replaced pin)."""
        pin, variant = current_pin(), self._variant
        source = pin.vllm_for("text", source) if source else pin.vllm_for(variant)
        olds = (Upstream("vllm", source), *pin.upstreams(variant)[1:])
        pairs = zip(olds, self.target.upstreams(variant), strict=True)
        carried = [(old, new) for old, new in pairs if new not in pin.all_upstreams()]
        if not carried:
            raise UsageError(f"vLLM {self._vllm} has a series already. `patchbay patches edit` changes it.")
        self.abort()
        prepare_release_folder(self._release, variant, source, self.target, self._report)
        python = locked_python(variant, self._vllm, self._release / f"{variant}.txt", self._report)
        self._report(f"Running the probes on stock vLLM {self._vllm}.")
        probes = {result.name: result for result in run_probes(python)}
        for old, new in carried:
            self._report(f"Rebasing the series of {old.name} {old.version}.")
            needs = (assess_need(patch, probes) for patch in read_series(old.patch_folder))
            unneeded = [need.patch for need in needs if need.state == "not-needed"]
            old_source, new_source = _stock(old, self._report), _installed(python, new.name)
            start_rebase(old_source, old.patch_folder, new_source, self._folder / new.name, unneeded)
        self._state_file.write_bytes(msgspec.json.encode(_MoveState(carried, probes)))

    def resume(self) -> PausedRebase | None:
        """Continue rebasing. Return the next unresolved conflict, if any."""
        saved = self._read_state()
        for old, new in saved.carried:
            if conflict := continue_rebase(self._folder / new.name):
                patch = next(each for each in read_series(old.patch_folder) if each.name == conflict.patch)
                files = [self._folder / new.name / file for file in conflict.files]
                return PausedRebase(patch, assess_need(patch, saved.probes), files)
        return None

    def abort(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)

    def finish(self) -> list[PatchState]:
        """Write the series, the locks and the pin. Return what became of each patch."""
        saved = self._read_state()
        states: list[PatchState] = []
        for old, new in saved.carried:
            export_patch_repo(self._folder / new.name, new.patch_folder)
            series = read_series(new.patch_folder)
            states += (state_after_rebase(patch, series, saved.probes) for patch in read_series(old.patch_folder))
        shutil.copytree(self._release, release_folder(self._vllm), dirs_exist_ok=True)
        replace_pin(self.target)
        self.abort()
        return states

    def _read_state(self) -> _MoveState:
        return msgspec.json.decode(self._state_file.read_bytes(), type=_MoveState)


def _stock(upstream: Upstream, report: ReportProgress) -> Installation:
    if upstream.name == "vllm":
        return _installed(engine_python(vllm=upstream.version, stock=True, report=report), upstream.name)
    return _installed(engine_python("omni", stock=True, report=report), upstream.name)


def _installed(python: Path, name: str) -> Installation:
    installed = find_installation(python, name)
    assert installed is not None
    return installed
