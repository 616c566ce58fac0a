"""`python starter.py serve ...` is `vllm serve ...`, made to start sooner, to stand by and to sleep.

It is run by path and imports nothing of Patchbay, so any engine's interpreter will do.
"""

import contextlib
import gc
import hmac
import importlib
import multiprocessing
import os
import socket
import sys
from collections.abc import Iterable
from multiprocessing.connection import Connection
from multiprocessing.context import SpawnProcess
from multiprocessing.spawn import get_executable
from pathlib import Path
from typing import Any
from unittest import mock

SERVER_MODULES = ["vllm.entrypoints.cli.serve", "vllm.entrypoints.cli.benchmark.main", "vllm.v1.engine.async_llm"]
CORE_MODULES = ["vllm.v1.engine.core", "vllm.v1.worker.gpu_worker"]
# These start CUDA's driver. They make no context, so a spare takes none of the GPU's memory.
GPU_MODULES = ["vllm.compilation.backends", "vllm.v1.worker.gpu.model_runner"]
_CORE = "EngineCore"
_METHOD, _THREADS = "VLLM_WORKER_MULTIPROC_METHOD", "OMP_NUM_THREADS"
# vLLM sets these after the imports have read them. The last is the CPU platform's, which compiles nothing.
_HARMLESS = {_METHOD, _THREADS, "TORCHINDUCTOR_CPP_DYNAMIC_THREADS"}


class SleepRoutes:
    """Middleware for two routes that need a secret. vLLM's own come with all its admin routes, and need no key."""

    def __init__(self, app: Any) -> None:
        self._app = app
        self._secret = os.environb[b"PATCHBAY_SLEEP_SECRET"]

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        if scope.get("path") not in ("/patchbay/sleep", "/patchbay/wake") or not hmac.compare_digest(
            dict(scope["headers"]).get(b"x-patchbay-secret", b""), self._secret
        ):
            await self._app(scope, receive, send)
            return
        engine = scope["app"].state.engine_client
        # Level 1 keeps the weights as they were repacked. vLLM's default mode would cut replies off.
        await (engine.sleep(1, "wait") if scope["path"].endswith("sleep") else engine.wake_up())
        await send({"type": "http.response.start", "status": 200, "headers": []})
        await send({"type": "http.response.body"})


def _import(modules: Iterable[str]) -> None:
    """Imports make millions of objects and little garbage, so the collector is kept off them."""
    gc.disable()
    for module in modules:
        importlib.import_module(module)
    gc.freeze()
    gc.enable()


def _keep_frozen(cache_config: Any) -> None:
    """A start thaws the whole heap twice, for a second each time, to collect what has died since it was frozen.

    That could be much only after a trial capture of graphs, and a KV cache that is sized last needs none.
    """
    thaw = gc.unfreeze
    gc.unfreeze = lambda: None if getattr(cache_config, "enable_extensible_kv_cache", False) else thaw()


def build_only_needed_gates() -> None:
    """At each start vLLM compiles, for seconds, gate kernels that only a router with float32 logits can call."""
    module: Any = sys.modules.get("vllm.model_executor.warmup.kernel_warmup")
    if warm_up := getattr(module, "_warmup_ll_bf16_router_gemm", None):

        def warm_up_if_needed(model: Any) -> None:
            if any(getattr(layer, "allow_ll_bf16_gemm", False) for layer in model.modules()):
                warm_up(model)

        module._warmup_ll_bf16_router_gemm = warm_up_if_needed


def _be_the_core(server: Connection, modules: list[str]) -> None:
    read: set[str] = set()
    look_up = os._Environ.__getitem__

    def noting(environment: Any, name: str) -> Any:
        read.add(name)
        return look_up(environment, name)

    with mock.patch.object(os._Environ, "__getitem__", noting):
        _import(modules)
    try:
        with server:
            server.send({name: os.environ.get(name) for name in read if isinstance(name, str)})
            changed, sys.path[:] = server.recv()
            # The others stay where they are, since the process's title is found from there.
            os.environ.update(changed)
            target, arguments, keywords = server.recv()
    except (EOFError, ConnectionError):
        return
    if _THREADS in changed:
        importlib.import_module("torch").set_num_threads(int(changed[_THREADS]))
    _keep_frozen(getattr(keywords.get("vllm_config"), "cache_config", None))
    build_only_needed_gates()
    target(*arguments, **keywords)


