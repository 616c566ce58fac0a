"""`patchbay verify`, apart from the probes themselves, which tests/in_engine/test_probes.py runs on real engines."""

import json
import os
import re
import subprocess
import sys
import venv
from pathlib import Path

import pytest

from scripts import fault_table
from serving.messages.probes import Presence
from serving.verify.probe_list import all_probes
from serving.verify.probe_runner import ProbeResult, probe_names
from serving.verify.sweep import Case, Status, SweepCell
from serving.verify.verification import Verification


def verify(*arguments, **variables):
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""} | variables
    command = [sys.executable, "-m", "serving.cli", "verify", *map(str, arguments)]
    return subprocess.run(command, env=environment, capture_output=True, text=True, check=False)


@pytest.fixture(scope="module")
def broken_engine(tmp_path_factory):
    """An environment that lists vLLM as installed and cannot import it."""
    folder = tmp_path_factory.mktemp("an engine")
    venv.create(folder, symlinks=True)
    record = next(folder.glob("lib/python*/site-packages")) / "vllm-0.1.0.dist-info"
    record.mkdir()
    (record / "METADATA").write_text("Metadata-Version: 2.1\nName: vllm\nVersion: 0.1.0\n")
    return folder


def test_probe_names_are_unique_and_kebab_case():
    names = probe_names()
    assert len(set(names)) == len(names) > 0
    assert [name for name in names if not re.fullmatch(r"[a-z0-9]+(-[a-z0-9]+)*", name)] == []
    assert {probe.needs for probe in all_probes()} == {"vllm", "omni", "gpu"}


def test_an_engine_that_cannot_start_gives_no_verdict(broken_engine):
    run = verify("--python", broken_engine, "--json")
    report = json.loads(run.stdout)
    assert run.returncode == 3
    assert report["versions"] == {"vllm": "0.1.0"}
    assert (report["gpu"], report["sweep"]) == (None, None)
    assert {(result["needs"], result["verdict"], result["skipped"]) for result in report["probes"]} == {
        ("vllm", "could-not-run", False),
        ("omni", "not-applicable", True),
        ("gpu", "not-applicable", True),
    }


def test_an_unpatched_engine_is_probed_and_its_failure_is_printed_once(broken_engine):
    run = verify(PATCHBAY_ENGINE_PYTHON=str(broken_engine / "bin" / "python"))
    assert run.returncode == 3
    assert run.stdout.count("No module named 'torch'") == 1
    assert re.search(r"not run +omni-forced-triton +it needs vllm-omni", run.stdout)


def test_a_gpu_adds_its_probes_and_the_sweep(broken_engine, tmp_path):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho '0, GPU-0, NVIDIA H200, 9.0, 143771, 580.1'\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    host = {"PATH": str(tmp_path), "CUDA_VISIBLE_DEVICES": "0"}
    swept, unswept = (
        json.loads(verify("--python", broken_engine, "--json", *flags, **host).stdout) for flags in ([], ["--no-sweep"])
    )
    assert swept["gpu"] == "NVIDIA H200"
    assert {result["verdict"] for result in swept["probes"] if result["needs"] == "gpu"} == {"could-not-run"}
    assert "torch" in swept["sweep_failure"]
    assert unswept["sweep_failure"] is None


def test_probes_that_were_not_run_leave_the_exit_status_alone(broken_engine):
    assert verify("--python", broken_engine, "--probe", "omni-head-prefix").returncode == 0


@pytest.mark.parametrize(
    ("arguments", "status", "cause"),
    [
        (["--python", "/no/such/python"], 2, "neither a program nor a virtual environment"),
        (["--python", "/"], 2, "neither a program nor a virtual environment"),
        (["--python", sys.executable], 2, "has no vLLM"),
        (["--python", sys.executable, "--omni"], 2, "--omni needs vllm-omni"),
        (["--python", "false"], 3, "not a working Python interpreter"),
        (["--probe", "mtp-draft-hed"], 2, "Did you mean 'mtp-draft-head'?"),
    ],
)
def test_bad_input_is_never_reported_as_a_bug(arguments, status, cause):
    run = verify(*arguments)
    assert (run.returncode, run.stdout) == (status, "")
    assert cause in run.stderr
    assert "Traceback" not in run.stderr


@pytest.mark.parametrize(
    ("verdicts", "statuses", "status"),
    [
        ([Presence.ABSENT, Presence.NOT_APPLICABLE], [Status.RIGHT, Status.DECLINED, Status.NOT_RUN], 0),
        ([Presence.PRESENT, Presence.COULD_NOT_RUN], [], 1),
        ([Presence.COULD_NOT_RUN], [Status.WRONG], 1),
        ([Presence.ABSENT, Presence.COULD_NOT_RUN], [], 3),
        ([Presence.ABSENT], [Status.RIGHT, Status.CRASHED], 3),
    ],
)
def test_the_exit_status_and_the_json_cover_probes_and_sweep(verdicts, statuses, status):
    probes = [ProbeResult(probe_names()[0], verdict, "") for verdict in verdicts]
    verification = Verification(
        Path("python"), {}, "H200", probes, [SweepCell(Case("bf16", "triton"), each) for each in statuses]
    )
    assert verification.exit_code == status
    assert [
        SweepCell.from_json(cell) for cell in json.loads(json.dumps(verification.to_json()))["sweep"]
    ] == verification.sweep


@pytest.mark.parametrize(
    ("verdict", "status"), [(Presence.ABSENT, 0), (Presence.PRESENT, 1), (Presence.COULD_NOT_RUN, 3)]
)
def test_an_older_engine_counts_towards_the_exit_status(verdict, status):
    older = Verification(Path("older"), {}, None, [ProbeResult(probe_names()[0], verdict, "")])
    verification = Verification(Path("python"), {}, None, [], older=(older,))
    assert verification.exit_code == status
    assert json.loads(json.dumps(verification.to_json()))["older"][0]["probes"][0]["verdict"] == verdict


def test_a_sweep_that_cannot_start_is_not_clean():
    assert Verification(Path("python"), {}, "H200", [], sweep_failure="no driver").exit_code == 3


def test_the_fault_table_is_the_generated_one():
    verdicts = json.loads(fault_table.VERDICTS.read_text())
    assert fault_table.PAGE.read_text() == fault_table.page_with_table(verdicts), "Run `make fixes-table`."


def test_a_gpu_verdict_names_its_gpu_and_is_kept_after_a_run_without_one():
    name = next(probe.name for probe in all_probes() if probe.needs == "gpu")
    verdicts = {}
    for gpu, verdict in (("NVIDIA H200", Presence.PRESENT), (None, Presence.NOT_APPLICABLE)):
        verification = Verification(Path("python"), {}, gpu, [ProbeResult(name, verdict, "", skipped=gpu is None)])
        fault_table.record(verdicts, fault_table.PINNED[0], verification.to_json())
    assert f"`{name}`: found in stock {fault_table.PINNED[0]} on H200." in fault_table.render(verdicts)


def test_the_table_says_when_a_patch_leaves_its_bug_present():
    verdicts = fault_table.read_verdicts()
    assert "Still present" not in fault_table.render(verdicts)
    release = next(iter(fault_table.PATCHED))
    verdicts[release]["mtp-draft-head"] = {"verdict": "present"}
    assert f"**Still present in {release}.**" in fault_table.render(verdicts)
