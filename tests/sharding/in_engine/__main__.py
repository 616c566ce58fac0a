"""`python -m tests.sharding.in_engine REQUEST ANSWER`: imports vLLM once per GPU, and checks each job in a fork."""

import contextlib
import gc
import importlib
import json
import os
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

from serving.in_engine.fake_gpu.meta import driver, host
from serving.in_engine.fork_pool import WorkerFailure, run_in_forks
from serving.messages.dry_load import GpuSpec


def main(request):
    gc.disable()  # collecting would copy the imports' pages in every fork
    card = GpuSpec(**request["card"])
    host.install(Path(tempfile.mkdtemp()), without=())
    driver.load_empty_libcuda()
    driver.install(card)
    from serving.in_engine.dry_load.loader import DryLoader
    from tests.sharding.in_engine.deployment import check

    command_line = DryLoader(card, omni=request["omni"]).command_line
    return [_run_forked(partial(check, command_line, job)) for job in request["jobs"]]


def _run_forked(task):
    """Run the task in a fork. Then import the modules that it imported, so that later forks inherit them."""
    gc.freeze()  # vLLM collects several times in each load
    before = set(sys.modules)
    [result] = run_in_forks([lambda: (task(), [m for m in sys.modules if m not in before], time.process_time())], 1)
    if isinstance(result, WorkerFailure):
        return {"errors": [f"The load did not finish. {result.reason}"], "backends": {}, "seconds": 0}
    outcome, modules, seconds = result
    for module in modules:
        with contextlib.suppress(Exception):  # some allocate device memory
            importlib.import_module(module)
    return outcome | {"seconds": seconds}


if __name__ == "__main__":
    request_file, result_file = map(Path, sys.argv[1:])
    result_file.write_text(json.dumps(main(json.loads(request_file.read_text()))))
    os._exit(0)  # tearing torch down takes seconds
