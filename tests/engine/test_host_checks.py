import shutil
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import pytest

from serving.catalog.gpus import find_gpu
from serving.catalog.plan import Overrides, plan_launch
from serving.catalog.recipes import load_recipe
from serving.engine.hardware import Device
from serving.engine.host_checks import check_host
from serving.engine.launch import Launch
from serving.errors import EngineError
from tests.terminal import patchbay

COMPATIBLE = {"VLLM_ENABLE_CUDA_COMPATIBILITY": "1"}


def launch_of(recipe="demo", gpu="cpu", driver="580.95.05", **overrides):
    plan = plan_launch(load_recipe(recipe), find_gpu(gpu), Overrides(**{"checkpoint": "/weights", **overrides}))
    card = plan.gpu.card
    devices = [Device(n, f"GPU-{n}", card.device_name, card.capability, None, driver) for n in range(plan.gpu_count)]
    return Launch(plan=plan, devices=devices, host="127.0.0.1", port=8000)


def problem(launch, environment):
    try:
        check_host(launch, environment)
    except EngineError as error:
        return str(error)
    return None


@pytest.mark.parametrize(
    ("gpu", "driver", "environment", "ending"),
    [
        ("h200", "580.65.06", {}, None),
        ("h200", "570.86.15", {}, "compatibility libraries."),
        ("h200", "570.86.15", COMPATIBLE, None),
        ("h200", "525.60.13", COMPATIBLE, "Upgrade the host's driver."),
        ("rtx5090", "575.57.08", COMPATIBLE, "Upgrade the host's driver."),
        ("rtx5090", "575.57.08", {"CUDA_VERSION": "12.9.1", "PATCHBAY_ENGINE_PYTHON": "python3"}, None),
        # The locked engine brings its own CUDA, whatever toolkit the host has.
        ("rtx5090", "575.57.08", {"CUDA_VERSION": "12.9.1"}, "Upgrade the host's driver."),
    ],
)
def test_an_old_driver(gpu, driver, environment, ending):
    said = problem(launch_of("gemma-4", gpu, driver), environment)
    assert said is None if ending is None else said.endswith(ending) and driver in said


@pytest.mark.parametrize(
    ("recipe", "count", "mib", "refused"),
    [
        ("gemma-4", 1, 64, False),
        ("gemma-4", 4, 64, True),
        ("gemma-4", 4, 2048, False),
        ("gemma-4", 4, 0, False),
        ("qwen3-omni", 1, 64, True),
    ],
)
def test_small_shared_memory(monkeypatch, recipe, count, mib, refused):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(total=mib * 2**20, free=mib * 2**20))
    said = problem(launch_of(recipe, "b200", gpu_count=count), {})
    assert ("has 64 MiB free" in said and "--shm-size" in said) if refused else said is None


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        _, _, name, _, revision, _ = self.path.split("/")
        token = self.headers.get("Authorization")
        self.server.paths.append(self.path)
        if name == "gated" and token != "Bearer good":
            status, code = 403 if token else 401, "GatedRepo"
        elif revision != "main":
            status, code = 404, "RevisionNotFound"
        else:
            status, code = {"private": 401, "busy": 503}.get(name, 307), None
        self.send_response(status)
        self.send_header("Location", "/elsewhere")
        if code:
            self.send_header("X-Error-Code", code)
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path):
    with HTTPServer(("127.0.0.1", 0), Hub) as server:
        server.paths = []
        server.env = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path)}
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize(
    ("overrides", "environment", "message"),
    [
        ({"checkpoint": "org/open"}, {}, None),
        ({"checkpoint": "org/busy"}, {}, None),
        ({"checkpoint": "org/gated"}, {"HF_TOKEN": ""}, "set HF_TOKEN"),
        ({"checkpoint": "org/gated"}, {"HF_TOKEN": "other"}, "check that HF_TOKEN"),
        ({"checkpoint": "org/gated"}, {"HF_TOKEN": "good\r"}, None),
        ({"checkpoint": "org/private"}, {}, "org/private was not found on the hub"),
        ({"checkpoint": "org/open", "revision": "refs/pr/9"}, {}, "has no revision 'refs/pr/9'"),
    ],
)
def test_what_the_hub_says(hub, overrides, environment, message):
    said = problem(launch_of(**overrides), hub.env | environment)
    assert said is None if message is None else message in said
    assert len(hub.paths) == 1


def test_a_token_from_a_login_counts(hub, tmp_path):
    (tmp_path / "token").write_text("good\n")
    assert problem(launch_of(checkpoint="org/gated"), hub.env) is None


def test_offline_needs_the_cache_and_a_cached_checkpoint_needs_no_hub(hub, tmp_path):
    launch, offline = launch_of(checkpoint="org/gated"), hub.env | {"HF_HUB_OFFLINE": "1"}
    assert f"not in {tmp_path}/hub" in problem(launch, offline)
    (snapshot := tmp_path / "hub/models--org--gated/snapshots/abc").mkdir(parents=True)
    (snapshot / "config.json").write_text("{}")
    (snapshot.parents[1] / "refs").mkdir()
    (snapshot.parents[1] / "refs/main").write_text("abc")
    assert "Revision 'v2' of org/gated is not in" in problem(launch_of(checkpoint="org/gated", revision="v2"), offline)
    assert (problem(launch, offline), problem(launch, hub.env), hub.paths) == (None, None, [])


def test_a_hub_that_is_down_is_left_to_vllm(hub):
    hub.shutdown()
    hub.server_close()
    assert problem(launch_of(checkpoint="org/gated"), hub.env) is None


def test_serve_prints_one_line_for_a_gated_checkpoint(hub):
    done = patchbay("serve", "demo", "--checkpoint", "org/gated", env=hub.env | {"HF_TOKEN": ""})
    [line] = done.stderr.splitlines()
    assert (done.returncode, line.startswith("patchbay: org/gated is gated.")) == (1, True)
