"""Runs the gateway and its engines on this host until they die or are told to stop."""

import contextlib
import http.client
import os
import signal
import socket
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from serving.engine.launch import Launch
from serving.engine.logs import describe_death, latest_activity
from serving.engine.processes import ProcessGroup
from serving.errors import EngineError, UsageError

LOOPBACK = "127.0.0.1"
PROGRESS_SECONDS = 15

_SERVING_METRIC = "patchbay_serving_replicas"
_POLL_SECONDS = 0.25
_GATEWAY_DRAIN_SECONDS = 120
_ENGINE_EXIT_SECONDS = 20
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


@contextlib.contextmanager
def reserved_port(host: str = LOOPBACK, port: int = 0) -> Iterator[int]:
    """Hold a port without listening on it. Nothing else is handed it, yet a server can still bind it."""
    with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            holder.bind((host, port))
        except OSError as error:
            raise UsageError(
                f"Cannot listen on {host}:{port}: {error.strerror}. Choose another port with --port (make: PORT=)."
            ) from None
        yield holder.getsockname()[1]


@contextlib.contextmanager
def claimed_port(host: str, port: int) -> Iterator[int]:
    """As `reserved_port`, for one holder. Two reservations do not exclude each other until a server listens."""
    with reserved_port(host, port), socket.socket(socket.AF_UNIX) as claim:
        try:
            # An abstract name has the scope of a port, needs no disk, and goes when its process does.
            claim.bind(f"\0patchbay-up-{port}")
        except OSError:
            raise UsageError(
                f"Another `patchbay up` is using port {port}. Choose another port with --port (make: PORT=)."
            ) from None
        yield port


def fetch(host: str, port: int, path: str, headers: Mapping[str, str] | None = None) -> bytes | None:
    with contextlib.closing(http.client.HTTPConnection(host, port, timeout=2)) as connection:
        try:
            connection.request("GET", path, headers=dict(headers or {}))
            reply = connection.getresponse()
            return reply.read() if reply.status == 200 else None
        except (OSError, http.client.HTTPException):
            return None


@dataclass(frozen=True)
class GatewayAddress:
    host: str
    port: int
    api_key: str | None

    @property
    def url(self) -> str:
        return f"http://[{self.host}]:{self.port}" if ":" in self.host else f"http://{self.host}:{self.port}"

    def is_alive(self) -> bool:
        return fetch(self.host, self.port, "/health") is not None

    def models(self) -> set[str]:
        """Those being served. The metrics need no key, and any key may be limited to some models or be removed."""
        families = text_string_to_metric_families((fetch(self.host, self.port, "/metrics") or b"").decode())
        counts = [sample for family in families if family.name == _SERVING_METRIC for sample in family.samples]
        return {sample.labels["model"] for sample in counts if sample.value}


@dataclass
class _Engine:
    label: str
    launch: Launch
    process: ProcessGroup
    started: float = field(default_factory=time.monotonic)
    listening: bool = False


class Supervisor:
    """Use as a context manager: leaving it, by any path, leaves no process behind."""

    def __init__(self, address: GatewayAddress, logs: Path, say: Callable[[str], None]) -> None:
        self._address = address
        self._logs = logs
        self._say = say
        self._gateway: ProcessGroup | None = None
        self._engines: list[_Engine] = []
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
            self._check_gateway()
            time.sleep(_POLL_SECONDS)

    def start_engine(self, label: str, launch: Launch, python: Path) -> None:
        log = self._logs / f"engine-{label}.log"
        process = ProcessGroup(launch.command(python), launch.environment(python, os.environ), log)
        self._engines.append(_Engine(label, launch, self._cleanup.enter_context(process)))
        cards = ",".join(str(device.index) for device in launch.devices)
        self._say(f"Starting {label} on {f'GPU {cards}' if cards else 'the CPU'}. Log: {log}")

    def run(self, on_ready: Callable[[str], None]) -> None:
        """Return once stopped by a signal. Raise when the gateway or the last engine has died."""
        for number in _STOP_SIGNALS:
            # Under nohup, a hang-up stays ignored.
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
                self._cleanup.callback(signal.signal, number, signal.signal(number, self._request_stop))
        awaited = {engine.launch.plan.name for engine in self._engines}
        next_progress = time.monotonic() + PROGRESS_SECONDS
        while not self._stop_requests:
            self._check_gateway()
            self._check_engines()
            if any(engine.listening and engine.launch.plan.name in awaited for engine in self._engines):
                for model in sorted(awaited & self._address.models()):
                    awaited.remove(model)
                    on_ready(model)
            if time.monotonic() >= next_progress:
                self._report_progress(awaited)
                next_progress = time.monotonic() + PROGRESS_SECONDS
            time.sleep(_POLL_SECONDS)
        self._stop()

    def _request_stop(self, *_: object) -> None:
        self._stop_requests += 1

    def _check_gateway(self) -> None:
        if self._gateway and (status := self._gateway.poll()) is not None:
            raise EngineError(describe_death("The gateway", self._gateway, status))

    def _check_engines(self) -> None:
        for engine in list(self._engines):
            if (status := engine.process.poll()) is None:
                engine.listening = engine.listening or fetch(LOOPBACK, engine.launch.port, "/health") is not None
                continue
            # Its workers may have outlived it, and they hold the GPUs.
            engine.process.kill()
            self._engines.remove(engine)
            report = describe_death(f"The engine {engine.label}", engine.process, status)
            if not self._engines:
                raise EngineError(report)
            self._say(f"{report}\nThe other engines carry on.")

    def _report_progress(self, awaited: set[str]) -> None:
        for engine in self._engines:
            waited = f"{engine.label} ({time.monotonic() - engine.started:.0f} s)"
            if not engine.listening:
                self._say(f"{waited}: {latest_activity(engine.process.log_lines())}")
            elif engine.launch.plan.name in awaited:
                self._say(f"{waited}: loaded, not in service yet. See `patchbay status --url {self._address.url}`.")

    def _stop(self) -> None:
        """The gateway goes first, so that the engines are still there for the streams that it drains."""
        # The terminal may be gone.
        with contextlib.suppress(OSError):
            self._say("Stopping once the replies in progress end. Press Ctrl-C again to stop at once.")
        self._end([self._gateway] if self._gateway else [], _GATEWAY_DRAIN_SECONDS)
        # One that is still loading has nothing to finish, and may not heed a signal for minutes.
        self._end([engine.process for engine in self._engines if engine.listening], _ENGINE_EXIT_SECONDS)

    def _end(self, processes: Sequence[ProcessGroup], patience: float) -> None:
        for process in processes:
            process.ask_to_stop()
        deadline = time.monotonic() + patience
        while self._stop_requests < 2 and time.monotonic() < deadline and any(p.poll() is None for p in processes):
            time.sleep(_POLL_SECONDS / 5)
