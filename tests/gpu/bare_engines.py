"""Engines with no gateway before them, patched or stock."""

import contextlib
import os

import yaml

from serving.engine.ports import LOOPBACK, reserved_port
from serving.engine.processes import interpreter_environment
from serving.environments.building import engine_python
from serving.evaluation.server import Server, address_of
from serving.plugins.hopper.precision import SWITCH
from tests.demo_engines import Engine
from tests.gpu.random_stack import HOPPER_EXPERTS
from tests.terminal import PATCHBAY

IN_FP8 = "NVFP4 experts run in FP8"
# The ways in which a patched engine runs NVFP4: its flags, its environment and what its log then says.
KERNELS = {
    "BF16": ((), {SWITCH: "0"}, HOPPER_EXPERTS),
    "FP8": ((), {SWITCH: "1"}, IN_FP8),
    "Marlin": (("--moe-backend", "marlin"), {"VLLM_NVFP4_PLUGINS": "0"}, "MarlinExperts"),
}


@contextlib.contextmanager
def started(folder, command, environment):
    with reserved_port() as port:
        words = [str(word).replace("{port}", str(port)) for word in command]
        engine = Engine(folder / "engine.log", port, words, environment)
        with engine.process:
            yield engine


def patched(folder, recipe, *flags, env=None):
    return started(folder, [*PATCHBAY, "serve", recipe, "--port", "{port}", "--", *flags], os.environ | (env or {}))


def stock(folder, checkpoint, options, vllm=None):
    python = engine_python(vllm=vllm, stock=True)
    (folder / "options.yaml").write_text(yaml.safe_dump(options))
    command = [python, "-P", "-m", "vllm.entrypoints.cli.main", "serve", checkpoint, "--host", LOOPBACK]
    command += ["--port", "{port}", "--config", folder / "options.yaml"]
    return started(folder, command, interpreter_environment(python, os.environ))


def server_of(engine):
    return Server(address_of(engine.ready().url)).serving(None)
