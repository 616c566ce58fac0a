"""What would become of each patch on another upstream release."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from serving.messages.probes import Presence
from serving.patching.applying import patched_texts
from serving.patching.diffs import ConflictError
from serving.patching.installation import Installation
from serving.patching.series import Patch
from serving.verify.probe_list import all_probes
from serving.verify.probing import ProbeResult


@dataclass(frozen=True)
class PatchState:
    patch: str
    state: Literal["applied", "not-applied", "applies", "conflicts", "not-needed", "left-out"]
    detail: str = ""


def need_of(patch: Patch, probes: Mapping[str, ProbeResult]) -> PatchState:
    """Only its probes can say that a patch is no longer needed: upstream's own fix rarely reads like ours."""
    results = [probes[name] for name in patch.probes if name in probes and not probes[name].skipped]
    verdicts = {result.verdict for result in results}
    if Presence.ABSENT in verdicts and verdicts <= {Presence.ABSENT, Presence.NOT_APPLICABLE}:
        return PatchState(patch.name, "not-needed", "its probes find no fault")
    if not results and {probe.needs for probe in all_probes() if probe.name in patch.probes} == {"omni"}:
        return PatchState(patch.name, "not-needed", "it serves vllm-omni, which is not on this release")
    fault = "the fault is still there" if Presence.PRESENT in verdicts else "no probe could tell if the fault remains"
    return PatchState(patch.name, "applies", fault)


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
