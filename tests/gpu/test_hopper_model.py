"""A whole model on Patchbay's Hopper kernels, compiled and under CUDA graphs, against the same on vLLM's."""

import random
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from testkit.engines.random_stack import HOPPER_DENSE, HOPPER_EXPERTS, SMALL, needs_hopper, serving_random_weights

pytestmark = needs_hopper

# Around each change of GEMM config, and past the size at which dense layers are dequantized.
LENGTHS = (2, 7, 33, 150, 511, 1021, 1100)
# Log-probabilities here spread by about 1, and BF16 logits round by up to 0.01.
MEAN_DIFFERENCE, WORST_DIFFERENCE = 0.02, 0.15


def log_probabilities(checkpoint, folder, plugins):
    """Returns the prompt log-probabilities and the engine's log."""
    folder.mkdir()
    for file in checkpoint.iterdir():
        (folder / file.name).symlink_to(file)
    flags = [*SMALL, "--load-format", "safetensors", "--skip-tokenizer-init", "--no-enable-prefix-caching"]
    recipe = folder / "small.yaml"
    recipe.write_text("checkpoint: .\ngpus: {h200: {count: 1}}\n")
    values, environment = [], {"VLLM_NVFP4_PLUGINS": plugins, "PATCHBAY_FP8_PREFILL": "0"}
    with serving_random_weights(recipe, folder, *flags, env=environment) as served:
        for length in LENGTHS:
            prompt = random.Random(length).choices(range(1024), k=length)
            body = {"prompt_logprobs": 0}
            reply = served.client.completions.create(model="small", prompt=prompt, max_tokens=1, extra_body=body)
            scored = zip(prompt[1:], reply.choices[0].prompt_logprobs[1:], strict=True)
            values += [entries[str(token)]["logprob"] for token, entries in scored]
    return values, served.log.read_text()


def test_log_probabilities_match_those_of_vllms_own_kernels(patched_python, tmp_path):
    checkpoint = tmp_path / "checkpoint"
    checkpoint.mkdir()
    command = [patched_python, "-m", "tests.gpu.in_engine.random_checkpoint", checkpoint]
    subprocess.run(command, cwd=Path(__file__).parents[2], check=True)
    with ThreadPoolExecutor() as pool:
        runs = pool.map(lambda plugins: log_probabilities(checkpoint, tmp_path / plugins, plugins), "10")
        (ours, our_log), (theirs, their_log) = runs

    for line in (HOPPER_EXPERTS, HOPPER_DENSE, "Small batches are routed by"):
        assert line in our_log
        assert line not in their_log
    assert max(theirs) - min(theirs) > 3
    assert ours == pytest.approx(theirs, abs=WORST_DIFFERENCE)
    assert sum(abs(a - b) for a, b in zip(ours, theirs, strict=True)) / len(ours) < MEAN_DIFFERENCE
