"""The real supervisor and gateway, with faults injected into their engines."""

import contextlib
import json
import os
import resource
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import psutil
import pytest

from serving.engine.http import http_request
from testkit.client import answer
from testkit.terminal import engine_of, patchbay, running_stack, survivors
from testkit.waiting import eventually
from tests.gateway.harness import PARIS

pytestmark = [pytest.mark.slow, pytest.mark.timeout(180)]


class Model:
    def __init__(self, folder):
        folder.mkdir()
        self.folder, self.recipe = folder, folder.with_suffix(".yaml")
        (folder / "config.json").write_text("{}")
        self.recipe.write_text(json.dumps({"checkpoint": str(folder), "gpus": {"h200": {}}, "known-answers": PARIS}))

    @property
    def events(self):
        return (self.folder / "events").read_text().splitlines()

    @property
    def pid(self):
        return int((self.folder / "pid").read_text())

    def inject(self, fault):
        (self.folder / fault).touch()


@pytest.fixture
def a(tmp_path):
    return Model(tmp_path / "a")


@pytest.fixture
def b(tmp_path):
    return Model(tmp_path / "b")


@pytest.fixture
def up(tmp_path, host_with):
    (python := tmp_path / "python").write_text(
        f'#!/bin/sh\nexec "{sys.executable}" "{Path(__file__).with_name("faulty_engine.py")}" "$@"\n'
    )
    python.chmod(0o755)

    def start(models, *options, gpus=1, ready=True, env=None, shell=None):
        environment = os.environ | host_with(*["h200"] * gpus, FAULTY_PYTHON=str(python), PATCHBAY_HOME=str(tmp_path))
        command = [sys.executable, "-m", "tests.stack.faulty_up", "up", *(model.recipe for model in models), *options]
        command = [*(["bash", "-c", shell, "bash"] if shell else []), *command, "--port", "{port}"]
        stack = cleanup.enter_context(running_stack(command, tmp_path, environment | (env or {})))
        for model in models if ready else ():
            stack.wait_for(f"{model.folder.name} is ready", 60)
        return stack

    with contextlib.ExitStack() as cleanup:
        yield start


def phases(stack):
    models = json.loads(patchbay("status", "--url", stack.url, "--json").stdout)["models"]
    return [replica["phase"] for model in models for replica in model["replicas"]]


@pytest.mark.parametrize("fault", ["kill", "dead core", "hang"])
def test_a_request_survives_the_restart_of_its_engine(up, a, fault):
    stack, first = up([a]), a.pid
    [worker] = [each for each in stack.descendants() if each.ppid() == first]
    os.kill(first, signal.SIGKILL) if fault == "kill" else a.inject(f"{fault} {first}")
    if fault == "dead core":
        stack.wait_for("stopped working: /health answered 503", 30)
    assert answer(stack.url, "a") == "Paris, says a"
    assert a.events[:2] + a.events[-2:] == ["start", "guard", "spare", "guard"]
    assert survivors([worker], 1) == []
    log, crash_log = stack.engine_log("a"), stack.engine_log("a").with_suffix(".died.log")
    eventually(
        lambda: crash_log.exists() and b"%d \xff" % first in crash_log.read_bytes(), "the crashed process's output", 30
    )
    eventually(lambda: all(b"%d \xff" % pid in log.read_bytes() for pid in (first, a.pid)), "both in one log", 30)


def test_a_crash_loop_stops_and_says_why_while_the_other_model_serves(up, a, b):
    stack = up([a, b], "--no-spare", gpus=2)
    a.inject("no start")
    os.kill(a.pid, signal.SIGKILL)
    with pytest.raises(openai.InternalServerError, match="unavailable"):
        answer(stack.url, "a")
    stack.wait_for("The other engines keep running", 30)
    assert a.events.count("start") == 5
    assert "a has crashed 5 times in a row, so it stays down" in stack.output
    assert "given up: it exited with status 1" in patchbay("status", "--url", stack.url).stdout
    assert answer(stack.url, "b") == "Paris, says b"
    b.inject("no start")
    os.kill(b.pid, signal.SIGKILL)
    assert stack.process.wait(30) == 1


