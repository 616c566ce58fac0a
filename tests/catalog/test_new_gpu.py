"""Adding a GPU takes one file."""

import shutil

import pytest

from serving.catalog import gpus
from serving.catalog.plan import Overrides, plan_launch
from serving.catalog.recipes import load_recipe
from serving.errors import UsageError

CARD = "card: {device-name: New, capability: [10, 3], memory-mib: 275040, multiprocessors: 148}\n"


@pytest.fixture
def add_gpu(tmp_path, monkeypatch):
    shutil.copytree(gpus.CONFIGS / "gpus", tmp_path / "gpus")
    monkeypatch.setattr(gpus, "CONFIGS", tmp_path)
    gpus._by_spelling.cache_clear()
    yield (tmp_path / "gpus" / "new1.yaml").write_text
    gpus._by_spelling.cache_clear()


def test_layouts_of_inherits_layouts_but_not_presets_or_verification(add_gpu):
    add_gpu(CARD + "layouts-of: b200\nenv: {TORCH_CUDA_ARCH_LIST: 10.3a}\n")
    recipe = load_recipe("gemma-4")
    assert [(layout.count, layout.verified) for layout in recipe.gpus["new1"]] == [(1, None), (4, None)]
    assert plan_launch(recipe, gpus.find_gpu("new1"), Overrides()).env["TORCH_CUDA_ARCH_LIST"] == "10.3a"
    assert load_recipe("demo").cpu_only


def test_a_recipes_own_entry_wins(add_gpu, tmp_path):
    add_gpu(CARD + "layouts-of: b200\n")
    (path := tmp_path / "mine.yaml").write_text("checkpoint: a/b\ngpus: {b200: {count: 8}, new1: {count: 2}}\n")
    assert [layout.count for layout in load_recipe(str(path)).gpus["new1"]] == [2]


def test_a_misspelt_layouts_of_gets_a_suggestion(add_gpu):
    add_gpu(CARD + "layouts-of: b20\n")
    with pytest.raises(UsageError, match="Did you mean 'b200'"):
        gpus.all_gpus()
