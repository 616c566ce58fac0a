"""The result of `patchbay verify` for an installation: the probes, and the sweep if there is a GPU."""

import dataclasses
import os
import shutil
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from serving.catalog.pin import current_pin
from serving.engine.hardware import visible_devices
from serving.environments.builder import engine_python, external_python, is_installed
from serving.errors import EngineError, UsageError
from serving.messages.probes import Needs, Presence
from serving.patching.installation import find_installation
from serving.verify.probe_list import all_probes
from serving.verify.probe_runner import ProbeResult, run_probes_on, select_probes
from serving.verify.sweep import Status, SweepCell, run_sweep

CLEAN, FAULT, COULD_NOT_TELL = 0, 1, 3


@dataclass(frozen=True)
class Verification:
    """The results for one installation.

    `sweep` is None if the sweep did not run. If it was attempted, `sweep_failure` says why it failed.
    `older` has the results for each older vLLM release that is also installed.
    """

    python: Path
    versions: dict[str, str]
    gpu: str | None
    probes: list[ProbeResult]
    sweep: list[SweepCell] | None = None
    sweep_failure: str | None = None
    older: tuple["Verification", ...] = ()

    @property
    def exit_code(self) -> int:
        verdicts = {result.verdict for result in self.probes}
        statuses = {cell.status for cell in self.sweep or ()}
        older = {verification.exit_code for verification in self.older}
        if Presence.PRESENT in verdicts or Status.WRONG in statuses or FAULT in older:
            return FAULT
        if Presence.COULD_NOT_RUN in verdicts or Status.CRASHED in statuses or self.sweep_failure:
            return COULD_NOT_TELL
        return max(older, default=CLEAN)

    def to_json(self) -> dict[str, Any]:
        declared = {probe.name: {"fault": probe.fault, "needs": probe.needs} for probe in all_probes()}
        probes = [dataclasses.asdict(result) | declared[result.name] for result in self.probes]
        older = [verification.to_json() for verification in self.older]
        return dataclasses.asdict(self) | {"python": str(self.python), "probes": probes, "older": older}


def choose_pythons(given: Path | None, *, omni: bool, vllm: str | None = None) -> dict[Needs, Path]:
    """Return the interpreter for each kind of probe. `omni` installs the omni engine if it is missing."""
    if python := (_find_python(given) if given else external_python()):
        if omni and not find_installation(python, "vllm-omni"):
            raise UsageError(f"--omni needs vllm-omni, which {python} lacks.")
        if vllm and (found := find_installation(python, "vllm")) and found.release != vllm:
            raise UsageError(f"--vllm asks for {vllm}, and {python} has {found.version}.")
        return {"vllm": python, "omni": python, "gpu": python}
    text = engine_python("text", vllm=vllm)
    # Patching an installed engine takes seconds, but nobody expects a check to download one.
    has_omni = omni or is_installed("omni")
    return {"vllm": text, "omni": engine_python("omni") if has_omni else text, "gpu": text}


def older_pythons() -> list[Path]:
    """Return one engine for each older installed release. Each has its own patch series, so it is probed too."""
    pin = current_pin()
    installed = {vllm: variant for variant, vllm in pin.engines() if vllm != pin.vllm and is_installed(variant, vllm)}
    return [engine_python(variant, vllm=vllm) for vllm, variant in installed.items()]


def _find_python(given: Path) -> Path:
    path = given.expanduser()
    if not (found := shutil.which(path / "bin" / "python" if path.is_dir() else path)):
        raise UsageError(f"--python names '{given}', which is neither a program nor a virtual environment.")
    # Not resolved: a virtual environment's python is a symlink that points outside it.
    return Path(found).absolute()


def run_verification(
    pythons: dict[Needs, Path], only: Collection[str] | None = None, *, sweep: bool = True, older: Collection[Path] = ()
) -> Verification:
    # vllm-omni is probed once, with the first engine.
    vllm_probes = [probe.name for probe in select_probes(only) if probe.needs != "omni"]
    verifications = (
        _verify_one(dict.fromkeys(pythons, python), vllm_probes, sweep=sweep) for python in older if vllm_probes
    )
    return dataclasses.replace(_verify_one(pythons, only, sweep=sweep), older=tuple(verifications))


def _verify_one(pythons: dict[Needs, Path], only: Collection[str] | None, *, sweep: bool) -> Verification:
    probes = run_probes_on(pythons, select_probes(only))
    installed = (find_installation(pythons["vllm"], "vllm"), find_installation(pythons["omni"], "vllm-omni"))
    gpu = next((device.name for device in visible_devices(os.environ)), None)
    verification = Verification(
        pythons["vllm"], {found.name: found.version for found in installed if found}, gpu, probes
    )
    if not (sweep and gpu):
        return verification
    try:
        return dataclasses.replace(verification, sweep=run_sweep(pythons["gpu"]))
    except EngineError as error:
        return dataclasses.replace(verification, sweep_failure=str(error))
