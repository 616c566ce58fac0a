"""Code2wav's convolutions, as GEMMs on a window of frames.

Nothing is padded, so each layer shortens the window by its receptive field. A window therefore begins with `context`
earlier frames, and the layers at high sample rates compute little besides the new samples.
"""

import math
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.nn import functional

from serving.plugins.hopper.layers.support import require
from serving.plugins.hopper.ops.sizes import cdiv
from serving.plugins.hopper.ops.speech.im2col import Signal, im2col, snake_table

_ALIGNMENT = 8


def _snake(activation: Any) -> Tensor | None:
    if activation is None:
        return None
    amplitudes = 1 / (activation.beta.float().exp() + activation.no_div_by_zero)
    return snake_table(activation.alpha.float().exp(), amplitudes)


class _Conv:
    """An optional Snake activation, and then a causal convolution. Output channels are padded for the GEMM."""

    def __init__(self, activation: Any, conv: Any) -> None:
        self._snake, (self._taps,), (self._dilation,) = _snake(activation), conv.kernel_size, conv.dilation
        require(conv.in_channels % _ALIGNMENT == 0, "convolutions of this width")
        self.reach, padding = (self._taps - 1) * self._dilation, -conv.out_channels % _ALIGNMENT
        self._weight = functional.pad(conv.weight.transpose(1, 2).flatten(1), (0, 0, 0, padding))
        self._bias = functional.pad(conv.bias, (0, padding))

    def __call__(self, x: Signal) -> Signal:
        columns = im2col(x, self._snake, self._taps, self._dilation)
        return x._replace(values=functional.linear(columns, self._weight, self._bias), first=x.first + self.reach)


class _Upsample:
    """An optional Snake activation, and then a transposed convolution that is trimmed at both ends.

    With two taps, the samples of input n also need input n + 1, so the output ends one input early.
    """

    def __init__(self, activation: Any, conv: Any) -> None:
        self._snake, (self.stride,) = _snake(activation), conv.stride
        self.taps = conv.kernel_size[0] // self.stride
        # From [in, tap, phase, out] to [phase, out, tap, in]. The earlier input meets the later half of the kernel.
        by_tap = conv.weight.transpose(1, 2).unflatten(1, (self.taps, self.stride)).flip(1)
        self._weight = by_tap.permute(2, 3, 1, 0).flatten(2).flatten(0, 1).contiguous()
        self._bias = conv.bias.repeat(self.stride)

    def __call__(self, x: Signal) -> Signal:
        product = functional.linear(im2col(x, self._snake, self.taps), self._weight, self._bias)
        values = product.view(len(product), product.shape[1] * self.stride, -1)
        return Signal(values, x.start_frames, x.samples_per_frame * self.stride, x.first * self.stride)


class _ConvNeXt:
    def __init__(self, block: Any) -> None:
        self._block, self._depthwise = block, block.dwconv.conv.weight[:, 0].T.float().contiguous()
        self.reach = len(self._depthwise) - 1

    def __call__(self, x: Signal) -> Signal:
        block, columns = self._block, im2col(x, None, self.reach + 1).unflatten(2, self._depthwise.shape)
        mixed = ((columns * self._depthwise).sum(2) + block.dwconv.conv.bias).to(columns.dtype)
        update = block.pwconv2(block.act(block.pwconv1(block.norm(mixed))))
        return x._replace(values=x.values[:, self.reach :].addcmul(update, block.gamma), first=x.first + self.reach)


class _ResidualUnit:
    def __init__(self, unit: Any) -> None:
        self._dilated, self._pointwise = _Conv(unit.act1, unit.conv1.conv), _Conv(unit.act2, unit.conv2.conv)
        self.reach = self._dilated.reach

    def __call__(self, x: Signal) -> Signal:
        result = self._pointwise(self._dilated(x))
        result.values.add_(x.values[:, self.reach :])
        return result


class Vocoder:
    """A stream's audio ends `delay` samples before its last frame does, as it does in Transformers."""

    def __init__(self, code2wav: Any) -> None:
        first, *blocks, last_activation, last = code2wav.decoder
        layers: list[_Conv | _Upsample | _ConvNeXt | _ResidualUnit] = []
        for upsample, convnext in code2wav.upsample:
            layers += [_Upsample(None, upsample.conv), _ConvNeXt(convnext)]
        layers.append(_Conv(None, first.conv))
        for activation, upsample, *units in (block.block for block in blocks):
            layers += [_Upsample(activation, upsample.conv), *map(_ResidualUnit, units)]
        layers.append(_Conv(last_activation, last.conv))

        self._layers: list[Callable[[Signal], Signal]] = [*layers]
        self.samples_per_frame = math.prod(layer.stride for layer in layers if isinstance(layer, _Upsample))
        self.delay = reach = 0
        for layer in layers:
            if isinstance(layer, _Upsample):
                self.delay, reach = (self.delay + layer.taps - 1) * layer.stride, reach * layer.stride
            else:
                reach += layer.reach
        self.context = cdiv(reach + self.delay, self.samples_per_frame)

    def __call__(self, hidden: Tensor, start_frames: Tensor) -> Tensor:
        """Returns float32 [rows, frames * samples_per_frame], which begins `delay` samples before `start_frames`.

        hidden: BF16 [rows, context + frames, hidden_size]
        start_frames: int32 [rows], the position of the first frame after the context
        """
        signal = Signal(hidden, start_frames, 1, -self.context)
        for layer in self._layers:
            signal = layer(signal)
        samples = (hidden.shape[1] - self.context) * self.samples_per_frame
        return signal.values[:, -samples:, 0].float().clamp_(-1, 1)
