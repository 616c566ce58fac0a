"""`patchbay eval` of NVFP4 checkpoints on a real GPU. With -s it prints the figures of docs/benchmarks.md.

The engines take a few GiB each, so these tests can run concurrently.
"""

import contextlib
import json
import statistics

import pytest
import yaml

from serving.catalog.paths import home
from serving.catalog.pin import current_pin
from serving.catalog.recipes import RECIPES, load_recipe
from serving.catalog.references import compare_scores, load_reference, noise_floor_of
from serving.evaluation.checks import EvalTarget
from serving.evaluation.runner import CHECKS, evaluate
from testkit.engines.random_stack import FUSED_LAYERS, FUSED_MOE, HOPPER_EXPERTS, needs_hopper
from testkit.engines.standalone import (
    FEW_MEDIA,
    KERNELS,
    SMALL,
    make_reference,
    patched_engine,
    server_of,
    stock_engine,
    write_checkpoint,
)
from testkit.evaluation import SHORT_PROMPTS, error_over_noise_floor, under_load

pytestmark = needs_hopper

GRANITE = SMALL | {"enable-auto-tool-choice": True, "tool-call-parser": "granite"}
NUMERIC_PARTS = ("template", "texts", "long", "decoding")


def write_recipe(file, checkpoint, settings):
    file.write_text(json.dumps(settings | {"checkpoint": str(checkpoint), "gpus": {"h200": {}}}))
    return file


def small_recipe(name, checkpoint):
    """Write the shipped recipe without the draft and the speech stages, for which the checkpoint has no weights."""
    shipped = yaml.safe_load((RECIPES / f"{name}.yaml").read_text())
    options = {key: value for key, value in shipped["options"].items() if key != "speculative-config"}
    layout = load_recipe(name).gpus["h200"][0]
    options |= {key: value for key, value in layout.options.items() if key == "attention-config"}
    small = SMALL | (FEW_MEDIA if (checkpoint / "preprocessor_config.json").exists() else {})
    if shipped.get("engine") == "omni":
        stage = {key.replace("-", "_"): value for key, value in small.items()}
        settings = {"engine": "omni", "options": options | {"max-model-len": 4096}, "stages": {0: stage}}
    else:
        settings = {"options": options | small}
    return write_recipe(checkpoint / "recipe.yaml", checkpoint, settings)


def print_results(title, results):
    print(f"\n| {title} | {error_over_noise_floor(results.values()):.2f} |")
    for name, result in results.items():
        print(f"  {name}: {result.outcome}. {result.summary}", *result.measures, sep="\n    ", flush=True)
    return {name: result.outcome for name, result in results.items()}


@pytest.fixture(scope="module")
def granite():
    """Cached between runs, since it takes a download and minutes of CPU time."""
    folder = home() / "test-checkpoints" / "granite-nvfp4"
    if not (folder / "reference.json").exists():
        recipe = write_recipe(write_checkpoint("granite", folder) / "recipe.yaml", ".", {"options": GRANITE})
        make_reference(recipe, folder / "reference.json", "cpu")
    return folder


@pytest.mark.parametrize("kernels", ["FP8", "Marlin", "stock"])
def test_real_weights_pass_idle_and_under_load(granite, kernels, tmp_path):
    if kernels == "stock":
        start, logged = stock_engine(tmp_path, granite, GRANITE), "Humming"
    else:
        flags, env, logged = KERNELS[kernels]
        # So that the long text is one batch, and large enough for FP8.
        start = patched_engine(tmp_path, granite / "recipe.yaml", *flags, "--max-num-batched-tokens", "2048", env=env)
    verdicts, bf16 = [], load_reference(granite / "reference.json")
    with start as engine:
        reference = bf16
        if kernels == "FP8":
            reference = make_reference(granite / "recipe.yaml", tmp_path / "fp8.json", env=env)
        target = EvalTarget(server_of(engine), reference)
        for load in ("idle", "under load") * 2:
            with under_load(target.server, SHORT_PROMPTS * 10) if load != "idle" else contextlib.nullcontext():
                evaluation = evaluate(target)
            print_results(f"Granite, {kernels}, {load}", evaluation.results)
            verdicts.append(evaluation.verdict)
    assert verdicts == ["pass"] * 4
    assert logged in engine.process.log.read_text()
    if kernels == "FP8":
        error = evaluation.results["long"].measures[0].value
        assert error > 1.3 * noise_floor_of([bf16.long]).mean, "so little noise means that no batch ran in FP8"


def with_default_batches(file, checkpoint):
    options = {name: value for name, value in GRANITE.items() if name != "max-num-batched-tokens"}
    return write_recipe(file, checkpoint, {"options": options})


