"""What would become of each patch on another upstream release."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from serving.messages.probes import Presence
from serving.patching.applier import patched_texts
from serving.patching.diffs import ConflictError
from serving.patching.installation import Installation
from serving.patching.series import Patch
from serving.verify.probe_list import all_probes
from serving.verify.probe_runner import ProbeResult


@dataclass(frozen=True)
class PatchState:
    patch: str
    state: Literal["applied", "not-applied", "applies", "conflicts", "not-needed", "left-out", "lost"]
    detail: str = ""


def need_of(patch: Patch, probes: Mapping[str, ProbeResult]) -> PatchState:
    """Only its probes can say that a patch is no longer needed: upstream's own fix rarely reads like ours."""
    results = [probes[name] for name in patch.probes if name in probes and not probes[name].skipped]
    verdicts = {result.verdict for result in results}
    if Presence.ABSENT in verdicts and verdicts <= {Presence.ABSENT, Presence.NOT_APPLICABLE}:
        return PatchState(patch.name, "not-needed", "its probes find no fault")
    if not results and {probe.needs for probe in all_probes() if probe.name in patch.probes} == {"omni"}:
        return PatchState(patch.name, "not-needed", "it serves vllm-omni, which is not on this release")
    if Presence.PRESENT in verdicts:
        return PatchState(patch.name, "applies", "the fault is still there")
    causes = "".join(f"; {result.name}: {result.detail}" for result in results)
    return PatchState(patch.name, "applies", f"no probe could tell if the fault remains{causes}")


def outcome_of(patch: Patch, series: Sequence[Patch], probes: Mapping[str, ProbeResult]) -> PatchState:
    """What became of a patch, now that `series` is the rebased one."""
    need = need_of(patch, probes)
    if need.state == "not-needed" or patch.name in {each.name for each in series}:
        return need
    unpatched = set(patch.probes) - {name for each in series for name in each.probes}
    if any(probes[name].verdict in (Presence.PRESENT, Presence.COULD_NOT_RUN) for name in unpatched & probes.keys()):
        return PatchState(patch.name, "lost", f"it was skipped or changes nothing here, and {need.detail}")
    return PatchState(patch.name, "left-out", "another patch has its probes, or its code is gone")


def forecast(installed: Installation, series: Sequence[Patch], probes: Mapping[str, ProbeResult]) -> list[PatchState]:
    texts: dict[str, str] = {}
    states = []
    for patch in series:
        state = need_of(patch, probes)
        try:
            if state.state == "applies":
                texts.update(patched_texts(patch, lambda path: texts[path] if path in texts else installed.read(path)))
        except ConflictError as conflict:
            state = PatchState(patch.name, "conflicts", f"{state.detail}; {conflict}")
        states.append(state)
    return states
