import json

import pytest
import yaml

from serving.auto_recipe import generator
from serving.auto_recipe.families import family_of, inherited_settings, name_for
from serving.auto_recipe.sizing import fit_to_gpus
from serving.catalog.gpus import all_gpus, find_gpu
from serving.catalog.plan import Overrides, plan_launch
from serving.catalog.recipes import Recipe, is_model_name, load_recipe, shipped_recipe_names
from serving.errors import EngineError
from serving.messages.dry_load import Stage
from serving.preflight.report import Finding, Report
from testkit.checkpoints.shards import write_checkpoint
from testkit.checkpoints.tiny_qwen import qwen3_moe
from testkit.terminal import patchbay

FAMILIES = [recipe for recipe in map(load_recipe, shipped_recipe_names()) if recipe.model_type]


@pytest.mark.parametrize("checkpoint", ["org/Gemma 4 (é)", "/models/--x$(id)", "/", "org/a=b;c"])
def test_any_checkpoint_gives_a_valid_model_name(checkpoint):
    assert is_model_name(name_for(checkpoint))


def test_the_family_is_chosen_by_type_and_then_by_size():
    assert family_of("me/tuned", {"model_type": "llama4_text"}, 110).name == "llama-4-fp8"
    assert family_of(load_recipe("llama-4").checkpoint, {"model_type": "llama4"}, 110).name == "llama-4"
    assert family_of("me/tuned", {"model_type": "llama"}, 110) is None
    assert family_of("me/tuned", {}, None) is None


@pytest.mark.parametrize("family", FAMILIES, ids=lambda recipe: recipe.name)
def test_a_checkpoint_of_a_family_gets_its_flags_on_each_gpu(family):
    for gpu in all_gpus().values():
        for layout in (each for each in family.gpus.get(gpu.name, ()) if not each.unsupported and each.nodes == 1):
            document = inherited_settings(family, {"num_nextn_predict_layers": 1}, gpu, layout.count)
            generated = Recipe.model_validate(document | {"name": family.name, "checkpoint": family.checkpoint})
            shipped = family.model_copy(update={"gpus": {gpu.name: (layout,)}})
            assert plan_launch(generated, gpu) == plan_launch(shipped, gpu)


def test_a_missing_draft_model_and_gpu_only_options_are_not_inherited():
    glm = load_recipe("glm-5.3")
    assert "speculative-config" not in inherited_settings(glm, {}, find_gpu("h200"), 8)["options"]
    assert "kv-cache-dtype" not in inherited_settings(glm, {}, find_gpu("cpu"), 1)["options"]


@pytest.mark.parametrize("layers", [4, 5])
def test_the_mtp_draft_is_served_only_if_its_layer_was_saved(layers, tmp_path, monkeypatch):
    config, tensors = qwen3_moe(num_hidden_layers=layers)
    config |= {"model_type": "glm_moe_dsa", "num_hidden_layers": 4, "num_nextn_predict_layers": 1}
    monkeypatch.setattr(generator, "fit_to_gpus", lambda documents, *_: next(documents))
    generated = generator.generate_recipe(
        str(write_checkpoint(tmp_path, config, tensors)), "h200", Overrides(), print, must_exist=False
    )
    assert ("speculative-config" in generated.document["options"]) == (layers == 5)


