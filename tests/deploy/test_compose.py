"""compose.yaml under Docker Compose. The tests that start containers share three engine starts, and run in order."""

import functools
import json
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from serving.catalog.documents import load_document
from serving.catalog.pin import current_pin
from serving.catalog.recipes import load_recipe, shipped_recipe_names
from serving.engine.ports import reserved_port
from serving.gateway.config.schema import GatewayConfig
from testkit.waiting import eventually
from tests.deploy.client import answer, curl, listed_models, requests_counted, stream
from tests.deploy.images import NEWEST, OLDER, REGISTRY, VERSION, inspect, kind_of, reference
from tests.deploy.tools import run

pytestmark = pytest.mark.deploy

PROJECT = "patchbay-test"
ODD_FOLDER = '/models/it\'s: "a" \\n #b'
SNAPSHOTS = "/cache/huggingface/hub/models--HuggingFaceTB--SmolLM2-135M-Instruct/snapshots"


def compose(*arguments, env_file=os.devnull, check=True, **settings):
    return run("docker", "compose", "-p", PROJECT, "--env-file", env_file, *arguments, env=settings, check=check)


@functools.cache
def resolved_config(*arguments, **settings):
    return compose(*arguments, "config", "--format=json", **settings).stdout


def services(*arguments, **settings):
    return json.loads(resolved_config(*arguments, **settings))["services"]


def container(service):
    """Return a container's name, for plain `docker` commands. Compose takes over a second to load the project."""
    return f"{PROJECT}-{service}-1"


def gateway_urls():
    listed = run("docker", "ps", "--quiet", f"--filter=name={PROJECT}-gateway-").stdout.split()
    return [f"http://{run('docker', 'port', each, '8000').stdout.strip()}" for each in listed]


def up(*arguments, **settings):
    done = compose(*arguments, "up", "--wait", "--wait-timeout=900", check=False, **settings)
    assert done.returncode == 0, done.output[-4000:] + compose("--profile=*", "logs", "--tail=60").output


def remove_project():
    compose("--profile=*", "down", "--volumes", "--timeout=1")


@pytest.fixture(scope="module")
def url(base, cpu_base):
    """The gateway's URL, after a plain `up` has built the engine's image and the demo has answered one request."""
    with reserved_port() as port:
        url = f"http://127.0.0.1:{port}"
    with pytest.MonkeyPatch.context() as patch:
        for name, value in {"REGISTRY": REGISTRY, "PYTHON_BASE": cpu_base, "PORT": str(port)}.items():
            patch.setenv(name, value)
        run("docker", "rmi", reference("cpu"), reference("gateway"), check=False)
        # The engine's base has nearly every package already, which would hide one that the gateway's image lacks.
        compose("build", "gateway", PYTHON_BASE=base)
        try:
            up()
            answer(url, "demo")
            yield url
        finally:
            remove_project()


def test_without_a_profile_only_the_demo_runs_and_only_loopback_is_published(docker):
    plain = services()
    assert plain.keys() == {"demo", "gateway"}
    assert [(port["host_ip"], port["target"]) for port in plain["gateway"]["ports"]] == [("127.0.0.1", 8000)]
    assert "deploy" not in plain["demo"]
    assert [name for name, service in services("--profile=*", GPU="b200").items() if "ports" in service] == ["gateway"]


@pytest.mark.parametrize("name", [name for name in shipped_recipe_names() if name not in ("demo", "glm-5.3-bf16")])
def test_a_profile_serves_its_recipe_on_gpus_without_the_demo(docker, name):
    found = services("--profile=*", GPU="b200")
    assert {key for key, service in found.items() if name in service.get("profiles", [name])} == {name, "gateway"}
    engine, recipe = found[name], load_recipe(name)
    assert engine["image"].endswith(f"patchbay:{VERSION}-{kind_of('b200', recipe.engine, recipe.vllm)}")
    assert engine["build"]["args"].items() >= {"GPU": "b200", "VARIANT": recipe.engine}.items()
    assert engine["command"] == [name]
    assert engine["deploy"]["resources"]["reservations"]["devices"][0]["capabilities"] == ["gpu"]
    assert engine["environment"].get("CUDA_VISIBLE_DEVICES") is None


def image_and_release(service):
    return service["image"].removeprefix(f"patchbay:{VERSION}-"), service["environment"].get("PATCHBAY_VLLM")


