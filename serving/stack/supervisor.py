"""Runs the gateway and its engines on this host: looks, and does what `next_steps` says."""

import contextlib
import os
import signal
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from serving.engine.asking import fetch
from serving.engine.launch import Launch
from serving.engine.logs import PROGRESS_SECONDS, describe_death, latest_activity
from serving.engine.ports import LOOPBACK
from serving.engine.processes import ProcessGroup
from serving.errors import EngineError
from serving.stack.running_gateway import GatewayAddress
from serving.stack.steps import (
    Announce,
    Bury,
    LoseGateway,
    ReportProgress,
    Seen,
    SeenEngine,
    Start,
    Step,
    Stop,
    Wanted,
    next_steps,
)

_POLL_SECONDS = 0.25
_GATEWAY_DRAIN_SECONDS = 120
_ENGINE_EXIT_SECONDS = 20
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


@dataclass
class _Engine:
    process: ProcessGroup
    port: int
    started: float = field(default_factory=time.monotonic)
    listening: bool = False
    buried: bool = False

    def look(self) -> SeenEngine:
        if (status := self.process.poll()) is None and not self.listening:
            self.listening = fetch(LOOPBACK, self.port, "/health") is not None
        return SeenEngine(self.listening, status, self.buried)


class Supervisor:
    """Use as a context manager: leaving it, by any path, leaves no process behind."""

    def __init__(self, address: GatewayAddress, logs: Path, say: Callable[[str], None]) -> None:
        self._address = address
        self._logs = logs
        self._say = say
        self._gateway: ProcessGroup | None = None
        self._launches: dict[str, tuple[Launch, Path]] = {}
        self._engines: dict[str, _Engine] = {}
        self._announced: set[str] = set()
        self._on_ready = say
        self._stop_requests = 0
        self._cleanup = contextlib.ExitStack()

    def __enter__(self) -> "Supervisor":
        self._logs.mkdir(parents=True, exist_ok=True)
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def start_gateway(self, command: Sequence[str]) -> None:
        self._gateway = self._cleanup.enter_context(ProcessGroup(command, os.environ, self._logs / "gateway.log"))
        while not self._address.is_alive():
            self._advance(self._look())
            time.sleep(_POLL_SECONDS)

    def start_engine(self, label: str, launch: Launch, python: Path) -> None:
        self._launches[label] = launch, python
        self._advance(self._look())

    def run(self, on_ready: Callable[[str], None]) -> None:
        """Return once stopped by a signal. Raise when the gateway or the last engine has died."""
        for number in _STOP_SIGNALS:
            # Under nohup, a hang-up stays ignored.
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
                self._cleanup.callback(signal.signal, number, signal.signal(number, self._request_stop))
        self._on_ready = on_ready
        next_progress = time.monotonic() + PROGRESS_SECONDS
        while True:
            if is_due := time.monotonic() >= next_progress:
                next_progress = time.monotonic() + PROGRESS_SECONDS
            if not self._advance(replace(self._look(), serving=self._serving(), progress_is_due=is_due)):
                return
            time.sleep(_POLL_SECONDS)

    def _request_stop(self, *_: object) -> None:
        self._stop_requests += 1

    def _look(self) -> Seen:
        return Seen(
            engines={label: engine.look() for label, engine in self._engines.items()},
            gateway_exit_status=self._gateway.poll() if self._gateway else None,
            announced=frozenset(self._announced),
        )

    def _serving(self) -> set[str]:
        """The gateway is asked only while its answer could be news."""
        loaded = {self._launches[label][0].plan.name for label, engine in self._engines.items() if engine.listening}
        return self._address.models() if loaded - self._announced else set()

    def _advance(self, seen: Seen) -> bool:
        """Returns whether to go on."""
        models = {label: launch.plan.name for label, (launch, _) in self._launches.items()}
        wanted = Wanted(models, stop=bool(self._stop_requests))
        for step in next_steps(wanted, seen):
            self._take(step)
        return not wanted.stop

    def _take(self, step: Step) -> None:
        match step:
            case Start(label):
                self._start(label, *self._launches[label])
            case Bury(label, status, last):
                engine = self._engines[label]
                # Its workers may have outlived it, and they hold the GPUs.
                engine.process.kill()
                engine.buried = True
                report = describe_death(f"The engine {label}", engine.process, status)
                if last:
                    raise EngineError(report)
                self._say(f"{report}\nThe other engines carry on.")
            case Announce(model):
                self._announced.add(model)
                self._on_ready(model)
            case ReportProgress(label, loaded):
                engine = self._engines[label]
                waiting = f"loaded, not in service yet. See `patchbay status --url {self._address.url}`."
                activity = waiting if loaded else latest_activity(engine.process.log_lines())
                self._say(f"{label} ({time.monotonic() - engine.started:.0f} s): {activity}")
            case LoseGateway(status):
                assert self._gateway
                raise EngineError(describe_death("The gateway", self._gateway, status))
            case Stop(labels):
                # The terminal may be gone.
                with contextlib.suppress(OSError):
                    self._say("Stopping once the replies in progress end. Press Ctrl-C again to stop at once.")
                self._end([self._gateway] if self._gateway else [], _GATEWAY_DRAIN_SECONDS)
                self._end([self._engines[label].process for label in labels], _ENGINE_EXIT_SECONDS)

    def _start(self, label: str, launch: Launch, python: Path) -> None:
        log = self._logs / f"engine-{label}.log"
        process = ProcessGroup(launch.command(python), launch.environment(python, os.environ), log)
        self._engines[label] = _Engine(self._cleanup.enter_context(process), launch.port)
        cards = ",".join(str(device.index) for device in launch.devices)
        self._say(f"Starting {label} on {f'GPU {cards}' if cards else 'the CPU'}. Log: {log}")

    def _end(self, processes: Sequence[ProcessGroup], patience: float) -> None:
        for process in processes:
            process.ask_to_stop()
        deadline = time.monotonic() + patience
        while self._stop_requests < 2 and time.monotonic() < deadline and any(p.poll() is None for p in processes):
            time.sleep(_POLL_SECONDS / 5)
