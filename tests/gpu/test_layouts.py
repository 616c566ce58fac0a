"""Every parallel layout of the shipped recipes, with real ranks, against float32. -s prints the figures."""

import contextlib
import json
import os
import shutil
from typing import NamedTuple

import pytest
import yaml

from serving.catalog.recipes import RECIPES, load_recipe, shipped_recipe_names
from serving.environments.builder import engine_python
from serving.evaluation.limits import error_limits
from serving.evaluation.server import COMPLETIONS
from serving.patching.applier import pinned_upstreams
from serving.patching.series import read_series
from testkit.engines.random_stack import FUSED_LAYERS, HOPPER_EXPERTS, needs_hopper
from testkit.engines.standalone import FEW_MEDIA, SMALL, make_reference, server_of, write_checkpoint
from testkit.terminal import patchbay
from tests.gpu.parallel_engines import MAX_NCCL_RANKS_PER_GPU, parallel_engine

pytestmark = needs_hopper

# Random weights never finish their reasoning or a tool call, and may emit whitespace forever where a grammar allows it.
PARSERS = ("reasoning-parser", "tool-call-parser", "enable-auto-tool-choice")
NO_SPACES = {"structured-outputs-config": {"backend": "xgrammar", "disable_any_whitespace": True}}
# Kernels are compiled when they are first called, and not for every size on every rank.
LAZY = {"kernel-config": dict.fromkeys(("enable_jit_warmup", "enable_flashinfer_autotune"), False)}
LAZY_ENV = {"VLLM_DEEP_GEMM_WARMUP": "skip", "VLLM_BLOCKSCALE_FP8_GEMM_FLASHINFER": "0"}
# These default to FlashInfer's MoE kernels, which must be downloaded or compiled for many minutes.
ON_TRITON = ("glm-5.3-bf16", "llama-4-fp8")
GRAPHS_CAPTURED = "Graph capturing finished"
GREEDY_PROMPTS, GREEDY_TOKENS = 16, 48


class Case(NamedTuple):
    recipe: str
    gpus: int
    nodes: int = 1

    def __str__(self):
        return f"{self.recipe}-on-{self.gpus}" + f"-in-{self.nodes}-nodes" * (self.nodes > 1)

    @property
    def has_graphs(self):
        return 1 < self.gpus <= MAX_NCCL_RANKS_PER_GPU


def shipped_cases():
    """Yield each sharded layout. A multi-node one gets two ranks per node. Qwen3-Omni's stages shard nothing."""
    for recipe in map(load_recipe, shipped_recipe_names()):
        for layout in (layout for layouts in recipe.gpus.values() for layout in layouts):
            if recipe.engine == "text" and layout.count > 1:
                yield Case(recipe.name, layout.count if layout.nodes == 1 else 2 * layout.nodes, layout.nodes)


# On one GPU only two ranks can have CUDA graphs.
CASES = sorted({*shipped_cases(), Case("llama-4", 2), Case("glm-5.3", 2), Case("glm-5.3-fp8", 2)})


def write_recipe(case, folder, checkpoint, without=()):
    """Write a recipe with the shipped H200 options, limited to little memory."""
    shipped = yaml.safe_load((RECIPES / f"{case.recipe}.yaml").read_text())
    layouts = load_recipe(case.recipe).gpus["h200"]
    layout = next((layout for layout in layouts if layout.count == case.gpus), layouts[0])
    options = shipped["options"] | layout.options | SMALL | NO_SPACES | LAZY
    options |= FEW_MEDIA if (checkpoint / "preprocessor_config.json").exists() else {}
    options |= {"moe-backend": "triton"} if case.recipe in ON_TRITON else {}
    options |= {"cudagraph-capture-sizes": [1, 6, 8, 48, 64]} if case.has_graphs else {"enforce-eager": True}
    settings = {
        "checkpoint": str(checkpoint),
        "options": {name: value for name, value in options.items() if name not in (*PARSERS, *without)},
        "env": LAZY_ENV,
        "gpus": {"h200": {"count": case.gpus, "nodes": case.nodes}},
    }
    folder.mkdir(exist_ok=True)
    (file := folder / f"{case.recipe}.yaml").write_text(json.dumps(settings))
    return file


def run_eval(title, engine, recipe, reference_file):
    """Return the exit status of `patchbay eval`, and each part's outcome."""
    done = patchbay("eval", recipe, "--url", engine.ready().url, "--reference", reference_file, "--json")
    assert done.stdout, done.stderr
    parts = (verdict := json.loads(done.stdout))["parts"]
    means = [m["value"] / m["floor"] for part in parts for m in part["measures"] if m["name"].startswith("mean")]
    print(f"\n| {title} | exit {done.returncode} | worst mean error over the floor {max(means, default=0):.2f} |")
    print(f"  Smallest detectable weakening: {verdict.get('smallest_weakening')}. {verdict.get('error', '')}")
    for part in parts:
        figures = [f"{m['name']}: {m['value']:.3f} of {m['limit']:.3f}" for m in part["measures"]]
        print(f"  {part['name']}: {part['outcome']}. {part['summary']}", *figures, sep="\n    ", flush=True)
    return done.returncode, {part["name"]: part["outcome"] for part in parts}


