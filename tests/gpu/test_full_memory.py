"""Accuracy of paths that run only when GPU memory is nearly full. Each test needs the whole GPU. -s prints figures."""

import json
import re

from testkit.checkpoints import random_models
from testkit.engines.random_stack import FUSED_LAYERS, HOPPER_DENSE, needs_hopper
from tests.gpu import scoring
from tests.gpu.scoring import batch_sizes, complete, random_ids, with_segments
from tests.gpu.test_hopper_experts import BF16_LIMIT, printed_json, run_cases
from tests.gpu.test_model_accuracy import DECODE_GRAPHS_ONLY, write_recipe

pytestmark = needs_hopper

MAX_FREE_FRACTION = 0.15


def test_attention_and_kv_cache_writes_at_the_largest_offsets(patched_python):
    figures = printed_json(run_cases([patched_python, "-m", "tests.gpu.large_cache_cases"]))
    print(json.dumps(figures, indent=0))
    assert figures.pop("GiB") > 64, "so that offsets need more than 32 bits, even in units of 16 bytes"
    passing = {case for case, error in figures.items() if error < BF16_LIMIT}
    assert passing == {case for case in figures if not case.startswith("control")}


def gemma_arguments(folder):
    flags = ["--enable-sleep-mode", "--no-enable-prefix-caching", "--skip-mm-profiling", "--max-num-seqs", "16"]
    flags += [
        "--load-format",
        "dummy",
        "--worker-extension-cls",
        "tests.gpu.in_engine.recording_varied_worker.Extension",
    ]
    flags += ["--compilation-config", json.dumps(DECODE_GRAPHS_ONLY)]
    return ["--checkpoint", random_models.gemma(folder / "checkpoint"), "--", *flags]


def test_full_size_gemma_answers_the_same_after_sleeping(tmp_path):
    # These lengths run on vLLM's layers, on the fused layers, and past the sliding window.
    prompts = [random_ids(length, 200_000) for length in (12, 300, 1500)]
    changed = [[*prompt[:1], prompt[1] + 1, *prompt[2:]] for prompt in prompts]
    with scoring.recording_engine(tmp_path, "gemma-4", *gemma_arguments(tmp_path)) as engine:

        def answers(prompts):
            return [value for prompt in prompts for value in complete(engine.server, prompt, 32)["logprobs"]]

        before = answers(prompts)
        runs, free = {"repeated": answers(prompts), "control": answers(changed)}, engine.call_worker("free_share")
        for cycle in ("first wake", "second wake"):
            engine.server.post("/sleep?level=1&mode=wait")
            engine.server.post("/wake_up")
            engine.take_steps()
            runs[cycle] = answers(prompts)
        steps = engine.take_steps()
    gaps = {name: [abs(a - b) for a, b in zip(run, before, strict=True)] for name, run in runs.items()}
    differing = {name: sum(gap != 0 for gap in each) for name, each in gaps.items()}
    freed = [float(size) for size in re.findall(r"Sleep mode freed (\S+) GiB", engine.log)]
    eager, graphs = batch_sizes(steps, "fused"), batch_sizes(steps, "fused graph")
    print(f"Of {len(before)} log-probabilities, from {min(before):.1f} to {max(before):.1f}, these differ: {differing}")
    print(f"The largest differences: { ({name: max(each) for name, each in gaps.items()}) }")
    print(f"{free[0]:.1%} of the GPU was free. Sleep freed {freed} GiB. Fused batches: {eager}. Graphs: {graphs}")
    assert differing.pop("control") > len(before) / 2
    assert differing == {"repeated": 0, "first wake": 0, "second wake": 0}
    assert FUSED_LAYERS in engine.log
    assert (eager, graphs) == ([300, 1500], [1])
    assert free[0] < MAX_FREE_FRACTION
    assert len(freed) == 2
    assert min(freed) > 50


def head_recipe(folder):
    # With one layer, the GPU would hold millions of small blocks, and vLLM makes an object for each.
    options = {"block-size": 256, "max-model-len": 4096, "enforce-eager": True}
    return write_recipe(folder, options | {"worker-extension-cls": scoring.RECORDING_EXTENSION})


def test_an_nvfp4_lm_head_scores_a_long_prompt_in_bf16_without_copying_its_weights(tmp_path):
    scoring.write_checkpoint("head", tmp_path)
    with scoring.recording_engine(tmp_path, head_recipe(tmp_path), env={"PATCHBAY_FP8_PREFILL": "1"}) as engine:
        engine.call_worker("watch_dense_layers")
        response = with_segments(complete(engine.server, random_ids(3000, 248_000), 1), "prompt", None)
        (free,), steps = engine.call_worker("free_share"), engine.take_steps()
    batches, temporary = batch_sizes(steps, "dense"), max(step.get("temporary", 0) for step in steps)
    print(f"{free:.1%} of the GPU was free. The head's batches: {batches}. It took {temporary / 2**20:.0f} MiB more")
    assert scoring.failures_against_float32(tmp_path, [response], ["the head in FP8"]) == []
    assert HOPPER_DENSE in engine.log
    assert max(batches) >= 1024
    assert temporary < 2**25
    assert free < MAX_FREE_FRACTION
