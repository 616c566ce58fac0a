"""The sweep's entry point. This process never imports vLLM: a process that has touched CUDA cannot be forked."""

import dataclasses
import os
from contextlib import AbstractContextManager
from typing import Any

from serving.in_engine.sweep.pool import Measure, SetUpError, measure_all
from serving.messages.sweep import Case


def answer(request: dict[str, Any]) -> dict[str, Any]:
    """Measures `cases`, `workers` at a time and each for at most `seconds`. Gives `cells`, or else a `failure`."""
    os.environ.update(VLLM_NO_USAGE_STATS="1", HF_HUB_OFFLINE="1", VLLM_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo")
    cases = [Case(**fields) for fields in request["cases"]]
    # Cases that share a kernel are kept apart, so that one compiles it and the others find it in the cache.
    spread = sorted(cases, key=lambda case: (case.backend == "auto", case.router_weight, case.gated, case.width))
    try:
        cells = {cell.case: cell for cell in measure_all(spread, set_up, request["workers"], request["seconds"])}
    except SetUpError as error:
        return {"failure": str(error)}
    return {"cells": [dataclasses.asdict(cells[case]) for case in cases]}


def set_up() -> AbstractContextManager[Measure]:
    from serving.in_engine.sweep.measure import measuring

    return measuring()