@pytest.mark.parametrize(
    ("settings", "gemma", "llama", "custom"),
    [
        ({}, "", "", ""),
        ({"GEMMA_4_VLLM": OLDER, "CUSTOM_VLLM": OLDER}, OLDER, "", OLDER),
        ({"PATCHBAY_VLLM": OLDER, "GEMMA_4_VLLM": NEWEST}, NEWEST, OLDER, OLDER),
    ],
)
def test_a_recipe_on_an_older_vllm_gets_the_image_of_its_release(docker, settings, gemma, llama, custom):
    found = services("--profile=*", GPU="H100", REGISTRY="", **settings)
    for name, vllm in {"gemma-4": gemma, "llama-4": llama, "custom": custom}.items():
        assert image_and_release(found[name]) == (f"h200-vllm{OLDER}" if vllm == OLDER else "h200", vllm)
        assert found[name]["build"]["args"].get("VLLM_VERSION") == (OLDER if vllm == OLDER else None)
    assert image_and_release(found["qwen3-omni"]) == ("h200-omni", None)


@pytest.mark.parametrize("vllm", ["", current_pin().vllm_for("omni")])
def test_a_custom_omni_recipe_gets_the_omni_image(docker, vllm):
    custom = services("--profile=custom", GPU="b200", REGISTRY="", CUSTOM_OMNI="1", CUSTOM_VLLM=vllm)["custom"]
    assert image_and_release(custom) == ("b200-omni", vllm)


def test_base_applies_to_each_release_without_its_own_base_variable(docker):
    own = f"BASE_{NEWEST.replace('.', '_')}"
    for settings, expected in [({"BASE": "any"}, ["any", "any"]), ({"BASE": "any", own: "new"}, ["new", "any"])]:
        found = services("--profile=*", LLAMA_4_VLLM=OLDER, **settings)
        assert [found[name]["build"]["args"]["BASE"] for name in ("gemma-4", "llama-4")] == expected


def test_recipes_take_separate_gpus_and_their_own_flags(docker):
    settings = {"GEMMA_4_GPUS": "0", "GLM_5_3_GPUS": "4,5,6,7", "GLM_5_3_ARGS": """-- --x '{"a b": 1}'"""}
    both = services("--profile=gemma-4", "--profile=glm-5.3", **settings)
    assert both.keys() == {"gemma-4", "glm-5.3", "gateway"}
    assert [both[name]["environment"]["CUDA_VISIBLE_DEVICES"] for name in ("gemma-4", "glm-5.3")] == ["0", "4,5,6,7"]
    assert both["glm-5.3"]["command"] == ["glm-5.3", "--", "--x", '{"a b": 1}']


@pytest.mark.parametrize(("spelling", "gpu"), [("B200", "b200"), ("RTX 5090", "rtx5090"), ('"H100"', "h200")])
def test_an_env_file_from_windows_reads_as_a_clean_one(docker, tmp_path, spelling, gpu):
    (saved := tmp_path / ".env").write_bytes(f"\ufeffGPU={spelling}\r\nCOMPOSE_PROFILES=gemma-4\r\n".encode())
    assert services(env_file=saved) == services("--profile=gemma-4", GPU=gpu)


@pytest.mark.parametrize(
    ("checkpoint", "name"),
    [("a/b", ""), (load_recipe("demo").checkpoint, ""), (ODD_FOLDER, ""), (ODD_FOLDER, "My model")],
)
def test_a_checkpoint_reaches_its_engine_and_the_gateway_as_it_was_written(docker, tmp_path, checkpoint, name):
    settings = {"CHECKPOINT": checkpoint, "CHECKPOINT_NAME": name, "CHECKPOINT_ARGS": "-- --x", "CHECKPOINT_GPUS": "1"}
    project = json.loads(resolved_config("--profile=checkpoint", GPU="b200", **settings))
    assert project["services"].keys() == {"checkpoint", "gateway"}
    engine = project["services"]["checkpoint"]
    named = [f"--name={name}"] if name else []
    assert [*engine["entrypoint"][2:], *engine["command"]] == ["patchbay", "serve", checkpoint, *named, "--", "--x"]
    assert engine["image"].endswith(f"patchbay:{VERSION}-b200")
    assert engine["environment"]["CUDA_VISIBLE_DEVICES"] == "1"
    (file := tmp_path / "gateway.yaml").write_text(project["configs"]["gateway"]["content"])
    config = load_document(file, GatewayConfig)
    assert config.owners()[checkpoint] == [name or checkpoint]
    assert config.models[name or checkpoint].known_answers.prompts
    [alias] = engine["networks"]["default"]["aliases"]
    assert config.models[name or checkpoint].replicas[0].host == f"{alias}."


