"""Counts the check's verdicts on sound deployments of much used architectures, and on faults planted in them."""

import argparse
import math
import random
import re
import sys
import tempfile
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from benchmarks.check.healthy import HEALTHY, Healthy
from serving.preflight.report import Report
from serving.preflight.terminal import render
from testkit.check_runner import CheckRunner
from testkit.checkpoints.faults import FAULTS, SampleDeployment
from testkit.checkpoints.shards import size_of

RESULTS = ("right", "unknown", "wrong")
NOT_SPLIT = r"norm|\.gate\.|router|q_a_proj|kv_a_proj"
WEIGHT_TOLERANCE, MOST_UNKNOWN, LEAST_FOUND = 0.03, 0.05, 0.95


@dataclass
class Trial:
    healthy: Healthy
    plant: Callable | None = None
    result: str = ""
    excess: float | None = None
    remedy_passed: bool | None = None

    def __str__(self) -> str:
        return f"{self.plant.__name__} in {self.healthy}" if self.plant else str(self.healthy)

    def run(self, checks: CheckRunner, vllm: str | None) -> Report:
        sample = self.healthy.sample()
        cause = self.plant and self.plant(sample)
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch, "model")
            arguments = (folder, *sample.write(folder))
            report = checks.prepare(*arguments, gpu=sample.gpu, vllm=vllm).run()
            if after := checks.after_its_remedy(report, *arguments, gpu=sample.gpu, vllm=vllm):
                self.remedy_passed = after.verdict == "pass"
        if self.plant:
            first = report.findings[0] if report.verdict == "fail" else None
            is_right = first and first.kind == FAULTS[self.plant] and re.search(cause, first.message)
        else:
            is_right = report.verdict == "pass"
            if report.weights_per_gpu:
                weights = report.weights_per_gpu - report.stages[0].work_buffers
                self.excess = weights / share_of_one_gpu(sample, report.gpu_count, self.healthy.expert_tile) - 1
        self.result = "right" if is_right else "unknown" if report.verdict == "unknown" else "wrong"
        return report


def share_of_one_gpu(sample: SampleDeployment, count: int, expert_tile: tuple[int, int] | None) -> float:
    """By the headers. Both ends of a pipeline hold a tied embedding."""
    held_whole = "embed_tokens" if "-pp" in sample.flags else NOT_SPLIT
    whole = size_of({name: entry for name, entry in sample.tensors.items() if re.search(held_whole, name)})
    padding = padding_of_experts(sample, expert_tile) if expert_tile else 0
    return whole + (size_of(sample.tensors) + padding - whole) / count


def padding_of_experts(sample: SampleDeployment, tile: tuple[int, int]) -> float:
    sizes = (sample.text["intermediate_size"], sample.text["hidden_size"])
    growth = math.prod(math.ceil(size / step) * step / size for size, step in zip(sizes, tile, strict=True))
    return (growth - 1) * size_of({name: entry for name, entry in sample.tensors.items() if ".experts." in name})


def planted(each: int, seed: int) -> Iterator[Trial]:
    draw = random.Random(seed)
    for plant in FAULTS:
        hosts = [healthy for healthy in HEALTHY if plant(healthy.sample())]
        yield from (Trial(healthy, plant) for healthy in draw.sample(hosts, min(each, len(hosts))))


def print_table(title: str, trials: list[Trial], group: Callable[[Trial], str]) -> Counter[str]:
    rows: dict[str, Counter[str]] = defaultdict(Counter)
    for trial in trials:
        rows[group(trial)][trial.result] += 1
    rows["All"] = sum(rows.values(), Counter())
    print(f"\n| {title} | Right | Unknown | Wrong |\n|---|---|---|---|")
    for name, counts in rows.items():
        print(f"| {name} | {' | '.join(str(counts[result]) for result in RESULTS)} |")
    return rows["All"]


def sum_up(trials: list[Trial]) -> bool:
    """Whether the run meets its targets."""
    sound, broken = ([trial for trial in trials if bool(trial.plant) == kind] for kind in (False, True))
    verdicts = print_table("Sound, by format", sound, lambda trial: trial.healthy.storage.partition(",")[0])
    found = print_table("Planted, by cause", broken, lambda trial: f"`{FAULTS[trial.plant]}`")
    remedies = [trial.remedy_passed for trial in trials if trial.remedy_passed is not None]
    print(f"\n{sum(remedies)} of {len(remedies)} printed remedies passed when they were applied.")
    weighed = [trial for trial in sound if trial.excess is not None]
    off = [trial for trial in weighed if abs(trial.excess) > WEIGHT_TOLERANCE]
    print(f"{len(weighed) - len(off)} of {len(weighed)} weigh within 3% of their headers' sum.")
    furthest = sorted(weighed, key=lambda trial: -abs(trial.excess))
    for trial in furthest[: len(off) + 3]:
        print(f"  {trial}: {trial.excess:+.1%}")
    return (
        not verdicts["wrong"]
        and verdicts["unknown"] <= MOST_UNKNOWN * len(sound)
        and found["right"] >= LEAST_FOUND * len(broken)
        and all(remedies)
        and not off
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--each", type=int, default=3, help="the deployments to plant each fault in")
    parser.add_argument("--seed", type=int, default=0, help="draws those deployments")
    parser.add_argument("--only", type=re.compile, default="", help="a pattern for the trials' names")
    parser.add_argument("--vllm", help="another pinned release")
    options = parser.parse_args()
    trials = [*map(Trial, HEALTHY), *planted(options.each, options.seed)]
    trials = [trial for trial in trials if options.only.search(str(trial))]
    for gpu in sorted({trial.healthy.gpu for trial in trials}):
        with CheckRunner() as checks:
            for trial in (trial for trial in trials if trial.healthy.gpu == gpu):
                report = trial.run(checks, options.vllm)
                print(f"{trial.result}: {trial}", file=sys.stderr)
                is_quiet = trial.plant or not (report.findings or report.notes)
                if trial.result != "right" or trial.remedy_passed is False or not is_quiet:
                    print(render(report), end="\n\n", file=sys.stderr)
    sys.exit(not sum_up(trials))


if __name__ == "__main__":
    main()
