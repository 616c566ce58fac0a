"""A BF16 linear layer with a matrix for each batch entry: one GEMV launch for a few tokens, and cuBLAS for more."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from serving.plugins.hopper.jit.codegen import defines
from serving.plugins.hopper.jit.launch import Kernel
from serving.plugins.hopper.ops.sizes import cdiv

# Each eight tokens read the weights again.
MAX_GEMV_TOKENS = 32
MAX_COLUMNS = 512
_THREADS = 128


@dataclass(frozen=True)
class BatchedLinear:
    """With `column_major`, the rows of a weight are adjacent in memory, and otherwise its columns."""

    rows: int
    columns: int
    column_major: bool = False
    output_dtype: torch.dtype = torch.bfloat16

    @classmethod
    def for_weights(cls, weights: Tensor) -> "BatchedLinear":
        return cls(weights.shape[1], weights.shape[2], weights.stride(1) == 1)

    @property
    def is_supported(self) -> bool:
        return self.rows % 16 == 0 and self.columns % 64 == 0 and self.columns <= MAX_COLUMNS

    @cached_property
    def kernel(self) -> Kernel:
        float_output = int(self.output_dtype == torch.float32)
        settings = defines(COLUMNS=self.columns, COLUMN_MAJOR=int(self.column_major), FLOAT_OUTPUT=float_output)
        return Kernel("batched_gemv", _THREADS, settings)

    def run(self, x: Tensor, weights: Tensor) -> Tensor:
        """Returns [tokens, batch, rows]. Only BF16 output may have more than MAX_GEMV_TOKENS.

        x: BF16 [tokens, batch, columns]
        weights: BF16 [batch, rows, columns]
        """
        tokens, batch, _ = x.shape
        output = x.new_empty(tokens, batch, self.rows, dtype=self.output_dtype)
        if tokens > MAX_GEMV_TOKENS:
            torch.bmm(x.transpose(0, 1), weights.mT, out=output.transpose(0, 1))
            return output
        token_stride, input_batch_stride = _strides_in_fours(x)
        weight_batch_stride, weight_stride = _strides_in_fours(weights.mT if self.column_major else weights)
        self.kernel.launch(
            (self.rows // 16, batch, cdiv(tokens, 8)),
            input=x,
            token_stride=token_stride,
            input_batch_stride=input_batch_stride,
            weights=weights,
            weight_stride=weight_stride,
            weight_batch_stride=weight_batch_stride,
            output=output,
            tokens=tokens,
        )
        return output


def _strides_in_fours(tensor: Tensor) -> tuple[int, int]:
    first, second, last = tensor.stride()
    if last != 1 or first % 4 or second % 4 or tensor.storage_offset() % 4:
        raise ValueError(f"The batched GEMV reads four adjacent values, which strides {tensor.stride()} do not allow.")
    return first // 4, second // 4