def test_defaults_are_as_accurate_as_bf16_beside_long_prompts(granite, tmp_path):
    reference, ratios, verdicts = load_reference(granite / "reference.json"), [], []
    assert not reference.fp8_prefill
    with patched_engine(tmp_path, with_default_batches(tmp_path / "recipe.yaml", granite)) as engine:
        target = EvalTarget(server_of(engine), reference)
        for load in ("idle", "beside long prompts") * 2:
            prompts = [list(reference.long.ids)] * 2
            with under_load(target.server, prompts, 1) if load != "idle" else contextlib.nullcontext():
                evaluation = evaluate(target)
            print_results(f"Granite, defaults, {load}", results := evaluation.results)
            # A round of decoding has few tokens, so the rounds count together.
            decoding = statistics.fmean(each.value / each.floor for each in results["decoding"].measures)
            means = [results[part].measures[0] for part in ("texts", "long")]
            ratios += [decoding, *(each.value / each.floor for each in means)]
            verdicts.append(evaluation.verdict)
    print("Decoding, texts and the long text, over the floor:", *(f"{ratio:.2f}" for ratio in ratios))
    assert verdicts == ["pass"] * 4
    assert max(ratios) <= 1.3
    assert HOPPER_EXPERTS in engine.process.log.read_text()


def test_defaults_detect_a_layer_scaled_by_half(granite, tmp_path):
    weakened = write_checkpoint("weakened", tmp_path / "checkpoint", source=granite)
    with patched_engine(tmp_path, with_default_batches(tmp_path / "recipe.yaml", weakened)) as engine:
        evaluation = evaluate(EvalTarget(server_of(engine), load_reference(granite / "reference.json")))
    assert print_results("Granite, defaults, a layer at half", evaluation.results)["texts"] == "fail"


def test_references_made_on_the_gpu_and_the_cpu_agree(granite, tmp_path):
    on_gpu = make_reference(granite / "recipe.yaml", tmp_path / "reference.json")
    on_cpu = load_reference(granite / "reference.json")
    errors = compare_scores([(a.exact, b.exact) for a, b in zip(on_gpu.texts, on_cpu.texts, strict=True)])
    print(f"\nBetween the two: {errors}. Their floors: {on_gpu.floor}, {on_cpu.floor}")
    assert errors.mean < on_cpu.floor.mean / 20
    assert on_gpu.floor.mean == pytest.approx(on_cpu.floor.mean, rel=0.2)


@pytest.mark.parametrize("name", ["gemma-4", "llama-4", "nemotron-3", "glm-5.3", "qwen3-omni", "qwen3.6"])
def test_a_family_passes_and_fails_with_a_layer_scaled_by_half(name, tmp_path):
    folder = write_checkpoint(name, tmp_path / "checkpoint")
    recipe = small_recipe(name, folder)
    with patched_engine(tmp_path, recipe) as engine:
        own = make_reference(recipe, tmp_path / "own.json")
        stronger = make_reference(small_recipe(name, folder / "stronger"), tmp_path / "stronger.json")
        server = server_of(engine)
        mismatched = print_results(
            f"{name}, a layer at half", {"texts": CHECKS["texts"].run(EvalTarget(server, stronger))}
        )
        outcomes = print_results(name, evaluate(EvalTarget(server, own)).results)
    assert [outcomes[part] for part in NUMERIC_PARTS] == ["pass"] * len(NUMERIC_PARTS)
    # Random weights may never finish a tool call or their reasoning, and then those checks are inconclusive.
    assert "fail" not in outcomes.values()
    assert outcomes["sound"] == "absent" or name == "qwen3-omni"
    assert mismatched == {"texts": "fail"}
    assert HOPPER_EXPERTS in (log := engine.process.log.read_text())
    assert (FUSED_LAYERS in log) == (name in ("gemma-4", "glm-5.3", "llama-4", "qwen3-omni"))
    assert (FUSED_MOE in log) == (name == "qwen3.6")


def test_the_older_stock_release_fails_on_llama_4(tmp_path):
    folder = write_checkpoint("llama-4", tmp_path / "checkpoint")
    options = SMALL | {"kv-cache-dtype": "fp8", "language-model-only": True, "enforce-eager": True}
    with stock_engine(tmp_path, folder, options | {"moe-backend": "marlin"}, current_pin().omni_vllm) as engine:
        reference = make_reference(small_recipe("llama-4", folder), tmp_path / "reference.json")
        result = CHECKS["texts"].run(EvalTarget(server_of(engine), reference))
    assert print_results("llama-4, stock Marlin", {"texts": result}) == {"texts": "fail"}
    assert result.measures, "it must fail on wrong scores, not on an error"
