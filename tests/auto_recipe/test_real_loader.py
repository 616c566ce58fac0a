"""Checks the pinned flags and the choice of files against vLLM's own loader."""

import json
import os
import random
import subprocess
from pathlib import Path

import pytest

from serving.catalog.gpus import find_gpu
from serving.catalog.plan import plan_launch
from serving.catalog.recipes import Recipe
from serving.engine.checkpoints.downloads import Download, LoadOptions
from serving.engine.checkpoints.pinned_plan import pin_plan
from testkit.checkpoints.preprocessors import write_tokenizer
from testkit.checkpoints.shards import write_shard

pytestmark = pytest.mark.slow

LAYOUTS = [
    {"model.safetensors": None},
    {"model-1.safetensors": None, "model.safetensors.index.json": "model-1.safetensors"},
    {"consolidated.safetensors": None},
    {"consolidated-1.safetensors": None, "consolidated.safetensors.index.json": "consolidated-1.safetensors"},
    {"pytorch_model.bin": None, "training_args.bin": None},
    {"weights.pt": None, "optimizer.pt": None},
]
FORMATS = ["auto", "hf", "mistral", "safetensors", "pt", "npcache"]
# A family whose MTP draft is in the checkpoint itself.
CONFIG = {"architectures": ["MiMoForCausalLM"], "model_type": "qwen2", "num_nextn_predict_layers": 1}


def random_folders(root):
    """Each file's size is a power of two of its own, so that a sum of sizes names a set of files."""
    sizes = {name: 2**n for n, name in enumerate(name for layout in LAYOUTS for name in layout)}
    choose = random.Random(0)
    for number in range(30):
        (folder := root / f"folder{number}").mkdir()
        for layout in choose.sample(LAYOUTS, choose.randint(1, 4)):
            for name, shard in layout.items():
                (folder / name).write_text(json.dumps({"weight_map": {"a": shard}}) if shard else "w" * sizes[name])
        yield from ((str(folder), load_format) for load_format in FORMATS)


def chosen_bytes(folder, load_format):
    return Download(folder, None, LoadOptions(load_format, everything=True)).weight_bytes


def test_vllm_reads_the_pinned_commit_and_the_files_that_pull_chooses(hub, tmp_path, patched_python):
    hub.add("model", {"config.json": CONFIG, "original/model.safetensors": "a copy"})
    write_shard(hub.folder / "model" / "model.safetensors", {"a": ("BF16", (8, 8))})
    write_tokenizer(hub.folder / "model", 100)
    options = {"max-model-len": 64, "speculative-config": {"method": "mtp", "num_speculative_tokens": 1}}
    recipe = Recipe.model_validate({"name": "m", "checkpoint": "org/model", "options": options, "gpus": {"cpu": {}}})
    plan = pin_plan(plan_launch(recipe, find_gpu("cpu")), print)
    first = hub.main("model")
    hub.push("model")
    write_tokenizer(hub.folder / "model", 200)
    hub.requests.clear()

    folders = list(random_folders(tmp_path))
    result = subprocess.run(
        [patched_python, Path(__file__).with_name("read_in_engine.py")],
        input=json.dumps({"words": ["--model", *plan.arguments[1:]], "folders": folders}),
        env=os.environ | dict(plan.env) | hub.env,
        stdout=subprocess.PIPE,
        text=True,
        check=True,
    )
    found = json.loads(result.stdout.splitlines()[-1])
    weights = [str(hub.cache / "models--org--model" / "snapshots" / first / "model.safetensors")]
    assert found["hub"] == {"model": weights, "draft": weights, "words": 100}
    assert [path for path in hub.requests if first not in path or path.endswith("original/model.safetensors")] == []
    for (folder, load_format), names in zip(folders, found["folders"], strict=True):
        read = sum(Path(folder, name).stat().st_size for name in names)
        assert chosen_bytes(folder, load_format) == read, (folder, load_format, names)
