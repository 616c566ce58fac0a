"""The state of each patch: in an installation, on a release that is not pinned, or after a rebase."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from serving.environments.builder import engine_python, external_python, release_python
from serving.messages.probes import Presence
from serving.patching.applier import installed_upstreams, patched_texts, pending_changes
from serving.patching.diffs import ConflictError
from serving.patching.installation import Installation
from serving.patching.series import Patch, read_series
from serving.verify.probe_list import all_probes
from serving.verify.probe_runner import ProbeResult, run_probes


@dataclass(frozen=True)
class PatchState:
    patch: str
    state: Literal["applied", "not-applied", "applies", "conflicts", "not-needed", "left-out", "lost"]
    detail: str = ""


def assess_need(patch: Patch, probes: Mapping[str, ProbeResult]) -> PatchState:
    """Return whether the patch is still needed. Only probes can tell: upstream's fix rarely matches our diff."""
    results = [probes[name] for name in patch.probes if name in probes and not probes[name].skipped]
    verdicts = {result.verdict for result in results}
    if Presence.ABSENT in verdicts and verdicts <= {Presence.ABSENT, Presence.NOT_APPLICABLE}:
        return PatchState(patch.name, "not-needed", "its probes do not find the bug")
    if not results and {probe.needs for probe in all_probes() if probe.name in patch.probes} == {"omni"}:
        return PatchState(patch.name, "not-needed", "it is for vllm-omni, which is not on this release")
    if Presence.PRESENT in verdicts:
        return PatchState(patch.name, "applies", "the bug is still there")
    causes = "".join(f"; {result.name}: {result.detail}" for result in results)
    return PatchState(patch.name, "applies", f"no probe could tell if the bug remains{causes}")


def state_after_rebase(patch: Patch, series: Sequence[Patch], probes: Mapping[str, ProbeResult]) -> PatchState:
    """Return what became of the patch. `series` is the rebased series."""
    need = assess_need(patch, probes)
    if need.state == "not-needed" or patch.name in {each.name for each in series}:
        return need
    unpatched = set(patch.probes) - {name for each in series for name in each.probes}
    if any(probes[name].verdict in (Presence.PRESENT, Presence.COULD_NOT_RUN) for name in unpatched & probes.keys()):
        return PatchState(patch.name, "lost", f"it was skipped or changes nothing here, and {need.detail}")
    return PatchState(patch.name, "left-out", "another patch has its probes, or its code is gone")


def predict_states(
    installed: Installation, series: Sequence[Patch], probes: Mapping[str, ProbeResult]
) -> list[PatchState]:
    """Return whether each patch applies, conflicts or is not needed on the installation, without changing it."""
    texts: dict[str, str] = {}
    states = []
    for patch in series:
        state = assess_need(patch, probes)
        try:
            if state.state == "applies":
                texts.update(patched_texts(patch, lambda path: texts[path] if path in texts else installed.read(path)))
        except ConflictError as conflict:
            state = PatchState(patch.name, "conflicts", f"{state.detail}; {conflict}")
        states.append(state)
    return states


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
        for state in predict_states(installed, read_series(upstream.patch_folder), probes)
    ]
