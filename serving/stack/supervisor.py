"""The control loop of `up`: observes the gateway and the engines, and executes the steps from `next_steps`."""

import contextlib
import signal
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path

from serving.engine.health import is_healthy
from serving.engine.launch import Launch
from serving.engine.processes import ProcessGroup
from serving.errors import EngineError
from serving.messages.supervision import GatewayStatus, ModelStatus, ReplicaStatus, SupervisorCommand
from serving.stack.output import warn
from serving.stack.progress import ProgressReporter
from serving.stack.steps import (
    Announce,
    DesiredState,
    ObservedGateway,
    ObservedState,
    Reap,
    ReapGateway,
    StartGateway,
    Step,
    Stop,
    Transition,
    next_steps,
)
from serving.stack.supervised_engine import EXIT_TIMEOUT_SECONDS, HOST_ERRORS, EnginePolicy, SupervisedEngine
from serving.stack.supervised_gateway import GatewayAddress, SupervisedGateway
from serving.stack.swap_policy import ObservedModel, SwapPolicy, next_awake

_POLL_SECONDS = 0.1
# A swap takes several iterations, and a request waits through all of them.
_SWAP_POLL_SECONDS = 0.02
_RETRY_SECONDS = 1
_GATEWAY_DRAIN_SECONDS = 120
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def _restart_notice(backoff: float) -> str:
    return f"It will be restarted{f' in {backoff:g} s' if backoff else ''}."


