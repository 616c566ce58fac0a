"""The launcher's early engine core, with real processes and stubs for vLLM's modules."""

import json
import socket
import subprocess
import sys

import pytest

from serving.engine.launch import LAUNCHER

CORE = """
import gc, json, os
from vllm.launcher_hooks import hooks

SETTING, IMPORTED_WITH_LATE = os.environ.get("SETTING"), "LATE" in set(os.environ)

def run(status, **_):
    hooks.unfreeze_heap()
    print("frozen" if gc.get_freeze_count() else "thawed")
    print(json.dumps({"setting": SETTING, "early": not IMPORTED_WITH_LATE, "late": os.environ["LATE"]}), flush=True)
    raise SystemExit(status)
"""
SERVER = """
import multiprocessing, os, socket, sys, types
from launcher import EarlyCore, stand_by
from vllm.launcher_hooks import hooks

hooks.adopt_core = EarlyCore(["core", *{later}], {shared}).adopt
import core
context, name = multiprocessing.get_context("spawn"), "EngineCore"
keywords = dict(status=7, vllm_config=types.SimpleNamespace(cache_config=types.SimpleNamespace()))
os.environ["LATE"] = "yes"
{change}
hooks.before_engines()
if not (process := hooks.adopt_core(name, core.run, keywords)):
    process = context.Process(target=core.run, name=name, kwargs=keywords)
    process.start()
{after}
# As vLLM reads the status: it works only for a child of its own.
raise SystemExit(os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT).si_status)
"""


@pytest.fixture(params=[None, ["core"]], ids=["spawned", "forked"])
def command(request, tmp_path, monkeypatch, patched_python):
    (tmp_path / "vllm").mkdir()
    (hooks,) = patched_python.parents[1].glob("lib/*/site-packages/vllm/launcher_hooks.py")
    (tmp_path / "vllm" / hooks.name).symlink_to(hooks)
    (tmp_path / "core.py").write_text(CORE)
    (tmp_path / "launcher.py").symlink_to(LAUNCHER)
    monkeypatch.chdir(tmp_path)
    defaults = {"change": "", "later": (), "after": "", "shared": request.param}
    return lambda **parts: [sys.executable, "-uc", SERVER.format(**defaults | parts)]


@pytest.fixture
def serve(command):
    def run(change="", **parts):
        return subprocess.run(command(change=change, **parts), capture_output=True, text=True, timeout=60, check=False)

    return run


def report_of(done):
    assert done.returncode == 7, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


def test_the_early_process_becomes_the_core_with_the_servers_variables(serve):
    assert report_of(serve()) == {"setting": None, "early": True, "late": "yes"}


def test_a_core_whose_imports_read_a_variable_that_has_changed_is_not_used(serve):
    done = serve("os.environ['SETTING'] = 'new'")
    assert report_of(done) == {"setting": "new", "early": False, "late": "yes"}
    assert "its imports read SETTING" in done.stdout


@pytest.mark.parametrize(
    "obstacle",
    [
        {"later": ["a_module_that_is_missing"]},
        {"change": "keywords['queue'] = context.Queue()"},
        {"change": "name = 'EngineCore_DP0'"},
        {"change": "context.set_executable(sys.executable.replace('/bin/', '/bin/./'))"},
    ],
    ids=["an import fails", "a queue", "data parallel", "numactl"],
)
def test_vllm_spawns_the_core_when_the_early_one_is_unusable(serve, obstacle):
    assert report_of(serve(**obstacle)) == {"setting": None, "early": False, "late": "yes"}


@pytest.mark.parametrize("failure", ["raise SystemExit(2)", "os._exit(2)"])
def test_a_server_that_fails_first_leaves_no_core_waiting(serve, failure):
    # The core shares the server's output, which therefore ends only when both have.
    assert serve(failure).returncode == 2


@pytest.mark.parametrize(("sized_last", "heap"), [(True, "frozen"), (False, "thawed")])
def test_the_heap_stays_frozen_only_where_the_cache_is_sized_last(serve, sized_last, heap):
    change = f"keywords['vllm_config'].cache_config.enable_extensible_kv_cache = {sized_last}"
    assert serve(change).stdout.split()[0] == heap


@pytest.mark.parametrize("needed", [True, False])
def test_a_spare_takes_the_port_and_starts_its_core_only_once_it_is_activated(command, needed):
    with socket.create_server(("127.0.0.1", 0)) as serving:
        address = serving.getsockname()
        change = f"stand_by(0); port = socket.socket(); hooks.bind(port, {address}); print('prepared')"
        words = command(change=change, after="print(port.getsockname())")
        spare = subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        assert spare.stdout.readline() == "prepared\n"
    output, _ = spare.communicate("\n" if needed else "", timeout=60)
    assert (spare.returncode, str(address) in output, '"early": true' in output) == (7 * needed, needed, needed)
