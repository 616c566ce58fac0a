"""Maintaining a series: the lint, patch states on another release, and the round trip through git."""

import json
import shutil
import subprocess

import pytest

from serving.catalog.pin import current_pin
from serving.environments.builder import engine_python
from serving.errors import UsageError
from serving.messages.probes import Presence
from serving.patching.applier import apply_patches
from serving.patching.installation import find_installation
from serving.patching.patch_repo import create_patch_repo, export_patch_repo
from serving.patching.series import read_series, series_problems
from serving.repinning.patch_states import predict_states
from serving.verify.probe_runner import ProbeResult
from testkit.terminal import patchbay
from tests.fake_vllm import HEADER, SOURCES


def git(folder, *arguments):
    subprocess.run(["git", "-C", folder, "-c", "user.name=t", "-c", "user.email=t@localhost", *arguments], check=True)


def test_the_shipped_series_passes_the_lint():
    result = patchbay("patches", "lint")
    assert result.returncode == 0, result.stderr


def test_the_lint_names_each_problem(series):
    assert series_problems(series, ["a-probe"]) == []
    shutil.copy(series / "head.patch", series / "stray.patch")
    (series / "series").write_text("head.patch\nrouter.patch # why\ngone.patch\n")
    (series / "head.patch").write_text((series / "head.patch").read_text().replace("Probe: a-probe\n", ""))
    assert series_problems(series, ["another-probe"]) == [
        "stray.patch is not listed in series",
        "gone.patch is listed but missing",
        "head.patch has no 'Probe:' field",
        "router.patch names no known probe: 'a-probe'",
    ]


def test_status_tells_the_patched_engine_from_stock(patched_omni_python, stock_python):
    patched = patchbay("patches", "status", "--python", patched_omni_python, "--json")
    stock = patchbay("patches", "status", "--python", stock_python, "--json")
    assert (patched.returncode, {row["state"] for row in json.loads(patched.stdout)}) == (0, {"applied"})
    assert (stock.returncode, {row["state"] for row in json.loads(stock.stdout)}) == (1, {"not-applied"})
    listed = json.loads(patchbay("patches", "list", "--json").stdout)
    for variant, status in (("omni", patched), ("text", stock)):
        own = [upstream.patch_folder.name for upstream in current_pin().upstreams(variant)]
        names = [row["name"] for row in listed if row["series"] in own]
        assert [row["patch"] for row in json.loads(status.stdout)] == names


def test_show_prints_a_patch_from_each_series_that_has_it():
    printed = patchbay("patches", "show", "request-hooks").stdout
    for vllm in current_pin().vllm_versions():
        assert f"# vllm-{vllm}/request-hooks.patch\n" in printed


@pytest.mark.parametrize(
    ("verdict", "states"),
    [
        (Presence.PRESENT, ["applies", "conflicts"]),
        (Presence.COULD_NOT_RUN, ["applies", "conflicts"]),
        (Presence.ABSENT, ["not-needed", "not-needed"]),
    ],
)
def test_patch_states_on_a_release_that_shifted_one_file_and_rewrote_another(series, fake_vllm, verdict, states):
    moved = {"vllm/head.py": "import os\n" + SOURCES["vllm/head.py"], "vllm/router.py": "route = None\n"}
    installed = find_installation(fake_vllm("9.9.9", SOURCES | moved).python, "vllm")
    probes = {"a-probe": ProbeResult("a-probe", verdict, "")}
    assert [row.state for row in predict_states(installed, read_series(series), probes)] == states


@pytest.fixture
def patch_repo(series, fake_vllm, tmp_path):
    vllm = fake_vllm()
    create_patch_repo(find_installation(vllm.python, "vllm"), series, tmp_path / "repo")
    return vllm, tmp_path / "repo"


def test_a_new_commit_becomes_one_new_patch_and_nothing_else_changes(series, patch_repo):
    vllm, folder = patch_repo
    export_patch_repo(folder, series)
    (folder / "vllm/__init__.py").write_text("FIXED = True\n")
    git(folder, "commit", "-qam", f"Say that it is fixed\n\n{HEADER}")

    assert export_patch_repo(folder, series) == ["say-that-it-is-fixed.patch", "series"]
    assert series_problems(series, ["a-probe"]) == []
    apply_patches(vllm.python)
    assert vllm.snapshot()["vllm/__init__.py"] == "FIXED = True\n"


def test_a_dropped_commit_removes_its_patch_and_no_other_file(series, patch_repo):
    (series / "draft.patch").touch()
    git(patch_repo[1], "reset", "-q", "--hard", "HEAD~")
    export_patch_repo(patch_repo[1], series)
    assert sorted(path.name for path in series.iterdir()) == ["draft.patch", "head.patch", "series"]


def test_uncommitted_work_is_not_silently_left_out(series, patch_repo):
    (patch_repo[1] / "vllm/new.py").write_text("x = 1\n")
    with pytest.raises(UsageError, match="uncommitted"):
        export_patch_repo(patch_repo[1], series)


@pytest.mark.slow
@pytest.mark.parametrize("upstream", current_pin().all_upstreams(), ids=lambda upstream: upstream.patch_folder.name)
def test_the_shipped_series_makes_the_round_trip_unchanged(upstream, tmp_path):
    variant, vllm = next(engine for engine in current_pin().engines() if upstream in current_pin().upstreams(*engine))
    stock = engine_python(variant, vllm=vllm, stock=True)
    copy = shutil.copytree(upstream.patch_folder, tmp_path / "series")
    create_patch_repo(find_installation(stock, upstream.name), copy, tmp_path / "repo")
    assert export_patch_repo(tmp_path / "repo", copy) == []
