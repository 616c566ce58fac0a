"""Prometheus metrics. Requests only update plain dictionaries, and metric families are built on each scrape.

Every label value comes from the configuration or from a fixed list, never from a request.
"""

import asyncio
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Set
from itertools import accumulate, chain
from typing import Any, get_args

from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from serving.gateway.api.usage import Usage
from serving.gateway.fleet.pool import Pool
from serving.gateway.fleet.replica import Replica, State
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
        self.ttft: defaultdict[str, Histogram] = defaultdict(Histogram)
        self.first_audio: defaultdict[str, Histogram] = defaultdict(Histogram)
        self.real_time_factor: defaultdict[str, Histogram] = defaultdict(Histogram)
        self.duration: defaultdict[str, Histogram] = defaultdict(Histogram)

    async def render(self, pools: Collection[Pool], *, detailed: bool, config_valid: bool) -> bytes:
        """Returns the /metrics page. Unless `detailed`, it has only these pools, and no key names or addresses."""
        shown = None if detailed else {"", *(pool.name for pool in pools)}
        families = [*self._model_families(shown), *self._gateway_families(config_valid), *_gauges(pools, detailed)]
        # These two grow with the number of keys, so the event loop only copies them.
        by_key = _key_families(self.requests.copy(), self.tokens.copy(), shown)
        return await asyncio.to_thread(_exposition, chain(by_key, families))

    def _model_families(self, shown: Set[str] | None) -> Iterator[Metric]:
        def visible(counts: Mapping[Any, int], models: int = 1) -> Mapping[Any, int]:
            return {
                labels: n
                for labels, n in counts.items()
                if shown is None or all(name in shown for name in labels[:models])
            }

        yield _counter("retries", "Requests retried on another replica.", "model", visible(self.retries))
        yield _counter(
            "fallbacks", "Requests served by a fallback model.", "model fallback", visible(self.fallbacks, 2)
        )
        yield _counter("guard_checks", "Known-answer checks.", "model outcome", visible(self.guard_checks))
        for name, help_text, counts in (
            ("degenerate_replies", "Degenerate responses that triggered a guard check.", self.degenerate_replies),
            (
                "contained_bodies",
                "Request bodies that were in flight during two replica crashes.",
                self.contained_bodies,
            ),
            ("contained_requests", "Requests rejected for such a body.", self.contained_requests),
        ):
            yield _counter(name, help_text, "model", visible(counts))
        for name, help_text, by_model in (
            ("time_to_first_token_seconds", "TTFT of streaming requests, from arrival.", self.ttft),
            ("time_to_first_audio_seconds", "From the end of a turn to its response's first audio.", self.first_audio),
            ("real_time_factor", "The time to generate a response's audio, over its length.", self.real_time_factor),
            ("request_duration_seconds", "From arrival to the end of a successful response.", self.duration),
        ):
            yield _histogram(
                name, help_text, {model: each for model, each in by_model.items() if shown is None or model in shown}
            )

    def _gateway_families(self, config_valid: bool) -> Iterator[Metric]:
        yield _gauge("store_up", "0 while the usage store cannot be written.", "", {(): self.store_up})
        yield _gauge("unsent_requests", "Requests that the store has yet to count.", "", {(): self.unsent_requests})
        yield _counter(
            "dropped_connections",
            "Unauthenticated connections evicted at their limit.",
            "",
            {(): self.dropped_connections},
        )
        yield _counter("config_reloads", "Changes to the configuration or keys.", "outcome", self.reloads)
        yield _gauge("config_valid", "0 while the files on disk are rejected.", "", {(): config_valid})


def replica_names(pool: Pool) -> dict[Replica, str]:
    """Returns names that hide the addresses. They are numbered in URL order, so that all gateways agree."""
    ordered = sorted(pool.replicas, key=lambda replica: replica.url)
    return {replica: f"replica-{number}" for number, replica in enumerate(ordered, 1)}


def _key_families(
    requests: Mapping[tuple[str, str, str, int], int],
    tokens: Mapping[tuple[str, str], list[int]],
    shown: Set[str] | None,
) -> Iterator[Metric]:
    """Yield the request and token counters by key or, if only some models are `shown`, summed over keys."""
    request_counts: Counter[tuple[object, ...]] = Counter()
    token_counts: Counter[tuple[str, ...]] = Counter()
    for (route, model, key, status), count in requests.items():
        if shown is None:
            request_counts[route, model, key, status] = count
        elif model in shown:
            request_counts[route, model, status] += count
    for (model, key), row in tokens.items():
        for kind, count in zip(Usage._fields, row, strict=True):
            if shown is None:
                token_counts[model, key, kind] = count
            elif model in shown:
                token_counts[model, kind] += count
    by = "model key" if shown is None else "model"
    yield _counter("requests", "Requests, by the status they ended with.", f"route {by} status", request_counts)
    yield _counter("tokens", "Tokens, as the ledger counts them.", f"{by} kind", token_counts)


def _exposition(families: Iterable[Metric]) -> bytes:
    registry = CollectorRegistry()
    ProcessCollector(registry=registry)
    registry.register(_StaticCollector(list(families)))
    return generate_latest(registry)


class _StaticCollector(Collector):
    def __init__(self, families: list[Metric]) -> None:
        self._families = families

    def collect(self) -> list[Metric]:
        return self._families


def _gauges(pools: Collection[Pool], detailed: bool) -> Iterator[Metric]:
    replicas = {
        (pool.name, replica.url if detailed else name): replica
        for pool in pools
        for replica, name in replica_names(pool).items()
    }
    states = {
        (*labels, state): replica.state == state for labels, replica in replicas.items() for state in get_args(State)
    }
    loads = {labels: replica.load for labels, replica in replicas.items()}
    yield _gauge("replica_state", "1 for the state that a replica is in.", "model replica state", states)
    yield _gauge("replica_load", "Sequences in progress on a replica: prompts times n.", "model replica", loads)
    yield _gauge("serving_replicas", "Replicas that take traffic.", "model", {(p.name,): len(p.serving) for p in pools})
    yield _gauge("queued_requests", "Requests waiting for a slot.", "model", {(p.name,): p.queued for p in pools})


def _counter(name: str, help_text: str, labels: str, values: Mapping[Any, int]) -> Metric:
    return _filled(CounterMetricFamily(f"patchbay_{name}", help_text, labels=labels.split()), values)


def _gauge(name: str, help_text: str, labels: str, values: Mapping[Any, int]) -> Metric:
    return _filled(GaugeMetricFamily(f"patchbay_{name}", help_text, labels=labels.split()), values)


def _filled(family: CounterMetricFamily | GaugeMetricFamily, values: Mapping[Any, int]) -> Metric:
    for labels, value in values.items():
        family.add_metric([str(label) for label in labels], float(value))
    return family


def _histogram(name: str, help_text: str, by_model: Mapping[str, Histogram]) -> Metric:
    family = HistogramMetricFamily(f"patchbay_{name}", help_text, labels=["model"])
    for model, histogram in by_model.items():
        buckets = zip([*map(str, _BUCKETS), "+Inf"], accumulate(histogram.counts), strict=True)
        family.add_metric([model], list(buckets), histogram.total)
    return family
