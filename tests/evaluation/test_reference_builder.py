"""`patchbay reference` from end to end, on a small checkpoint."""

import json
import subprocess
import time

import pytest

from serving.catalog.recipes import load_recipe
from serving.catalog.references import load_reference
from serving.evaluation.corpus import load_corpus
from testkit.checkpoints import random_models
from testkit.terminal import PATCHBAY, patchbay, running_stack

WRITE_CHECKPOINT = """import sys, pathlib
from testkit.checkpoints import random_weights
layers = {"num_hidden_layers": 6, "hybrid_override_pattern": "*E*E*E", "max_position_embeddings": 128}
random_weights.write(pathlib.Path(sys.argv[1]), random_weights.nemotron() | layers, random_weights.modelopt_nvfp4)"""
DATED_TEMPLATE = "{% if messages | length == 1 %}{{ strftime_now('%Y') }}{% endif %}" + random_models.CHATML


@pytest.fixture(scope="module")
def folder(patched_python, tmp_path_factory, pytestconfig):
    small = random_models.write_chatml(tmp_path_factory.mktemp("small"), {"vocab_size": 1024})
    subprocess.run([patched_python, "-c", WRITE_CHECKPOINT, small], cwd=pytestconfig.rootpath, check=True)
    return small


@pytest.mark.slow
def test_an_interrupted_run_resumes_from_its_last_layer(folder, tmp_path):
    output = tmp_path / "small.json"
    arguments = ["reference", folder, "--gpu", "b200", "--output", output, "--", "--chat-template", DATED_TEMPLATE]
    with running_stack([*PATCHBAY, *arguments], tmp_path) as first:
        while not (tmp_path / "small.json.partial" / "state.pt").exists():
            assert first.process.poll() is None, first.output
            time.sleep(0.01)
        first.press_ctrl_c()
        assert first.process.wait(60) == 130
    assert not output.exists()

    second = patchbay(*arguments)
    assert second.returncode == 0, second.stderr
    assert "Resuming after layer" in second.stderr
    assert not (tmp_path / "small.json.partial").exists()
    made = load_reference(output)
    assert (made.checkpoint, made.gpu, len(made.long.ids)) == (str(folder), "b200", 127)
    assert made.floor.mean > 0.15, "FP4 activations"
    assert "one question" not in [each.name for each in made.conversations], "its tokens depend on the date"
    assert "several turns" in [each.name for each in made.conversations]


@pytest.mark.slow
def test_a_hopper_floor_has_fp8_prefill_only_if_the_recipe_switches_it_on(folder, tmp_path):
    def made(**env):
        (tmp_path / "r.yaml").write_text(json.dumps({"checkpoint": str(folder), "env": env, "gpus": {"h200": {}}}))
        done = patchbay("reference", tmp_path / "r.yaml", "--gpu", "h200", "--output", tmp_path / "r.json")
        assert done.returncode == 0, done.stderr
        return load_reference(tmp_path / "r.json")

    default, on = made(), made(PATCHBAY_FP8_PREFILL="1")
    assert (default.target, default.noisier_switches) == ("h200", ("1",))
    assert (on.target, on.noisier_switches) == ("h200 with FP8 prefill", ())
    assert on.floor.mean > 1.5 * default.floor.mean


def test_the_demo_reference_matches_the_corpus_and_is_small():
    recipe = load_recipe("demo")
    reference = load_reference(recipe.reference)
    assert (reference.checkpoint, [text.text for text in reference.texts]) == (recipe.checkpoint, load_corpus().texts)
    assert recipe.reference.stat().st_size < 10**6


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["demo", "--output", "absent/r.json"], "Cannot write beside"),
        (["./nothing", "--gpu", "h200", "--output", "r.json"], "not a folder with a config.json"),
        (["gemma-4", "--gpu", "b200", "--output", "r.json", "--", "--kv-cache-dtype", "nvfp4"], "cannot simulate"),
    ],
)
def test_bad_arguments_are_rejected_before_any_work(tmp_path, arguments, message):
    done = patchbay("reference", *arguments, cwd=tmp_path, timeout=60)
    assert (done.returncode, list(tmp_path.iterdir())) == (2, []), done.stderr
    assert message in done.stderr