def test_a_first_start_that_fails_ends_with_its_cause_and_its_log(up, a):
    a.inject("no start")
    stack = up([a], ready=False)
    assert stack.process.wait(60) == 1
    assert stack.output.endswith(f"MemoryError: the GPU is full\nThe whole log: {stack.engine_log('a')}\n")
    assert a.events == ["start"]


def test_fifty_swaps_under_load_lose_no_request_and_cut_no_stream(up, a, b):
    stack = up([a, b], "--turn", "0")
    assert phases(stack) == ["ready", "asleep"]
    assert "--enable-sleep-mode" in (a.folder / "flags").read_text()

    def send_requests(model):
        while a.events.count("wake") < 25:
            for stream in (True, False):
                assert answer(stack.url, model, stream) == f"Paris, says {model}"

    with ThreadPoolExecutor(6) as threads:
        list(threads.map(send_requests, "ab" * 3))
    for model in (a, b):
        awake_periods = " ".join(model.events).split(" sleep ")
        assert (awake_periods[0], set(awake_periods[1:-1])) == ("start guard", {"wake guard"})
    processes = stack.descendants()
    stack.press_ctrl_c()
    assert stack.process.wait(30) == 0
    assert survivors(processes) == []


def test_an_engine_that_wakes_broken_serves_nothing_and_one_that_cannot_wake_is_restarted(up, a, b):
    stack = up([a, b])
    b.inject("garble")
    with pytest.raises(openai.InternalServerError, match="quarantined"):
        answer(stack.url, "b")
    stack.wait_for("b is quarantined, and gets no requests. Its check: degenerate: asked 'What is the capital", 10)
    a.inject("no wake")
    assert answer(stack.url, "a") == "Paris, says a"
    assert "The engine a failed while waking: it returned 500" in stack.output


@pytest.mark.parametrize(
    ("option", "phase", "back"), [("--sleep", "asleep", "wake"), ("--no-sleep", "stopped until it is needed", "spare")]
)
def test_an_idle_model_sleeps_until_its_next_request(up, a, option, phase, back):
    stack = up([a], "--idle", "1", option)
    eventually(lambda: phases(stack) == [phase], "it to sleep", 30)
    with openai.OpenAI(base_url=f"{stack.url}/v1", api_key="none") as client:
        assert [model.id for model in client.models.list()] == ["a"]
    assert answer(stack.url, "a") == "Paris, says a"
    assert back in a.events


def gateway_of(stack):
    return next(each for each in psutil.Process(stack.process.pid).children() if "gateway" in each.cmdline())


def answers(stack, model):
    with contextlib.suppress(openai.APIConnectionError, openai.InternalServerError):
        return answer(stack.url, model) == f"Paris, says {model}"


def test_a_request_that_cannot_wait_wakes_its_model_for_the_retry(up, a, b):
    stack = up([a, b], "--wait", "0")
    with openai.OpenAI(base_url=f"{stack.url}/v1", api_key="none") as client:
        assert [model.id for model in client.models.list()] == ["a", "b"]
    with pytest.raises(openai.InternalServerError, match="asleep"):
        answer(stack.url, "b")
    eventually(lambda: b.events[-2:] == ["wake", "guard"], "its wake", 30)
    # Though it is idle, it does not yield to the next rejected request before it has served one.
    assert not answers(stack, "a")
    eventually(lambda: answers(stack, "b"), "the retry", 30)
    assert b.events.count("wake") == 1


def test_a_crashed_gateway_comes_back_without_its_folder_and_the_models_stay_loaded(up, a, b):
    stack = up([a, b], "--turn", "0")
    folder = stack.engine_log("a").parent
    folder.rename(folder.with_name("moved"))
    with contextlib.suppress(IsADirectoryError):
        folder.touch()
    gateway_of(stack).kill()
    stack.wait_for("The gateway was killed", 30)
    eventually(lambda: answers(stack, "a"), "the new gateway", 60)
    assert answer(stack.url, "b") == "Paris, says b"
    for model in (a, b):
        assert not {"spare", "asked while asleep"} & set(model.events)
        assert model.events.count("start") == 1


