"""The probe runner never reports a crash as a verdict."""

import os
import sys
from pathlib import Path

import pytest

from serving.engine.run_in_engine import run_in_engine
from serving.in_engine.probes import NotInThisReleaseError, check_cases, import_or_skip

REPOSITORY = Path(__file__).parents[2]


def run(*functions, seconds=300):
    probes = {name: f"tests.in_engine.runner_cases:{name}" for name in functions}
    request = {"probes": probes, "needs": "gpu", "workers": 1, "seconds": seconds}
    return run_in_engine(
        Path(sys.executable), "probes.runner", request, env=os.environ | {"PYTHONPATH": str(REPOSITORY)}
    )


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        ("raising", "KeyError: 'w13' (runner_cases.py:"),
        ("exiting", "ended with status 0"),
        ("killed", "ended with status -9"),
        ("returning_none", "TypeError"),
        ("no_such_function", "AttributeError"),
    ],
)
def test_a_crashed_probe_is_reported_and_the_next_one_still_runs(function, cause):
    findings = run(function, "passing")
    assert findings[function][0] == "could-not-run"
    assert cause in findings[function][1]
    assert findings["passing"] == ["absent", "fine"]


def test_a_probe_that_hangs_times_out():
    assert run("hanging", seconds=1) == {"hanging": ["could-not-run", "It was stopped after 1 s."]}


def test_probes_do_not_see_each_others_changes():
    assert run("mutating", "passing") == {"mutating": ["present", "found"], "passing": ["absent", "fine"]}


def outcome(value):
    if isinstance(value, Exception):
        raise value
    return value


@pytest.mark.parametrize(
    ("outcomes", "verdict"),
    [
        ([None, None], "absent"),
        ([None, "wrong"], "present"),
        ([None, RuntimeError()], "could-not-run"),
        ([RuntimeError(), "wrong"], "present"),
        ([NotInThisReleaseError(), None], "absent"),
        ([NotInThisReleaseError()], "not-applicable"),
        ([NotInThisReleaseError(), RuntimeError()], "could-not-run"),
    ],
)
def test_the_verdict_over_several_cases(outcomes, verdict):
    cases = {f"case {number}": (value,) for number, value in enumerate(outcomes)}
    assert check_cases(outcome, cases, "passing").verdict == verdict


def test_a_missing_dependency_is_not_mistaken_for_a_missing_module(tmp_path, monkeypatch):
    (tmp_path / "needs_a_library.py").write_text("import no_such_library\n")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(ModuleNotFoundError):
        import_or_skip("needs_a_library")
    with pytest.raises(NotInThisReleaseError):
        import_or_skip("no_such_package.module")
