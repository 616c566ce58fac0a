"""Real engines on the CPU under `patchbay up`: a bare checkpoint, an adapter, a restart and a swap."""

import json
import random
import struct
import threading
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from serving.catalog.recipes import load_recipe
from serving.engine.http import http_request
from testkit.client import answer
from testkit.terminal import PATCHBAY, engine_of, running_stack, survivors

pytestmark = pytest.mark.slow

CHECKPOINT = load_recipe("demo").checkpoint
BARE = "SmolLM2-135M-Instruct"


def write_adapter(folder):
    """Strong enough to ruin the model, so that its use cannot be missed."""
    folder.mkdir()
    settings = {"peft_type": "LORA", "r": 8, "lora_alpha": 64, "target_modules": ["o_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(settings))
    draw, header, data = random.Random(0), {}, b""
    for layer in range(30):
        for part, shape in (("A", [8, 576]), ("B", [576, 8])):
            values = struct.pack(f"<{8 * 576}f", *(draw.gauss(0, 1) for _ in range(8 * 576)))
            tensor = {"dtype": "F32", "shape": shape, "data_offsets": [len(data), len(data) + len(values)]}
            header[f"base_model.model.model.layers.{layer}.self_attn.o_proj.lora_{part}.weight"] = tensor
            data += values
    text = json.dumps(header).encode()
    (folder / "adapter_model.safetensors").write_bytes(struct.pack("<Q", len(text)) + text + data)


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    folder = tmp_path_factory.mktemp("two")
    write_adapter(folder / "adapter")
    recipe = {"checkpoint": CHECKPOINT, "options": {"max-model-len": 512}, "gpus": {"cpu": {}}}
    (folder / "tuned.yaml").write_text(json.dumps(recipe | {"adapters": {"ruined": "./adapter"}}))
    command = [*PATCHBAY, "up", CHECKPOINT, folder / "tuned.yaml", "--gpu", "cpu", "--port", "{port}", "--spare"]
    # Only an engine on a GPU would get this by itself.
    with running_stack([*command, "--", "--middleware", "__main__.SleepRoutes"], folder) as stack:
        stack.wait_for(f"{BARE} is ready")
        stack.wait_for("tuned is ready")
        yield stack


def test_a_checkpoint_needs_no_recipe_and_its_start_prints_each_phase(stack):
    assert "Paris" in answer(stack.url, BARE)
    assert f"{CHECKPOINT} is served as '{BARE}' on the CPU" in stack.output
    lines = [line for line in stack.output.splitlines() if line.startswith(f"{BARE} (")]
    phases = list(dict.fromkeys(line.partition("): ")[2].partition(".")[0] for line in lines))
    optional = ("importing", "downloading", "warming up")
    assert [phase for phase in phases if phase not in optional] == ["loading", "being checked", "ready"]


def test_an_adapter_is_served_by_its_name(stack):
    assert "Paris" in answer(stack.url, "tuned")
    assert "Paris" not in answer(stack.url, "ruined")


def test_the_sleep_routes_need_their_secret_and_the_gateway_has_none(stack):
    server = stack.engine_core("tuned").parent()
    port, secret = int(server.cmdline()[-1]), {"X-Patchbay-Secret": server.environ()["PATCHBAY_SLEEP_SECRET"]}

    _, key = engine_of(stack.engine_log("tuned"), "tuned")

    def post(port, path, headers=None):
        return http_request("127.0.0.1", port, path, timeout=60, headers=key | (headers or {}), json=b"{}")[0]

    assert post(port, "/v1/completions", {"Authorization": "Bearer none"}) == 401
    assert {post(port, path) for path in ("/patchbay/sleep", "/sleep", "/collective_rpc")} == {404}
    assert post(int(stack.url.rpartition(":")[2]), "/patchbay/sleep", secret) == 404
    assert post(port, "/patchbay/sleep", secret) == 200
    with ThreadPoolExecutor() as threads:
        pending = threads.submit(answer, stack.url, "tuned")
        with pytest.raises(TimeoutError):
            pending.result(3)
        assert post(port, "/patchbay/wake", secret) == 200
        assert "Paris" in pending.result()


def test_after_its_core_is_killed_a_model_answers_again_and_the_other_loses_no_request(stack):
    recovered = threading.Event()

    def send_requests():
        while not recovered.wait(1):
            urllib.request.urlopen(f"{stack.url}/health").close()
            yield answer(stack.url, "tuned")

    core = stack.engine_core(BARE)
    server = core.parent()
    with ThreadPoolExecutor() as threads:
        other_answers = threads.submit(list, send_requests())
        core.kill()
        try:
            assert "Paris" in answer(stack.url, BARE)
        finally:
            recovered.set()
    assert other_answers.result()
    assert all("Paris" in each for each in other_answers.result())
    assert survivors([server], 1) == []
    processes = stack.descendants()
    stack.press_ctrl_c()
    assert stack.process.wait(120) == 0
    assert survivors(processes) == []


def test_a_swap_on_the_cpu_stops_the_engine_after_its_stream_finishes(tmp_path):
    command = [*PATCHBAY, "up", "demo", CHECKPOINT, "--gpu", "cpu", "--take-turns", "--turn", "0", "--port", "{port}"]
    with running_stack(command, tmp_path) as stack, ThreadPoolExecutor() as threads:
        stack.wait_for("demo is ready")
        core = stack.engine_core("demo")
        with openai.OpenAI(base_url=f"{stack.url}/v1", api_key="none", max_retries=0) as client:
            chunks = client.completions.create(
                model="demo", prompt="Once", max_tokens=40, stream=True, extra_body={"ignore_eos": True}
            )
            next(chunks)
            other = threads.submit(answer, stack.url, BARE)
            assert list(chunks)[-1].choices[0].finish_reason == "length"
        assert "Paris" in other.result()
        assert survivors([core], 0) == []
