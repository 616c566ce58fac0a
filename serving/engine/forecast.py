"""What would become of each patch on another upstream release."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from serving.engine.diffs import ConflictError
from serving.engine.installation import Installation
from serving.engine.patching import patched_texts
from serving.engine.series import Patch
from serving.engine.verify import ProbeResult, Verdict


@dataclass(frozen=True)
class PatchState:
    patch: str
    state: Literal["applied", "not-applied", "applies", "conflicts", "not-needed"]
    detail: str = ""


def forecast(installed: Installation, series: Sequence[Patch], probes: Mapping[str, ProbeResult]) -> list[PatchState]:
    """Only its probes can say that a patch is no longer needed: upstream's own fix rarely reads like ours."""
    texts: dict[str, str] = {}
    states = []
    for patch in series:
        results = [probes[name] for name in patch.probes if name in probes and not probes[name].skipped]
        verdicts = {result.verdict for result in results}
        if Verdict.ABSENT in verdicts and verdicts <= {Verdict.ABSENT, Verdict.NOT_APPLICABLE}:
            states.append(PatchState(patch.name, "not-needed", "its probes find no fault"))
            continue
        fault = (
            "the fault is still there" if Verdict.PRESENT in verdicts else "no probe could tell if the fault remains"
        )
        try:
            texts.update(patched_texts(patch, lambda path: texts[path] if path in texts else installed.read(path)))
            states.append(PatchState(patch.name, "applies", fault))
        except ConflictError as conflict:
            states.append(PatchState(patch.name, "conflicts", f"{fault}; {conflict}"))
    return states
