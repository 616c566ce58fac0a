"""The gateway process under `up`. It is restarted without limit, because the engines keep their models loaded."""

import contextlib
import ctypes
import os
import sys
from dataclasses import dataclass
from pathlib import Path
from time import monotonic

from serving.engine.logs import describe_failure
from serving.messages.supervision import SUPERVISOR_FD, GatewayStatus, SupervisorCommand
from serving.stack.control_socket import RESPONSE_TIMEOUT_SECONDS, ControlSocket
from serving.stack.log_files import LogFile
from serving.stack.logged_process import LoggedProcess
from serving.stack.steps import BACKOFF_RESET_SECONDS, ObservedGateway

MAX_TIMEOUTS = 60


@dataclass(frozen=True)
class GatewayAddress:
    host: str
    port: int

    @property
    def url(self) -> str:
        return f"http://[{self.host}]:{self.port}" if ":" in self.host else f"http://{self.host}:{self.port}"


def _memfd_create(name: str) -> int:
    """Call libc, because a Python built for an old glibc, such as conda-forge's, has no `os.memfd_create`."""
    descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(name.encode(), 0)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    os.set_inheritable(descriptor, False)
    return descriptor


class SupervisedGateway:
    def __init__(self, config: bytes, host: str, port: int, logs: Path) -> None:
        # The config is a memfd, so that neither a reload nor a restart depends on the run's folder.
        self._config = _memfd_create("gateway.yaml")
        os.fchmod(self._config, 0o600)
        os.write(self._config, config)
        self._command = [sys.executable, "-m", "serving.cli", "gateway", "--config", f"/proc/self/fd/{self._config}"]
        self._command += ["--host", host, "--port", str(port)]
        self.log = LogFile(logs / "gateway.log")
        self.process: LoggedProcess | None = None
        self._socket: ControlSocket | None = None
        self._crashes = 0
        self._started = self._start_at = 0.0

    def start(self) -> None:
        with contextlib.ExitStack() as on_error:
            control = on_error.enter_context(contextlib.closing(ControlSocket()))
            environment = os.environ | {SUPERVISOR_FD: str(control.child_end.fileno())}
            self.process = LoggedProcess(
                self._command, environment, self.log, [control.child_end.fileno(), self._config]
            )
            on_error.pop_all()
        control.child_end.close()
        self._socket, self._started = control, monotonic()

    def exchange(self, command: SupervisorCommand) -> GatewayStatus:
        return self._socket.exchange(command) if self._socket else GatewayStatus()

    def observe(self) -> ObservedGateway:
        if not self.process or not self._socket:
            return ObservedGateway(running=False, backing_off=monotonic() < self._start_at)
        if monotonic() - self._started > BACKOFF_RESET_SECONDS:
            self._crashes = 0
        failure = None
        if (status := self.process.poll()) is not None:
            failure = self.process.describe_exit(status)
        elif self._socket.timeouts >= MAX_TIMEOUTS:
            failure = f"has not responded for {MAX_TIMEOUTS * RESPONSE_TIMEOUT_SECONDS} s"
        return ObservedGateway(failure=failure, crashes=self._crashes)

    def reap(self, failure: str, backoff: float) -> str:
        """Kill the process, schedule its restart in `backoff` seconds, and return a report of the failure."""
        assert self.process
        process = self.process
        self._kill()
        self._crashes, self._start_at = self._crashes + 1, monotonic() + backoff
        return describe_failure(f"The gateway {failure}", process)

    def _kill(self) -> None:
        if self.process and self._socket:
            self.process.kill()
            self._socket.close()
        self.process = self._socket = None

    def close(self) -> None:
        self._kill()
        self.log.close()
        os.close(self._config)
