"""The state of every patch: in an installation, or on a release that is not pinned."""

from pathlib import Path

from serving.environments.builder import engine_python, external_python, release_python
from serving.patching.applier import installed_upstreams, pending_changes
from serving.patching.series import read_series
from serving.repinning.forecast import PatchState, forecast
from serving.verify.probe_runner import run_probes


def states_on_installation(python: Path | None) -> list[PatchState]:
    python = python or external_python() or engine_python()
    pending = {name for change in pending_changes(python) for name in change.patches}
    return [
        PatchState(patch.name, "not-applied" if patch.name in pending else "applied")
        for upstream, _ in installed_upstreams(python)
        for patch in read_series(upstream.patch_folder)
    ]


def states_on_release(vllm: str, vllm_omni: str | None) -> list[PatchState]:
    versions = {"vllm": vllm, "vllm-omni": vllm_omni}
    python = release_python([f"{name}=={version.removeprefix('v')}" for name, version in versions.items() if version])
    probes = {result.name: result for result in run_probes(python)}
    return [
        state
        for upstream, installed in installed_upstreams(python)
        for state in forecast(installed, read_series(upstream.patch_folder), probes)
    ]