def chosen(*outcomes, longest=None):
    """Each outcome is the tokens that fit on 1, 2 and 4 GPUs, or a finding's kind."""

    def check(document):
        outcome = outcomes[document["count"] // 2]
        if isinstance(outcome, str):
            severity = "unknown" if outcome == "gap" else "fault"
            finding = Finding(kind=outcome, severity=severity, message=f"{outcome}\nhere.", remedy="Fix it.")
            return Report(checkpoint="org/model", gpu="h200", gpu_count=document["count"], findings=[finding])
        return Report(checkpoint="", gpu="", stages=[Stage(kv_tokens=outcome, max_model_len=min(outcome, 131072))])

    options = {"max-model-len": longest} if longest else {}
    document = fit_to_gpus(({"count": 2**n, "options": options} for n in range(len(outcomes))), check, print)
    return document["count"], document["options"]["max-model-len"]


def test_the_fewest_gpus_that_leave_a_useful_context_are_taken():
    assert chosen(10**6, 10**7) == (1, 131072)
    assert chosen(10**6, longest=8192) == (1, 8192)
    assert chosen(50000, 10**6) == (1, 44032)
    assert chosen("memory", 5000, 10**6) == (4, 131072)
    assert chosen(5000, "parallel") == (1, 4096)
    assert chosen("gap") == (1, "auto")
    with pytest.raises(EngineError, match=r"^org/model would not load on 1 x h200: tensor here. Fix it.$"):
        chosen("tensor", 10**6)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "gpus", "message"),
    [
        ("org/mdoel", [], "org/mdoel was not found on the hub"),
        ("org/gated", [], "org/gated is gated"),
        ("org/gguf", ["h200"], "GGUF"),
        ("{hub}/gguf/q4.gguf", [], "GGUF"),
        ("org/large", ["h200"], "GB of weights, more than 1 x h200 of 151 GB can hold"),
        ("org/large", [], "GiB on the CPU, in float32"),
        ("{hub}/absent", [], "absent"),
    ],
)
def test_what_cannot_be_served_gets_one_line_before_any_weights_are_downloaded(hub, host_with, target, gpus, message):
    write_checkpoint(hub.folder / "large", *qwen3_moe(vocab_size=10**8, num_hidden_layers=1))
    (hub.folder / "gguf").mkdir()
    (hub.folder / "gguf" / "q4.gguf").write_bytes(b"GGUF")
    result = hub.patchbay("up", target.format(hub=hub.folder), env=host_with(*gpus))
    [line] = (result.stdout + result.stderr).splitlines()
    assert result.returncode in (1, 2)
    assert message in line
    assert sum(hub.sent.values()) < 100_000


@pytest.mark.slow
def test_the_check_sizes_a_checkpoint_and_the_written_recipe_starts_the_same_engine(tmp_path):
    config, tensors = qwen3_moe(max_position_embeddings=10**6, num_hidden_layers=16, num_key_value_heads=8)
    folder = write_checkpoint(tmp_path / "my model", config, tensors)
    options = ["--gpu", "rtx5090", "--gpu-count", "1", "--dry-run"]
    bare = patchbay("serve", folder, *options, "--write-recipe", tmp_path / "mine.yaml")
    assert bare.returncode == 0, bare.stderr
    context = yaml.safe_load((tmp_path / "mine.yaml").read_text())["options"]["max-model-len"]
    # A token takes 64 KiB of the cache.
    assert 20 < context * 2**16 / 2**30 < 32
    assert f"as 'my-model' on 1 x rtx5090, with a context of {context:,} tokens" in bare.stderr
    assert patchbay("serve", tmp_path / "mine.yaml", *options).stdout == bare.stdout
    again = patchbay("serve", folder, *options, "--write-recipe", tmp_path / "mine.yaml")
    assert (again.returncode, "names a new file" in again.stderr) == (2, True)


def test_adapters_become_flags_with_their_folders_beside_the_recipe(tmp_path):
    recipe = {"checkpoint": "a/b", "gpus": {"h200": {}}, "adapters": {"sql": "./a=b c", "chat": "org/lora"}}
    (tmp_path / "mine.yaml").write_text(json.dumps(recipe))
    flags = plan_launch(load_recipe(str(tmp_path / "mine.yaml")), find_gpu("h200")).flags
    modules = flags[flags.index("--lora-modules") + 1 :][:2]
    assert [json.loads(each)["path"] for each in modules] == [f"{tmp_path}/a=b c", "org/lora"]
    assert "--enable-lora" in flags
