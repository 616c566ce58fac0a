"""`python launcher.py serve ...` is `vllm serve ...`, made to start sooner, to stand by and to sleep.

It is run by path and imports nothing of Patchbay, so any engine's interpreter will do.
"""

import atexit
import contextlib
import gc
import hmac
import importlib.util
import multiprocessing
import os
import socket
import sys
from collections.abc import Callable, Iterable, Iterator
from multiprocessing.connection import Connection
from multiprocessing.context import SpawnProcess
from multiprocessing.spawn import get_executable
from pathlib import Path
from typing import Any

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


def _hooks() -> Any:
    """Those of the patch `launcher-hooks`."""
    return importlib.import_module("vllm.launcher_hooks").hooks


def _has_hooks() -> bool:
    """Stock vLLM has none. This imports nothing, so the core can start first."""
    package = importlib.util.find_spec("vllm")
    return bool(package and package.origin and Path(package.origin).with_name("launcher_hooks.py").exists())


@contextlib.contextmanager
def _variables_read() -> Iterator[set[str]]:
    read: set[str] = set()
    plain: Any = type(os.environ)

    class Recording(plain):
        def __getitem__(self, name: str) -> Any:
            read.add(name)
            return super().__getitem__(name)

    os.environ.__class__ = Recording
    try:
        yield read
    finally:
        os.environ.__class__ = plain


def _be_the_core(server: Connection, modules: list[str]) -> None:
    with _variables_read() as read:
        _import(modules)
    try:
        with server:
            server.send({name: os.environ.get(name) for name in read if isinstance(name, str)})
            changed, sys.path[:] = server.recv()
            # The others stay where they are, since the process's title is found from there.
            os.environ.update(changed)
            target, keywords = server.recv()
    except (EOFError, ConnectionError):
        return
    if _THREADS in changed:
        importlib.import_module("torch").set_num_threads(int(changed[_THREADS]))
    # A start unfreezes the whole heap twice, for a second each time, to collect what has died since it was frozen.
    # That could be much only after a trial capture of graphs, and a KV cache that is sized last needs none.
    if getattr(keywords["vllm_config"].cache_config, "enable_extensible_kv_cache", False):
        _hooks().unfreeze_heap = lambda: None
    target(**keywords)


class EarlyCore:
    """A process that imports now, and becomes the core that vLLM asks for later. In any doubt, vLLM spawns its own."""

    def __init__(self, modules: list[str]) -> None:
        self._first_environment, self._executable = dict(os.environ), get_executable()
        self._line, theirs = multiprocessing.Pipe()
        with theirs:
            self._process = SpawnProcess(target=_be_the_core, args=(theirs, modules), name=_CORE)
            self._process.start()
        # Otherwise a server that ends before it wants a core would wait for this one.
        atexit.register(self._process.kill)

    def adopt(self, name: str, target: Callable[..., None], keywords: dict[str, Any]) -> SpawnProcess | None:
        if self._line.closed:
            return None
        atexit.unregister(self._process.kill)
        with self._line:
            try:
                self._hand_over(name, target, keywords)
            except (RuntimeError, EOFError, ConnectionError) as doubt:
                print(f"The core is started anew: {doubt!r}", flush=True)
                self._process.kill()
                self._process.join()
                return None
        return self._process

    def _hand_over(self, name: str, target: Callable[..., None], keywords: dict[str, Any]) -> None:
        if name != _CORE or get_executable() != self._executable:
            raise RuntimeError("it is one of several, or is bound to a NUMA node")
        changed = dict(os.environ.items() - self._first_environment.items())
        seen = self._line.recv()
        if stale := {name for name, value in changed.items() if seen.get(name, value) != value} - _HARMLESS:
            raise RuntimeError(f"its imports read {', '.join(sorted(stale))}, which vLLM has set since")
        self._line.send((changed, sys.path))
        # Queues and locks refuse to travel this way, with a RuntimeError.
        self._line.send((target, keywords))


def _wait_to_be_needed(standby: int) -> None:
    if not os.read(standby, 1):
        sys.exit()


def stand_by(standby: int) -> None:
    """Lets the server read its config and its tokenizer, and holds it before it starts a process, such as its core."""
    hooks = _hooks()
    bind, go_on = hooks.bind, hooks.before_engines
    unbound: list[tuple[socket.socket, Any]] = []

    def wait() -> None:
        hooks.bind, hooks.before_engines = bind, go_on
        _wait_to_be_needed(standby)
        for sock, address in unbound:
            bind(sock, address)

    # The engine that is serving has the port.
    hooks.bind, hooks.before_engines = lambda sock, address: unbound.append((sock, address)), wait


def main() -> None:
    standby = os.environ.pop("PATCHBAY_STANDBY_FD", None)
    # vLLM's own choice differs between a start that compiles and the next, which would build every kernel again.
    caches = os.environ.get("VLLM_CACHE_ROOT") or f"{os.environ.get('XDG_CACHE_HOME', '~/.cache')}/vllm"
    os.environ.setdefault("TRITON_CACHE_DIR", str(Path(caches, "triton").expanduser()))
    # Its default is a folder in /tmp, which another user could fill first.
    os.environ.setdefault("FLASH_ATTENTION_CUTE_DSL_CACHE_DIR", str(Path(caches, "flash_attn").expanduser()))
    # CUDA's compatibility libraries reach only a process that is started after vLLM has put them on the loader's path.
    bridged = os.environ.get("VLLM_ENABLE_CUDA_COMPATIBILITY", "0").lower() not in ("0", "false")
    core = None
    if _METHOD not in os.environ and not bridged and _has_hooks():
        core = EarlyCore(CORE_MODULES + ([] if os.environ.get("PATCHBAY_CPU_PLATFORM") == "1" else GPU_MODULES))
    _import(SERVER_MODULES)
    if core:
        _hooks().adopt_core = core.adopt
    if standby and core:
        stand_by(int(standby))
    elif standby:
        _wait_to_be_needed(int(standby))
    sys.exit(importlib.import_module("vllm.entrypoints.cli.main").main())


if __name__ == "__main__":
    main()
