"""One engine through its lives: starting, sleeping, waking, dying and starting again."""

import os
import secrets
import threading
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path
from time import monotonic

from serving.engine.asking import NoAnswerError, ask, fetch
from serving.engine.launch import Launch
from serving.engine.logs import describe_end
from serving.engine.phases import start_phase
from serving.engine.processes import ProcessGroup
from serving.engine.spare import Spare
from serving.messages.supervision import Hold, ReplicaOrder, ReplicaTidings
from serving.stack.steps import Life, SeenEngine

EXIT_SECONDS = 20
_SLEEP_SECONDS = 300
_RELEASE_SECONDS = 10
# After this long without a death, the next one is the first in its row.
_STEADY_SECONDS = 600
_LEAST_RESTART_SECONDS = 600
# A guard that cannot make up its mind must not keep other models off the card.
_CHECK_SECONDS = 120
_HOLDS: dict[Life, Hold] = {"draining": "draining", "falling asleep": "asleep", "asleep": "asleep", "waking": "asleep"}


@dataclass(frozen=True)
class Care:
    sleeps: bool = False
    """It keeps its weights in host memory between turns. Otherwise it is stopped and started."""
    spare: bool = False


class SupervisedEngine:
    def __init__(self, label: str, launch: Launch, python: Path, logs: Path, care: Care) -> None:
        self.label, self.launch, self.care = label, launch, care
        self.url = f"http://{launch.host}:{launch.port}"
        self.log = logs / f"engine-{label}.log"
        self.process: ProcessGroup | None = None
        self.life: Life = "off"
        self.phase = "waiting to start"
        self.since = self.started = monotonic()
        self.checked_at: float | None = None
        self.tried = self.has_served = False
        self.deaths = 0
        self.quarantine_notice: str | None = None
        self._secret = secrets.token_hex()
        self._command = launch.command(python) + (["--middleware", "__main__.SleepRoutes"] if care.sleeps else [])
        self._environment = launch.environment(python, os.environ) | {"PATCHBAY_SLEEP_SECRET": self._secret}
        self._spare: Spare | None = None
        self._call: Future[str | None] = Future()
        self._trouble: str | None = None
        self._dead = False
        self._listening_at = self._start_at = 0.0
        self._start_limit = float("inf")

    @property
    def order(self) -> ReplicaOrder:
        if self.life == "up":
            return ReplicaOrder(None, self.phase, self.launch.plan.commit)
        otherwise: Hold = "down" if self._dead else "asleep" if self.life == "off" and self.tried else "starting"
        return ReplicaOrder(_HOLDS.get(self.life, otherwise), self.phase, self.launch.plan.commit)

    def look(self, tidings: ReplicaTidings) -> SeenEngine:
        self.quarantine_notice = tidings.quarantine_notice
        if self.process:
            self._trouble = self._follow(self.process, tidings)
        return SeenEngine(
            self.life,
            self._trouble,
            self.has_served,
            self.deaths,
            backing_off=monotonic() < self._start_at,
            drained=tidings.state == "draining" and not tidings.busy,
        )

    def _follow(self, process: ProcessGroup, tidings: ReplicaTidings) -> str | None:
        """Moves on to the life that it has reached. Returns its trouble."""
        status, lasted = process.poll(), monotonic() - self.since
        if self.life == "falling asleep" and not self.care.sleeps:
            if status is not None or lasted > EXIT_SECONDS:
                self._kill()
                self._enter("off", "stopped until it is needed")
        elif status is not None:
            return process.describe_exit(status)
        elif self.life == "starting":
            return self._follow_start(process, lasted)
        elif self.life == "up":
            self._follow_checks(tidings, lasted)
            return tidings.broken and f"stopped working: {tidings.broken}"
        elif self.life in ("falling asleep", "waking") and self._call.done():
            if problem := self._call.result():
                return f"failed while {self.life}: {problem}"
            if self.life == "waking":
                self._enter("up", "being checked")
            else:
                self._enter("asleep", "asleep")
        return None

    def _follow_start(self, process: ProcessGroup, lasted: float) -> str | None:
        if fetch(self.launch.host, self.launch.port, "/health") is not None:
            self._listening_at, self._dead = monotonic(), False
            self._start_limit = max(_LEAST_RESTART_SECONDS, 3 * lasted)
            self._enter("up", "being checked")
            return None
        self.phase = start_phase(self.launch.plan.checkpoint, process.log_lines()) or self.phase
        return f"did not start within {lasted:.0f} s" if lasted > self._start_limit else None

    def _follow_checks(self, tidings: ReplicaTidings, lasted: float) -> None:
        if monotonic() - self._listening_at > _STEADY_SECONDS:
            self.deaths = 0
        if tidings.state == "serving":
            self.has_served, self.phase = True, "ready"
        if self.checked_at is None and (tidings.state in ("serving", "quarantined") or lasted > _CHECK_SECONDS):
            self.tried, self.checked_at = True, monotonic()
            if self.care.spare and not self._spare:
                log = self.log.with_suffix(".spare.log")
                self._spare = Spare(self._command, self._environment, log, self.launch.plan.checkpoint)

    def _enter(self, life: Life, phase: str) -> None:
        self.life, self.phase, self.since, self.checked_at = life, phase, monotonic(), None

    def start(self) -> None:
        spare, self._spare = self._spare, None
        self.process = (spare and spare.take(self.log)) or ProcessGroup(self._command, self._environment, self.log)
        self._enter("starting", "importing")
        self.started = self.since

    def drain(self) -> None:
        self._enter("draining", "finishing its replies")

    def sleep(self) -> None:
        assert self.process
        self._enter("falling asleep", "falling asleep" if self.care.sleeps else "stopping")
        if self.care.sleeps:
            self._ask_to("sleep")
        else:
            self.process.ask_to_stop()

    def wake(self) -> None:
        self._enter("waking", "waking")
        self._ask_to("wake")

    def _ask_to(self, action: str) -> None:
        call = self._call = Future()
        launch, headers = self.launch, {"X-Patchbay-Secret": self._secret}

        def post() -> None:
            try:
                path = f"/patchbay/{action}"
                status, _ = ask(launch.host, launch.port, path, timeout=_SLEEP_SECONDS, headers=headers, json=b"{}")
                call.set_result(None if status == 200 else f"it answered {status}")
            except NoAnswerError as error:
                call.set_result(str(error))

        threading.Thread(target=post, daemon=True).start()

    def bury(self, pause: float | None) -> str:
        """Returns how it ended."""
        assert self.process and self._trouble
        process, trouble = self.process, self._trouble
        # Its workers may have outlived it, and they hold the GPUs.
        self._kill()
        self.deaths, self._dead, self.tried = self.deaths + 1, True, True
        if pause is None:
            self.close()
            self._enter("failed", f"given up: it {trouble}")
        else:
            process.move_log(self.log.with_suffix(".died.log"))
            self._start_at = monotonic() + pause
            self._enter("off", "waiting to restart")
        return describe_end(f"The engine {self.label} {trouble}", process)

    def _kill(self) -> None:
        if self.process:
            self.process.kill()
            # The next engine measures the card's free memory at once.
            self.process.wait_for_the_rest(_RELEASE_SECONDS)
        self.process = self._trouble = None

    def close(self) -> None:
        self._kill()
        if self._spare:
            self._spare.discard()
        self._spare = None
