"""Patched or stock engines without a gateway, and their checkpoints and references."""

import contextlib
import os
import subprocess
from pathlib import Path

import yaml

from serving.catalog.references import load_reference
from serving.engine.ports import LOOPBACK, reserved_port
from serving.engine.processes import interpreter_environment
from serving.environments.builder import engine_python
from serving.evaluation.server import Server, address_of
from serving.plugins.hopper.precision import FP8_PREFILL_ENV
from testkit.engines.cpu import Engine
from testkit.engines.random_stack import HOPPER_EXPERTS
from testkit.terminal import PATCHBAY, patchbay

SMALL = {"gpu-memory-utilization": 0.01, "kv-cache-memory-bytes": 2**29, "max-model-len": 4096, "max-num-seqs": 64}
SMALL |= {"max-num-batched-tokens": 1024}
# Room for one image, and for no video.
FEW_MEDIA = {"limit-mm-per-prompt": {"image": 1, "video": 0}, "skip-mm-profiling": True}
IN_FP8 = "NVFP4 experts run in FP8"
# The NVFP4 kernels of a patched engine: the flags and environment that select each, and its log line.
KERNELS = {
    "BF16": ((), {}, HOPPER_EXPERTS),
    "FP8": ((), {FP8_PREFILL_ENV: "1"}, IN_FP8),
    "Marlin": (("--moe-backend", "marlin"), {"VLLM_NVFP4_PLUGINS": "0"}, "MarlinExperts"),
}


def write_checkpoint(name, folder, module="servable_models", source=None, variant="text"):
    command = [engine_python(variant), "-m", f"testkit.checkpoints.{module}", name, folder, *filter(None, [source])]
    subprocess.run(command, cwd=Path(__file__).parents[2], check=True)
    return folder


def make_reference(recipe, output, device="cuda", env=None):
    done = patchbay("reference", recipe, "--gpu", "h200", "--device", device, "--output", output, env=env)
    assert done.returncode == 0, done.stderr
    return load_reference(output)


@contextlib.contextmanager
def running_engine(folder, command, environment):
    with reserved_port() as port:
        words = [str(word).replace("{port}", str(port)) for word in command]
        engine = Engine(folder / "engine.log", port, words, environment)
        with engine.process:
            yield engine


def patched_engine(folder, recipe, *flags, env=None):
    return running_engine(
        folder, [*PATCHBAY, "serve", recipe, "--port", "{port}", "--", *flags], os.environ | (env or {})
    )


def stock_engine(folder, checkpoint, options, vllm=None):
    python = engine_python(vllm=vllm, stock=True)
    (folder / "options.yaml").write_text(yaml.safe_dump(options))
    command = [python, "-P", "-m", "vllm.entrypoints.cli.main", "serve", checkpoint, "--host", LOOPBACK]
    command += ["--port", "{port}", "--config", folder / "options.yaml"]
    return running_engine(folder, command, interpreter_environment(python, os.environ))


def server_of(engine):
    return Server(address_of(engine.ready().url)).with_model(None)
