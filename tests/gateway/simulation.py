"""The real pool and retry policy with simulated engines, on a virtual clock."""

import asyncio
import selectors
from collections import Counter
from types import SimpleNamespace

from serving.gateway.api.errors import ApiError
from serving.gateway.api.usage import Usage
from serving.gateway.config.schema import GatewayConfig
from serving.gateway.fleet import fair_share, pool, queue, replica
from serving.gateway.fleet.metrics import Metrics
from serving.gateway.relay import retries
from serving.gateway.relay.poison_requests import history, isolation, tracker
from serving.gateway.wire.errors import ConnectRefusedError, UpstreamError


class _SkippingSelector(selectors.SelectSelector):
    now = 0.0

    def select(self, timeout=None):
        assert timeout is not None, "everything waits for ever"
        self.now += timeout
        return []


def simulate(monkeypatch, coroutine):
    selector = _SkippingSelector()
    loop = asyncio.SelectorEventLoop(selector)
    loop.time = lambda: selector.now
    for module in (pool, queue, replica, fair_share, retries, history, isolation, tracker):
        monkeypatch.setattr(module, "monotonic", loop.time)
    monkeypatch.setattr(pool, "log", lambda *_, **__: None)
    with asyncio.Runner(loop_factory=lambda: loop) as runner:
        return runner.run(asyncio.wait_for(coroutine, 10_000))


def now():
    return asyncio.get_running_loop().time()


class Model:
    """A model whose engines have no concurrency limit.

    With `restart`, a crashed one is back after that many seconds.
    """

    def __init__(self, replicas=1, *, shared=True, restart=None, **settings):
        urls = [f"http://127.0.0.1:{number + 1}" for number in range(replicas)]
        settings = {name.replace("_", "-"): value for name, value in settings.items()}
        config = GatewayConfig.model_validate({"models": {"m": {"replicas": urls, "guard": "off", **settings}}})
        self.pool = pool.Pool("m", config.models["m"])
        self.pool.slots.shared = shared
        self.pool.replicas = [replica.Replica(address) for address in self.pool.config.replicas]
        self.poison_requests = tracker.PoisonRequestState(SimpleNamespace(config=config, metrics=Metrics()))
        self.restart = restart
        self.crashes = []
        self.running = Counter()
        """Sequences, by key."""
        self._crashed = {}
        for each in self.pool.replicas:
            each.schedule_health_check = lambda each=each: asyncio.get_running_loop().call_later(
                0.02, self._check, each
            )
            self._start(each)

    def _start(self, engine):
        self._crashed[engine] = asyncio.get_running_loop().create_future()
        engine.responding = True
        self.pool.refresh()

    def _check(self, engine):
        if self._crashed[engine].done():
            self.pool.eject(engine, "crashed")
        else:
            engine.last_healthy_at = now()

    def crash(self, engine):
        if not self._crashed[engine].done():
            self._crashed[engine].set_result(None)
            self.crashes.append(engine.url)
            engine.schedule_health_check()
            if self.restart:
                asyncio.get_running_loop().call_later(self.restart, self._start, engine)

    async def _run(self, engine, seconds, fatal):
        if (crashed := self._crashed[engine]).done():
            return ConnectRefusedError("connection refused")
        await asyncio.wait([crashed], timeout=seconds)
        if fatal:
            self.crash(engine)
        return UpstreamError("connection lost") if crashed.done() else None

    async def send(self, body="", *, key="a", seconds=1, after=0, sequences=1, batch=False, only=None):
        """Returns `ok` or an error code. A body that starts with `fatal` crashes its engine after `seconds`."""
        await asyncio.sleep(after)
        claim = self.pool.fair_share.claim(SimpleNamespace(name=key, weight=1, batch=batch), 10 * sequences, sequences)
        retry_state = retries.RetryState(
            self.poison_requests, self.pool, claim, route="/", body=body.encode(), request_id="r", key=key, only=only
        )
        usage = None
        try:
            while True:
                engine, failure = await retry_state.start(), None
                self.running[key] += sequences
                try:
                    failure = await self._run(engine, seconds, body.startswith("fatal"))
                    usage = None if failure else Usage(10 * sequences, 64 * sequences, 0)
                finally:
                    self.running[key] -= sequences
                    retry_state.end(failure, begun=bool(usage), answered=bool(usage))
                if not failure:
                    return "ok"
                if not await retry_state.may_retry(failure):
                    return "engine_failed"
        except ApiError as rejection:
            return rejection.code
        finally:
            retry_state.close()
            claim.settle(usage, answered=bool(usage))

    def start(self, *arguments, **options):
        return asyncio.create_task(self.send(*arguments, **options))

    async def assert_nothing_is_held(self):
        await asyncio.sleep(5)
        assert (self.pool.queued, sum(each.load for each in self.pool.replicas)) == (0, 0)
        assert not any([self.poison_requests.copies, self.pool.slots._held, self.pool.slots._excess])
        assert not any(each._running or each._waiting for each in self.poison_requests.isolations.values())
