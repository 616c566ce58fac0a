"""Measures Patchbay's NVFP4 kernels beside stock vLLM's on this GPU, records the figures and prints them."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.hopper import report
from benchmarks.hopper.engine_configs import MODELS, NAMES, batches, engine_configs
from benchmarks.hopper.power import require_full_power
from benchmarks.hopper.record import Record
from benchmarks.hopper.runner import BenchmarkRunner
from serving.engine.hardware import visible_devices
from serving.engine.processes import interpreter_environment
from serving.environments.builder import engine_python
from serving.plugins.hopper.precision import FP8_PREFILL_ENV

ROOT = Path(__file__).parents[2]
# A fixed path, since a checkpoint's is a part of the key of vLLM's compile cache.
FOLDER = Path(tempfile.gettempdir(), "patchbay-bench-gpu")


def measure_in_engine(name, into):
    python, target = engine_python(), into.resolve() / f"{name}.json"
    command = [python, "-m", f"benchmarks.hopper.{name}", target]
    subprocess.run(command, cwd=ROOT, env=interpreter_environment(python, os.environ), check=True)
    return json.loads(target.read_text())


def measure_engines(arguments, gpu):
    """Returns the failure messages."""
    if not (chosen := engine_configs(arguments.models, arguments.contenders, FOLDER)):
        return ["None of those engines runs those models."]
    # The engines' published figures are with FP8 prefill. Stock vLLM ignores the variable.
    os.environ.setdefault(FP8_PREFILL_ENV, "1")
    pythons = {
        name: arguments.stock_python or engine_python(stock=True) if name.startswith("stock") else engine_python()
        for name in arguments.contenders
    }
    (logs := arguments.logs.resolve()).mkdir(parents=True, exist_ok=True)
    record = Record(arguments.into / "engines.json")
    profiled = ["patchbay"] if arguments.profile == [] else arguments.profile or []
    runner = BenchmarkRunner(
        pythons, record, logs, arguments.rounds, arguments.start_seconds, arguments.flags, profiled
    )
    for batch in batches(chosen, gpu.memory_mib / 1024):
        print(f"Starting {', '.join(map(str, batch))}. Their logs are in {logs}.", flush=True)
        runner.run_batch(batch)
    print(report.engine_tables(record.rows))
    return runner.failures


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--only", choices=("layers", "engines"))
    add("--models", nargs="+", choices=MODELS, default=MODELS, help="the record keeps its rows for the others")
    add("--contenders", nargs="+", choices=NAMES, default=NAMES)
    add("--rounds", type=int, default=2, help="of each workload; the best counts")
    add("--start-seconds", type=float, default=1800, help="an engine that takes longer is left out")
    add("--stock-python", type=Path, help="default: Patchbay's stock engine")
    add("--into", type=Path, default=report.RECORDS, help="the folder for the records")
    add("--logs", type=Path, default=FOLDER / "logs", help="the folder for the engines' logs and profiles")
    add("--profile", nargs="*", choices=NAMES, help="list the kernels that take their time; alone, patchbay's")
    add("flags", nargs="*", help="after --, more of vLLM's flags for every engine")
    arguments = parser.parse_args()
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    return arguments


def main():
    arguments = parse_arguments()
    gpus = visible_devices(os.environ)
    if not gpus or gpus[0].capability != (9, 0):
        sys.exit("This benchmark needs a Hopper GPU.")
    require_full_power()

    arguments.into.mkdir(parents=True, exist_ok=True)
    if arguments.only != "engines":
        print(report.layer_tables(measure_in_engine("layers", arguments.into)))
        print(report.attention_table(measure_in_engine("attention", arguments.into)))
    if arguments.only != "layers" and (failures := measure_engines(arguments, gpus[0])):
        sys.exit("\n".join(failures))


if __name__ == "__main__":
    main()
