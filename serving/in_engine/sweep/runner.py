"""The sweep's entry point. This process never imports vLLM: a process that has initialized CUDA cannot be forked."""

import dataclasses
from contextlib import AbstractContextManager

from serving.in_engine import sandbox
from serving.in_engine.fork_pool import WorkerSetupError
from serving.in_engine.sweep.pool import Measure, measure_all
from serving.messages.sweep import Case, SweepAnswer, SweepRequest


def answer(request: SweepRequest) -> SweepAnswer:
    sandbox.go_offline()
    cases = [Case(**fields) for fields in request["cases"]]
    # Cases that share a kernel run far apart, so that one compiles it and the others find it in the cache.
    spread = sorted(cases, key=lambda case: (case.backend == "auto", case.router_weight, case.gated, case.width))
    try:
        cells = {cell.case: cell for cell in measure_all(spread, set_up, request["workers"], request["seconds"])}
    except WorkerSetupError as error:
        return {"failure": str(error)}
    return {"cells": [dataclasses.asdict(cells[case]) for case in cases]}


def set_up() -> AbstractContextManager[Measure]:
    from serving.in_engine.sweep.measurement import measurement_context

    return measurement_context()
