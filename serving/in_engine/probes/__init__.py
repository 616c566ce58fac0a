"""Probes: each runs real vLLM code and decides from shapes and values whether one known bug is present.

A probe is a function in any subpackage, decorated with `@probe`. It runs in its own process, so it may monkeypatch
anything. It returns `absent`, `present` or `not_applicable`. Any exception is reported as "could not run", so a probe
catches only the exact error that is the bug's symptom.

Most probes run a `_check_*` function on several cases. It returns a description of the problem, or None.
"""

import importlib
import traceback
from collections.abc import Callable, Mapping
from typing import Any

from serving.in_engine.fork_pool import describe_crash
from serving.messages.probes import Needs, Presence
from serving.messages.probes import ProbeFinding as ProbeFinding

ProbeFunction = Callable[[], ProbeFinding]


def probe(name: str, fault: str, *, needs: Needs = "vllm") -> Callable[[ProbeFunction], ProbeFunction]:
    """Declare a probe. The arguments must be literals: `serving.verify.probe_list` reads them without importing.

    `fault` is the one-line description of the bug that users see. `vllm` and `omni` probes run on the fake GPU, the
    latter only where vllm-omni is installed. `gpu` probes run on a real GPU.
    """
    return lambda function: function


def absent(detail: str) -> ProbeFinding:
    return ProbeFinding(Presence.ABSENT, detail)


def present(detail: str) -> ProbeFinding:
    return ProbeFinding(Presence.PRESENT, detail)


def not_applicable(detail: str) -> ProbeFinding:
    """Return the finding for an installation that lacks the code that could have the bug."""
    return ProbeFinding(Presence.NOT_APPLICABLE, detail)


def combine_cases(problems: Mapping[str, str | None], ok_detail: str) -> ProbeFinding:
    """Return one finding for several cases. `problems` maps each case to its problem, or to None if it passed."""
    if not problems:
        return not_applicable("This release has none of the code that the probe tests.")
    if found := {case: problem for case, problem in problems.items() if problem}:
        return present(_group_by_detail(found))
    return absent(f"{', '.join(problems)}: {ok_detail}")


def _group_by_detail(details: Mapping[str, str]) -> str:
    cases_by_detail: dict[str, list[str]] = {}
    for case, detail in details.items():
        cases_by_detail.setdefault(detail, []).append(case)
    return "; ".join(f"{', '.join(cases)}: {detail}" for detail, cases in cases_by_detail.items())


class NotInThisReleaseError(Exception):
    """Skips a case because this release lacks the code that it tests."""


def import_or_skip(module: str) -> Any:
    """Import a module that only some releases have."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if f"{module}.".startswith(f"{error.name}."):
            raise NotInThisReleaseError(module) from None
        raise


def check_cases(check: Callable[..., str | None], cases: Mapping[str, tuple[Any, ...]], ok_detail: str) -> ProbeFinding:
    """Call `check` with each case's arguments, and combine the results.

    A case that crashes does not hide a bug found by another case, but it does rule out "absent".
    """
    problems, crashes = {}, {}
    for case, arguments in cases.items():
        try:
            problems[case] = check(*arguments)
        except NotInThisReleaseError:
            continue
        except Exception as error:  # noqa: BLE001 - reported, and never as a verdict
            crashes[case] = describe_crash(error)
    finding = combine_cases(problems, ok_detail)
    if not crashes:
        return finding
    if finding.verdict == Presence.PRESENT:
        return present(f"{finding.detail} (could not check {', '.join(crashes)})")
    return ProbeFinding(Presence.COULD_NOT_RUN, _group_by_detail(crashes))


def raised_in(error: BaseException, function: str) -> bool:
    """Return whether the error's traceback includes a function of this name."""
    return any(frame.name == function for frame in traceback.extract_tb(error.__traceback__))
