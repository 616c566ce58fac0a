"""Prometheus and promtool, on what real gateways expose."""

import contextlib
import json
from urllib.parse import urlencode

from prometheus_client.parser import text_string_to_metric_families

from serving.engine.ports import reserved_port
from testkit.waiting import eventually
from tests.deploy.client import curl
from tests.deploy.tools import background, program, run

MINUTES = 30


def target_labels(namespace, pod="a", release="site"):
    """Return the labels that Prometheus Operator adds to the series of a ServiceMonitor's target."""
    return {"namespace": namespace.name, "service": f"{release}-gateway", "pod": pod}


def queries(scaled_object):
    return {trigger["name"]: trigger["metadata"]["query"] for trigger in scaled_object["spec"]["triggers"]}


def _samples(scrape, labels):
    for family in text_string_to_metric_families(scrape):
        for sample in family.samples:
            pairs = (f"{name}={json.dumps(value)}" for name, value in (sample.labels | labels).items())
            yield f"{sample.name}{{{','.join(pairs)}}}", sample.value, family.type


def extrapolated_series(before, after, labels):
    """Return promtool series in which the change between two scrapes repeats every minute."""
    earlier = {series: value for series, value, _ in _samples(before, labels)}
    return {
        series: f"{value:f}+{0 if kind == 'gauge' else value - earlier.get(series, 0):f}x{MINUTES}"
        for series, value, kind in _samples(after, labels)
    }


def replayed_series(scrapes, labels):
    """Return promtool series with one scrape per minute. None is a failed scrape."""
    minutes = [{series: value for series, value, _ in _samples(scrape or "", labels)} for scrape in scrapes]
    return {
        series: " ".join(f"{minute[series]:f}" if series in minute else "stale" for minute in minutes)
        for series in set().union(*minutes)
    }


def expect(folder, series, results=(), rules=None, alerts=()):
    """Check each (query, minute, {labels: value}) in `results`, and each alert test, with promtool."""
    (folder / "rules.json").write_text(json.dumps(rules or {"groups": []}))
    tests = [
        {
            "expr": query,
            "eval_time": f"{minute}m",
            "exp_samples": [{"labels": labels, "value": value} for labels, value in samples.items()],
        }
        for query, minute, samples in results
    ]
    inputs = [{"series": name, "values": values} for name, values in series.items()]
    group = {"interval": "1m", "input_series": inputs, "promql_expr_test": tests, "alert_rule_test": list(alerts)}
    (folder / "test.json").write_text(json.dumps({"rule_files": ["rules.json"], "tests": [group]}))
    run(program("promtool"), "test", "rules", folder / "test.json")


@contextlib.contextmanager
def scraping(folder, url, labels, token):
    """Run Prometheus on a gateway. Yields a function that queries it as KEDA does, and returns a value or None."""
    job = {"job_name": "gateway", "static_configs": [{"targets": [url.removeprefix("http://")], "labels": labels}]}
    job["authorization"] = {"credentials": token}
    (folder / "prometheus.json").write_text(json.dumps({"global": {"scrape_interval": "1s"}, "scrape_configs": [job]}))
    with reserved_port() as port:
        address = f"127.0.0.1:{port}"

    def run_query(query):
        status, text = curl(f"http://{address}/api/v1/query?{urlencode({'query': query})}")
        assert status == 200, text
        [sample] = json.loads(text)["data"]["result"] or [None]
        return sample and float(sample["value"][1])

    flags = {"config.file": folder / "prometheus.json", "storage.tsdb.path": folder / "tsdb"}
    flags["web.listen-address"] = address
    command = [program("prometheus"), *(f"--{flag}={value}" for flag, value in flags.items())]
    with background(command, folder / "prometheus.log"):
        eventually(lambda: curl(f"http://{address}/-/ready")[0] == 200, "Prometheus", 120)
        yield run_query
