"""docs/quantizing.md, as far as it needs no GPU. tests/gpu/test_quantizing.py has `up` and `eval`."""

import json
import re

import pytest

from serving.catalog.references import load_reference
from testkit.terminal import patchbay
from tests.exporters import manual
from tests.exporters.cases import RECIPES

# The tiny GLM has four heads, and its recipe has no layout for the RTX 5090. A check of Qwen3-Omni is slow.
CHECKED = [
    *((family, gpu, None) for gpu in ("h200", "b200", "rtx5090") for family in ("gemma", "llama", "nemotron")),
    *(("glm", gpu, 4) for gpu in ("h200", "b200")),
    ("qwen3_omni", "h200", 1),
]


def test_it_installs_the_versions_that_are_tested():
    installed = re.search(r"pip install (.*)", manual.PAGE)[1].split()
    assert set(installed) <= {line.split()[0] for line in manual.LOCK.read_text().splitlines()}


@pytest.mark.slow
@pytest.mark.parametrize("family", RECIPES)
def test_only_routed_experts_are_quantized_and_no_file_or_setting_is_lost(exports, family):
    tuned, exported = exports / family / "tuned", exports / family / "manual"
    assert all(".experts." in name for name in json.loads((exported / "compared.json").read_text())["errors"])
    assert {file.name for file in tuned.iterdir()} <= {file.name for file in exported.iterdir()}
    config = json.loads((exported / "config.json").read_text())
    assert config.pop("quantization_config")["quant_algo"] == "NVFP4"
    assert config == json.loads((tuned / "config.json").read_text())


@pytest.mark.slow
@pytest.mark.parametrize(("family", "gpu", "count"), CHECKED)
def test_the_export_passes_the_check_with_its_familys_recipe(exports, check, family, gpu, count):
    checkpoint = str(exports / family / "manual")
    # The tiny Llama 4 has a shorter context than its recipe.
    report = check(RECIPES[family], "--max-model-len", "8192", gpu=gpu, gpu_count=count, checkpoint=checkpoint)
    assert report.findings == []


@pytest.mark.slow
def test_the_commands_check_the_export_and_make_its_reference(exports, tmp_path):
    for name in ("check", "reference"):
        done = patchbay(*manual.command(name, "nemotron-3", exports / "nemotron" / "manual", tmp_path / "tuned.json"))
        assert done.returncode == 0, done.stdout + done.stderr
    reference = load_reference(tmp_path / "tuned.json")
    assert reference.fp8_cache, "as the recipe serves it"
    assert 0 < reference.floor.mean < 0.5
