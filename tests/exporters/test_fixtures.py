"""Compares the fixtures and the reference model's reader with what ModelOpt, llm-compressor and Transformers write."""

import json
import re

import pytest

from serving.preflight.checkpoints.reader import open_checkpoint
from testkit.checkpoints import published_headers
from tests.exporters.cases import EXPORTS, IMITATIONS, LAYERS

pytestmark = pytest.mark.slow

MTP_LAYER = 3
# ModelOpt's block FP8 of Llama 4 is wrong as it is written.
BROKEN = ("llama", "modelopt_block_fp8")


def tensors_of(folder):
    return {name: (t.dtype, tuple(t.shape)) for name, t in open_checkpoint(str(folder), None, folder).tensors.items()}


def read(folder, file):
    return json.loads((folder / file).read_text())


def without_mtp_layer(family, tensors):
    return {name: t for name, t in tensors.items() if family != "glm" or f"layers.{MTP_LAYER}." not in name}


def differences(ours, theirs):
    """The settings of `ours` that `theirs` lacks or contradicts. An exporter writes more than vLLM reads."""
    if isinstance(ours, dict) and isinstance(theirs, dict):
        return {key: found for key, value in ours.items() if (found := differences(value, theirs.get(key)))}
    return None if ours == theirs else (ours, theirs)


@pytest.mark.parametrize(("family", "storage"), IMITATIONS)
def test_a_fixture_has_the_exports_names_dtypes_and_shapes(exports, family, storage):
    fixture, export = (tensors_of(exports / family / name) for name in (f"fixture-{storage}", storage))
    assert without_mtp_layer(family, fixture) == without_mtp_layer(family, export)


@pytest.mark.parametrize(("family", "storage"), IMITATIONS)
def test_a_fixture_has_the_exports_quantization_config(exports, family, storage):
    folders = (exports / family / name for name in (f"fixture-{storage}", storage))
    fixture, export = (read(folder, "config.json")["quantization_config"] for folder in folders)
    # `fmt` is in GLM's published config.
    assert differences(fixture, export).keys() <= {"ignore", "modules_to_not_convert", "fmt"}


@pytest.mark.parametrize(
    ("family", "storage"),
    [
        *(case for case in EXPORTS if case != BROKEN),
        *((family, f"fixture-{storage}") for family, storage in IMITATIONS),
        *((family, "manual") for family in LAYERS),
    ],
)
def test_dequantized_weights_differ_from_the_source_by_rounding_alone(exports, family, storage):
    """Swapped nibbles, projections or axes give an error of about 1.4, and an inverted scale far more."""
    compared = read(exports / family / storage, "compared.json")
    assert compared["errors"]
    assert all(re.search(LAYERS[family], name) for name in compared["errors"]), "the others are unchanged"
    assert max(compared["errors"].values()) < (0.03 if "fp8" in storage else 0.125)
    # Inputs are of the order of 1, so their scales are that over the format's largest value.
    assert all(1e-4 < scale < 0.2 for scale in compared["input_scales"])
    assert bool(compared["input_scales"]) == storage.endswith(("nvfp4", "modelopt_fp8", "manual"))


def test_block_scales_that_do_not_match_their_blocks_are_rejected(exports):
    assert "do not match its blocks" in read(exports.joinpath(*BROKEN), "compared.json")["error"]


@pytest.mark.parametrize(
    ("checkpoint", "family", "storage"),
    [
        ("nvidia/Gemma-4-26B-A4B-NVFP4", "gemma", "modelopt_nvfp4"),
        ("nvidia/Llama-4-Scout-17B-16E-Instruct-NVFP4", "llama", "modelopt_nvfp4"),
        ("nvidia/Llama-4-Scout-17B-16E-Instruct-FP8", "llama", "modelopt_fp8"),
        ("RedHatAI/Llama-4-Scout-17B-16E-Instruct-quantized.w4a16", "llama", "compressed_int4"),
        ("Inferact/GLM-5.3-NVFP4", "glm", "modelopt_nvfp4"),
        ("nvidia/NVIDIA-Nemotron-3-Nano-30B-A3B-NVFP4", "nemotron", "modelopt_nvfp4"),
        ("nvidia/NVIDIA-Nemotron-3-Nano-30B-A3B-FP8", "nemotron", "modelopt_fp8"),
        ("YihongJin/Qwen3-Omni-30B-A3B-Instruct-NVFP4-W4A4-full-thinker-awqclip", "qwen3_omni", "modelopt_nvfp4"),
    ],
)
def test_a_header_only_checkpoint_is_built_as_the_export_is(exports, monkeypatch, checkpoint, family, storage):
    source = exports / family / "bf16"
    monkeypatch.setattr(published_headers, "_bf16", lambda _: (read(source, "config.json"), tensors_of(source)))
    monkeypatch.setattr(published_headers, "GLM_LAYERS", MTP_LAYER)
    _, built = published_headers.BUILDERS[checkpoint]()
    assert built == tensors_of(exports / family / storage)