def test_plain_up_builds_and_answers(url):
    assert inspect(reference("cpu"))["Config"]["Labels"]["patchbay.pin.vllm"] == NEWEST
    assert {inspect(container(name))["State"]["Health"]["Status"] for name in ("demo", "gateway")} == {"healthy"}
    assert listed_models(url) == ["demo"]
    assert "Paris" in answer(url, "demo")
    assert "Paris" in answer(url, load_recipe("demo").checkpoint)


def test_every_engine_starts_with_the_key_on_the_gateways_volume(docker):
    found = services("--profile=*", GPU="b200")
    del found["valkey"]
    for name, service in found.items():
        variable = "PATCHBAY_ENGINE_KEY" if name == "gateway" else "VLLM_API_KEY"
        assert service["entrypoint"][:2] == ["with-engine-key", variable]
        assert ("engine-key", "/var/lib/engine-key") in [
            (each["source"], each["target"]) for each in service["volumes"]
        ]


def test_the_engine_accepts_only_the_gateways_key_and_docker_never_shows_it(url):
    key = run("docker", "exec", container("gateway"), "cat", "/var/lib/engine-key/key").stdout.strip()
    [network] = inspect(container("demo"))["NetworkSettings"]["Networks"].values()
    engine = f"http://{network['IPAddress']}:8000"
    assert [curl(f"{engine}/v1/models", each)[0] for each in (None, "other", key)] == [401, 401, 200]
    for name in (container("demo"), container("gateway")):
        assert key not in "".join(run("docker", command, name).output for command in ("inspect", "logs", "top"))


def test_scaled_gateways_share_a_budget_that_outlives_them(url, tmp_path):
    def scaled():
        compose("up", "--wait", "--wait-timeout=900", "--force-recreate", "--scale=gateway=2", "gateway", **settings)
        return gateway_urls()

    def ask(gateway):
        return curl(f"{gateway}/v1/completions", "small", {"model": "demo", "prompt": "Once", "ignore_eos": True})[0]

    (config := tmp_path / "config").mkdir(mode=0o755)
    (config / "keys.yaml").write_text("keys: {small: {key: small, tokens-per-month: 10}}")
    settings = {"PORT": "0", "CONFIG_DIR": str(config), "PATCHBAY_API_KEYS_FILE": "/config/keys.yaml"}
    try:
        first, second = scaled()
        assert ask(first) == 200
        assert requests_counted(first, "small") == 1
        assert ask(second) == 429
        assert [ask(each) for each in scaled()] == [429, 429]
    finally:
        compose("rm", "--stop", "--force", "gateway", **settings)


def test_two_gateways_share_a_ledger_in_the_valkey_profile_and_it_outlives_its_container(url, valkey_image):
    settings = {"COMPOSE_PROFILES": "demo,valkey", "PATCHBAY_STORE": "valkey://valkey", "VALKEY_IMAGE": valkey_image}
    settings["PORT"] = "0"
    compose("up", "--wait", "--wait-timeout=900", "--scale=gateway=2", **settings)
    urls = gateway_urls()
    try:
        for each in urls:
            assert "Paris" in answer(each, "demo")
        eventually(lambda: [requests_counted(each) for each in urls] == [2, 2], "both to count both", 60)
        compose("up", "--wait", "--force-recreate", "valkey", **settings)
        eventually(lambda: requests_counted(urls[0]) == 2, "the counts to be read again", 60)
        assert list(inspect(container("valkey"))["NetworkSettings"]["Networks"]) == [f"{PROJECT}_store"]
        assert f"{PROJECT}_store" not in inspect(container("demo"))["NetworkSettings"]["Networks"]
    finally:
        compose("rm", "--stop", "--force", "gateway", "valkey", **settings)


def test_a_stream_survives_the_stop_of_its_engine(url):
    up()
    # Long enough to outlast the signal, and short enough to end within the time to drain on a busy host.
    chunks = stream(url, "demo", tokens=80)
    next(chunks)
    with subprocess.Popen(["docker", "compose", "-p", PROJECT, "stop", "demo"], stderr=subprocess.DEVNULL):
        *_, last, usage = chunks
    assert (last.choices[0].finish_reason, usage.usage.completion_tokens) == ("length", 80)
    assert "draining in-flight requests" in run("docker", "logs", container("demo")).output
    assert inspect(container("demo"))["State"]["ExitCode"] == 0
    eventually(lambda: listed_models(url) == [], "the stopped model to leave the list")


