"""Padding of experts whose intermediate size a kernel does not support.

Padding is correct if the prepared weights equal those of a layer that is built with the padded width, from a checkpoint
whose shards end in zeros. This test works for any kernel's weight layout.
"""

import re
from typing import Any

import torch

from serving.in_engine.fake_gpu.cuda_platform import B200, H200, RTX5090, Capability, set_capability
from serving.in_engine.fake_gpu.kernels import MarlinTileError, install_weight_kernels
from serving.in_engine.fake_gpu.layers import expert_layer, worker_context
from serving.in_engine.probes import NotInThisReleaseError, ProbeFinding, check_cases, probe, raised_in
from serving.in_engine.probes.formats import config_for

_GEMMA_WIDTH = 704
_NEMOTRON_WIDTH = 1856
_WEIGHTS_AND_SCALES = re.compile(r"w(13|2)_(q?weight|weight_packed|weight_scale|scales)")
_ALIGNMENT_ERRORS = ("padding for w1 and w3", "must be divisible by 128", "is invalid for input of size")
_OK_DETAIL = "each shard is padded with zeros, and gate and up stay aligned"


@probe("nvfp4-gated-padding", "The CUTLASS and CuteDSL backends reject gated NVFP4 experts of an unaligned width")
def nvfp4_gated_padding() -> ProbeFinding:
    backends = {"flashinfer_cutlass": RTX5090, "cutlass": B200, "flashinfer_cutedsl": B200}
    cases = {
        f"{backend} TP{ranks}": (gpu, "ModelOpt NVFP4", backend, _GEMMA_WIDTH // ranks, True)
        for backend, gpu in backends.items()
        for ranks in (2, 4)
    }
    return check_cases(_check_padding, cases, _OK_DETAIL)


@probe("nvfp4-trtllm-padding", "TRT-LLM's NVFP4 padding is too short, or misaligns gate and up")
def nvfp4_trtllm_padding() -> ProbeFinding:
    case = (B200, "ModelOpt NVFP4", "flashinfer_trtllm", _GEMMA_WIDTH // 4, True)
    return check_cases(_check_padding, {"Gemma-4 at TP4": case}, _OK_DETAIL)


@probe("fp8-flashinfer-padding", "FlashInfer's FP8 padding misaligns gate and up")
def fp8_flashinfer_padding() -> ProbeFinding:
    case = (H200, "ModelOpt FP8", "flashinfer_cutlass", _GEMMA_WIDTH // 8, True)
    return check_cases(_check_padding, {"Gemma-4 at TP8": case}, _OK_DETAIL)


@probe("marlin-fp8-single-shard", "Marlin's FP8 padding assumes two shards, so non-gated experts fail to load")
def marlin_fp8_single_shard() -> ProbeFinding:
    return _marlin_padding({"compressed-tensors FP8": _NEMOTRON_WIDTH // 4, "ModelOpt MXFP8": _NEMOTRON_WIDTH // 2})


@probe("marlin-int-single-shard", "Marlin's integer padding assumes two shards, so non-gated experts fail to load")
def marlin_int_single_shard() -> ProbeFinding:
    return _marlin_padding(dict.fromkeys(("GPTQ", "AWQ", "compressed-tensors INT4"), _NEMOTRON_WIDTH // 2))


def _marlin_padding(widths: dict[str, int]) -> ProbeFinding:
    cases = {
        f"{'gated' if gated else 'non-gated'} {format}": (H200, format, "marlin", width, gated)
        for format, width in widths.items()
        for gated in (False, True)
    }
    return check_cases(_check_padding, cases, _OK_DETAIL)


def _check_padding(gpu: Capability, format: str, backend: str, width: int, gated: bool) -> str | None:
    set_capability(gpu)
    install_weight_kernels()
    with worker_context(config_for(format, moe_backend=backend)) as config:
        padded = expert_layer(config.quant_config, width, gated=gated)
        checkpoint = _fill_at_random(padded)
        if problem := _prepare_error(padded):
            return problem
        padded_width = width * _down_projection_bytes(_tensors(padded)) // _down_projection_bytes(checkpoint)
        if padded_width == width:
            raise NotInThisReleaseError("a kernel that needs no padding at this width was selected")
        native = expert_layer(config.quant_config, padded_width, gated=gated)
        _fill_with_zero_tails(native, checkpoint, shards=2 if gated else 1)
        native.quant_method.process_weights_after_loading(native)
    got, expected = _tensors(padded), _tensors(native)
    wrong = [name for name in expected if _WEIGHTS_AND_SCALES.fullmatch(name) and not _same(got[name], expected[name])]
    return f"{', '.join(wrong)} is misplaced after padding to {padded_width}" if wrong else None


def _prepare_error(layer: Any) -> str | None:
    try:
        layer.quant_method.process_weights_after_loading(layer)
    except MarlinTileError:
        return "the width is not padded to Marlin's tiles"
    except (AssertionError, RuntimeError) as error:
        if raised_in(error, "get_shuffle_matrix_sf_a_row_indices"):
            return "the rows do not fill the tiles of the scale shuffle"
        if problem := next((problem for problem in _ALIGNMENT_ERRORS if problem in str(error)), None):
            return f"loading fails with '... {problem} ...'"
        raise
    return None


def _tensors(layer: Any) -> dict[str, Any]:
    return {name: parameter.data for name, parameter in layer.named_parameters(recurse=False)}


def _down_projection_bytes(tensors: dict[str, Any]) -> int:
    return next(
        int(tensors[name].nbytes) for name in ("w2_weight", "w2_qweight", "w2_weight_packed") if name in tensors
    )


def _fill_at_random(layer: Any) -> dict[str, Any]:
    torch.manual_seed(0)
    for tensor in _tensors(layer).values():
        # Per-tensor scales stay 1, so that nothing is requantized.
        tensor.copy_(torch.randint(1, 100, tensor.shape) if tensor.ndim == 3 else torch.ones(tensor.shape))
    return {name: tensor.clone() for name, tensor in _tensors(layer).items()}


def _fill_with_zero_tails(layer: Any, checkpoint: dict[str, Any], shards: int) -> None:
    for name, tensor in _tensors(layer).items():
        stored = checkpoint[name]
        axis = next((axis for axis, size in enumerate(stored.shape) if size != tensor.shape[axis]), None)
        if axis is None:
            tensor.copy_(stored)
            continue
        tensor.zero_()
        count = shards if name.startswith("w13") else 1
        for destination, shard in zip(tensor.chunk(count, axis), stored.chunk(count, axis), strict=True):
            destination.narrow(axis, 0, shard.shape[axis]).copy_(shard)


def _same(first: Any, second: Any) -> bool:
    return bool(first.shape == second.shape and torch.equal(first.double(), second.double()))
