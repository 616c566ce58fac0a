"""Runs functions of a test module in an engine, on the stand-in GPU, and returns what each of them reports."""

import json
import os
from pathlib import Path

from serving.engine.remote import ask_engine

REPOSITORY = Path(__file__).parents[2]


def observe(python, module, *functions):
    """Each function returns `absent` of some JSON."""
    probes = {name: f"{module}:{name}" for name in functions}
    request = {"probes": probes, "needs": "vllm", "workers": 2, "seconds": 900}
    findings = ask_engine(python, "probes.runner", request, env=os.environ | {"PYTHONPATH": str(REPOSITORY)})
    crashes = {name: detail for name, (verdict, detail) in findings.items() if verdict == "could-not-run"}
    assert not crashes, crashes
    return {name: json.loads(detail) for name, (_, detail) in findings.items()}
