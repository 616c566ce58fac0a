"""`patchbay check` predicts whether a real engine starts, on small checkpoints outside the recipes' families.

The engines start concurrently, each in about 2 GiB of GPU memory. -s prints a line for each.
"""

import json
import math
import os
import re
import struct
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import openai
import pytest

from testkit.check_runner import CheckRunner
from testkit.checkpoints import faults, formats
from testkit.checkpoints.faults import SampleDeployment
from testkit.engines.random_stack import needs_hopper
from testkit.terminal import PATCHBAY, running_stack

pytestmark = needs_hopper

# Nothing here has to be compiled with nvcc first.
FLAGS = ["--enforce-eager", "--gpu-memory-utilization", "0.02", "--max-num-seqs", "8"]
FLAGS += ["--kv-cache-memory-bytes", "256M", "--max-num-batched-tokens", "2048"]
TRITON = "--moe-backend triton"
START_TIMEOUT_SECONDS = 300
# One element of each type: a small weight or scale, or any bits for what is packed.
ELEMENTS = {"BF16": b"\x00\x3c", "F16": b"\x00\x20", "F32": struct.pack("<f", 0.01), "F8_E4M3": b"\x20"}


@dataclass(frozen=True)
class Case:
    """`expected_error` must appear in the log of a failed start, to show that the injected bug caused it."""

    architecture: str
    storage: formats.Format | None = None
    flags: str = ""
    change: object = None
    expected_error: str | None = None


def context_beyond_a_small_cache(sample):
    sample.flags += ["--kv-cache-memory-bytes", "16M"]


CASES = {
    "llama": Case("llama"),
    "mistral-fp8": Case("mistral", formats.COMPRESSED_FP8),
    "qwen2-awq": Case("qwen2", formats.AWQ),
    "phi3-gptq": Case("phi3", formats.GPTQ),
    "granite-lora": Case("granite", change=faults.with_adapter),
    "mixtral": Case("mixtral", flags=TRITON),
    "llama-prefix": Case("llama", change=faults.repeated_prefix, expected_error="no module or parameter named"),
    "mistral-no-settings": Case(
        "mistral", formats.COMPRESSED_FP8, change=faults.quantization_config_lost, expected_error="weight_scale"
    ),
    "qwen2-vocabulary": Case("qwen2", change=faults.stale_vocab_size, expected_error="org_vocab_size"),
    "qwen3-lora-rank": Case("qwen3", change=faults.adapter_rank_over_the_limit, expected_error="max_lora_rank 16"),
    "granite-context": Case("granite", change=context_beyond_a_small_cache, expected_error="KV cache is needed"),
    "mixtral-ignore-list": Case(
        "mixtral", formats.COMPRESSED_FP8, TRITON, faults.quantized_layer_ignored, "o_proj.weight_scale"
    ),
}


def write_case(case, folder, gpu):
    """Returns a recipe for the checkpoint, and the flags."""
    sample = SampleDeployment.of(f"small {case.architecture}", case.storage, flags=case.flags)
    sample.flags[:0] = FLAGS
    if case.change:
        case.change(sample)
    flags = sample.write(folder)
    for shard in folder.rglob("*.safetensors"):
        with shard.open("r+b") as file:
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            for tensor in (entry for name, entry in header.items() if name != "__metadata__"):
                file.write(ELEMENTS.get(tensor["dtype"], bytes(4)) * math.prod(tensor["shape"]))
    recipe = {"checkpoint": str(folder), "env": {"VLLM_USE_FLASHINFER_SAMPLER": 0}, "gpus": {gpu: {}}}
    (folder / "small.yaml").write_text(json.dumps(recipe))
    return folder / "small.yaml", flags


def start(recipe, flags):
    """Return `pass` if the engine answers a request or `fail` if it exits first, and its log."""
    command = [*PATCHBAY, "serve", recipe, "--port", "{port}", "--", *flags]
    deadline = time.monotonic() + START_TIMEOUT_SECONDS
    with running_stack(command, recipe.parent, os.environ | {"HF_HUB_OFFLINE": "1"}) as engine:
        while "Application startup complete" not in engine.output:
            if engine.process.poll() is not None:
                return "fail", engine.output
            if time.monotonic() > deadline:
                return "timeout", engine.output
            time.sleep(0.5)
        with openai.OpenAI(base_url=f"{engine.url}/v1", api_key="none", timeout=120) as client:
            try:
                for model in client.models.list():
                    client.chat.completions.create(
                        model=model.id, messages=[{"role": "user", "content": "Hello"}], max_tokens=4
                    )
            except openai.OpenAIError as error:
                return f"no answer: {error}", engine.output
        return "pass", engine.output


@pytest.fixture(scope="module")
def recipes(tmp_path_factory):
    return {name: write_case(case, tmp_path_factory.mktemp(name), "h200") for name, case in CASES.items()}


@pytest.fixture(scope="module")
def starts(recipes):
    with ThreadPoolExecutor(len(CASES)) as pool:
        yield {name: pool.submit(start, *recipes[name]) for name in CASES}


@pytest.fixture(scope="module")
def check():
    with CheckRunner() as checks:
        yield checks


@pytest.mark.parametrize("name", CASES)
def test_the_verdict_matches_a_real_start(recipes, starts, check, name):
    recipe, flags = recipes[name]
    report, cause = check(recipe, *flags), CASES[name].expected_error
    started, log = starts[name].result()
    print(f"\n| {name} | check: {report.verdict} {[finding.kind for finding in report.findings]} | start: {started} |")
    # A failed start ends in the server's traceback, far below the engine core's own error.
    errors = dict.fromkeys(error[:300] for error in re.findall(r"\w*Error: .*", log))
    print(*errors, sep="\n")
    assert report.verdict == started == ("fail" if cause else "pass"), f"{report.findings}\n{log[-20000:]}"
    assert not cause or re.search(cause, log), log[-20000:]
