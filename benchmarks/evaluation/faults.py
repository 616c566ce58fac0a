"""Evaluates real engines on the CPU, healthy and with injected faults, and prints a Markdown table of the results."""

import argparse
import contextlib
import json
import os
import tempfile
import time
from pathlib import Path

from serving.catalog.references import load_reference
from serving.engine.ports import reserved_port
from serving.evaluation.checks import EvalTarget
from serving.evaluation.runner import CHECKS, evaluate
from serving.evaluation.server import Server, address_of
from testkit.engines.cpu import CpuEngine
from testkit.evaluation import error_over_noise_floor, under_load
from testkit.terminal import patchbay

# The check that should find each fault, and the fault as `testkit/engines/fault_injection.py` takes it.
FAULTS = {
    "Layer 3's feed-forward block at half strength": ("texts", "weak_layer 3 0.5"),
    "Layer 12's at half strength": ("texts", "weak_layer 12 0.5"),
    "Layer 20's at half strength": ("texts", "weak_layer 20 0.5"),
    "Layer 12's at 75%": ("texts", "weak_layer 12 0.75"),
    "Every expert or feed-forward block at 90%": ("texts", "weak_experts 0.9"),
    "The same at 95%": ("texts", "weak_experts 0.95"),
    "The same at 98%": ("texts", "weak_experts 0.98"),
    "A RoPE base of 10,000": ("texts", "rotary_base 10000"),
    "Attention limited to 1,024 tokens": ("long", "short_window 1024"),
    "Attention at 90%, in decode only": ("decoding", "weak_decoding 0.9"),
}
EXPERT_FAULTS = {
    "An eighth of the experts zeroed": ("texts", "silent_experts 0.125"),
    "One expert of 32 zeroed": ("texts", "silent_experts 0.03"),
    "The router weight applied twice": ("texts", "router_weight_twice"),
    "Up scales dropped that are within 1.25 times the gate's": ("texts", "dropped_up_scale 1.25"),
}
MODELS = {
    "demo": ("HuggingFaceTB/SmolLM2-135M-Instruct", "hermes", FAULTS),
    "granite": ("ibm-granite/granite-3.1-1b-a400m-instruct", "granite", FAULTS | EXPERT_FAULTS),
}


def healthy_runs(target, count):
    for number in range(count):
        state, started = ("idle", "under load")[number % 2], time.monotonic()
        with under_load(target.server) if number % 2 else contextlib.nullcontext():
            evaluation = evaluate(target)
        problems = [
            f"{name}: {r.summary}" for name, r in evaluation.results.items() if r.outcome in ("fail", "unknown")
        ]
        figure, seconds = error_over_noise_floor(evaluation.results.values()), time.monotonic() - started
        print(f"| None, {state}, in {seconds:.0f} s | {figure:.1f} | {evaluation.verdict} |", *problems, flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("--runs", type=int, default=6, help="of the healthy engine, every other one under load")
    parser.add_argument("--reference", type=Path, help="default: a new one")
    parser.add_argument("--healthy-only", action="store_true", help="inject no faults")
    options = parser.parse_args()
    checkpoint, tool_parser, faults = MODELS[options.model]
    with tempfile.TemporaryDirectory(prefix="patchbay-bench-") as scratch, reserved_port() as port:
        recipe, reference = Path(scratch, "model.yaml"), options.reference or Path(scratch, "reference.json")
        # In float32, a healthy engine has no error at all.
        settings = {"dtype": "bfloat16", "max-model-len": 2048}
        recipe.write_text(json.dumps({"checkpoint": checkpoint, "gpus": {"cpu": {"options": settings}}}))
        if not options.reference:
            patchbay("reference", recipe, "--output", reference).check_returncode()
        threads = os.environ.get("OMP_NUM_THREADS", os.cpu_count())
        engine = CpuEngine(Path(scratch, "log"), port, recipe, threads=threads, tool_parser=tool_parser)
        with engine.process:
            target = EvalTarget(Server(address_of(engine.ready().url), model="model"), load_reference(reference))
            print("| Fault | Mean error over the floor | Verdict |\n|---|---|---|")
            for title, (check, fault) in () if options.healthy_only else faults.items():
                with engine.with_fault(fault):
                    result = CHECKS[check].run(target)
                print(f"| {title} | {error_over_noise_floor([result]):.1f} | {result.outcome} |", flush=True)
            healthy_runs(target, options.runs)


if __name__ == "__main__":
    main()
