import subprocess
import sys
import time

import pytest

from serving.catalog import pin
from serving.environments import builder, store
from serving.environments.builder import engine_python, environment_name
from serving.errors import EngineError, PatchError, UsageError


@pytest.fixture
def fake_home(tmp_path, monkeypatch, series, fake_vllm):
    """A home whose stock engine is the three-file vLLM."""
    monkeypatch.setenv("PATCHBAY_HOME", str(tmp_path / "home"))
    monkeypatch.delenv("PATCHBAY_ENGINE_PYTHON", raising=False)
    store.engines_folder().mkdir(parents=True)
    fake_vllm().python.parents[1].rename(store.engines_folder() / environment_name("text", stock=True))


def route(python):
    return int(subprocess.check_output([python, "-c", "from vllm.router import route; print(route(1))"]))


def test_the_engines_hold_the_pinned_versions_and_the_plugin(patched_python, patched_omni_python):
    code = """
import importlib.metadata as m
print(m.version("vllm"), *(d.version for d in m.distributions(name="vllm-omni")))
print(*m.entry_points(group="vllm.platform_plugins").names)
"""
    pinned = pin.current_pin()
    text, omni = (subprocess.check_output([p, "-c", code], text=True) for p in (patched_python, patched_omni_python))
    assert text.split() == [pinned.vllm, "patchbay_cpu"]
    assert omni.split() == [pinned.omni_vllm, pinned.vllm_omni, "patchbay_cpu"]


@pytest.mark.usefixtures("fake_home")
def test_a_changed_patch_builds_a_new_engine_and_leaves_the_others_alone(series):
    first = engine_python()
    assert engine_python() == first
    (series / "series").write_text("head.patch\n")
    second = engine_python()
    assert [route(python) for python in (first, second, engine_python(stock=True))] == [2, 4, 4]
    assert builder.prune() == [first.parents[1]]
    assert (first.exists(), second.exists()) == (False, True)


@pytest.mark.usefixtures("fake_home")
def test_prune_keeps_an_engine_that_is_running(series):
    with subprocess.Popen([engine_python(), "-c", "input()"], stdin=subprocess.PIPE) as running:
        (series / "series").write_text("head.patch\n")
        assert builder.prune() == []
        running.communicate(b"\n")


def test_a_changed_lock_changes_both_names(tmp_path, monkeypatch):
    before = {environment_name("text"), environment_name("text", stock=True)}
    lock = tmp_path / "text.txt"
    lock.write_text(pin.current_pin().lock_file("text").read_text() + "six==1.17.0\n")
    monkeypatch.setattr(pin.Pin, "lock_file", lambda *_: lock)
    assert before.isdisjoint({environment_name("text"), environment_name("text", stock=True)})


@pytest.mark.usefixtures("fake_home")
def test_a_series_that_fails_leaves_no_engine_to_be_found_later(series):
    (series / "series").write_text("router.patch\n")
    for _ in range(2):
        with pytest.raises(PatchError, match="does not apply"):
            engine_python()


def test_a_killed_build_is_redone(tmp_path, monkeypatch):
    monkeypatch.setenv("PATCHBAY_HOME", str(tmp_path))
    code = """
import time
from serving.environments.store import build_once
def build(target):
    (target / "bin").mkdir(parents=True)
    (target / "bin/python").write_text("half")
    time.sleep(600)
build_once("engine", build, print)
"""
    with subprocess.Popen([sys.executable, "-c", code]) as builder:
        while builder.poll() is None and not list(tmp_path.glob("engines/*/bin/python")):
            time.sleep(0.05)
        builder.kill()

    def build(target):
        (target / "bin").mkdir(parents=True)
        (target / "bin/python").write_text("whole")

    assert (store.build_once("engine", build, print) / "bin/python").read_text() == "whole"


@pytest.mark.usefixtures("series")
def test_an_external_interpreter_must_be_patched(fake_vllm, monkeypatch):
    python = fake_vllm().python
    monkeypatch.setenv("PATCHBAY_ENGINE_PYTHON", str(python))
    with pytest.raises(EngineError, match="lacks these patches and may answer wrongly: head, router"):
        engine_python()
    builder.apply_patches(python)
    assert engine_python() == python
    with pytest.raises(EngineError, match="needs vllm-omni"):
        engine_python("omni")
    monkeypatch.setenv("PATCHBAY_ENGINE_PYTHON", "/no/such/python")
    with pytest.raises(UsageError, match="not a program"):
        engine_python()


def test_an_external_interpreter_gets_the_series_of_its_own_release(series, fake_vllm, monkeypatch):
    older = pin.current_pin().older_vllm[0]
    folder = pin.Upstream("vllm", older).patch_folder
    (folder / "old-head.patch").write_text((series / "head.patch").read_text())
    (folder / "series").write_text("old-head.patch\n")
    python = fake_vllm(f"{older}+cu129").python
    monkeypatch.setenv("PATCHBAY_ENGINE_PYTHON", str(python))
    assert [change.patches for change in builder.apply_patches(python)] == [("old-head",)]
    assert (builder.external_vllm(), engine_python(), engine_python(vllm=older)) == (older, python, python)
    with pytest.raises(EngineError, match=f"needs vLLM {pin.current_pin().vllm}, and .* has {older}"):
        engine_python(vllm=pin.current_pin().vllm)
