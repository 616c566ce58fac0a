"""Times `patchbay check` on full-size GLM-5.3 with its draft, beside a tiny model that costs only the imports."""

import contextlib
import json
import resource
import sys
import tempfile
import time
from pathlib import Path

import psutil

from serving.catalog.recipes import load_recipe
from serving.environments.builder import engine_python
from testkit.checkpoints.published_headers import header_only_copy
from testkit.checkpoints.shards import write_checkpoint
from testkit.checkpoints.tiny_qwen import qwen3_moe

SAMPLE_SECONDS = 0.5


def memory_of_tree(root: psutil.Process) -> int:
    """Proportional set size, so that pages shared between forks count once."""
    total = 0
    with contextlib.suppress(psutil.Error):
        for process in (root, *root.children(recursive=True)):
            with contextlib.suppress(psutil.Error):
                total += process.memory_full_info().pss
    return total


def cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def measure(label: str, *arguments: str | Path) -> None:
    started, cpu_before, peak = time.monotonic(), cpu_seconds(), 0
    with tempfile.TemporaryFile() as output:
        check = psutil.Popen([sys.executable, "-m", "serving.cli", "check", "--json", *arguments], stdout=output)
        while check.poll() is None:
            peak = max(peak, memory_of_tree(check))
            time.sleep(SAMPLE_SECONDS)
        output.seek(0)
        verdict = json.load(output)["verdict"]
    wall, cpu = time.monotonic() - started, cpu_seconds() - cpu_before
    print(f"| {label} | {verdict} | {wall:.0f} s | {cpu:.0f} s | {peak / 2**30:.1f} GiB |", flush=True)


def main() -> None:
    engine_python()
    with tempfile.TemporaryDirectory() as scratch:
        tiny = write_checkpoint(Path(scratch, "tiny"), *qwen3_moe())
        glm = header_only_copy(load_recipe("glm-5.3").checkpoint, Path(scratch))
        print("| Check | Verdict | Wall | CPU | Peak memory |\n|---|---|---|---|---|")
        measure("A tiny model on 1 x b200", tiny, "--gpu", "b200")
        measure("GLM-5.3 NVFP4 with its draft on 8 x b200", "glm-5.3", "--gpu", "b200", "--checkpoint", glm)


if __name__ == "__main__":
    main()
