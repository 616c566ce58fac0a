"""A long-lived engine process that runs dry loads. Importing vLLM takes longer than most loads do."""

import json
import os
import select
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import msgspec

from serving.catalog.gpus import Gpu
from serving.catalog.paths import PACKAGE
from serving.catalog.pin import Variant
from serving.engine.processes import ProcessGroup, interpreter_environment
from serving.messages.dry_load import DryLoadJob, DryLoadResult, GpuSpec, Problem, SessionRequest

_LOAD_TIMEOUT_SECONDS = 900


@dataclass(frozen=True, kw_only=True)
class Engine:
    """The interpreter to run. `overlay` is a package folder that is put first on its PYTHONPATH."""

    python: Path
    variant: Variant
    stock: bool = False
    overlay: Path | None = None


class Session:
    def __init__(self, engine: Engine, gpu: Gpu, environment: Mapping[str, str], without: Sequence[str] = ()) -> None:
        self._stack = ExitStack()
        scratch = Path(self._stack.enter_context(tempfile.TemporaryDirectory(prefix="patchbay-")))
        self._jobs, self._outcomes = (self._pipe(scratch / name) for name in ("jobs", "outcomes"))
        request: SessionRequest = {
            "gpu": msgspec.to_builtins(gpu_spec(gpu)),
            "omni": engine.variant == "omni",
            "stock": engine.stock,
            "without": list(without),
            "jobs": str(scratch / "jobs"),
            "outcomes": str(scratch / "outcomes"),
        }
        (scratch / "request").write_text(json.dumps(request))
        env = interpreter_environment(engine.python, environment) | {"TMPDIR": str(scratch)}
        if engine.overlay:
            env["PYTHONPATH"] = os.pathsep.join(filter(None, [str(engine.overlay), env.get("PYTHONPATH")]))
        entry: list[str | Path] = [engine.python, "-B", PACKAGE / "in_engine" / "__main__.py", "dry_load.session"]
        command = [*entry, scratch / "request", scratch / "answer"]
        self._process = self._stack.enter_context(ProcessGroup(command, env, scratch / "log"))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def _pipe(self, path: Path) -> int:
        os.mkfifo(path)
        # O_RDWR keeps the open from blocking until the other end connects.
        descriptor = os.open(path, os.O_RDWR | os.O_NONBLOCK)
        self._stack.callback(os.close, descriptor)
        return descriptor

    def load(self, job: DryLoadJob) -> DryLoadResult:
        unsent, received = msgspec.json.encode(job) + b"\n", b""
        deadline = time.monotonic() + _LOAD_TIMEOUT_SECONDS
        while not received.endswith(b"\n"):
            if (status := self._process.poll()) is not None:
                reason = (
                    f"the engine {self._process.describe_exit(status)}. Its last output:\n{self._process.log_tail(8)}"
                )
                return _unknown_result(reason)
            if time.monotonic() > deadline:
                self._process.kill()
                return _unknown_result(f"the dry load timed out after {_LOAD_TIMEOUT_SECONDS} s")
            readable, writable, _ = select.select([self._outcomes], [self._jobs] if unsent else [], [], 0.5)
            if writable:
                unsent = unsent[os.write(self._jobs, unsent) :]
            if readable:
                received += os.read(self._outcomes, 1 << 16)
        return msgspec.json.decode(received, type=DryLoadResult)

    def log(self) -> str:
        return self._process.log.read_text(errors="replace")


def gpu_spec(gpu: Gpu) -> GpuSpec | None:
    if not (card := gpu.card):
        return None
    return GpuSpec(card.device_name, card.capability, card.memory_mib << 20, card.multiprocessors)


def _unknown_result(reason: str) -> DryLoadResult:
    return DryLoadResult(problems=[Problem(kind="not-simulated", severity="unknown", message=reason)])
