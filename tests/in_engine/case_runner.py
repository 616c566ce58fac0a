"""Runs functions of a test module in an engine, on the fake GPU, and returns what each of them reports."""

import json
import os
from pathlib import Path

import pytest

from serving.catalog.pin import current_pin
from serving.engine.run_in_engine import run_in_engine

REPOSITORY = Path(__file__).parents[2]
# The older pins are marked slow only so that `make test` stays short.
TEXT_PINS = [
    pytest.param(vllm, marks=[] if vllm == current_pin().vllm_for("text") else pytest.mark.slow)
    for variant, vllm in current_pin().engines()
    if variant == "text"
]


def run_cases(python, module, *functions):
    """Return each function's result by name. A function reports its result as `absent(json.dumps(result))`.

    A function of another module is given as `MODULE:FUNCTION`, so that it shares this import of vLLM.
    """
    probes = {name.rpartition(":")[2]: name if ":" in name else f"{module}:{name}" for name in functions}
    request = {"probes": probes, "needs": "vllm", "workers": 2, "seconds": 900}
    findings = run_in_engine(python, "probes.runner", request, env=os.environ | {"PYTHONPATH": str(REPOSITORY)})
    crashes = {name: detail for name, (verdict, detail) in findings.items() if verdict == "could-not-run"}
    assert not crashes, crashes
    return {name: json.loads(detail) for name, (_, detail) in findings.items()}
