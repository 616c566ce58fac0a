"""What a program outside the package can lean on, a line for each thing.

`python -m tests.released.surface CHECKOUT` prints that checkout's. It looks from outside, so it reads any release.
"""

import ast
import contextlib
import json
import os
import re
import subprocess
import sys
import tempfile
import threading
import time
from functools import reduce
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from operator import getitem
from pathlib import Path

import httpx2
from prometheus_client.parser import text_string_to_metric_families

from serving.engine.ports import reserved_port
from testkit.terminal import PATCHBAY

# What each release offered is in a folder named for its version.
RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/surface.txt"))
ROUTES = (
    *(
        f"GET {path}"
        for path in ["/health", "/ready", "/metrics", "/status", "/v1/models", "/v1/models/m", "/v1/audio/voices"]
    ),
    *(f"GET /v1/{path}" for path in ("responses/resp_1", "realtime", "audio/speech/stream")),
    *(f"POST /v1/{path}" for path in ["chat/completions", "completions", "embeddings", "responses", "messages"]),
    *(f"POST /v1/{path}" for path in ("messages/count_tokens", "responses/resp_1/cancel")),
    *(f"POST /v1/audio/{path}" for path in ("speech", "transcriptions", "translations")),
    *("POST /tokenize", "POST /detokenize", "GET /usage", "GET /ui"),
    *(f"POST /{path}" for path in ("pooling", "classify", "score", "v1/score", "rerank", "v1/rerank", "v2/rerank")),
)
COMMAND_TREE = """
import typer.main
from serving.cli.app import build_app

def walk(path, command):
    print("command", path)
    arguments = [each for each in command.params if each.param_type_name == "argument"]
    for place in range(len(arguments)):
        print("argument", path, place)
    for option in (each for each in command.params if each not in arguments):
        for flag in option.opts + option.secondary_opts:
            print("switch" if option.is_flag else "option", path, flag)
    for name, child in getattr(command, "commands", {}).items():
        walk(f"{path} {name}", child)

walk("patchbay", typer.main.get_command(build_app()))
"""


def fields(value, path=""):
    """Every path in a JSON value, with `[]` for the items of a list."""
    if isinstance(value, dict):
        for name, item in value.items():
            yield f"{path}.{name}"
            yield from fields(item, f"{path}.{name}")
    elif isinstance(value, list):
        for item in value:
            yield from fields(item, f"{path}[]")


def schema_keys(schema, root=None, path=""):
    root = root or schema
    if not isinstance(schema, dict):
        return
    if reference := schema.get("$ref"):
        yield from schema_keys(reduce(getitem, reference.split("/")[1:], root), root, path)
    for name, child in schema.get("properties", {}).items():
        yield f"{path}.{name}"
        yield from schema_keys(child, root, f"{path}.{name}")
    yield from (f"{path}={choice}" for choice in schema.get("enum", ()))
    for child in (*schema.get("anyOf", ()), *schema.get("oneOf", ()), *schema.get("allOf", ()), schema.get("items")):
        yield from schema_keys(child, root, path)
    yield from schema_keys(schema.get("additionalProperties"), root, f"{path}.*")


def _output(checkout, *command):
    return subprocess.run(command, cwd=checkout, capture_output=True, text=True, check=True).stdout


def command_line(checkout):
    yield from _output(checkout, sys.executable, "-c", COMMAND_TREE).splitlines()
    for command in ("recipes", "patches list"):
        rows = json.loads(_output(checkout, *PATCHBAY, *command.split(), "--json"))
        yield from (f"json {command} {path}" for path in fields(rows))
    yield from (f"recipe {path.stem}" for path in checkout.glob("configs/recipes/*.yaml"))


def _strings(source):
    """Those of a Python file, apart from its docstrings."""
    nodes = list(ast.walk(ast.parse(source.read_bytes())))
    docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
    return [str(node.value) for node in nodes if isinstance(node, ast.Constant) and node not in docstrings]


