"""Runs probes. vLLM is imported once, and each probe gets a fork of that process."""

import contextlib
import gc
import importlib
import os
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

from serving.in_engine import sandbox
from serving.in_engine.fork_pool import WorkerFailure, run_in_forks
from serving.in_engine.probes import ProbeFinding
from serving.messages.probes import Presence, ProbeRequest

# vLLM imports these lazily, so each probe would otherwise spend a second on them.
_SLOW_IMPORTS = ("flashinfer", "openai", "torch._inductor.compile_fx")


def answer(request: ProbeRequest) -> dict[str, ProbeFinding]:
    sandbox.go_offline()
    if request["needs"] != "gpu":
        _install_fake_gpu(omni=request["needs"] == "omni")
        modules = [target.partition(":")[0] for target in request["probes"].values()]
        for module in (*modules, *(_SLOW_IMPORTS if len(modules) > request["workers"] else ())):
            # Imported here so that the forks share it. If it fails, it fails again in the fork, which reports it.
            with contextlib.suppress(Exception):
                importlib.import_module(module)
        gc.freeze()
        gc.enable()
    tasks = [partial(_run, target) for target in request["probes"].values()]
    results = run_in_forks(tasks, request["workers"], request["seconds"])
    return {
        name: ProbeFinding(Presence.COULD_NOT_RUN, result.reason) if isinstance(result, WorkerFailure) else result
        for name, result in zip(request["probes"], results, strict=True)
    }


def _install_fake_gpu(*, omni: bool = False) -> None:
    # The verdict must depend on the installed code alone, not on the caller's environment.
    for name in [name for name in os.environ if name.startswith("VLLM_")]:
        del os.environ[name]
    sandbox.isolate(Path(tempfile.mkdtemp()))
    # Compiling for the CPU would need a C++ compiler.
    os.environ.update(CUDA_VISIBLE_DEVICES="", TORCHDYNAMO_DISABLE="1", VLLM_PLUGINS="")
    gc.disable()  # saves a fifth of the import time
    from serving.in_engine.fake_gpu import cuda_platform

    cuda_platform.install()
    if omni:
        cuda_platform.install_omni()
    from serving.in_engine.fake_gpu.layers import TINY_MOE, engine_config, modelopt

    engine_config(TINY_MOE | {"quantization_config": modelopt("NVFP4")})  # triggers more imports to share


def _import_probe(target: str) -> Any:
    module, _, function = target.partition(":")
    return getattr(importlib.import_module(module), function)


def _run(target: str) -> ProbeFinding:
    return ProbeFinding(*_import_probe(target)())
