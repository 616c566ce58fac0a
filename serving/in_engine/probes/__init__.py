"""Probes: each builds real vLLM layers and tells from their shapes and values whether one fault is there.

A probe is a function of any module here, marked with `@probe`. It runs in a process of its own, so it may replace
what it likes. It returns `absent`, `present` or `not_applicable`. Whatever it raises is reported as "could not run",
so it catches only the very error that is the fault's symptom.
"""

import importlib
import traceback
from collections.abc import Callable, Mapping
from typing import Any

from serving.in_engine.fork_pool import describe_crash
from serving.messages.probes import Finding as Finding
from serving.messages.probes import Needs, Presence

Probe = Callable[[], Finding]


def probe(name: str, fault: str, *, needs: Needs = "vllm") -> Callable[[Probe], Probe]:
    """Declare a probe. The arguments must be literals: `serving.verify.probe_list` reads them without importing.

    `vllm` and `omni` probes run on the stand-in GPU, the latter where vllm-omni is installed. `gpu` probes run on
    a real GPU, with no stand-in.
    """
    return lambda function: function


def absent(detail: str) -> Finding:
    return Finding(Presence.ABSENT, detail)


def present(detail: str) -> Finding:
    return Finding(Presence.PRESENT, detail)


def not_applicable(detail: str) -> Finding:
    """The installation lacks the code that could have the fault."""
    return Finding(Presence.NOT_APPLICABLE, detail)


def combine_cases(faults: Mapping[str, str | None], sound: str) -> Finding:
    """The finding over several cases, each of which maps to what is wrong with it or to None."""
    if not faults:
        return not_applicable("This release has none of the code that the probe looks at.")
    if found := {case: fault for case, fault in faults.items() if fault}:
        return present(_grouped(found))
    return absent(f"{', '.join(faults)}: {sound}")


def _grouped(remarks: Mapping[str, str]) -> str:
    cases_by_remark: dict[str, list[str]] = {}
    for case, remark in remarks.items():
        cases_by_remark.setdefault(remark, []).append(case)
    return "; ".join(f"{', '.join(cases)}: {remark}" for remark, cases in cases_by_remark.items())


class NotInThisReleaseError(Exception):
    """The code that a case looks at does not exist here."""


def import_or_skip(module: str) -> Any:
    """Import a module that only some releases have."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if f"{module}.".startswith(f"{error.name}."):
            raise NotInThisReleaseError(module) from None
        raise


def check_cases(check: Callable[..., str | None], cases: Mapping[str, tuple[Any, ...]], sound: str) -> Finding:
    """`judge` what `check` says of each case's arguments.

    A case that crashes cannot undo a fault seen in another, but it does rule out "absent".
    """
    faults, crashes = {}, {}
    for case, arguments in cases.items():
        try:
            faults[case] = check(*arguments)
        except NotInThisReleaseError:
            continue
        except Exception as error:  # noqa: BLE001 - reported, and never as a verdict
            crashes[case] = describe_crash(error)
    finding = combine_cases(faults, sound)
    if not crashes:
        return finding
    if finding.verdict == Presence.PRESENT:
        return present(f"{finding.detail} (could not examine {', '.join(crashes)})")
    return Finding(Presence.COULD_NOT_RUN, _grouped(crashes))


def raised_in(error: BaseException, function: str) -> bool:
    """Whether the error passed through a function of this name."""
    return any(frame.name == function for frame in traceback.extract_tb(error.__traceback__))
