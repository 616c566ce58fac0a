"""Measures Patchbay's NVFP4 kernels beside stock vLLM's on this GPU, records the figures and prints them."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.hopper import engines, report
from benchmarks.hopper.kernel_times import kernel_times, profiler_flags
from serving.engine.environments import engine_python
from serving.engine.hardware import visible_devices
from serving.engine.processes import interpreter_environment
from tests.gpu.random_models import qwen3_thinker_text

ROOT = Path(__file__).parents[2]


def measure_layers(python, target):
    command = [python, "-m", "benchmarks.hopper.layers", target]
    subprocess.run(command, cwd=ROOT, env=interpreter_environment(python, os.environ), check=True)


def measure_engines(stock, patched, target, profile):
    folder = Path(tempfile.mkdtemp(prefix="patchbay-bench-"))
    print(f"Starting two engines. Their logs are in {folder}.", flush=True)
    checkpoint = qwen3_thinker_text(folder / "checkpoint")
    with (
        engines.started(stock, checkpoint, folder / "stock.log", profiler_flags(folder / "traces")) as theirs,
        engines.started(patched, checkpoint, folder / "patchbay.log", profiler_flags(folder / "traces")) as ours,
    ):
        both = {"stock": theirs, "patchbay": ours}
        rows = engines.compare(both)
        for log, backend in ((theirs.process.log, "MARLIN"), (ours.process.log, "PLUGIN")):
            assert f"Using '{backend}' NvFp4" in log.read_text(), f"{log} lacks {backend}"
        target.write_text(json.dumps(rows))
        if profile:
            for name, engine in both.items():
                print(f"GPU time of {name}", *kernel_times(engine, folder / "traces"), sep="\n", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=("layers", "engines"))
    parser.add_argument("--stock-python", type=Path, help="default: Patchbay's stock engine")
    parser.add_argument("--into", type=Path, default=report.RECORDS, help="the folder for layers.json and engines.json")
    parser.add_argument("--profile", action="store_true", help="also list the kernels that take each engine's time")
    arguments = parser.parse_args()
    if not any(device.capability == (9, 0) for device in visible_devices(os.environ)):
        sys.exit("This benchmark needs a Hopper GPU.")

    layers, whole = (arguments.into.resolve() / name for name in ("layers.json", "engines.json"))
    if arguments.only != "engines":
        measure_layers(engine_python(), layers)
        print(report.layer_tables(json.loads(layers.read_text())))
    if arguments.only != "layers":
        stock = arguments.stock_python or engine_python(stock=True)
        measure_engines(stock, engine_python(), whole, arguments.profile)
        print(report.engine_table(json.loads(whole.read_text())))


if __name__ == "__main__":
    main()