def greedy(server, prompts):
    fields = {"max_tokens": GREEDY_TOKENS, "temperature": 0, "ignore_eos": True, "return_token_ids": True}
    choices = server.post(COMPLETIONS, prompt=prompts, **fields)["choices"]
    return [choice["token_ids"] for choice in sorted(choices, key=lambda choice: choice["index"])]


def assert_speculation_keeps_greedy_output(speculative, plain, reference):
    """Where two tokens are tied within rounding, either is correct, and the texts diverge from there."""
    prompts = [list(text.ids[:24]) for text in reference.texts[: GREEDY_PROMPTS - 1]] + [list(reference.long.ids)]
    with_draft, without = greedy(speculative, prompts), greedy(plain, prompts)
    scored = plain.score([prompt + tokens for prompt, tokens in zip(prompts, with_draft, strict=True)])
    gaps = [
        best - own
        for each in scored
        for best, own in zip(each.best[-GREEDY_TOKENS:], each.logprobs[-GREEDY_TOKENS:], strict=True)
    ]
    same = sum(one == other for one, other in zip(with_draft, without, strict=True))
    others, limits = sum(gap > 0 for gap in gaps), error_limits(reference.floor)
    print(f"  Greedy with the draft: {same} of {len(prompts)} texts are the same without it. Of {len(gaps)} tokens,")
    print(f"    {others} are not the likeliest without it, by at most {max(gaps):.3f}. Limits: {limits}", flush=True)
    assert max(gaps) <= limits.high
    assert others / len(gaps) <= limits.disagreement


@pytest.mark.parametrize("case", CASES, ids=str)
def test_a_layout_passes_eval(case, tmp_path):
    checkpoint = write_checkpoint(case.recipe, tmp_path / "checkpoint", "shardable_models")
    recipe = write_recipe(case, tmp_path, checkpoint)
    has_draft = "speculative-config" in load_recipe(case.recipe).options
    with contextlib.ExitStack() as stack:
        engine = stack.enter_context(parallel_engine(tmp_path, recipe))
        if has_draft:
            folder = tmp_path / "plain"
            plain = write_recipe(case._replace(gpus=1), folder, checkpoint, without=["speculative-config"])
            baseline = stack.enter_context(parallel_engine(folder, plain))
        reference = make_reference(recipe, tmp_path / "reference.json")
        status, outcomes = run_eval(case, engine, recipe, tmp_path / "reference.json")
        if has_draft:
            assert_speculation_keeps_greedy_output(server_of(engine), server_of(baseline), reference)
    log = engine.process.log.read_text()
    assert status == 0, outcomes
    assert (outcomes["draft"] == "pass") == has_draft
    assert f"world_size={case.gpus} " in log
    assert (GRAPHS_CAPTURED in log) == case.has_graphs
    assert (HOPPER_EXPERTS in log) == (case.recipe in ("gemma-4", "glm-5.3", "llama-4"))
    assert (FUSED_LAYERS in log) == (HOPPER_EXPERTS in log or case.recipe == "glm-5.3-fp8")


def vllm_without(patch_name, folder):
    """Return a folder for PYTHONPATH that has the engine's vLLM with one patch reverted."""
    (upstream, installed), *_ = pinned_upstreams(engine_python())
    [patch] = (patch for patch in read_series(upstream.patch_folder) if patch.name == patch_name)
    shutil.copytree(installed.site_packages / "vllm", folder / "vllm", copy_function=os.symlink)
    for diff in patch.files:
        text = diff.reversed().apply((file := folder / diff.path).read_text())
        file.unlink()
        file.write_text(text)
    return folder


def test_llama_4_fails_on_two_ranks_without_its_patch(tmp_path):
    checkpoint = write_checkpoint("llama-4", tmp_path / "checkpoint", "shardable_models")
    recipe = write_recipe(Case("llama-4", 2), tmp_path, checkpoint)
    with parallel_engine(tmp_path, recipe, [vllm_without("shard-fused-gate-up-scales", tmp_path / "path")]) as engine:
        make_reference(recipe, tmp_path / "reference.json")
        status, outcomes = run_eval("llama-4-on-2, unpatched", engine, recipe, tmp_path / "reference.json")
    assert (status, outcomes["texts"]) == (1, "fail")
