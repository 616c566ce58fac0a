"""Measures the check's accuracy on valid deployments of popular architectures, and on faults injected into them."""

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

from benchmarks.check.deployments import VALID_DEPLOYMENTS, ValidDeployment
from serving.preflight.report import Report
from serving.preflight.terminal import render
from testkit.check_runner import CheckRunner
from testkit.checkpoints.faults import FAULTS, SampleDeployment
from testkit.checkpoints.shards import size_of

RESULTS = ("right", "unknown", "wrong")
NOT_SPLIT = r"norm|\.gate\.|router|q_a_proj|kv_a_proj"
WEIGHT_TOLERANCE, MAX_UNKNOWN, MIN_FOUND = 0.03, 0.05, 0.95


@dataclass
class Trial:
    deployment: ValidDeployment
    inject: Callable | None = None
    result: str = ""
    excess: float | None = None
    remedy_passed: bool | None = None

    def __str__(self) -> str:
        return f"{self.inject.__name__} in {self.deployment}" if self.inject else str(self.deployment)

    def run(self, checks: CheckRunner, vllm: str | None) -> Report:
        sample = self.deployment.sample()
        cause = self.inject and self.inject(sample)
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch, "model")
            arguments = (folder, *sample.write(folder))
            report = checks.prepare(*arguments, gpu=sample.gpu, vllm=vllm).run()
            if after := checks.check_after_remedy(report, *arguments, gpu=sample.gpu, vllm=vllm):
                self.remedy_passed = after.verdict == "pass"
        if self.inject:
            first = report.findings[0] if report.verdict == "fail" else None
            is_right = first and first.kind == FAULTS[self.inject] and re.search(cause, first.message)
        else:
            is_right = report.verdict == "pass"
            if report.weights_per_gpu:
                weights = report.weights_per_gpu - report.stages[0].work_buffers
                self.excess = (
                    weights / expected_bytes_per_gpu(sample, report.gpu_count, self.deployment.expert_tile) - 1
                )
        self.result = "right" if is_right else "unknown" if report.verdict == "unknown" else "wrong"
        return report


def expected_bytes_per_gpu(sample: SampleDeployment, count: int, expert_tile: tuple[int, int] | None) -> float:
    """Expected weight bytes on one GPU, from the headers. Both ends of a pipeline hold a tied embedding."""
    held_whole = "embed_tokens" if "-pp" in sample.flags else NOT_SPLIT
    whole = size_of({name: entry for name, entry in sample.tensors.items() if re.search(held_whole, name)})
    padding = padding_of_experts(sample, expert_tile) if expert_tile else 0
    return whole + (size_of(sample.tensors) + padding - whole) / count


def padding_of_experts(sample: SampleDeployment, tile: tuple[int, int]) -> float:
    sizes = (sample.text["intermediate_size"], sample.text["hidden_size"])
    growth = math.prod(math.ceil(size / step) * step / size for size, step in zip(sizes, tile, strict=True))
    return (growth - 1) * size_of({name: entry for name, entry in sample.tensors.items() if ".experts." in name})


def fault_trials(each: int, seed: int) -> Iterator[Trial]:
    rng = random.Random(seed)
    for inject in FAULTS:
        applicable = [deployment for deployment in VALID_DEPLOYMENTS if inject(deployment.sample())]
        yield from (Trial(deployment, inject) for deployment in rng.sample(applicable, min(each, len(applicable))))


def print_table(title: str, trials: list[Trial], group: Callable[[Trial], str]) -> Counter[str]:
    rows: dict[str, Counter[str]] = defaultdict(Counter)
    for trial in trials:
        rows[group(trial)][trial.result] += 1
    rows["All"] = sum(rows.values(), Counter())
    print(f"\n| {title} | Right | Unknown | Wrong |\n|---|---|---|---|")
    for name, counts in rows.items():
        print(f"| {name} | {' | '.join(str(counts[result]) for result in RESULTS)} |")
    return rows["All"]


def summarize(trials: list[Trial]) -> bool:
    """Prints the results, and returns whether they meet the targets."""
    valid, broken = ([trial for trial in trials if bool(trial.inject) == kind] for kind in (False, True))
    verdicts = print_table("Valid, by format", valid, lambda trial: trial.deployment.storage.partition(",")[0])
    found = print_table("Injected faults, by cause", broken, lambda trial: f"`{FAULTS[trial.inject]}`")
    remedies = [trial.remedy_passed for trial in trials if trial.remedy_passed is not None]
    print(f"\n{sum(remedies)} of {len(remedies)} printed remedies passed when they were applied.")
    weighed = [trial for trial in valid if trial.excess is not None]
    off = [trial for trial in weighed if abs(trial.excess) > WEIGHT_TOLERANCE]
    print(f"{len(weighed) - len(off)} of {len(weighed)} weigh within 3% of their headers' sum.")
    furthest = sorted(weighed, key=lambda trial: -abs(trial.excess))
    for trial in furthest[: len(off) + 3]:
        print(f"  {trial}: {trial.excess:+.1%}")
    return (
        not verdicts["wrong"]
        and verdicts["unknown"] <= MAX_UNKNOWN * len(valid)
        and found["right"] >= MIN_FOUND * len(broken)
        and all(remedies)
        and not off
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--each", type=int, default=3, help="the number of deployments to inject each fault into")
    parser.add_argument("--seed", type=int, default=0, help="the seed for choosing those deployments")
    parser.add_argument("--only", type=re.compile, default="", help="a pattern for the trials' names")
    parser.add_argument("--vllm", help="another pinned release")
    options = parser.parse_args()
    trials = [*map(Trial, VALID_DEPLOYMENTS), *fault_trials(options.each, options.seed)]
    trials = [trial for trial in trials if options.only.search(str(trial))]
    for gpu in sorted({trial.deployment.gpu for trial in trials}):
        with CheckRunner() as checks:
            for trial in (trial for trial in trials if trial.deployment.gpu == gpu):
                report = trial.run(checks, options.vllm)
                print(f"{trial.result}: {trial}", file=sys.stderr)
                is_quiet = trial.inject or not (report.findings or report.notes)
                if trial.result != "right" or trial.remedy_passed is False or not is_quiet:
                    print(render(report), end="\n\n", file=sys.stderr)
    sys.exit(not summarize(trials))


if __name__ == "__main__":
    main()
