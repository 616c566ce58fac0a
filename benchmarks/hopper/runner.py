"""Starts a batch of engines on one GPU, benchmarks them in turn, and continues without those that fail."""

import contextlib
import time
from dataclasses import dataclass, field
from math import inf
from pathlib import Path

import aiohttp

from benchmarks.hopper.engine_configs import EngineConfig
from benchmarks.hopper.kernel_times import kernel_times, profiler_flags
from benchmarks.hopper.record import Record
from benchmarks.hopper.routing_stats import distinct_share, routing_stats
from benchmarks.hopper.workloads import WORKLOADS, run
from serving.engine.http import try_get
from serving.engine.ports import LOOPBACK
from serving.errors import EngineError
from serving.gateway.api.counters import spec_decode_counters
from testkit.engines.random_engine import Engine, started

WARM_UP_TOKENS = 12
MIN_DISTINCT = 0.5


@dataclass(frozen=True)
class RunningEngine(Engine):
    config: EngineConfig


@dataclass
class BenchmarkRunner:
    pythons: dict
    """The interpreter for each engine config's name."""
    record: Record
    logs: Path
    rounds: int
    start_seconds: float
    flags: tuple = ()
    profiled: tuple = ()
    workloads: dict = field(default_factory=WORKLOADS.copy)
    failures: list = field(default_factory=list)

    def run_batch(self, batch):
        begun = time.monotonic()
        with contextlib.ExitStack() as cleanup:
            engines = [cleanup.enter_context(self._started(config)) for config in batch]
            for engine in engines:
                with self._dropping_on_failure(engine):
                    engine.wait(begun + self.start_seconds)
                    print(f"{engine.config} is ready by {time.monotonic() - begun:.0f} s.", flush=True)
                    if engine.config.logged not in engine.process.log.read_text(errors="replace"):
                        self._fail(engine, f"its log lacks '{engine.config.logged}'")
            for model in dict.fromkeys(config.model for config in batch):
                self._measure(model, [engine for engine in engines if engine.config.model == model])
            # Last, since the profiler may leave an engine slower.
            for engine in _running(engines):
                if engine.config.name in self.profiled:
                    with self._dropping_on_failure(engine):
                        self._profile(engine)

    @contextlib.contextmanager
    def _started(self, config):
        profiler = profiler_flags(self.logs / f"{config}-traces") if config.name in self.profiled else ()
        log = self.logs / f"{config}.log"
        flags = (*config.flags, *profiler, *self.flags)
        with started(self.pythons[config.name], config.checkpoint, config.cache_gib, flags, log) as engine:
            yield RunningEngine(engine.process, engine.port, config)

    def _fail(self, engine, reason):
        self.failures.append(f"{engine.config} failed: {reason}. See {engine.process.log}.")
        print(self.failures[-1], flush=True)

    @contextlib.contextmanager
    def _dropping_on_failure(self, engine):
        try:
            yield
        except (EngineError, aiohttp.ClientError, OSError, ValueError) as error:
            self._fail(engine, str(error) or type(error).__name__)
            print(engine.process.log_tail(8), flush=True)
            engine.process.kill()

    def _measure(self, model, engines):
        busiest = max(self.workloads, key=lambda title: self.workloads[title].streams)
        outputs_by_name = {}
        for title, workload in self.workloads.items():
            eligible = [engine for engine in engines if engine.config.runs(workload)]
            self._in_turn(eligible, workload.shortened(WARM_UP_TOKENS), "warm-up")
            rounds = [self._in_turn(eligible, workload, number) for number in range(self.rounds)]
            for name, last in rounds[-1].items():
                own = [each[name] for each in rounds]
                rates = [each.rate for each in own]
                times = {key: min(each.milliseconds.get(key, inf) for each in own) for key in last.milliseconds}
                self.record.add(model, title, name, max(rates), rounds=rates, ms=times)
                if title == busiest:
                    outputs_by_name[name] = last.outputs
        for engine in _running(engines):
            if engine.config.drafts:
                counts = spec_decode_counters([try_get(LOOPBACK, engine.port, "/metrics") or b""])
                self.record.add(model, next(iter(self.workloads)), engine.config.name, drafted=counts)
                if not (counts and counts["proposed"]):
                    self._fail(engine, "its draft model proposed no token")
            if outputs := outputs_by_name.get(name := engine.config.name):
                if (distinct := distinct_share(outputs)) < MIN_DISTINCT:
                    self._fail(engine, f"only {distinct:.0%} of its streams ended in different tokens")
                with self._dropping_on_failure(engine):
                    self.record.add(model, busiest, name, distinct=distinct, spread=routing_stats(engine, outputs))

    def _in_turn(self, engines, workload, seed):
        """A new seed gives new prompts, so that the prefix cache has none of them."""
        prompts, results = workload.prompts(seed), {}
        for engine in _running(engines):
            with self._dropping_on_failure(engine):
                results[engine.config.name] = run(engine.port, prompts, workload.output)
        return results

    def _profile(self, engine):
        parts = kernel_times(engine, self.logs / f"{engine.config}-traces", self.workloads)
        text = "\n".join([f"GPU time of {engine.config}", *parts, ""])
        (self.logs / f"{engine.config}.profile.txt").write_text(text)
        print(text, flush=True)


def _running(engines):
    return [engine for engine in engines if engine.process.poll() is None]
