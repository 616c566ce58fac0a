"""The Snake activation and im2col in one launch, so that a 1D convolution is one GEMM."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from serving.plugins.hopper.jit.codegen import defines
from serving.plugins.hopper.jit.launch import Kernel
from serving.plugins.hopper.ops.sizes import cdiv

_THREADS = 256
KERNEL = Kernel("snake_im2col", _THREADS, defines(THREADS=_THREADS))


class Signal(NamedTuple):
    """A window of several streams. Sample i of row r is at `start_frames[r] * samples_per_frame + first + i`."""

    values: Tensor  # BF16 [rows, length, channels]
    start_frames: Tensor  # int32 [rows]
    samples_per_frame: int
    first: int


def snake_table(frequencies: Tensor, amplitudes: Tensor) -> Tensor:
    """Returns the parameters of x + amplitude * sin(frequency * x) ** 2, as float32 [channels, 2]."""
    return torch.stack([frequencies.float() / math.pi, amplitudes.float()], dim=1)


def im2col(signal: Signal, snake: Tensor | None, taps: int, dilation: int = 1) -> Tensor:
    """Returns BF16 [rows, length - (taps - 1) * dilation, taps * channels]. Samples at negative positions are zero.

    signal: with a multiple of 8 channels
    snake: from `snake_table`, or None for no activation
    """
    rows, length, channels = signal.values.shape
    output = signal.values.new_empty(rows, length - (taps - 1) * dilation, taps * channels)
    KERNEL.launch(
        (cdiv(length * channels // 8, _THREADS), rows),
        input=signal.values,
        snake=snake,
        start_frames=signal.start_frames,
        output=output,
        length=length,
        channel_vectors=channels // 8,
        taps=taps,
        dilation=dilation,
        samples_per_frame=signal.samples_per_frame,
        first_sample=signal.first,
    )
    return output
