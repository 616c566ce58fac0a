"""Compares Patchbay's tool-call parser with stock vLLM's: CPU time per token, or failures on random replies."""

import argparse
import json
import subprocess

from benchmarks.pages import markdown_table
from serving.environments.builder import engine_python
from testkit.tool_calls.examples import RULES


def measure(vllm, examples, *, stock):
    command = [engine_python("text", vllm=vllm, stock=stock), "-m", "benchmarks.parsers.in_engine", str(examples)]
    return json.loads(subprocess.check_output(command).splitlines()[-1])


def speed_table(vllm):
    def cell(microseconds, share):
        return f"{microseconds:,.0f}" + ("" if share == 1 else f" (stopped at {share:.0%})")

    stock, ours = (measure(vllm, 0, stock=stock) for stock in (True, False))
    rows = [[family, *(cell(*each) for each in stock[family] + ours[family])] for family in ours]
    return markdown_table(["µs per token", "Stock, 2 KB", "Stock, 200 KB", "Patchbay, 2 KB", "Patchbay, 200 KB"], rows)


def failure_table(vllm, examples, stock_examples):
    stock, ours = measure(vllm, stock_examples, stock=True), measure(vllm, examples, stock=False)
    rows = [
        [family, *(f"{stock[family][rule] / stock_examples:.1%}" for rule in (*RULES, "any")), str(counts["any"])]
        for family, counts in ours.items()
    ]
    columns = ["Family", *(f"Stock: {rule}" for rule in (*RULES, "any")), f"Patchbay, of {examples:,}"]
    seeds = (f"\n{family} fails seeds {each['first seeds']}" for family, each in ours.items() if each["any"])
    return markdown_table(columns, rows) + "".join(seeds)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measurement", choices=["speed", "rules"])
    parser.add_argument("--vllm", help="the pinned release; default: the newest")
    parser.add_argument("--examples", type=int, default=20_000, help="for each family")
    parser.add_argument("--stock-examples", type=int, default=1_000, help="the first of the same examples")
    args = parser.parse_args()
    if args.measurement == "speed":
        print(speed_table(args.vllm))
    else:
        print(failure_table(args.vllm, args.examples, args.stock_examples))


if __name__ == "__main__":
    main()
