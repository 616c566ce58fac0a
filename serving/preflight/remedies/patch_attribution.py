"""Finds the patch that fixes a fault of stock vLLM, by repeating the dry load with that patch alone."""

import re
from collections.abc import Callable, Collection, Sequence

from serving.messages.dry_load import DryLoadResult, Problem
from serving.patching.series import Patch
from serving.preflight.diagnosis.advice import normalize_message

WHOLE_SERIES = "the series"

_MAX_CANDIDATES = 3
_UNPATCHABLE_KINDS = ("flag", "memory", "context")

# Runs a dry load with only these patches. Returns None if they do not apply on their own.
LoadWith = Callable[[Collection[str]], DryLoadResult | None]


def find_fixing_patches(problems: Sequence[Problem], patches: Sequence[Patch], load_with: LoadWith) -> dict[str, str]:
    """Maps each normalized problem message to the patch that fixes it, or to WHOLE_SERIES."""
    fixes = {
        normalize_message(p.message): name
        for p in problems
        if p.kind == "variable" and (name := _declaring_patch(p, patches))
    }
    faults = [p for p in problems if p.severity == "fault" and p.kind not in _UNPATCHABLE_KINDS]
    if not faults or not patches:
        return fixes

    def fixed_by(names: Collection[str]) -> list[Problem]:
        outcome = load_with(names)
        if outcome is None or any(problem.severity == "unknown" for problem in outcome.problems):
            return []
        left = {normalize_message(problem.message) for problem in outcome.problems}
        # A patch may merely change a fault's message, so also compare the failing layers.
        failing = [problem.layer.name for problem in outcome.problems if problem.layer and problem.severity == "fault"]
        return [
            f for f in faults if normalize_message(f.message) not in left and not (f.layer and f.layer.name in failing)
        ]

    untried = list(patches)
    for attempt in range(_MAX_CANDIDATES):
        candidate = max(untried, key=lambda patch: _relevance(patch, faults[0]))
        untried.remove(candidate)
        fixes |= {normalize_message(fault.message): candidate.name for fault in fixed_by([candidate.name])}
        faults = [
            fault for fault in faults if fixes.get(normalize_message(fault.message), WHOLE_SERIES) == WHOLE_SERIES
        ]
        if faults and attempt == 0:
            # Each attempt imports vLLM again, so continue only with faults that the whole series fixes.
            faults = fixed_by([patch.name for patch in patches])
            fixes |= {normalize_message(fault.message): WHOLE_SERIES for fault in faults}
        if not faults or not untried:
            break
    return fixes


def _declaring_patch(problem: Problem, patches: Sequence[Patch]) -> str | None:
    """Returns the patch that declares the problem's environment variable."""
    for patch in patches:
        hunks = (hunk for diff in patch.files if diff.path.endswith("/envs.py") for hunk in diff.hunks)
        if any(f'"{problem.subject}"' in line for hunk in hunks for line in hunk.new):
            return patch.name
    return None


def _relevance(patch: Patch, fault: Problem) -> float:
    """Scores a patch higher if it changes a file in the fault's traceback or its header shares the fault's words."""
    paths = tuple(f"/{diff.path}" for diff in patch.files)
    in_traceback = any(file.endswith(paths) for file in fault.files)
    fault_words = _words(f"{fault.message} {' '.join(file.rpartition('/')[2] for file in fault.files[:3])}")
    return in_traceback + len(fault_words & _words(patch.message)) / len(fault_words)


def _words(text: str) -> set[str]:
    return set(re.findall(r"[a-z][a-z0-9]{2,}", text.lower()))
