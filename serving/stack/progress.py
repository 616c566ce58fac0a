"""Progress lines for engines that are starting or quarantined."""

from collections.abc import Callable, Iterable
from time import monotonic

from serving.engine.logs import PROGRESS_SECONDS, latest_activity
from serving.stack.supervised_engine import SupervisedEngine
from serving.stack.supervised_gateway import GatewayAddress


class ProgressReporter:
    def __init__(self, say: Callable[[str], None], address: GatewayAddress) -> None:
        self._say, self._address = say, address
        self._reported: dict[str, tuple[str, float]] = {}
        """The latest phase printed for each engine that is starting, and when."""
        self._quarantined: set[str] = set()

    def started(self, engine: SupervisedEngine) -> None:
        gpus = ",".join(str(device.index) for device in engine.launch.devices)
        self._say(f"Starting {engine.label} on {f'GPU {gpus}' if gpus else 'the CPU'}. Log: {engine.log.path}")
        self._reported[engine.label] = engine.phase, monotonic()

    def update(self, engines: Iterable[SupervisedEngine]) -> None:
        """Report each new phase, and repeat a long phase at intervals."""
        for engine in engines:
            self._update_quarantine(engine)
            if engine.label not in self._reported or engine.quarantine_notice:
                continue
            phase, reported_at = self._reported.pop(engine.label)
            if not engine.process or engine.state not in ("starting", "up"):
                continue
            if phase != engine.phase or monotonic() - reported_at >= PROGRESS_SECONDS:
                detail = "" if engine.phase in ("importing", "ready") or phase != engine.phase else self._detail(engine)
                self._say(f"{engine.label} ({monotonic() - engine.started:.0f} s): {engine.phase}{detail}")
                phase, reported_at = engine.phase, monotonic()
            if phase != "ready":
                self._reported[engine.label] = phase, reported_at

    def _update_quarantine(self, engine: SupervisedEngine) -> None:
        if not engine.quarantine_notice:
            self._quarantined.discard(engine.label)
        elif engine.label not in self._quarantined:
            self._quarantined.add(engine.label)
            self._say(f"{engine.label} is quarantined, and gets no requests. Its check: {engine.quarantine_notice}")

    def _detail(self, engine: SupervisedEngine) -> str:
        if engine.process and engine.state == "starting":
            return f". {latest_activity(engine.process.log_lines())}"
        return f". It is loaded, not in service yet. See `patchbay status --url {self._address.url}`."