def variables(checkout):
    """Those that the manual shows and the code reads. The tests of each feature show that they have their effect."""
    manual = "".join(page.read_text() for page in [checkout / "README.md", *checkout.glob("docs/**/*.md")])
    read = {text for source in checkout.glob("serving/**/*.py") for text in _strings(source)}
    yield from (f"variable {name}" for name in re.findall(r"\bPATCHBAY_\w+", manual) if name in read)
    compose = re.sub(r"(?m)(^|\s)#.*", "", (checkout / "compose.yaml").read_text())
    yield from (f"compose {name}" for name in re.findall(r"\$\{(\w+)", compose))


def keys(checkout):
    for kind in ("recipe", "gateway", "keys"):
        schema = json.loads((checkout / "configs" / "schemas" / f"{kind}.json").read_text())
        yield from (f"key {kind} {path}" for path in schema_keys(schema))
    chart = json.loads((checkout / "helm" / "values.schema.json").read_text())
    yield from (f"key chart {path}" for path in schema_keys(chart))


class _Engine(BaseHTTPRequestHandler):
    REPLY = b'{"choices": [{"message": {"content": "Paris"}}], "usage": {"prompt_tokens": 1, "completion_tokens": 1}}'

    def do_GET(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(self.REPLY)))
        self.end_headers()
        self.wfile.write(self.REPLY)

    do_POST = do_GET

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def _running_gateway(checkout):
    with contextlib.ExitStack() as cleanup:
        engine = cleanup.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), _Engine))
        threading.Thread(target=engine.serve_forever, daemon=True).start()
        cleanup.callback(engine.shutdown)
        model = {"replicas": [f"http://127.0.0.1:{engine.server_port}"], "stored-responses": True}
        model["known-answers"] = {"prompts": [{"ask": "The capital of France?", "expect": "Paris"}]}
        config = Path(cleanup.enter_context(tempfile.TemporaryDirectory()), "gateway.yaml")
        config.write_text(json.dumps({"models": {"m": model}}))
        port = cleanup.enter_context(reserved_port())
        command = [*PATCHBAY, "gateway", "--config", config, "--port", str(port)]
        quiet = dict.fromkeys(("stdout", "stderr"), subprocess.DEVNULL)
        env = os.environ | dict.fromkeys(("PATCHBAY_HOME", "PATCHBAY_DATA"), str(config.parent))
        process = cleanup.enter_context(subprocess.Popen(command, cwd=checkout, env=env, **quiet))
        cleanup.callback(process.kill)
        client = cleanup.enter_context(httpx2.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False))
        deadline = time.monotonic() + 60
        while True:
            with contextlib.suppress(httpx2.TransportError):
                if client.get("/ready").is_success:
                    break
            assert process.poll() is None and time.monotonic() < deadline, "the gateway did not become ready"
            time.sleep(0.1)
        yield client


def gateway(checkout):
    with _running_gateway(checkout) as client:
        for route in ROUTES:
            method, path = route.split()
            reply = client.request(method, path, json={"model": "m"} if method == "POST" else None)
            if reply.status_code != 405 and not reply.is_server_error and "unknown_route" not in reply.text:
                yield f"route {route}"
        for dialect, headers in (("openai", {}), ("anthropic", {"anthropic-version": "2023-06-01"})):
            for path in ("/health", "/ready", "/status", "/v1/models", "/v1/models/absent"):
                yield from (
                    f"json {dialect} {path} {name}" for name in fields(client.get(path, headers=headers).json())
                )
        yield from (f"json /usage {name}" for name in fields(client.get("/usage?by=key,model,day").json()))
        for family in text_string_to_metric_families(client.get("/metrics").text):
            if family.name.startswith("patchbay_"):
                yield f"metric {family.name} {family.type}"
                yield from (f"label {family.name} {label}" for sample in family.samples for label in sample.labels)


PARTS = (command_line, variables, keys, gateway)

if __name__ == "__main__":
    checkout = Path(sys.argv[1]).resolve()
    print(*sorted({line for part in PARTS for line in part(checkout)}), sep="\n")
