"""Recovers the effective weight matrix of a linear layer from its kernel's layout, padding included."""

import re

import torch

from serving.in_engine.dry_load.layers import is_quantized, linear_backend
from serving.in_engine.reference.formats import Matrix, dequantize
from tests.sharding.in_engine import layouts


def _unquantized(layer):
    return Matrix(layer.weight.detach())


def _cutlass_nvfp4(layer):
    values = layouts.scaled(layer.weight, layouts.unswizzled(layer.weight_scale), (1, 16))
    return Matrix(
        values * (layer.alpha * layer.input_global_scale_inv), input_scale=1 / float(layer.input_global_scale_inv)
    )


def _cute_dsl_w4a16(layer):
    """The block scales are a view of CUTLASS's tiles, with three axes for the row and two for the column."""
    scales = layer.weight_scale[..., 0].permute(2, 1, 0, 4, 3).flatten(0, 2).flatten(1)
    return Matrix(layouts.scaled(layer.weight, scales, (1, 16)) * layer.weight_global_scale)


def _marlin_nvfp4(layer):
    return Matrix(layouts.marlin_nvfp4(layer.weight, layer.weight_scale, layer.weight_global_scale))


def _fp8(layer):
    static = getattr(layer, "input_scale", None)
    return Matrix(layouts.scaled(layer.weight.T, layer.weight_scale), input_scale=static and float(static))


def _block_fp8(layer):
    return Matrix(layouts.scaled(layer.weight, layer.weight_scale_inv, layer.weight_block_size))


def _machete(layer):
    return Matrix(layouts.scaled(layer.weight_packed.T, layer.weight_scale.T))


def _marlin_int4(layer):
    scales = layouts.marlin_scales(layer.weight_scale)
    return Matrix(layouts.scaled(layouts.marlin_words(layer.weight_packed, len(scales)), scales))


_READERS = {
    "unquantized|DequantLinearMethod": _unquantized,
    "(FlashInferCutlass|FlashInferCuteDsl|Cutlass)NvFp4LinearKernel": _cutlass_nvfp4,
    "FlashInferCuteDslNvFp4W4A16LinearKernel": _cute_dsl_w4a16,
    "(Marlin|Hopper)NvFp4LinearKernel": _marlin_nvfp4,
    "(Cutlass|FlashInfer|.*Torch)(FP8ScaledMM|Fp8)LinearKernel": _fp8,
    ".*Fp8.*Block(Scaled|ScaledMM|Linear)Kernel": _block_fp8,
    "MacheteLinearKernel": _machete,
    "MarlinLinearKernel": _marlin_int4,
}


def backend(layer):
    return linear_backend(getattr(layer, "scheme", layer.quant_method)) if is_quantized(layer) else "unquantized"


def _reader(layer):
    return next((reader for names, reader in _READERS.items() if re.fullmatch(names, backend(layer))), None)


def has_reader(layer):
    return _reader(layer) is not None


def read(layer):
    matrix = _reader(layer)(layer)
    # Patchbay applies the differences between the global scales of a fused layer to its output.
    if (by_row := getattr(layer, "output_row_scale", None)) is not None:
        matrix.values[: len(by_row)] *= by_row[:, None]
    return matrix


def read_as_loaded(layer):
    """Read the layer before `process_weights_after_loading`, while its parameters are in the checkpoint's format."""
    parts = {name.removesuffix("_packed"): part.data for name, part in layer.named_parameters(recurse=False)}
    return Matrix(torch.cat([_segment(layer, parts, place) for place in range(len(layer.output_partition_sizes))]))


def _segment(layer, parts, place):
    sizes = layer.output_partition_sizes
    own = {
        name: part.split(sizes)[place] if len(part) == sum(sizes) else part[place]
        for name, part in parts.items()
        if name not in ("weight_shape", "bias")
    }
    return dequantize(layer.prefix, own).values
