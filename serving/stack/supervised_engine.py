"""The lifecycle of one engine under `up`: start, sleep, wake, crash and restart."""

import contextlib
import os
import secrets
import threading
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from time import monotonic

from serving.engine.health import is_healthy
from serving.engine.http import NoResponseError, http_request
from serving.engine.launch import Launch
from serving.engine.logs import describe_failure
from serving.engine.phases import DownloadMonitor, start_phase
from serving.engine.processes import SpawnError
from serving.messages.supervision import Hold, ReplicaCommand, ReplicaStatus
from serving.stack.log_files import LogFile, replace_file
from serving.stack.logged_process import LoggedProcess
from serving.stack.output import BackgroundWriter
from serving.stack.spare import Spare
from serving.stack.steps import BACKOFF_RESET_SECONDS, EngineState, ObservedEngine

# Raised when the host runs out of file descriptors, processes, threads or memory, or a file is missing.
HOST_ERRORS = (OSError, RuntimeError, MemoryError, SpawnError)
EXIT_TIMEOUT_SECONDS = 20
_SLEEP_TIMEOUT_SECONDS = 300
_GPU_RELEASE_TIMEOUT_SECONDS = 10
_MIN_START_TIMEOUT = 600
# After this long, an inconclusive guard check no longer keeps other models off the GPU.
_GUARD_TIMEOUT_SECONDS = 120
_HOLDS: dict[EngineState, Hold] = {
    "draining": "draining",
    "falling asleep": "asleep",
    "asleep": "asleep",
    "waking": "asleep",
}


@dataclass(frozen=True)
class EnginePolicy:
    sleeps: bool = False
    """Whether it uses vLLM's sleep mode, which keeps the weights in host memory. Otherwise it is stopped."""
    spare: bool = False


