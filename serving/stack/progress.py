"""What `up` prints about engines that are on their way into service, or quarantined."""

from collections.abc import Callable, Iterable
from time import monotonic

from serving.engine.logs import PROGRESS_SECONDS, latest_activity
from serving.stack.supervised_engine import SupervisedEngine
from serving.stack.supervised_gateway import GatewayAddress


class ProgressReporter:
    def __init__(self, say: Callable[[str], None], address: GatewayAddress) -> None:
        self._say, self._address = say, address
        self._said: dict[str, tuple[str, float]] = {}
        """The latest phase printed for each engine that is starting, and when."""
        self._quarantined: set[str] = set()

    def started(self, engine: SupervisedEngine) -> None:
        cards = ",".join(str(device.index) for device in engine.launch.devices)
        self._say(f"Starting {engine.label} on {f'GPU {cards}' if cards else 'the CPU'}. Log: {engine.log.path}")
        self._said[engine.label] = engine.phase, monotonic()

    def follow(self, engines: Iterable[SupervisedEngine]) -> None:
        """Each new phase gets a line, and a long one gets more."""
        for engine in engines:
            self._follow_quarantine(engine)
            if engine.label not in self._said or engine.quarantine_notice:
                continue
            phase, said_at = self._said.pop(engine.label)
            if not engine.process or engine.state not in ("starting", "up"):
                continue
            if phase != engine.phase or monotonic() - said_at >= PROGRESS_SECONDS:
                detail = "" if engine.phase in ("importing", "ready") or phase != engine.phase else self._detail(engine)
                self._say(f"{engine.label} ({monotonic() - engine.started:.0f} s): {engine.phase}{detail}")
                phase, said_at = engine.phase, monotonic()
            if phase != "ready":
                self._said[engine.label] = phase, said_at

    def _follow_quarantine(self, engine: SupervisedEngine) -> None:
        if not engine.quarantine_notice:
            self._quarantined.discard(engine.label)
        elif engine.label not in self._quarantined:
            self._quarantined.add(engine.label)
            self._say(f"{engine.label} is quarantined, and gets no requests. Its check: {engine.quarantine_notice}")

    def _detail(self, engine: SupervisedEngine) -> str:
        if engine.process and engine.state == "starting":
            return f". {latest_activity(engine.process.log_lines())}"
        return f". It is loaded, not in service yet. See `patchbay status --url {self._address.url}`."
