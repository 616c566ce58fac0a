"""`python launcher.py serve ...` runs `vllm serve ...` with a faster start, a standby mode and sleep routes.

It is run by path and imports nothing from Patchbay, so it works under any engine's interpreter.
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
from multiprocessing.context import ForkProcess, SpawnProcess
from multiprocessing.process import BaseProcess
from multiprocessing.spawn import get_executable
from pathlib import Path
from typing import Any

SERVER_MODULES = ["vllm.entrypoints.cli.serve", "vllm.entrypoints.cli.benchmark.main", "vllm.v1.engine.async_llm"]
CORE_MODULES = ["vllm.v1.engine.core", "vllm.v1.worker.gpu_worker"]
# These initialize the CUDA driver but create no context, so a spare uses no GPU memory.
GPU_MODULES = ["vllm.compilation.backends", "vllm.v1.worker.gpu.model_runner"]
_CORE = "EngineCore"
_METHOD, _THREADS = "VLLM_WORKER_MULTIPROC_METHOD", "OMP_NUM_THREADS"
# Safe to change after the imports have read them. The last is the CPU platform's, which compiles nothing.
_SAFE_TO_CHANGE = {_METHOD, _THREADS, "TORCHINDUCTOR_CPP_DYNAMIC_THREADS"}


class SleepRoutes:
    """ASGI middleware for sleep and wake routes that need a secret.

    vLLM's own routes need no key, and can only be enabled together with all its admin routes.
    """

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
        # Level 1 keeps the repacked weights. vLLM's default mode would abort in-flight requests.
        await (engine.sleep(1, "wait") if scope["path"].endswith("sleep") else engine.wake_up())
        await send({"type": "http.response.start", "status": 200, "headers": []})
        await send({"type": "http.response.body"})


def _import(modules: Iterable[str]) -> None:
    """Import with the garbage collector off, since imports create millions of objects and little garbage."""
    gc.disable()
    for module in modules:
        importlib.import_module(module)
    gc.freeze()
    gc.enable()


def _hooks() -> Any:
    """Return the hooks that the patch `launcher-hooks` adds to vLLM."""
    return importlib.import_module("vllm.launcher_hooks").hooks


def _has_hooks() -> bool:
    """Whether vLLM has the hooks. It does not import vLLM, so that the early core can start first."""
    package = importlib.util.find_spec("vllm")
    return bool(package and package.origin and Path(package.origin).with_name("launcher_hooks.py").exists())


@contextlib.contextmanager
def _variables_read() -> Iterator[set[str]]:
    """Record the names of the environment variables that are read inside the block."""
    read: set[str] = set()
    environ_class: Any = type(os.environ)

    class Recording(environ_class):
        def __getitem__(self, name: str) -> Any:
            read.add(name)
            return super().__getitem__(name)

    os.environ.__class__ = Recording
    try:
        yield read
    finally:
        os.environ.__class__ = environ_class


def _run_forked_core(server: Connection, servers_end: Connection, modules: list[str], read: set[str]) -> None:
    # Otherwise the core would not notice that the server has died.
    servers_end.close()
    _run_core(server, modules, read)


def _run_core(server: Connection, modules: list[str], read_before: Iterable[str] = ()) -> None:
    with _variables_read() as read:
        _import(modules)
    read.update(read_before)
    try:
        with server:
            server.send({name: os.environ.get(name) for name in read if isinstance(name, str)})
            changed, sys.path[:] = server.recv()
            # Set only the changed variables: the process title is located through the original ones.
            os.environ.update(changed)
            target, kwargs = server.recv()
    except (EOFError, ConnectionError):
        return
    if _THREADS in changed:
        importlib.import_module("torch").set_num_threads(int(changed[_THREADS]))
    # A start unfreezes the whole heap twice, for a second each time, to collect frozen garbage. There is much of it
    # only after a trial CUDA graph capture, which an extensible KV cache does not need.
    if getattr(kwargs["vllm_config"].cache_config, "enable_extensible_kv_cache", False):
        _hooks().unfreeze_heap = lambda: None
    target(**kwargs)


class EarlyCore:
    """A process that imports the engine core's modules in parallel with the API server, and later becomes the core.

    If it might differ from a freshly spawned core, `adopt` returns None and vLLM spawns its own. With `shared`,
    the server imports those modules first and the process is a fork, which inherits them.
    """

    def __init__(self, modules: list[str], shared: list[str] | None = None) -> None:
        with _variables_read() as read:
            if shared:
                _import(shared)
        self._initial_environment, self._executable = dict(os.environ), get_executable()
        self._pipe, child_end = multiprocessing.Pipe()
        with child_end:
            self._process: BaseProcess = (
                ForkProcess(target=_run_forked_core, args=(child_end, self._pipe, modules, read), name=_CORE)
                if shared
                else SpawnProcess(target=_run_core, args=(child_end, modules), name=_CORE)
            )
            self._process.start()
        # Otherwise a server that exits before it needs a core would wait for this process.
        atexit.register(self._process.kill)

    def adopt(self, name: str, target: Callable[..., None], kwargs: dict[str, Any]) -> BaseProcess | None:
        if self._pipe.closed:
            return None
        atexit.unregister(self._process.kill)
        with self._pipe:
            try:
                self._send_target(name, target, kwargs)
            except (RuntimeError, EOFError, ConnectionError) as error:
                print(f"Spawning a new engine core: {error!r}", flush=True)
                self._process.kill()
                self._process.join()
                return None
        return self._process

    def _send_target(self, name: str, target: Callable[..., None], kwargs: dict[str, Any]) -> None:
        if name != _CORE or get_executable() != self._executable:
            raise RuntimeError("it is one of several, or is bound to a NUMA node")
        changed = dict(os.environ.items() - self._initial_environment.items())
        seen = self._pipe.recv()
        if stale := {name for name, value in changed.items() if seen.get(name, value) != value} - _SAFE_TO_CHANGE:
            raise RuntimeError(f"its imports read {', '.join(sorted(stale))}, which vLLM has set since")
        self._pipe.send((changed, sys.path))
        # Pickling a queue or a lock here raises RuntimeError.
        self._pipe.send((target, kwargs))


def _wait_for_activation(standby: int) -> None:
    if not os.read(standby, 1):
        sys.exit()


def stand_by(standby: int) -> None:
    """Let the API server load its config and tokenizer, then block it on `standby` before it starts its core."""
    hooks = _hooks()
    bind, before_engines = hooks.bind, hooks.before_engines
    unbound: list[tuple[socket.socket, Any]] = []

    def wait() -> None:
        hooks.bind, hooks.before_engines = bind, before_engines
        _wait_for_activation(standby)
        for sock, address in unbound:
            bind(sock, address)

    # Defer the bind, because the running engine still has the port.
    hooks.bind, hooks.before_engines = lambda sock, address: unbound.append((sock, address)), wait


def _start_early_core() -> EarlyCore:
    if os.environ.get("PATCHBAY_CPU_PLATFORM") != "1":
        return EarlyCore(CORE_MODULES + GPU_MODULES)
    # With no CUDA and no thread pool a fork is safe, and saves the second import of vLLM.
    return EarlyCore(CORE_MODULES, shared=SERVER_MODULES if os.environ.get(_THREADS) == "1" else None)


def main() -> None:
    standby = os.environ.pop("PATCHBAY_STANDBY_FD", None)
    # vLLM's default differs between a start that compiles and the next, which would rebuild every kernel.
    caches = os.environ.get("VLLM_CACHE_ROOT") or f"{os.environ.get('XDG_CACHE_HOME', '~/.cache')}/vllm"
    os.environ.setdefault("TRITON_CACHE_DIR", str(Path(caches, "triton").expanduser()))
    # Its default is a folder in /tmp, which another user could fill first.
    os.environ.setdefault("FLASH_ATTENTION_CUTE_DSL_CACHE_DIR", str(Path(caches, "flash_attn").expanduser()))
    # CUDA's compatibility libraries apply only to processes started after vLLM puts them on the loader's path.
    uses_cuda_compat = os.environ.get("VLLM_ENABLE_CUDA_COMPATIBILITY", "0").lower() not in ("0", "false")
    core = None
    if _METHOD not in os.environ and not uses_cuda_compat and _has_hooks():
        core = _start_early_core()
    _import(SERVER_MODULES)
    if core:
        _hooks().adopt_core = core.adopt
    if standby and core:
        stand_by(int(standby))
    elif standby:
        _wait_for_activation(int(standby))
    sys.exit(importlib.import_module("vllm.entrypoints.cli.main").main())


if __name__ == "__main__":
    main()