def test_an_engine_that_crashes_before_up_has_seen_it_serve_is_restarted(up, a):
    a.inject("slow guard")
    stack = up([a], ready=False)
    eventually(lambda: (a.folder / "events").exists() and "guard" in a.events, "its check", 60)
    stack.process.send_signal(signal.SIGSTOP)
    (a.folder / "slow guard").unlink()
    eventually(lambda: answers(stack, "a"), "its first answer", 30)
    os.kill(first := a.pid, signal.SIGKILL)
    stack.process.send_signal(signal.SIGCONT)
    eventually(lambda: answers(stack, "a") and a.pid != first, "its restart", 60)


def test_an_engine_restarts_once_the_host_can_start_it_again(up, a, tmp_path):
    stack, first = up([a], "--no-spare"), a.pid
    supervisor = psutil.Process(stack.process.pid)
    limits = supervisor.rlimit(resource.RLIMIT_NOFILE)
    (tmp_path / "python").rename(tmp_path / "away")
    supervisor.rlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
    os.kill(first, signal.SIGKILL)
    stack.wait_for("Too many open files. Trying again", 30)
    supervisor.rlimit(resource.RLIMIT_NOFILE, limits)
    stack.wait_for("No such file or directory. Trying again", 30)
    (tmp_path / "away").rename(tmp_path / "python")
    assert answer(stack.url, "a") == "Paris, says a"
    assert a.pid != first


@pytest.mark.parametrize("shell", ['exec "$@" <&- >&- 2>&-', 'exec "$@" > >(head -c 1) 2>&1'], ids=["closed", "head"])
def test_up_serves_and_restarts_with_no_output_and_a_full_disk(up, a, tmp_path, shell):
    full = 'port=${@: -1}; mkdir -p "$PATCHBAY_HOME/runs/$port"; cd "$PATCHBAY_HOME/runs/$port"; '
    full += 'mkdir gateway.yaml; ln -s /dev/full gateway.log; ln -s /dev/full engine-a.log; cd "$OLDPWD"; '
    stack = up([a], ready=False, shell=full + shell)
    eventually(lambda: answers(stack, "a"), "its start", 60)
    shutil.rmtree(tmp_path / "runs", ignore_errors=True)
    os.kill(first := a.pid, signal.SIGKILL)
    eventually(lambda: answers(stack, "a") and a.pid != first, "its restart", 60)
    stack.process.terminate()
    assert stack.process.wait(30) == 0


def test_an_engine_accepts_only_the_gateways_key_and_gets_none_of_its_secrets(up, a, tmp_path):
    secrets = {"PATCHBAY_API_KEYS": "# ours\n sk-one\nsk-two", "PATCHBAY_STORE": str(tmp_path / "usage.db")}
    stack = up([a], env=secrets | {"VLLM_API_KEY": "sk-users"})
    log, engine = stack.engine_log("a"), psutil.Process(a.pid)
    url, own = engine_of(log)
    keys = [{}, {"Authorization": "Bearer sk-one"}, {"Authorization": "Bearer sk-users"}, own]
    port = int(url.rpartition(":")[2])
    assert [http_request("127.0.0.1", port, "/v1/models", timeout=30, headers=key)[0] for key in keys] == [
        401,
        401,
        401,
        200,
    ]
    assert not secrets.keys() & engine.environ().keys()
    visible = stack.output + " ".join([*engine.cmdline(), *gateway_of(stack).cmdline()])
    assert engine.environ()["VLLM_API_KEY"] not in visible and "sk-one" not in visible
    assert "VLLM_API_KEY is not used" in stack.output
    line = next(line for line in stack.output.splitlines() if line.startswith("curl "))
    assert (
        b"Paris" in subprocess.run(["sh", "-c", line], env=os.environ | secrets, capture_output=True, check=True).stdout
    )
    assert {path.stat().st_mode & 0o077 for path in (log.parent, *log.parent.iterdir())} == {0}
