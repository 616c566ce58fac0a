import json
import shutil

import pytest
from typer.testing import CliRunner

from serving.cli.app import build_app
from serving.engine.checkpoints.weight_files import needed_files
from testkit.checkpoints.shards import write_checkpoint, write_shard
from testkit.checkpoints.tiny_qwen import qwen3_moe

LAST_SHARD = "model-00002-of-00002.safetensors"
HF = ["model-1.safetensors", "model-2.safetensors"]
BOTH_LAYOUTS = dict.fromkeys([*HF, "consolidated.safetensors", "pytorch_model.bin", "stale.safetensors"], "weights") | {
    "config.json": {},
    "params.json": {},
    "model.safetensors.index.json": {"weight_map": dict(enumerate(HF))},
}


def test_other_copies_of_the_weights_are_left_out():
    needed = ["config.json", "model.safetensors", "tokenizer.model", "modeling.py", "sparse_linear.pt"]
    copies = ["pytorch_model.bin", "original/a.safetensors", "onnx/model.onnx", "q4.gguf", "fp8/model.safetensors"]
    assert needed_files(needed + copies) == needed
    assert needed_files(["pytorch_model.bin", "training_args.bin", "extra/a.safetensors"]) == ["pytorch_model.bin"]


def test_a_model_in_a_subfolder_is_fetched_for_a_draft_or_a_dense_layer():
    names = ["model.safetensors", "part/config.json", "part/model.safetensors"]
    assert needed_files(names) == names[:2]
    assert needed_files(names, drafts=True) == names
    assert needed_files([*names, "modules.json"]) == [*names, "modules.json"]


@pytest.mark.parametrize(
    ("options", "flags", "fetched"),
    [
        ({}, [], ["consolidated.safetensors"]),
        ({"load-format": "hf"}, [], HF),
        ({}, ["--load-format", "runai_streamer"], HF),
        ({"load-format": "hf"}, ["--load-format=npcache"], ["pytorch_model.bin"]),
        ({"load-format": "dummy"}, [], []),
    ],
)
def test_the_layout_that_vllm_loads_is_fetched(hub, tmp_path, options, flags, fetched):
    hub.add("model", BOTH_LAYOUTS)
    recipe = {"checkpoint": "org/model", "options": options, "gpus": {"h200": {}}}
    (tmp_path / "mine.yaml").write_text(json.dumps(recipe))
    done = CliRunner().invoke(build_app(), ["pull", str(tmp_path / "mine.yaml"), "--", *flags])
    assert done.exit_code == 0, done.output
    assert sorted(name for name in hub.sent if not name.endswith(".json")) == fetched


def test_an_interrupted_pull_keeps_its_files_and_a_recipe_brings_its_adapters(hub, tmp_path):
    folder = write_checkpoint(hub.folder / "model", *qwen3_moe(num_hidden_layers=1), tensors_per_shard=20)
    (hub.folder / "lora").mkdir()
    write_shard(hub.folder / "lora" / "adapter_model.safetensors", {"a": ("BF16", (8, 8))})
    recipe = {"checkpoint": "org/model", "adapters": {"sql": "org/lora"}, "gpus": {"h200": {}}}
    (tmp_path / "mine.yaml").write_text(json.dumps(recipe))

    hub.rejected = {LAST_SHARD}
    broken = hub.patchbay("pull", tmp_path / "mine.yaml")
    assert (broken.returncode, broken.stderr.endswith("Run this again to resume.\n")) == (1, True)
    hub.rejected = set()
    done = hub.patchbay("pull", tmp_path / "mine.yaml")
    assert done.returncode == 0, done.stderr
    assert "100%" in done.stderr
    files = [*folder.iterdir(), *(hub.folder / "lora").iterdir()]
    assert hub.sent == {file.name: file.stat().st_size for file in files}, "each was sent once"
    assert [line.split()[0] for line in done.stdout.splitlines()] == ["org/model", "org/lora"]


def test_the_disk_is_checked_before_anything_is_downloaded(hub, tmp_path):
    folder = write_checkpoint(hub.folder / "model", *qwen3_moe(num_hidden_layers=1), tensors_per_shard=20)
    with (folder / LAST_SHARD).open("ab") as shard:
        shard.truncate(2 * shutil.disk_usage(tmp_path).total)
    rejected = hub.patchbay("pull", "org/model")
    assert (rejected.returncode, [name for name in hub.sent if not name.endswith(".json")]) == (1, [])
    assert "GB of org/model are still to be downloaded" in rejected.stderr
