"""Runs the gateway and its engines on this host: looks, and does what `next_awake` and `next_steps` say."""

import contextlib
import os
import signal
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path

from serving.engine.launch import Launch
from serving.engine.logs import describe_death
from serving.engine.processes import ProcessGroup
from serving.errors import EngineError
from serving.messages.supervision import SUPERVISOR_FD, ModelTidings, Orders, ReplicaTidings, Tidings
from serving.stack.commentary import Commentary
from serving.stack.gateway_line import GatewayLine
from serving.stack.running_gateway import GatewayAddress
from serving.stack.steps import Announce, Bury, LoseGateway, Move, Seen, Step, Stop, Wanted, next_steps
from serving.stack.supervised import EXIT_SECONDS, Care, SupervisedEngine
from serving.stack.turns import SeenModel, TurnRules, next_awake

_POLL_SECONDS = 0.1
# A swap takes several looks, and a request waits through them all.
_TURN_POLL_SECONDS = 0.02
_GATEWAY_DRAIN_SECONDS = 120
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class Supervisor:
    """Use as a context manager: leaving it, by any path, leaves no process behind."""

    def __init__(
        self,
        address: GatewayAddress,
        logs: Path,
        say: Callable[[str], None],
        rivals: Mapping[str, Collection[str]] | None = None,
        rules: TurnRules | None = None,
    ) -> None:
        self._address, self._logs, self._say = address, logs, say
        self._rivals, self._rules = rivals or {}, rules or TurnRules()
        self._gateway: ProcessGroup | None = None
        self._engines: dict[str, SupervisedEngine] = {}
        self._awake: set[str] = set()
        self._announced: set[str] = set()
        self._commentary = Commentary(say, address)
        self._on_ready = say
        self._stop_requests = 0
        self._cleanup = contextlib.ExitStack()
        self._line = self._cleanup.enter_context(contextlib.closing(GatewayLine()))

    def __enter__(self) -> "Supervisor":
        self._logs.mkdir(parents=True, exist_ok=True)
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def start_gateway(self, command: Sequence[str]) -> None:
        with self._line.theirs as theirs:
            environment = os.environ | {SUPERVISOR_FD: str(theirs.fileno())}
            gateway = ProcessGroup(command, environment, self._logs / "gateway.log", [theirs.fileno()])
        self._gateway = self._cleanup.enter_context(gateway)
        while not self._address.is_alive():
            if (status := gateway.poll()) is not None:
                self._take(LoseGateway(status))
            time.sleep(_POLL_SECONDS)

    def start_engine(self, label: str, launch: Launch, python: Path, care: Care | None = None) -> None:
        """One that takes turns waits for `run`, which knows all its rivals."""
        engine = SupervisedEngine(label, launch, python, self._logs, care or Care())
        self._engines[label] = self._cleanup.enter_context(contextlib.closing(engine))
        if not self._rivals:
            self._advance()

    def run(self, on_ready: Callable[[str], None]) -> None:
        """Return once stopped by a signal. Raise when the gateway has died, or the last engine is given up."""
        for number in _STOP_SIGNALS:
            # Under nohup, a hang-up stays ignored.
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
                self._cleanup.callback(signal.signal, number, signal.signal(number, self._request_stop))
        self._on_ready = on_ready
        while self._advance():
            may_sleep = self._rivals or self._rules.idle is not None
            starting = any(engine.life == "starting" for engine in self._engines.values())
            time.sleep(_TURN_POLL_SECONDS if may_sleep and not starting else _POLL_SECONDS)

    def _request_stop(self, *_: object) -> None:
        self._stop_requests += 1

    def _ask_gateway(self) -> Tidings:
        engines = self._engines.values()
        alive = {engine.launch.plan.name for engine in engines if engine.life != "failed"}
        expected = [] if self._stop_requests else sorted(self._announced & alive)
        return self._line.exchange(Orders({engine.url: engine.order for engine in engines}, expected))

    def _advance(self) -> bool:
        """Returns whether to go on."""
        stop, tidings, engines = bool(self._stop_requests), self._ask_gateway(), self._engines
        looks = {label: each.look(tidings.replicas.get(each.url, ReplicaTidings())) for label, each in engines.items()}
        names = {label: engine.launch.plan.name for label, engine in engines.items()}
        models = {name: self._seen_model(name, tidings.models.get(name, ModelTidings())) for name in names.values()}
        self._awake = next_awake(self._awake, models, self._rivals, self._rules)
        neighbours = {label: self._neighbours(engine) for label, engine in engines.items()}
        wanted = Wanted(engines=names, awake=self._awake, rivals=self._rivals, neighbours=neighbours, stop=stop)
        seen = Seen(
            engines=looks,
            gateway_exit_status=self._gateway.poll() if self._gateway else None,
            untried=[name for name, model in models.items() if model.untried],
            announced=self._announced,
        )
        if not stop:
            self._commentary.follow(engines.values())
        for step in next_steps(wanted, seen):
            self._take(step)
        return not stop

    def _seen_model(self, name: str, tidings: ModelTidings) -> SeenModel:
        own = [each for each in self._engines.values() if each.launch.plan.name == name and each.life != "failed"]
        checked = [engine.checked_at for engine in own if engine.checked_at is not None]
        return SeenModel(
            in_service_for=time.monotonic() - max(checked) if own and len(checked) == len(own) else None,
            untried=not all(engine.tried for engine in own),
            failed=not own,
            queued=tidings.queued,
            longest_wait=tidings.longest_wait,
            idle=tidings.idle,
        )

    def _neighbours(self, engine: SupervisedEngine) -> list[str]:
        cards = set(engine.launch.devices)
        return [label for label, other in self._engines.items() if cards.intersection(other.launch.devices)]

    def _take(self, step: Step) -> None:
        match step:
            case Move(label, action):
                engine = self._engines[label]
                {"start": engine.start, "drain": engine.drain, "sleep": engine.sleep, "wake": engine.wake}[action]()
                if action == "start":
                    self._commentary.started(engine)
            case Bury():
                self._bury(step)
            case Announce(model):
                self._announced.add(model)
                # From now on its requests may wait, and the first may come at once.
                self._ask_gateway()
                self._on_ready(model)
            case LoseGateway(status):
                assert self._gateway
                raise EngineError(describe_death("The gateway", self._gateway, status))
            case Stop(labels):
                # The terminal may be gone.
                with contextlib.suppress(OSError):
                    self._say("Stopping once the replies in progress end. Press Ctrl-C again to stop at once.")
                self._end([self._gateway], _GATEWAY_DRAIN_SECONDS)
                self._end([self._engines[label].process for label in labels], EXIT_SECONDS)

    def _bury(self, step: Bury) -> None:
        engine = self._engines[step.label]
        report = engine.bury(step.pause)
        if step.pause is not None:
            self._say(f"{report}\nIt will be started again{f' in {step.pause:g} s' if step.pause else ''}.")
            return
        if engine.has_served:
            report = f"The engine {engine.label} has died {engine.deaths} times in a row, so it stays down.\n{report}"
        if step.last:
            raise EngineError(report)
        self._say(f"{report}\nThe other engines carry on.")

    def _end(self, processes: Sequence[ProcessGroup | None], patience: float) -> None:
        running = [process for process in processes if process]
        for process in running:
            process.ask_to_stop()
        deadline = time.monotonic() + patience
        while self._stop_requests < 2 and time.monotonic() < deadline and any(p.poll() is None for p in running):
            time.sleep(_POLL_SECONDS)
