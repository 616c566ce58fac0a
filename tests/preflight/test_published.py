"""Published checkpoints: small ones on the hub, and header-only copies of the large ones."""

import hashlib
import json
from pathlib import Path

import pytest

from serving.catalog.gpus import find_gpu
from serving.catalog.pin import current_pin
from serving.catalog.recipes import load_recipe, shipped_recipe_names
from serving.preflight.checkpoints.reader import open_checkpoint
from serving.preflight.terminal import render
from testkit.checkpoints.shards import size_of

pytestmark = pytest.mark.slow

RECIPES = [load_recipe(name) for name in shipped_recipe_names()]
LAYOUTS = [
    pytest.param(
        recipe,
        gpu,
        layout,
        id=f"{recipe.name}-{layout.count}x{gpu}",
        marks=[pytest.mark.move] * (gpu == "h200" and layout is layouts[0]),
    )
    for recipe in RECIPES
    for gpu, layouts in recipe.gpus.items()
    for layout in layouts
    if not layout.unsupported and gpu != "cpu"
]


def draft_flags(recipe, header_only):
    draft = recipe.options.get("speculative-config", {}).get("model")
    return ["--speculative-config.model", header_only(draft)] if draft else []


@pytest.mark.parametrize(("recipe", "gpu", "layout"), LAYOUTS)
def test_every_layout_passes_as_its_recipe_says(check, header_only, recipe, gpu, layout):
    flags = draft_flags(recipe, header_only)
    report = check(recipe.name, *flags, gpu=gpu, gpu_count=layout.count, checkpoint=header_only(recipe.checkpoint))
    print(render(report))
    assert report.findings == []
    assert not any("could not be checked" in note for note in report.notes)
    assert (report.gpu_count, report.vllm) == (layout.count, current_pin().vllm_for(recipe.engine))
    if gpu == "b200" and report.vllm == current_pin().vllm:
        [marlin] = find_gpu(gpu).ptx_kernels
        assert (recipe.name in marlin.recipes) == ("marlin" in str(report.stages[0].backends).lower())


@pytest.mark.parametrize("vllm", current_pin().older_vllm)
@pytest.mark.parametrize("recipe", [load_recipe("gemma-4-mtp"), load_recipe("glm-5.3-bf16")], ids=lambda r: r.name)
def test_a_text_recipe_can_stay_on_an_older_release(check, header_only, recipe, vllm):
    report = check(recipe.name, *draft_flags(recipe, header_only), checkpoint=header_only(recipe.checkpoint), vllm=vllm)
    assert (report.vllm, report.findings) == (vllm, [])


@pytest.mark.parametrize("recipe", [recipe for recipe in RECIPES if "cpu" not in recipe.gpus], ids=lambda r: r.name)
def test_header_only_copy_has_the_published_size(header_only, recipe):
    index = json.loads(Path(header_only(recipe.checkpoint), "model.safetensors.index.json").read_text())
    assert index["metadata"]["total_size"] / 1e9 == pytest.approx(recipe.weights_gb, rel=0.03)


def test_header_only_omni_has_the_published_tensors(header_only, tmp_path):
    """The figures are from the published model.safetensors.index.json."""
    tensors = open_checkpoint(header_only("Qwen/Qwen3-Omni-30B-A3B-Instruct"), None, tmp_path).tensors
    names = hashlib.sha256("\n".join(sorted(tensors)).encode()).hexdigest()[:16]
    assert (len(tensors), names) == (28_010, "e25540b427070f95")
    assert size_of({name: (t.dtype, t.shape) for name, t in tensors.items()}) == 70_519_637_090


@pytest.mark.parametrize(
    ("target", "gpu", "gib"),
    [
        ("HuggingFaceTB/SmolLM2-135M-Instruct", "h200", 0.25),
        ("ibm-granite/granite-3.1-1b-a400m-instruct", "h200", 2.49),
        ("ibm-granite/granite-3.1-1b-a400m-instruct", "b200", 2.49),
        ("demo", "cpu", 0.5),
    ],
)
def test_hub_checkpoint_has_no_finding(check, target, gpu, gib):
    report = check(target, gpu=gpu)
    assert report.findings == []
    assert report.as_json()["weights_gib_per_gpu"] == pytest.approx(gib, rel=0.03)
    assert report.stages[0].kv_tokens > 0


@pytest.mark.parametrize(
    ("checkpoint", "gpu", "flags", "cause", "patch"),
    [
        (
            "Inferact/GLM-5.3-NVFP4",
            "b200",
            '-tp 8 --max-model-len 65536 --speculative-config {"method":"mtp","num_speculative_tokens":3}',
            "'model.layers.78.head', which the entry 'model.layers.78.shared_head*' in 'ignore' misses",
            None,
        ),
        (
            "YihongJin/Qwen3-Omni-30B-A3B-Instruct-NVFP4-W4A4-full-thinker-awqclip",
            "b200",
            "",
            "'thinker.lm_head' in 'ignore' covers the tensor, but misses: vLLM builds the layer with no name",
            None,
        ),
        ("nvidia/Gemma-4-26B-A4B-NVFP4", "rtx5090", "-tp 2", "padding", None),
        (
            "nvidia/NVIDIA-Nemotron-3-Nano-30B-A3B-FP8",
            "h200",
            "-tp 4 --moe-backend marlin",
            "marlin_utils_fp8.py",
            "marlin-fp8-single-shard",
        ),
    ],
    ids=["GLM's MTP head", "Omni's Thinker head", "Gemma's gated padding", "Nemotron's Marlin padding"],
)
def test_stock_fault_is_found_with_its_cause(check, header_only, monkeypatch, checkpoint, gpu, flags, cause, patch):
    if not patch:
        # The search for the patch imports vLLM up to four more times, so only one case runs it.
        monkeypatch.setattr("serving.preflight.check.find_fixing_patches", lambda *_: {})
    # Qwen3-Omni is served by the omni engine's release.
    where = {"gpu": gpu, "vllm": current_pin().vllm_for("omni" if "Omni" in checkpoint else "text")}
    # The search has loaded any remedy that it prints, so it is not loaded again at full size.
    stock = check.prepare(header_only(checkpoint), *flags.split(), **where, stock=True).run()
    print(render(stock))
    [fault] = [finding for finding in stock.findings if finding.severity != "warning"]
    assert (fault.severity, fault.patch) == ("fault", patch)
    assert cause in f"{fault.message} {fault.raised_at}"
    if "GLM" in checkpoint:
        assert [edit.add for edit in fault.changes] == [("model.layers.78.head",)]
    # On the patched engine, the recipes' layouts already load GLM and Gemma on these GPUs.
    if "Omni" in checkpoint or "Nemotron" in checkpoint:
        assert check(header_only(checkpoint), *flags.split(), **where).findings == []


def test_omni_stages_that_oversubscribe_a_gpu(check, header_only):
    flags = ["--stage-overrides.0.gpu_memory_utilization", "0.9"]
    report = check("qwen3-omni", *flags, gpu_count=1, checkpoint=header_only(load_recipe("qwen3-omni").checkpoint))
    assert [stage.name for stage in report.stages] == ["thinker", "talker", "code2wav"]
    assert report.verdict == "fail" and "stages on GPU 0" in report.findings[0].message
