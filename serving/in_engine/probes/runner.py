"""Runs probes. vLLM is imported once, and each probe gets a fork of that process."""

import contextlib
import gc
import importlib
import multiprocessing
import os
import signal
import tempfile
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any

from serving.in_engine.probes import Finding, describe_crash

_NO_TRACE = {
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "PYTHONDONTWRITEBYTECODE": "1",  # for the interpreters that libraries start
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
}
_STAND_IN = {
    "CUDA_VISIBLE_DEVICES": "",
    "GLOO_SOCKET_IFNAME": "lo",
    "HUMMING_DISABLE_PARALLEL_BUILD": "1",  # or importing it starts two compilers
    "OMP_NUM_THREADS": "1",  # a thread pool does not survive a fork
    "TORCHDYNAMO_DISABLE": "1",  # compiling for the CPU takes a C++ compiler
    "VLLM_PLUGINS": "",
    "VLLM_HAS_FLASHINFER_CUBIN": "1",  # as in the official image; without it the host's nvcc decides the backend
}
_CACHES = ("HOME", "XDG_CACHE_HOME", "FLASHINFER_WORKSPACE_BASE", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")


def answer(request: dict[str, Any]) -> dict[str, Finding]:
    """`probes` maps a name to "module:function"; `workers` of them run at once, each for at most `seconds`."""
    os.environ.update(_NO_TRACE)
    if request["needs"] != "gpu":
        _install_stand_in(omni=request["needs"] == "omni")
        for target in request["probes"].values():
            # Only to share the import. If it fails, it fails again in the probe's process, which reports it.
            with contextlib.suppress(Exception):
                _find(target)
        gc.freeze()
        gc.enable()
    return _run_forked(request["probes"], request["workers"], request["seconds"])


def _install_stand_in(*, omni: bool = False) -> None:
    # The verdict is about the installed code, whatever the caller's shell sets.
    for name in [name for name in os.environ if name.startswith("VLLM_")]:
        del os.environ[name]
    os.environ.update(_NO_TRACE | _STAND_IN | dict.fromkeys(_CACHES, tempfile.mkdtemp()))
    gc.disable()  # saves a fifth of the import time
    from serving.in_engine.stand_ins import gpu

    gpu.install()
    if omni:
        gpu.install_omni()
    from serving.in_engine.stand_ins.layers import TINY_MOE, engine_config, modelopt

    engine_config(TINY_MOE | {"quantization_config": modelopt("NVFP4")})  # the first one imports much more


def _find(target: str) -> Any:
    module, _, function = target.partition(":")
    return getattr(importlib.import_module(module), function)


def _run_forked(probes: dict[str, str], workers: int, seconds: int) -> dict[str, Finding]:
    context = multiprocessing.get_context("fork")
    waiting = list(probes)
    running: dict[Connection, tuple[str, BaseProcess]] = {}
    findings = {}
    while waiting or running:
        while waiting and len(running) < workers:
            name = waiting.pop(0)
            receiver, sender = context.Pipe(duplex=False)
            child = context.Process(target=_run_one, args=(probes[name], sender, seconds))
            child.start()
            sender.close()
            running[receiver] = name, child
        ready = wait(list(running))
        for receiver in [receiver for receiver in running if receiver in ready]:
            name, process = running.pop(receiver)
            findings[name] = _collect(receiver, process, seconds)
    return findings


def _collect(receiver: Connection, process: BaseProcess, seconds: int) -> Finding:
    with receiver, contextlib.suppress(EOFError):
        finding: Finding = receiver.recv()
        process.kill()
        process.join()
        return finding
    process.join()
    if process.exitcode == -signal.SIGALRM:
        return Finding("could-not-run", f"It was stopped after {seconds} s.")
    return Finding("could-not-run", f"Its process ended with status {process.exitcode}.")


def _run_one(target: str, sender: Connection, seconds: int) -> None:
    signal.alarm(seconds)
    try:
        finding = Finding(*_find(target)())
    except Exception as error:  # noqa: BLE001 - reported, and never as a verdict
        finding = Finding("could-not-run", describe_crash(error))
    sender.send(finding)
