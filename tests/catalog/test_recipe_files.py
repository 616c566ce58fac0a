"""Recipe files as people write and save them."""

import pytest

from serving.catalog.gpus import find_gpu
from serving.catalog.plan import plan_launch
from serving.catalog.recipes import load_recipe
from serving.errors import UsageError

CLEAN = """\
checkpoint: org/model
revision: 0123456
options:
  max-model-len: 4096
  enforce-eager: true
gpus:
  rtx5090: {count: 2}
"""


@pytest.fixture
def load(tmp_path):
    def load(content, name="mine.yaml"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_recipe(str(tmp_path / name))

    return load


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", " \t\n"),
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("rtx5090", "RTX 5090"),
        CLEAN.replace("max-model-len", "max_model_len"),
        CLEAN.replace("max-model-len", "--max-model-len"),
        CLEAN.replace("4096", '"4096"').replace("2}", "'2'}").replace("true", '"True"'),
        CLEAN + "env:\n  # NOTHING: yet\n",
    ],
)
def test_the_same_recipe_saved_another_way_gives_the_same_command(load, saved):
    gpu = find_gpu("rtx5090")
    plan = plan_launch(load(saved), gpu)
    assert plan == plan_launch(load(CLEAN), gpu)
    assert plan.revision == "0123456"


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("options:", "optoins:", "mine.yaml:3: unknown key 'optoins'. Did you mean 'options'"),
        ("count", "cuont", "mine.yaml:7: gpus.rtx5090: unknown key 'cuont'. Did you mean 'count'"),
        ("rtx5090", "rtx509", "mine.yaml:7: gpus: Unknown GPU 'rtx509'. Did you mean 'rtx5090'"),
        ("count: 2", "count: 0", "mine.yaml:7: gpus.rtx5090.count: Input should be greater than 0"),
        ("enforce-eager: true", "max-model-len: 1", "mine.yaml:5: 'max-model-len' is given twice"),
        ("enforce-eager: true", "max_model_len: 1", "options: 'max-model-len' is given twice"),
        ("  enforce", "\tenforce", "mine.yaml:5: YAML takes spaces here, not a tab"),
        ("enforce-eager: true", "port: 1", "mine.yaml:5: options: set 'port' with patchbay's --port"),
        ("enforce-eager: true", "chat-template: gone.jinja", "mine.yaml:5: options: there is no file 'gone.jinja'"),
        ("checkpoint: org/model\n", "", "checkpoint: this key is required"),
        ("count: 2", "count: 3, nodes: 2", "3 GPUs do not divide among 2 nodes"),
        ("count: 2", "stages: {0: {devices: 0}}", "'stages' needs 'engine: omni'"),
        (CLEAN, "", "the file is empty"),
    ],
)
def test_a_mistake_gets_one_message_with_the_line(load, old, new, message):
    with pytest.raises(UsageError) as error:
        load(CLEAN.replace(old, new))
    assert message in str(error.value)
    assert "\n" not in str(error.value)


def test_paths_are_relative_to_the_recipe(load, tmp_path):
    (tmp_path / "own.jinja").write_text("")
    recipe = load("checkpoint: ./weights\noptions: {chat-template: own.jinja}\ngpus: {cpu: }\n", "My Model.yml")
    assert (recipe.name, recipe.checkpoint) == ("My Model", str(tmp_path / "weights"))
    assert recipe.options["chat-template"] == str(tmp_path / "own.jinja")
