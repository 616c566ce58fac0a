"""Prometheus metrics. Requests add to plain dictionaries, and a scrape does the rest.

Every label's value comes from the configuration or from a fixed list, never from a request.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from itertools import accumulate
from typing import Any, get_args

from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from serving.gateway.api.usage import Usage
from serving.gateway.fleet.pool import Pool
from serving.gateway.fleet.replica import State
from serving.gateway.fleet.traffic import Traffic

_BUCKETS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0, 120.0, 300.0, 600.0)


class Histogram:
    __slots__ = ("counts", "total")

    def __init__(self) -> None:
        self.counts = [0] * (len(_BUCKETS) + 1)
        self.total = 0.0

    def observe(self, seconds: float) -> None:
        self.counts[bisect_left(_BUCKETS, seconds)] += 1
        self.total += seconds


class Metrics:
    def __init__(self) -> None:
        self.requests: defaultdict[tuple[str, str, str, int], int] = defaultdict(int)
        self.tokens: defaultdict[tuple[str, str], list[int]] = defaultdict(lambda: [0, 0, 0])
        """By model and key, in the order of a Usage."""
        self.retries: defaultdict[tuple[str], int] = defaultdict(int)
        self.guard_checks: defaultdict[tuple[str, str], int] = defaultdict(int)
        self.degenerate_replies: defaultdict[tuple[str], int] = defaultdict(int)
        self.contained_bodies: defaultdict[tuple[str], int] = defaultdict(int)
        self.contained_requests: defaultdict[tuple[str], int] = defaultdict(int)
        self.dropped_connections = self.unsent_requests = 0
        self.store_up = True
        self.fallbacks: defaultdict[tuple[str, str], int] = defaultdict(int)
        self.traffic: defaultdict[str, Traffic] = defaultdict(Traffic)
        self.reloads: defaultdict[tuple[str], int] = defaultdict(int)
        self.first_token: defaultdict[str, Histogram] = defaultdict(Histogram)
        self.duration: defaultdict[str, Histogram] = defaultdict(Histogram)

    def render(self, pools: Collection[Pool], *, config_valid: bool) -> bytes:
        registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        registry.register(_Snapshot([*self._totals(), *_gauges(pools, config_valid)]))
        return generate_latest(registry)

    def _totals(self) -> Iterator[Metric]:
        yield _counter("requests", "Requests, by the status they ended with.", "route model key status", self.requests)
        tokens = {
            (*at, kind): row[place] for at, row in self.tokens.items() for place, kind in enumerate(Usage._fields)
        }
        yield _counter("tokens", "Tokens, as the ledger counts them.", "model key kind", tokens)
        yield _counter("retries", "Requests sent on to another replica.", "model", self.retries)
        yield _counter("fallbacks", "Requests that another model answered.", "model fallback", self.fallbacks)
        yield _gauge("store_up", "0 while the store of usage cannot be written.", "", {(): self.store_up})
        yield _gauge("unsent_requests", "Requests that the store has yet to count.", "", {(): self.unsent_requests})
        yield _counter("guard_checks", "Known-answer checks.", "model outcome", self.guard_checks)
        yield _counter("degenerate_replies", "Live replies that prompted a recheck.", "model", self.degenerate_replies)
        yield _counter("contained_bodies", "Bodies under which two replicas died.", "model", self.contained_bodies)
        yield _counter("contained_requests", "Requests refused for such a body.", "model", self.contained_requests)
        yield _counter(
            "dropped_connections", "Keyless connections dropped for room.", "", {(): self.dropped_connections}
        )
        yield _counter("config_reloads", "Changes to the configuration or keys.", "outcome", self.reloads)
        yield _histogram("time_to_first_token_seconds", "From arrival to a stream's first token.", self.first_token)
        yield _histogram("request_duration_seconds", "From arrival to the end of a successful reply.", self.duration)


class _Snapshot(Collector):
    def __init__(self, families: list[Metric]) -> None:
        self._families = families

    def collect(self) -> list[Metric]:
        return self._families


def _gauges(pools: Collection[Pool], config_valid: bool) -> Iterator[Metric]:
    replicas = {(pool.name, replica.url): replica for pool in pools for replica in pool.replicas}
    states = {(*at, state): replica.state == state for at, replica in replicas.items() for state in get_args(State)}
    loads = {at: replica.load for at, replica in replicas.items()}
    yield _gauge("replica_state", "1 for the state that a replica is in.", "model replica state", states)
    yield _gauge("replica_load", "Requests in progress on a replica.", "model replica", loads)
    yield _gauge("serving_replicas", "Replicas that take traffic.", "model", {(p.name,): len(p.serving) for p in pools})
    yield _gauge("queued_requests", "Requests waiting for a place.", "model", {(p.name,): p.queued for p in pools})
    yield _gauge("config_valid", "0 while the files on disk are being refused.", "", {(): config_valid})


def _counter(name: str, meaning: str, labels: str, values: Mapping[Any, int]) -> Metric:
    return _filled(CounterMetricFamily(f"patchbay_{name}", meaning, labels=labels.split()), values)


def _gauge(name: str, meaning: str, labels: str, values: Mapping[Any, int]) -> Metric:
    return _filled(GaugeMetricFamily(f"patchbay_{name}", meaning, labels=labels.split()), values)


def _filled(family: CounterMetricFamily | GaugeMetricFamily, values: Mapping[Any, int]) -> Metric:
    for labels, value in values.items():
        family.add_metric([str(label) for label in labels], float(value))
    return family


def _histogram(name: str, meaning: str, by_model: Mapping[str, Histogram]) -> Metric:
    family = HistogramMetricFamily(f"patchbay_{name}", meaning, labels=["model"])
    for model, histogram in by_model.items():
        buckets = zip([*map(str, _BUCKETS), "+Inf"], accumulate(histogram.counts), strict=True)
        family.add_metric([model], list(buckets), histogram.total)
    return family
