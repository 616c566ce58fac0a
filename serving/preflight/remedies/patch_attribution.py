"""Names the patch that cures a fault of stock vLLM, by loading again with that patch alone."""

import re
from collections.abc import Callable, Collection, Sequence

from serving.messages.dry_load import DryLoadResult, Problem
from serving.patching.series import Patch
from serving.preflight.diagnosis.advice import likeness

WHOLE_SERIES = "the series"

_MOST_SUSPECTS = 3
_NOT_IN_THE_ENGINE = ("flag", "memory", "context")

# Loads with these patches. None if they do not apply without others.
LoadWith = Callable[[Collection[str]], DryLoadResult | None]


def find_cures(problems: Sequence[Problem], patches: Sequence[Patch], load_with: LoadWith) -> dict[str, str]:
    """The curing patch for each problem's likeness."""
    cures = {likeness(p.message): name for p in problems if p.kind == "variable" and (name := _declaring(p, patches))}
    faults = [p for p in problems if p.severity == "fault" and p.kind not in _NOT_IN_THE_ENGINE]
    if not faults or not patches:
        return cures

    def cured_by(names: Collection[str]) -> list[Problem]:
        outcome = load_with(names)
        if outcome is None or any(problem.severity == "unknown" for problem in outcome.problems):
            return []
        left = {likeness(problem.message) for problem in outcome.problems}
        # A patch may only reword a fault.
        failing = [problem.layer.name for problem in outcome.problems if problem.layer and problem.severity == "fault"]
        return [f for f in faults if likeness(f.message) not in left and not (f.layer and f.layer.name in failing)]

    untried = list(patches)
    for attempt in range(_MOST_SUSPECTS):
        suspect = max(untried, key=lambda patch: _suspicion(patch, faults[0]))
        untried.remove(suspect)
        cures |= {likeness(fault.message): suspect.name for fault in cured_by([suspect.name])}
        faults = [fault for fault in faults if cures.get(likeness(fault.message), WHOLE_SERIES) == WHOLE_SERIES]
        if faults and attempt == 0:
            # Each try costs an import of vLLM, so go on only with what the whole series cures.
            faults = cured_by([patch.name for patch in patches])
            cures |= {likeness(fault.message): WHOLE_SERIES for fault in faults}
        if not faults or not untried:
            break
    return cures


def _declaring(problem: Problem, patches: Sequence[Patch]) -> str | None:
    for patch in patches:
        hunks = (hunk for diff in patch.files if diff.path.endswith("/envs.py") for hunk in diff.hunks)
        if any(f'"{problem.subject}"' in line for hunk in hunks for line in hunk.new):
            return patch.name
    return None


def _suspicion(patch: Patch, fault: Problem) -> float:
    """Higher for a patch that changes a file on the way to the fault, and whose header uses the fault's words."""
    paths = tuple(f"/{diff.path}" for diff in patch.files)
    on_the_way = any(file.endswith(paths) for file in fault.files)
    said = _words(f"{fault.message} {' '.join(file.rpartition('/')[2] for file in fault.files[:3])}")
    return on_the_way + len(said & _words(patch.message)) / len(said)


def _words(text: str) -> set[str]:
    return set(re.findall(r"[a-z][a-z0-9]{2,}", text.lower()))
