"""Loading the config file and the keys file, and the commands that read them."""

import asyncio
import json
import socket
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from serving.cli.app import build_app
from serving.errors import PatchbayError, UsageError
from serving.gateway.config.keys import cli_api_key, derived_name
from serving.gateway.config.reloading import LiveConfig
from tests.gateway.harness import model

MODELS = "models:\n  m:\n    replicas: [http://127.0.0.1:1]\n"


@pytest.fixture
def load(tmp_path):
    def load(text, host="127.0.0.1", **environment):
        (tmp_path / "gateway.yaml").write_text(text)
        return LiveConfig(tmp_path / "gateway.yaml", host, environment)

    return load


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("models: {}", "gateway.yaml:1: models"),
        (MODELS + "    gaurd: off", "gateway.yaml:4: .*Did you mean 'guard'"),
        (MODELS + "    recipe: demmo", "gateway.yaml:4: .*Did you mean 'demo'"),
        (MODELS.replace("http://", ""), "gateway.yaml:3: .*must begin with http://"),
        (MODELS.replace(":1]", ":99999]"), "is not a URL"),
        (MODELS.replace("//", "//me:sk-secret@"), "cannot hold a password"),
        (MODELS + "keys: {a: {key: k, models: [n]}}", "gateway.yaml:4: .*not under 'models'"),
        (MODELS + "keys:\n  a:\n    key: k\n    models:\n", "gateway.yaml:7: .*'models' is blank"),
        (MODELS + "keys: {a: sk-secret, b: sk-secret}", "yaml:4: this key has the same value as the one at .*yaml:4"),
        (MODELS + "keys: {a: sk-secret with spaces}", "printable ASCII"),
        (MODELS + "keys: [sk-secret]", "keys: "),
        (MODELS + "keys-file: absent", "Cannot read the keys file"),
        (MODELS + "timeouts: {drain: 0}", "timeouts.drain: .*greater than 0"),
    ],
)
def test_a_config_error_gives_the_cause_without_showing_a_key(load, text, problem):
    with pytest.raises(UsageError, match=problem) as raised:
        load(text)
    assert "sk-secret" not in str(raised.value)


def test_a_recipe_supplies_the_alias_and_known_answers(load, tmp_path):
    demo = load(MODELS + "    recipe: demo").config.models["m"]
    assert (demo.aliases, demo.known_answers.confirmed) == (("HuggingFaceTB/SmolLM2-135M-Instruct",), True)
    (tmp_path / "own.yaml").write_text("checkpoint: org/own\ngpus: {cpu: {}}\nknown-answers: {max-tokens: 9}")
    own = load(MODELS + "    recipe: own.yaml\n    aliases: x\n    known_answers: {max-tokens: 3}").config.models["m"]
    assert (own.aliases, own.known_answers.max_tokens) == (("x", "org/own"), 3)


def test_listening_beyond_loopback_without_keys_needs_allow_anonymous(load):
    for host in ("0.0.0.0", "::", "", "gateway.internal"):
        with pytest.raises(UsageError, match="allow-anonymous"):
            load(MODELS, host, PATCHBAY_API_KEYS=" , ", PATCHBAY_ALLOW_ANONYMOUS="0")
    assert load(MODELS, "::1").keys == {}
    assert load(MODELS, "0.0.0.0", PATCHBAY_ALLOW_ANONYMOUS="1").keys == {}
    assert load(MODELS + "allow-anonymous: true", "0.0.0.0").keys == {}
    assert len(load(MODELS, "0.0.0.0", PATCHBAY_API_KEYS="a,b").keys) == 2


@pytest.mark.parametrize(
    ("content", "keys"),
    [
        (
            b"\xef\xbb\xbf# ours\r\nsk-a\r\n\r\nsk-b, sk-c",
            {derived_name(secret): (secret,) for secret in ("sk-a", "sk-b", "sk-c")},
        ),
        (b"keys:\n  team: {key: [sk-a, 0123]}\n", {"team": ("sk-a", "0123")}),
        (b'{"keys":{"team":"sk-a"}}', {"team": ("sk-a",)}),
    ],
)
def test_a_keys_file_is_plain_or_yaml(load, tmp_path, content, keys):
    (tmp_path / "keys").write_bytes(content)
    assert {name: key.key for name, key in load(MODELS + "keys-file: keys").keys.items()} == keys


def test_an_empty_keys_file_does_not_mean_no_keys(load, tmp_path):
    (tmp_path / "keys").write_text("\n")
    with pytest.raises(UsageError, match="holds no keys"):
        load(MODELS + "keys-file: keys")


def test_a_port_in_use_is_one_message(tmp_path):
    (tmp_path / "gateway.yaml").write_text(MODELS)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        command = [sys.executable, "-m", "serving.cli", "gateway", "--config", "gateway.yaml", "--port", str(port)]
        result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    message = f"patchbay: Cannot listen on 127.0.0.1:{port}: Address already in use. Choose another --host or --port.\n"
    assert (result.returncode, result.stderr) == (1, message)


async def test_status_prints_json_or_says_what_is_wrong(serve, engine, new_port):
    async def status(url, keys=""):
        arguments, environment = ["status", "--json", "--url", url], {"PATCHBAY_API_KEYS": keys}
        result = await asyncio.to_thread(CliRunner().invoke, build_app(), arguments, env=environment)
        return str(result.exception) if isinstance(result.exception, PatchbayError) else json.loads(result.output)

    gateway = await serve(model(engine), keys={"a": "sk-a"})
    [shown] = (await status(f"{gateway.url}/v1", "sk-a,sk-b"))["models"]
    assert (shown["name"], shown["ready"], shown["replicas"][0]["state"]) == ("m", True, "serving")
    assert "needs a valid key" in await status(gateway.url)
    assert "is not a Patchbay gateway" in await status(engine.url)
    assert "No gateway answers" in await status(f"127.0.0.1:{new_port()}")


def test_status_uses_the_most_privileged_key_in_the_keys_file(tmp_path):
    (path := tmp_path / "keys.yaml").write_text("keys:\n  few: {key: narrow, models: [a]}\n  all: [wide, older]\n")
    assert cli_api_key({"PATCHBAY_API_KEYS_FILE": str(path)}) == "wide"
    assert cli_api_key({"PATCHBAY_API_KEYS_FILE": str(path), "PATCHBAY_API_KEYS": "given,other"}) == "given"
    assert cli_api_key({"PATCHBAY_API_KEYS_FILE": ""}) is None
    path.write_text(path.read_text() + "  ops: {key: boss, admin: true, models: []}\n")
    assert cli_api_key({"PATCHBAY_API_KEYS_FILE": str(path)}) == "boss"
