"""The gateway's process. It is restarted without end, since the engines hold their models meanwhile."""

import contextlib
import os
import sys
from dataclasses import dataclass
from pathlib import Path
from time import monotonic

from serving.engine.logs import describe_failure
from serving.messages.supervision import SUPERVISOR_FD, GatewayStatus, SupervisorCommand
from serving.stack.control_socket import REPLY_SECONDS, ControlSocket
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


class SupervisedGateway:
    def __init__(self, config: bytes, host: str, port: int, logs: Path) -> None:
        # The file is in memory, so that neither a reload nor a restart depends on the run's folder.
        self._config = os.memfd_create("gateway.yaml")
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
            environment = os.environ | {SUPERVISOR_FD: str(control.theirs.fileno())}
            self.process = LoggedProcess(self._command, environment, self.log, [control.theirs.fileno(), self._config])
            on_error.pop_all()
        control.theirs.close()
        self._socket, self._started = control, monotonic()

    def exchange(self, command: SupervisorCommand) -> GatewayStatus:
        return self._socket.exchange(command) if self._socket else GatewayStatus()

    def look(self) -> ObservedGateway:
        if not self.process or not self._socket:
            return ObservedGateway(running=False, backing_off=monotonic() < self._start_at)
        if monotonic() - self._started > BACKOFF_RESET_SECONDS:
            self._crashes = 0
        failure = None
        if (status := self.process.poll()) is not None:
            failure = self.process.describe_exit(status)
        elif self._socket.timeouts >= MAX_TIMEOUTS:
            failure = f"has not answered for {MAX_TIMEOUTS * REPLY_SECONDS} s"
        return ObservedGateway(failure=failure, crashes=self._crashes)

    def reap(self, failure: str, pause: float) -> str:
        """Returns how it ended."""
        assert self.process
        process = self.process
        self._kill()
        self._crashes, self._start_at = self._crashes + 1, monotonic() + pause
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
