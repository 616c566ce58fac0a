import os
import subprocess
from pathlib import Path

import pytest

from serving.errors import PatchError
from serving.patching.applier import apply_patches, pending_changes
from tests.fake_vllm import SOURCES

PATCHED = SOURCES | {
    "vllm/head.py": "def build():\n    first = 1\n    second = 3\n    return first * second\n",
    "vllm/router.py": "def route(x):\n    x = x * 2\n    return x\n",
    "vllm/shared.py": "ADDED = True\n",
}

pytestmark = pytest.mark.usefixtures("series")


def test_applying_twice_changes_nothing_the_second_time(fake_vllm):
    vllm = fake_vllm()
    assert len(apply_patches(vllm.python)) == 3
    assert apply_patches(vllm.python) == []
    assert vllm.snapshot() == PATCHED
    assert subprocess.check_output([vllm.python, "-c", "from vllm.router import route; print(route(1))"]) == b"2\n"


def test_a_hard_link_to_a_patched_file_keeps_the_stock_text(fake_vllm, tmp_path):
    vllm = fake_vllm()
    os.link(vllm.site / "vllm/head.py", tmp_path / "cached.py")
    apply_patches(vllm.python)
    assert (tmp_path / "cached.py").read_text() == SOURCES["vllm/head.py"]


def test_a_run_that_was_killed_between_files_is_completed(fake_vllm):
    vllm = fake_vllm()
    (vllm.site / "vllm/head.py").write_text(PATCHED["vllm/head.py"])
    assert {change.file.name for change in pending_changes(vllm.python)} == {"router.py", "shared.py"}
    apply_patches(vllm.python)
    assert vllm.snapshot() == PATCHED


def test_an_unpinned_version_is_rejected_by_name(fake_vllm):
    vllm = fake_vllm("0.1.2")
    with pytest.raises(PatchError, match=r"has vllm 0\.1\.2, but the patches are for"):
        apply_patches(vllm.python)
    assert vllm.snapshot() == SOURCES


@pytest.mark.parametrize("start", [SOURCES, PATCHED])
def test_a_file_modified_outside_any_hunk_is_rejected_by_name(fake_vllm, start):
    vllm = fake_vllm()
    (vllm.site / "vllm/router.py").write_text(start["vllm/router.py"] + "\n\n# mine\n")
    before = vllm.snapshot()
    with pytest.raises(PatchError, match=r"vllm/router\.py has been modified"):
        apply_patches(vllm.python)
    assert vllm.snapshot() == before


def test_one_changed_context_line_fails_the_whole_series(fake_vllm):
    sources = SOURCES | {"vllm/router.py": SOURCES["vllm/router.py"].replace("return x", "return  x")}
    vllm = fake_vllm(sources=sources)
    with pytest.raises(PatchError, match=r"'router' does not apply: vllm/router\.py: the hunk at line 1"):
        apply_patches(vllm.python)
    assert vllm.snapshot() == sources


def test_a_write_that_fails_part_way_is_rolled_back(fake_vllm, monkeypatch):
    vllm = fake_vllm()
    replace = Path.replace

    def fail_on_the_last_file(source, target):
        if target.name == "shared.py":
            raise OSError(28, "No space left on device", str(target))
        return replace(source, target)

    monkeypatch.setattr(Path, "replace", fail_on_the_last_file)
    with pytest.raises(PatchError, match=r"shared\.py: No space left"):
        apply_patches(vllm.python)
    assert vllm.snapshot() == SOURCES