class Supervisor:
    """A context manager that kills all its child processes on exit."""

    def __init__(
        self,
        address: GatewayAddress,
        logs: Path,
        say: Callable[[str], None],
        conflicts: Mapping[str, Collection[str]],
        swap_policy: SwapPolicy,
    ) -> None:
        self._address, self._logs, self._say = address, logs, say
        self._conflicts, self._swap_policy = conflicts, swap_policy
        self._gateway: SupervisedGateway | None = None
        self._engines: dict[str, SupervisedEngine] = {}
        self._awake: set[str] = set()
        self._announced: set[str] = set()
        self._progress = ProgressReporter(say, address)
        self._on_ready = say
        self._stop_requests = 0
        self._cleanup = contextlib.ExitStack()
        self._errors: set[str] = set()
        """Host errors from the latest iteration."""
        self._reported: set[str] = set()

    def __enter__(self) -> "Supervisor":
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def start_gateway(self, config: bytes, host: str) -> None:
        gateway = SupervisedGateway(config, host, self._address.port, self._logs)
        self._gateway = self._cleanup.enter_context(contextlib.closing(gateway))
        gateway.start()
        while not is_healthy(self._address.host, self._address.port):
            if failure := gateway.observe().failure:
                raise EngineError(gateway.reap(failure, backoff=0))
            time.sleep(_POLL_SECONDS)
        self._say(f"The gateway is at {self._address.url}. Its request log: {gateway.log.path}")

    def start_engine(self, label: str, launch: Launch, python: Path, policy: EnginePolicy) -> None:
        """Add an engine and start it. If any models conflict, starts wait for `run`, when all engines are known."""
        engine = SupervisedEngine(label, launch, python, self._logs, policy)
        self._engines[label] = self._cleanup.enter_context(contextlib.closing(engine))
        if not self._conflicts:
            self._reconcile()

    def run(self, on_ready: Callable[[str], None]) -> None:
        """Run until a signal stops it. Raise EngineError when the last engine has failed for good."""
        for number in _STOP_SIGNALS:
            # Under nohup, SIGHUP stays ignored.
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
                self._cleanup.callback(signal.signal, number, signal.signal(number, self._request_stop))
        self._on_ready = on_ready
        while self._reconcile():
            may_sleep = self._conflicts or self._swap_policy.idle is not None
            starting = any(engine.state == "starting" for engine in self._engines.values())
            interval = _SWAP_POLL_SECONDS if may_sleep and not starting else _POLL_SECONDS
            time.sleep(_RETRY_SECONDS if self._errors else interval)

    def _request_stop(self, *_: object) -> None:
        self._stop_requests += 1

    def _sync_gateway(self) -> GatewayStatus:
        engines = self._engines.values()
        alive = {engine.launch.plan.name for engine in engines if engine.state != "failed"}
        expected = [] if self._stop_requests else sorted(self._announced & alive)
        command = SupervisorCommand({engine.url: engine.command for engine in engines}, expected)
        return self._gateway.exchange(command) if self._gateway else GatewayStatus()

    def _reconcile(self) -> bool:
        """Run one iteration of the control loop. Return False once stopped."""
        stop, status, engines = bool(self._stop_requests), self._sync_gateway(), self._engines
        observed_engines = {
            label: each.observe(status.replicas.get(each.url, ReplicaStatus())) for label, each in engines.items()
        }
        names = {label: engine.launch.plan.name for label, engine in engines.items()}
        models = {name: self._observe_model(name, status.models.get(name, ModelStatus())) for name in names.values()}
        self._awake = next_awake(self._awake, models, self._conflicts, self._swap_policy)
        neighbours = {label: self._neighbours(engine) for label, engine in engines.items()}
        desired = DesiredState(
            engines=names, awake=self._awake, conflicts=self._conflicts, neighbours=neighbours, stop=stop
        )
        observed = ObservedState(
            engines=observed_engines,
            gateway=self._gateway.observe() if self._gateway else ObservedGateway(),
            first_start_pending=[name for name, model in models.items() if model.first_start_pending],
            announced=self._announced,
        )
        if not stop:
            self._progress.update(engines.values())
        self._reported, self._errors = self._errors, set()
        for step in next_steps(desired, observed):
            with self._retried_on_host_error():
                self._execute(step)
        return not stop

    @contextlib.contextmanager
    def _retried_on_host_error(self) -> Iterator[None]:
        """Warn about a host error and continue.

        A step that raises has changed no state, so the next iteration retries it. It does not count as a crash.
        """
        try:
            yield
        except HOST_ERRORS as error:
            if not any(engine.has_served for engine in self._engines.values()):
                raise
            if (problem := (str(error) or type(error).__name__).removesuffix(".")) not in self._reported | self._errors:
                warn(f"{problem}. Trying again every {_RETRY_SECONDS} s.")
            self._errors.add(problem)

    def _observe_model(self, name: str, status: ModelStatus) -> ObservedModel:
        own = [each for each in self._engines.values() if each.launch.plan.name == name and each.state != "failed"]
        checked = [engine.checked_at for engine in own if engine.checked_at is not None]
        return ObservedModel(
            in_service_for=time.monotonic() - max(checked) if own and len(checked) == len(own) else None,
            first_start_pending=not all(engine.first_start_done for engine in own),
            failed=not own,
            queued=status.queued,
            longest_wait=status.longest_wait,
            idle=status.idle,
        )

    def _neighbours(self, engine: SupervisedEngine) -> list[str]:
        devices = set(engine.launch.devices)
        return [label for label, other in self._engines.items() if devices.intersection(other.launch.devices)]

    def _execute(self, step: Step) -> None:
        match step:
            case Transition(label, action):
                engine = self._engines[label]
                {"start": engine.start, "drain": engine.drain, "sleep": engine.sleep, "wake": engine.wake}[action]()
                if action == "start":
                    self._progress.started(engine)
            case Reap():
                self._reap(step)
            case Announce(model):
                self._announced.add(model)
                # Tell the gateway first that this model's requests may queue, because a client may send one at once.
                self._sync_gateway()
                self._on_ready(model)
            case ReapGateway(failure, backoff):
                assert self._gateway
                self._say(f"{self._gateway.reap(failure, backoff)}\n{_restart_notice(backoff)}")
            case StartGateway():
                assert self._gateway
                self._gateway.start()
            case Stop(labels):
                self._say("Stopping after in-flight requests finish. Press Ctrl-C again to stop now.")
                self._terminate([self._gateway.process if self._gateway else None], _GATEWAY_DRAIN_SECONDS)
                self._terminate([self._engines[label].process for label in labels], EXIT_TIMEOUT_SECONDS)

    def _reap(self, step: Reap) -> None:
        engine = self._engines[step.label]
        report = engine.reap(step.backoff)
        if step.backoff is not None:
            self._say(f"{report}\n{_restart_notice(step.backoff)}")
            return
        if engine.has_served:
            report = (
                f"The engine {engine.label} has crashed {engine.crashes} times in a row, so it stays down.\n{report}"
            )
        if step.last:
            raise EngineError(report)
        self._say(f"{report}\nThe other engines keep running.")

    def _terminate(self, processes: Sequence[ProcessGroup | None], timeout: float) -> None:
        running = [process for process in processes if process]
        for process in running:
            process.terminate()
        deadline = time.monotonic() + timeout
        while self._stop_requests < 2 and time.monotonic() < deadline and any(p.poll() is None for p in running):
            time.sleep(_POLL_SECONDS)
