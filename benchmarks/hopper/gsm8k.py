"""GSM8K on one NVFP4 checkpoint: Patchbay's BF16 path, its FP8 path and Marlin, side by side on one GPU."""

import argparse
import contextlib
import json
import math
import re
import statistics
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from serving.evaluation.server import COMPLETIONS
from testkit.engines.standalone import KERNELS, patched_engine, server_of

BASELINE = "Marlin"
INSTRUCTION = "Think step by step, and end with the final number."
# The prompts of one request arrive together, and with no prefix cache they make batches that are large enough for FP8.
BATCH_SIZE = 256
OPTIONS = {"max-num-seqs": BATCH_SIZE, "enable-prefix-caching": False, "max-model-len": 1024}
OPTIONS |= {"gpu-memory-utilization": 0.02, "kv-cache-memory-bytes": "6G"}


def last_number(text):
    numbers = re.findall(r"-?\d+(?:\.\d+)?", text.replace(",", ""))
    return float(numbers[-1]) if numbers else None


def read_problems(path):
    """Returns (question, answer) pairs."""
    try:
        lines = map(json.loads, path.read_text(encoding="utf-8").splitlines())
        return [(line["question"], last_number(line["answer"].split("####")[1])) for line in lines]
    except (OSError, ValueError, LookupError, TypeError) as error:
        sys.exit(f"{path} is not GSM8K in JSON lines: {error}")


def solved(server, problems, max_tokens):
    chats = ([{"role": "user", "content": f"{question}\n{INSTRUCTION}"}] for question, _ in problems)
    prompts = [server.post("/tokenize", messages=chat)["tokens"] for chat in chats]
    answers = []
    for first in range(0, len(prompts), BATCH_SIZE):
        reply = server.post(
            COMPLETIONS, prompt=prompts[first : first + BATCH_SIZE], max_tokens=max_tokens, temperature=0
        )
        answers += [last_number(each["text"]) for each in sorted(reply["choices"], key=lambda each: each["index"])]
    return [answer == right for answer, (_, right) in zip(answers, problems, strict=True)]


def _with_error(values, sign=""):
    return f"{100 * statistics.fmean(values):{sign}.1f} ± {100 * statistics.stdev(values) / math.sqrt(len(values)):.1f}"


def table(results):
    lines = [f"| Kernels | Solved | Percent, with its standard error | Less {BASELINE}'s, problem by problem |"]
    lines.append("| --- | --- | --- | --- |")
    for name, own in results.items():
        gap = "" if name == BASELINE else _with_error([a - b for a, b in zip(own, results[BASELINE], strict=True)], "+")
        lines.append(f"| {name} | {sum(own)} of {len(own):,} | {_with_error(own)} | {gap} |")
    return "\n".join(lines)


def measure(checkpoint, problems, logs, max_tokens):
    recipe = logs / "gsm8k.yaml"
    recipe.write_text(json.dumps({"checkpoint": str(checkpoint), "options": OPTIONS, "gpus": {"h200": {}}}))
    with contextlib.ExitStack() as cleanup:
        engines = {}
        for name, (flags, env, _) in KERNELS.items():
            (logs / name).mkdir(exist_ok=True)
            # Greedy streams do not use FlashInfer's sampler, which may take minutes to compile.
            start = patched_engine(logs / name, recipe, *flags, env=env | {"VLLM_USE_FLASHINFER_SAMPLER": "0"})
            engines[name] = cleanup.enter_context(start)
        servers = [server_of(engine) for engine in engines.values()]
        for name, engine in engines.items():
            if (logged := KERNELS[name][2]) not in engine.process.log.read_text():
                sys.exit(f"{engine.process.log} lacks '{logged}'.")
        with ThreadPoolExecutor() as pool:
            return dict(zip(engines, pool.map(lambda each: solved(each, problems, max_tokens), servers), strict=True))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("problems", type=Path, help="GSM8K's test.jsonl")
    parser.add_argument("--max-tokens", type=int, default=400)
    parser.add_argument("--logs", type=Path, help="the folder for the engines' logs")
    arguments = parser.parse_args()
    if not (arguments.checkpoint / "config.json").is_file():
        parser.error(f"{arguments.checkpoint} is not a folder with a config.json")
    if len(problems := read_problems(arguments.problems)) < 2:
        parser.error("a standard error needs at least two problems")
    (logs := arguments.logs or Path(tempfile.mkdtemp(prefix="patchbay-gsm8k-"))).mkdir(parents=True, exist_ok=True)
    print(f"Starting the engines. Their logs are in {logs}.", flush=True)
    print(table(measure(arguments.checkpoint.resolve(), problems, logs.resolve(), arguments.max_tokens)))


if __name__ == "__main__":
    main()
