"""`patchbay patches rebase`, with real git, from the three-file vLLM to a release that changed it."""

import re
import shutil

import pytest
from typer.testing import CliRunner

from serving.catalog import pin
from serving.cli.app import build_app
from serving.errors import UsageError
from serving.messages.probes import Presence
from serving.patching.applier import apply_patches
from serving.patching.patch_repo import git
from serving.patching.series import read_series
from serving.repinning import move, pin_files
from serving.verify.probe_runner import ProbeResult
from tests.fake_vllm import PATCHES, SOURCES

NEW = "9.9.9"


def keep_seed(wanted, lock):
    lock.write_text(wanted.read_text() + lock.read_text())


@pytest.fixture
def release(tmp_path, monkeypatch, series, fake_vllm):
    """Return a function that fakes a new release from sources. Installing, locking and probing are mocked."""
    monkeypatch.setenv("PATCHBAY_HOME", str(tmp_path / "home"))
    monkeypatch.setattr(pin, "CONFIGS", shutil.copytree(pin.CONFIGS, tmp_path / "configs"))
    monkeypatch.setattr(pin_files, "compile_lock", keep_seed)
    old = fake_vllm()
    monkeypatch.setattr(move, "engine_python", lambda *_, **__: old.python)
    (series / "router.patch").write_text((series / "router.patch").read_text().replace("a-probe", "router-probe"))

    def publish(sources, router=Presence.PRESENT):
        new = fake_vllm(NEW, sources, "new")
        probes = [ProbeResult("a-probe", Presence.PRESENT, ""), ProbeResult("router-probe", router, "no Router")]
        monkeypatch.setattr(move, "locked_python", lambda *_: new.python)
        monkeypatch.setattr(move, "run_probes", lambda _: probes)
        return new

    yield publish
    pin.current_pin.cache_clear()


def rebase(*flags, vllm=NEW):
    return CliRunner().invoke(build_app(), ["patches", "rebase", "--vllm", vllm, *flags], catch_exceptions=False)


def rebased_patches():
    return [patch.name for patch in read_series(pin.Upstream("vllm", NEW).patch_folder)]


def test_patches_follow_a_renamed_file_and_the_pin_moves(release):
    before = pin.current_pin()
    previous_lock = before.lock_file("text").read_text()
    sources = {path.replace("router", "routing"): text for path, text in SOURCES.items()}
    new = release(sources | {"vllm/head.py": "import os\n\n" + SOURCES["vllm/head.py"]})
    assert rebase().exit_code == 0

    after = pin.current_pin()
    assert after.vllm_versions() == (NEW, before.omni_vllm)
    assert after.upstreams("omni") == before.upstreams("omni")
    assert after.lock_file("text").read_text() == f"vllm[audio]=={NEW}\n{previous_lock}"
    assert not pin.release_folder(before.vllm).exists()
    assert not before.upstreams("text")[0].patch_folder.exists()
    assert after.lock_file("omni").exists()
    assert (rebase().exit_code, rebased_patches()) == (0, ["head", "router"]), "a second run changes nothing"
    assert f"vllm-openai:v{NEW}\n" in (pin.release_folder(NEW) / "release.yaml").read_text()
    apply_patches(new.python)
    assert new.snapshot()["vllm/routing.py"].count("x * 2") == 1
    assert "return first * second" in new.snapshot()["vllm/head.py"]


def test_a_patch_whose_bug_is_fixed_upstream_is_dropped_without_a_conflict(release):
    release(SOURCES | {"vllm/router.py": "route = None\n"}, router=Presence.ABSENT)
    result = rebase()
    assert (result.exit_code, rebased_patches()) == (0, ["head"])
    assert "not-needed   router" in result.stdout


@pytest.fixture
def paused(release, tmp_path):
    new = release(SOURCES | {"vllm/router.py": SOURCES["vllm/router.py"].replace("x * 2", "2 * x")})
    result = rebase()
    [file] = tmp_path.glob("home/rebase/*/vllm/vllm/router.py")
    assert result.exit_code == 1
    assert "conflicts    router" in result.stdout
    assert str(file) in result.stdout
    assert "\nCause: " in result.stdout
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
    assert (rebase().exit_code, rebased_patches()) == (0, ["head", "router"])
    apply_patches(new.python)
    assert new.snapshot()["vllm/router.py"] == "def route(x):\n    return 2 * x\n"


@pytest.mark.parametrize(
    ("verdict", "status", "pattern"),
    [
        (Presence.PRESENT, 1, "lost +router .*the bug is still there"),
        (Presence.COULD_NOT_RUN, 1, "lost +router .*router-probe: no Router"),
        (Presence.NOT_APPLICABLE, 0, "left-out +router"),
    ],
)
def test_a_skipped_patch_is_lost_unless_its_code_is_gone(release, tmp_path, verdict, status, pattern):
    release(SOURCES | {"vllm/router.py": "route = None\n"}, router=verdict)
    assert rebase().exit_code == 1
    git(next(tmp_path.glob("home/rebase/*/vllm")), "rebase", "--skip")
    result = rebase()
    assert (result.exit_code, rebased_patches()) == (status, ["head"])
    assert re.search(pattern, result.stdout)


def test_the_omni_pin_moves_with_both_of_its_series(release, series, fake_vllm, monkeypatch):
    before = pin.current_pin()
    older, omni = (upstream.patch_folder for upstream in before.upstreams("omni"))
    shutil.copytree(series, older, dirs_exist_ok=True)
    (omni / "stage.patch").write_text(PATCHES["head.patch"].replace("vllm/", "vllm_omni/"))
    (omni / "series").write_text("stage.patch\n")
    old, new = fake_vllm(before.omni_vllm, folder="old"), release(SOURCES | {"vllm/more.py": "x = 1\n"})
    monkeypatch.setattr(move, "engine_python", lambda *_, **__: old.python)
    old.add_omni(before.vllm_omni, {"vllm_omni/head.py": SOURCES["vllm/head.py"]})
    new.add_omni("9.9.9rc1", {"vllm_omni/head.py": "import os\n\n" + SOURCES["vllm/head.py"]})
    assert rebase("--vllm-omni", "9.9.9rc1").exit_code == 0

    after = pin.current_pin()
    assert (after.vllm_versions(), after.vllm_omni) == ((before.vllm, NEW), "9.9.9rc1")
    assert after.lock_file("omni").read_text().startswith(f"vllm[audio]=={NEW}\nvllm-omni==9.9.9rc1\n")
    assert after.lock_file("text", NEW).exists()
    assert sorted(series.parent.iterdir()) == sorted(upstream.patch_folder for upstream in after.all_upstreams())
    assert not pin.release_folder(before.omni_vllm).exists()
    apply_patches(new.python)
    assert "second = 3" in (new.site / "vllm_omni/head.py").read_text()
    assert "first * second" in new.snapshot()["vllm/head.py"]


def test_an_aborted_move_leaves_nothing(paused):
    assert rebase("--abort").exit_code == 0
    assert not paused[1].exists()
    with pytest.raises(UsageError, match="No move"):
        rebase("--continue")


@pytest.mark.usefixtures("release")
@pytest.mark.parametrize(("vllm", "cause"), [("../..", "not a version"), (pin.current_pin().omni_vllm, "has a series")])
def test_a_bad_target_version_is_rejected_immediately(vllm, cause):
    with pytest.raises(UsageError, match=cause):
        rebase(vllm=vllm)
