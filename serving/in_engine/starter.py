"""`python starter.py serve ...` is `vllm serve ...`, with the engine core's imports done beside the server's own.

It is run by path and imports nothing of Patchbay, so any engine's interpreter will do.
"""

import contextlib
import gc
import hmac
import importlib
import multiprocessing
import os
import sys
from collections.abc import Iterable
from multiprocessing.connection import Connection
from multiprocessing.context import SpawnProcess
from multiprocessing.spawn import get_executable
from typing import Any
from unittest import mock

SERVER_MODULES = ["vllm.entrypoints.cli.serve", "vllm.entrypoints.cli.benchmark.main", "vllm.v1.engine.async_llm"]
CORE_MODULES = ["vllm.v1.engine.core", "vllm.v1.worker.gpu_worker"]
# These start CUDA, so a spare leaves them until it is needed.
CUDA_MODULES = ["vllm.compilation.backends", "vllm.v1.worker.gpu.model_runner"]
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


def _be_the_core(server: Connection, first: list[str], later: list[str]) -> None:
    read: set[str] = set()
    look_up = os._Environ.__getitem__

    def noting(environment: Any, name: str) -> Any:
        read.add(name)
        return look_up(environment, name)

    try:
        with server:
            with mock.patch.object(os._Environ, "__getitem__", noting):
                _import(first)
                server.recv()
                _import(later)
            server.send({name: os.environ.get(name) for name in read if isinstance(name, str)})
            changed, sys.path[:] = server.recv()
            # The others stay where they are, since the process's title is found from there.
            os.environ.update(changed)
            target, arguments, keywords = server.recv()
    except (EOFError, ConnectionError):
        return
    if _THREADS in changed:
        importlib.import_module("torch").set_num_threads(int(changed[_THREADS]))
    target(*arguments, **keywords)


class EarlyCore:
    """A process that imports now, and becomes the core that vLLM asks for later. In any doubt, vLLM spawns its own."""

    def __init__(self, first: list[str], later: list[str]) -> None:
        self._first_environment, self._executable = dict(os.environ), get_executable()
        self._line, theirs = multiprocessing.Pipe()
        with theirs:
            self._process: Any = SpawnProcess(target=_be_the_core, args=(theirs, first, later), name=_CORE)
            self._process.start()
        # Otherwise a server that ends before it wants a core would wait for this one.
        vars(multiprocessing.process)["_children"].discard(self._process)
        self._spawn = vars(SpawnProcess)["_Popen"]
        setattr(SpawnProcess, "_Popen", staticmethod(self._launch))  # noqa: B010

    def go_ahead(self) -> None:
        with contextlib.suppress(ConnectionError):
            self._line.send(None)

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


def _early_core() -> EarlyCore | None:
    # CUDA's compatibility libraries reach only a process that is started after vLLM has put them on the loader's path.
    if _METHOD in os.environ or os.environ.get("VLLM_ENABLE_CUDA_COMPATIBILITY", "0").lower() not in ("0", "false"):
        return None
    return EarlyCore(CORE_MODULES, [] if os.environ.get("PATCHBAY_CPU_PLATFORM") == "1" else CUDA_MODULES)


def main() -> None:
    standby = os.environ.pop("PATCHBAY_STANDBY_FD", None)
    core = _early_core()
    if standby:
        _import(SERVER_MODULES)
        if not os.read(int(standby), 1):
            return
    if core:
        core.go_ahead()
    _import(SERVER_MODULES)
    sys.exit(importlib.import_module("vllm.entrypoints.cli.main").main())


if __name__ == "__main__":
    main()