def cached_weights():
    """The inode, modification time and size of the demo's weights on the cache volume."""
    command = f"stat -L -c '%i %Y %s' {SNAPSHOTS}/*/model.safetensors"
    return compose("run", "--rm", "--entrypoint=sh", "demo", "-c", command).stdout.split()


def test_usage_survives_down_and_up(url):
    def start_gateway_and_read_usage():
        compose("up", "--detach", "gateway")
        eventually(lambda: curl(f"{url}/health")[0] == 200, "the gateway to listen", 120)
        return requests_counted(url)

    used = start_gateway_and_read_usage()
    compose("down")
    assert start_gateway_and_read_usage() == used > 0


@pytest.fixture(scope="module")
def custom(url, tmp_path_factory):
    """Replace the demo with a custom recipe for the same checkpoint, behind a keys file."""
    weights = cached_weights()
    compose("down")
    folder = tmp_path_factory.mktemp("custom")
    (config := folder / "my config").mkdir(mode=0o755)
    recipe = f"checkpoint: {load_recipe('demo').checkpoint}\r\noptions: {{max_model_len: 512}}\r\ngpus:\r\n  CPU:\r\n"
    (config / "mine.yaml").write_bytes(recipe.encode())
    (keys := config / "keys.txt").write_text("old-key\nsteady-key\n")
    settings = {"GPU": "cpu", "RECIPE": "mine", "COMPOSE_PROFILES": "custom"}
    settings |= {"CONFIG_DIR": config, "PATCHBAY_API_KEYS_FILE": "/config/keys.txt"}
    (env_file := folder / ".env").write_text("".join(f"{name}={value}\n" for name, value in settings.items()))
    up(env_file=env_file)
    return SimpleNamespace(keys=keys, weights_before=weights)


def test_nothing_is_downloaded_again_after_down_and_up(custom):
    counter = "/sys/class/net/eth0/statistics/rx_bytes"
    received = int(run("docker", "exec", container("custom"), "cat", counter).stdout)
    assert cached_weights() == custom.weights_before
    assert received < 2**20 < int(custom.weights_before[-1])


def test_a_custom_recipe_is_served_and_keys_rotate_under_load(url, custom):
    assert curl(f"{url}/v1/models")[0] == 401
    assert listed_models(url, "old-key") == ["mine"]
    status = run("docker", "exec", container("gateway"), "patchbay", "status").stdout
    assert "mine: ready" in status
    assert "gemma-4: no replicas" in status.splitlines()
    with ThreadPoolExecutor(2) as pool:
        load = [pool.submit(answer, url, "mine", "steady-key") for _ in range(6)]
        (staged := custom.keys.with_name("next.txt")).write_text("new-key\nsteady-key\n")
        staged.replace(custom.keys)
        eventually(lambda: listed_models(url, "new-key"), "the new key to work")
    assert all("Paris" in response.result() for response in load)
    assert curl(f"{url}/v1/models", "old-key")[0] == 401


def test_every_engine_gets_the_mounted_weights_and_offline_mode(docker, tmp_path):
    engines = services("--profile=*", WEIGHTS_DIR=str(tmp_path), HF_HUB_OFFLINE="1")
    del engines["gateway"], engines["valkey"]
    assert {"custom", "checkpoint"} < engines.keys()
    for engine in engines.values():
        assert [each["source"] for each in engine["volumes"] if each["target"] == "/models"] == [str(tmp_path)]
        assert engine["environment"]["HF_HUB_OFFLINE"] == "1"


def test_a_mounted_folder_is_served_offline_with_no_recipe(url, tmp_path):
    tmp_path.chmod(0o755)
    copy = ["--user=0", "--cap-add=DAC_OVERRIDE", f"--volume={tmp_path}:/out", "--entrypoint=sh", "demo"]
    compose("run", "--rm", *copy, "-c", f"cp -rL {SNAPSHOTS}/* /out/small && chmod -R a+rwX /out/small")
    remove_project()
    settings = {"GPU": "cpu", "COMPOSE_PROFILES": "checkpoint", "WEIGHTS_DIR": str(tmp_path), "HF_HUB_OFFLINE": "1"}
    up(CHECKPOINT="/models/small", CHECKPOINT_NAME="My model", **settings)
    assert listed_models(url) == ["My model"]
    assert "Paris" in answer(url, "My model")
    assert "Paris" in answer(url, "/models/small")


def test_publishing_beyond_loopback_needs_keys(url):
    done = compose("run", "--rm", "gateway", BIND="0.0.0.0", check=False)
    assert done.returncode
    assert "no API keys" in done.output