class EarlyCore:
    """A process that imports now, and becomes the core that vLLM asks for later. In any doubt, vLLM spawns its own."""

    def __init__(self, modules: list[str]) -> None:
        self._first_environment, self._executable = dict(os.environ), get_executable()
        self._line, theirs = multiprocessing.Pipe()
        with theirs:
            self._process: Any = SpawnProcess(target=_be_the_core, args=(theirs, modules), name=_CORE)
            self._process.start()
        # Otherwise a server that ends before it wants a core would wait for this one.
        vars(multiprocessing.process)["_children"].discard(self._process)
        self._spawn = vars(SpawnProcess)["_Popen"]
        setattr(SpawnProcess, "_Popen", staticmethod(self._launch))  # noqa: B010

    def _launch(self, wanted: Any) -> Any:
        if not wanted.name.startswith(_CORE):
            return self._spawn(wanted)
        setattr(SpawnProcess, "_Popen", self._spawn)  # noqa: B010
        with self._line:
            try:
                self._hand_over(wanted)
            except (RuntimeError, EOFError, ConnectionError) as doubt:
                print(f"The core is started anew: {doubt!r}", flush=True)
                self._process.kill()
                self._process.join()
                return self._spawn(wanted)
        return self._process._popen

    def _hand_over(self, wanted: Any) -> None:
        if wanted.name != _CORE or get_executable() != self._executable:
            raise RuntimeError("it is one of several, or is bound to a NUMA node")
        changed = dict(os.environ.items() - self._first_environment.items())
        seen = self._line.recv()
        if stale := {name for name, value in changed.items() if seen.get(name, value) != value} - _HARMLESS:
            raise RuntimeError(f"its imports read {', '.join(sorted(stale))}, which vLLM has set since")
        self._line.send((changed, sys.path))
        # Queues and locks refuse to travel this way, with a RuntimeError.
        self._line.send((wanted._target, wanted._args, wanted._kwargs))


def capture_fewer_graphs() -> None:
    """Spaces the CUDA graphs for prompts as vLLM does on Blackwell: 23 in place of 51. Those for decoding all stay.

    A flag could ask for it, but would clash with the user's sizes and displace those that a model chooses for itself.
    """
    from vllm.config import VllmConfig
    from vllm.platforms import current_platform

    split = getattr(VllmConfig, "_split_cudagraph_capture_sizes", None)

    def split_sparsely(config: Any, chosen: bool, *others: Any) -> None:
        graphs = config.compilation_config
        given = (graphs.prefill_cudagraph_capture_token_sizes, graphs.max_prefill_cudagraph_capture_tokens)
        unset = given == (None, None) and not chosen and current_platform.is_device_capability(90)
        # A draft decodes with those graphs, as does an engine with no others.
        if unset and not config.speculative_config and graphs.cudagraph_mode.name == "FULL_AND_PIECEWISE":
            graphs.max_prefill_cudagraph_capture_tokens = graphs.max_cudagraph_capture_size
        split(config, chosen, *others)  # type: ignore[misc]

    if split:
        VllmConfig._split_cudagraph_capture_sizes = split_sparsely


def _wait_to_be_needed(standby: int) -> None:
    if not os.read(standby, 1):
        sys.exit()


def stand_by(standby: int, port: int) -> None:
    """Lets the server read its config and its tokenizer, and holds it before it starts a process, such as its core."""
    bind, launch, unbound = socket.socket.bind, SpawnProcess._Popen, []

    def bind_later(sock: socket.socket, address: Any) -> None:
        # The engine that is serving has this port.
        if address[1:2] == (port,):
            unbound.append((sock, address))
        else:
            bind(sock, address)

    def launch_later(wanted: Any) -> Any:
        patches.close()
        _wait_to_be_needed(standby)
        for sock, address in unbound:
            sock.bind(address)
        return launch(wanted)

    patches = contextlib.ExitStack()
    patches.enter_context(mock.patch.object(socket.socket, "bind", bind_later))
    patches.enter_context(mock.patch.object(SpawnProcess, "_Popen", staticmethod(launch_later)))


def main() -> None:
    standby = os.environ.pop("PATCHBAY_STANDBY_FD", None)
    # vLLM's own choice differs between a start that compiles and the next, which would build every kernel again.
    caches = os.environ.get("VLLM_CACHE_ROOT") or f"{os.environ.get('XDG_CACHE_HOME', '~/.cache')}/vllm"
    os.environ.setdefault("TRITON_CACHE_DIR", str(Path(caches, "triton").expanduser()))
    # CUDA's compatibility libraries reach only a process that is started after vLLM has put them on the loader's path.
    bridged = os.environ.get("VLLM_ENABLE_CUDA_COMPATIBILITY", "0").lower() not in ("0", "false")
    if early := _METHOD not in os.environ and not bridged:
        EarlyCore(CORE_MODULES + ([] if os.environ.get("PATCHBAY_CPU_PLATFORM") == "1" else GPU_MODULES))
    _import(SERVER_MODULES)
    if early:
        capture_fewer_graphs()
    if standby and early:
        stand_by(int(standby), int(sys.argv[sys.argv.index("--port") + 1]))
    elif standby:
        _wait_to_be_needed(int(standby))
    sys.exit(importlib.import_module("vllm.entrypoints.cli.main").main())


if __name__ == "__main__":
    main()