class SupervisedEngine:
    def __init__(self, label: str, launch: Launch, python: Path, logs: Path, policy: EnginePolicy) -> None:
        self.label, self.launch, self.policy = label, launch, policy
        self.url = f"http://{launch.host}:{launch.port}"
        self.log = LogFile(logs / f"engine-{label}.log")
        self._crash_log = BackgroundWriter(partial(replace_file, logs / f"engine-{label}.died.log"))
        self._download = DownloadMonitor(launch.plan.checkpoint)
        self.process: LoggedProcess | None = None
        self.state: EngineState = "off"
        self.phase = "waiting to start"
        self.since = self.started = monotonic()
        self.checked_at: float | None = None
        self.first_start_done = self.has_served = False
        self.crashes = 0
        self.quarantine_notice: str | None = None
        self._secret = secrets.token_hex()
        self._command = launch.command(python) + (["--middleware", "__main__.SleepRoutes"] if policy.sleeps else [])
        self._environment = launch.environment(python, os.environ) | {"PATCHBAY_SLEEP_SECRET": self._secret}
        self._spare: Spare | None = None
        self._pending_call: Future[str | None] = Future()
        self._failure: str | None = None
        self._crashed = False
        self._start_at = self._backoff_reset_at = 0.0
        self._start_timeout = float("inf")

    @property
    def command(self) -> ReplicaCommand:
        if self.state == "up":
            return ReplicaCommand(None, self.phase, self.launch.plan.commit)
        otherwise: Hold = (
            "down" if self._crashed else "asleep" if self.state == "off" and self.first_start_done else "starting"
        )
        return ReplicaCommand(_HOLDS.get(self.state, otherwise), self.phase, self.launch.plan.commit)

    def observe(self, replica: ReplicaStatus) -> ObservedEngine:
        self.quarantine_notice = replica.quarantine_notice
        self.has_served |= self.state == "up" and replica.model_has_served
        if self.state != "starting" and monotonic() > self._backoff_reset_at:
            self.crashes = 0
        if self.process:
            self._failure = self._update(self.process, replica)
        return ObservedEngine(
            self.state,
            self._failure,
            self.has_served,
            self.crashes,
            backing_off=monotonic() < self._start_at,
            drained=replica.state == "draining" and not replica.busy,
        )

    def _update(self, process: LoggedProcess, replica: ReplicaStatus) -> str | None:
        """Update `state` from the process and the gateway's status. Return a description of its failure, if any."""
        status, elapsed = process.poll(), monotonic() - self.since
        if self.state == "falling asleep" and not self.policy.sleeps:
            if status is not None or elapsed > EXIT_TIMEOUT_SECONDS:
                self._kill()
                self._enter("off", "stopped until it is needed")
        elif status is not None:
            return process.describe_exit(status)
        elif self.state == "starting":
            return self._update_starting(process, elapsed)
        elif self.state == "up":
            self._update_checks(replica, elapsed)
            return replica.broken and f"stopped working: {replica.broken}"
        elif self.state in ("falling asleep", "waking") and self._pending_call.done():
            if problem := self._pending_call.result():
                return f"failed while {self.state}: {problem}"
            if self.state == "waking":
                self._enter("up", "being checked")
            else:
                self._enter("asleep", "asleep")
        return None

    def _update_starting(self, process: LoggedProcess, elapsed: float) -> str | None:
        if is_healthy(self.launch.host, self.launch.port):
            self._crashed = False
            # Time spent starting does not count toward the backoff reset.
            self._backoff_reset_at += elapsed
            self._start_timeout = max(_MIN_START_TIMEOUT, 3 * elapsed)
            self._enter("up", "being checked")
            return None
        phase = start_phase(process.log_lines()) or self.phase
        self.phase = "downloading" if phase == "loading" and self._download.is_active() else phase
        return f"did not start within {elapsed:.0f} s" if elapsed > self._start_timeout else None

    def _update_checks(self, replica: ReplicaStatus, elapsed: float) -> None:
        if replica.state == "serving":
            self.phase = "ready"
        if self.checked_at is None and (
            replica.state in ("serving", "quarantined") or elapsed > _GUARD_TIMEOUT_SECONDS
        ):
            self.first_start_done, self.checked_at = True, monotonic()
            if self.policy.spare and not self._spare:
                with contextlib.suppress(*HOST_ERRORS):  # Without a spare, the next start is only slower.
                    self._spare = Spare(self._command, self._environment, self.log, self.launch.plan.checkpoint)

    def _enter(self, state: EngineState, phase: str) -> None:
        self.state, self.phase, self.since, self.checked_at = state, phase, monotonic(), None

    def start(self) -> None:
        spare, self._spare = self._spare, None
        self.process = (spare and spare.activate()) or LoggedProcess(self._command, self._environment, self.log)
        self._enter("starting", "importing")
        self.started = self.since

    def drain(self) -> None:
        self._enter("draining", "finishing its replies")

    def sleep(self) -> None:
        assert self.process
        if self.policy.sleeps:
            self._post_in_background("sleep")
        else:
            self.process.terminate()
        self._enter("falling asleep", "falling asleep" if self.policy.sleeps else "stopping")

    def wake(self) -> None:
        self._post_in_background("wake")
        self._enter("waking", "waking")

    def _post_in_background(self, action: str) -> None:
        call = self._pending_call = Future()
        launch, headers = self.launch, self.launch.authorization | {"X-Patchbay-Secret": self._secret}

        def post() -> None:
            try:
                path = f"/patchbay/{action}"
                status, _ = http_request(
                    launch.host, launch.port, path, timeout=_SLEEP_TIMEOUT_SECONDS, headers=headers, json=b"{}"
                )
                call.set_result(None if status == 200 else f"it returned {status}")
            except NoResponseError as error:
                call.set_result(str(error))

        threading.Thread(target=post, daemon=True).start()

    def reap(self, backoff: float | None) -> str:
        """Kill its processes, schedule a restart in `backoff` seconds (never, if None), and return a crash report."""
        assert self.process and self._failure
        process, failure = self.process, self._failure
        # Its workers may have outlived it, and they hold GPU memory.
        self._kill()
        self.crashes, self._crashed, self.first_start_done = self.crashes + 1, True, True
        self._backoff_reset_at = monotonic() + BACKOFF_RESET_SECONDS
        self._crash_log.write(process.recent_output())
        if backoff is None:
            self._discard_spare()
            # The text after the colon may contain an address, and every API key can read the phase.
            self._enter("failed", f"given up: it {failure.partition(':')[0]}")
        else:
            self._start_at = monotonic() + backoff
            self._enter("off", "waiting to restart")
        return describe_failure(f"The engine {self.label} {failure}", process)

    def _kill(self) -> None:
        if self.process:
            self.process.kill()
            # The next engine measures free GPU memory as soon as it starts.
            with contextlib.suppress(OSError):
                self.process.wait_for_group_exit(_GPU_RELEASE_TIMEOUT_SECONDS)
        self.process = self._failure = None

    def _discard_spare(self) -> None:
        if self._spare:
            self._spare.discard()
        self._spare = None

    def close(self) -> None:
        self._kill()
        self._discard_spare()
        self.log.close()
        self._crash_log.close()
