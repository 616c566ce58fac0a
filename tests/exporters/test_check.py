"""Runs `check` on the real tools' exports. The `check` fixture verifies every printed remedy."""

import json

import pytest

from serving.preflight.checkpoints.reader import open_checkpoint
from testkit.checkpoints.shards import write_checkpoint
from tests.exporters.cases import RECIPES

pytestmark = pytest.mark.slow

# The tiny models have no processor, a short context and four heads.
FLAGS = ("--language-model-only", "--max-model-len", "8192")


def faults(check, family, folder):
    report = check(RECIPES[family], *FLAGS, gpu_count=4 if family == "glm" else 1, checkpoint=str(folder))
    return [finding for finding in report.findings if finding.severity != "warning"]


@pytest.mark.parametrize(
    ("family", "storage"), [("llama", "modelopt_fp8"), ("llama", "compressed_int4"), ("glm", "compressed_nvfp4")]
)
def test_an_export_loads_as_it_is(exports, check, family, storage):
    assert faults(check, family, exports / family / storage) == []


def test_an_ignore_list_that_lacks_gemmas_absent_v_proj_gets_its_edit(exports, check):
    [fault] = faults(check, "gemma", exports / "gemma" / "compressed_nvfp4")
    assert fault.kind == "ignore-list" and fault.changes


def test_missing_mtp_layer_is_reported(exports, check, tmp_path):
    export = exports / "glm" / "manual"
    config = json.loads((export / "config.json").read_text())
    layer, settings = f"layers.{config['num_hidden_layers']}.", config["quantization_config"]
    settings["ignore"] = [entry for entry in settings["ignore"] if layer not in entry]
    stored = open_checkpoint(str(export), None, tmp_path).tensors
    write_checkpoint(tmp_path, config, {name: (t.dtype, t.shape) for name, t in stored.items() if layer not in name})
    [fault] = faults(check, "glm", tmp_path)
    assert fault.message.startswith("The MTP draft has no weights")
