"""`patchbay patches rebase`, with real git, from the three-file vLLM to a release that changed it."""

import shutil

import pytest
from typer.testing import CliRunner

from serving.catalog import pin
from serving.cli.app import build_app
from serving.errors import UsageError
from serving.messages.probes import Presence
from serving.patching.applying import apply_patches
from serving.patching.series import read_series
from serving.patching.workbench import git
from serving.repinning import move
from serving.verify.probing import ProbeResult
from tests.small_vllm import SOURCES

NEW = "9.9.9"


@pytest.fixture
def release(tmp_path, monkeypatch, series, small_vllm):
    """Makes the new release of these sources. Installing, locking and probing have tests of their own."""
    monkeypatch.setenv("PATCHBAY_HOME", str(tmp_path / "home"))
    monkeypatch.setattr(pin, "CONFIGS", shutil.copytree(pin.CONFIGS, tmp_path / "configs"))
    monkeypatch.setattr(move, "compile_lock", lambda wanted, lock: shutil.copy(wanted, lock))
    old = small_vllm()
    monkeypatch.setattr(move, "engine_python", lambda **_: old.python)
    (series / "router.patch").write_text((series / "router.patch").read_text().replace("a-probe", "router-probe"))

    def publish(sources, router=Presence.PRESENT):
        new = small_vllm(NEW, sources, "new")
        probes = [ProbeResult("a-probe", Presence.PRESENT, ""), ProbeResult("router-probe", router, "")]
        monkeypatch.setattr(move, "locked_python", lambda *_: new.python)
        monkeypatch.setattr(move, "run_probes", lambda _: probes)
        return new

    yield publish
    pin.current_pin.cache_clear()


def rebase(*flags, vllm=NEW):
    return CliRunner().invoke(build_app(), ["patches", "rebase", "--vllm", vllm, *flags], catch_exceptions=False)


def carried():
    return [patch.name for patch in read_series(pin.Upstream("vllm", NEW).patch_folder)]


def test_patches_follow_a_renamed_file_and_the_pin_moves(release):
    before = pin.current_pin()
    sources = {path.replace("router", "routing"): text for path, text in SOURCES.items()}
    new = release(sources | {"vllm/head.py": "import os\n\n" + SOURCES["vllm/head.py"]})
    assert rebase().exit_code == 0

    after = pin.current_pin()
    assert after.vllm_versions() == (NEW, before.omni_vllm)
    assert after.upstreams("omni") == before.upstreams("omni")
    assert after.lock_file("text").read_text() == f"vllm[audio]=={NEW}\n"
    assert f"vllm-openai:v{NEW}\n" in (pin.release_folder(NEW) / "release.yaml").read_text()
    apply_patches(new.python)
    assert new.snapshot()["vllm/routing.py"].count("x * 2") == 1
    assert "return first * second" in new.snapshot()["vllm/head.py"]


def test_a_patch_whose_probes_find_nothing_is_left_behind_though_it_would_conflict(release):
    release(SOURCES | {"vllm/router.py": "route = None\n"}, router=Presence.ABSENT)
    result = rebase()
    assert (result.exit_code, carried()) == (0, ["head"])
    assert "not-needed   router" in result.stdout


@pytest.fixture
def paused(release, tmp_path):
    new = release(SOURCES | {"vllm/router.py": SOURCES["vllm/router.py"].replace("x * 2", "2 * x")})
    result = rebase()
    file = tmp_path / "home/rebase" / NEW / "source/vllm/router.py"
    assert result.exit_code == 1
    assert "conflicts    router" in result.stdout
    assert str(file) in result.stdout
    return new, file


def test_a_conflict_pauses_until_it_is_resolved(paused):
    new, file = paused
    assert rebase().exit_code == 1
    git(file.parents[1], "add", "--all")
    assert rebase("--continue").exit_code == 1, "the conflict's markers are still in the file"
    assert NEW not in pin.pin_file().read_text()
    assert not pin.release_folder(NEW).exists()

    file.write_text("def route(x):\n    return 2 * x\n")
    git(file.parents[1], "add", "--all")
    assert (rebase().exit_code, carried()) == (0, ["head", "router"])
    apply_patches(new.python)
    assert new.snapshot()["vllm/router.py"] == "def route(x):\n    return 2 * x\n"


def test_a_skipped_patch_is_reported_with_its_fault(paused):
    git(paused[1].parents[1], "rebase", "--skip")
    [line] = (line for line in rebase().stdout.splitlines() if line.startswith("left-out     router"))
    assert "the fault is still there" in line


def test_an_aborted_move_leaves_nothing(paused):
    assert rebase("--abort").exit_code == 0
    assert not paused[1].exists()
    with pytest.raises(UsageError, match="No move"):
        rebase("--continue")


@pytest.mark.usefixtures("release")
@pytest.mark.parametrize(("vllm", "cause"), [("../..", "not a version"), (pin.current_pin().vllm, "has a series")])
def test_a_bad_target_is_refused_at_once(vllm, cause):
    with pytest.raises(UsageError, match=cause):
        rebase(vllm=vllm)
