"""A layer's paged cache, as the kernels address it."""

from typing import NamedTuple

import torch
from torch import Tensor

TILE = 16
_CHUNK_BYTES = 16


def require_indices(dtype: torch.dtype, *tensors: Tensor) -> None:
    """Any other would be misread without a sign."""
    for tensor in tensors:
        if tensor.dtype != dtype or (tensor.stride(-1) != 1 and tensor.shape[-1] != 1):
            raise ValueError(f"Expected neighbouring indices in {dtype}, not {tensor.dtype} {tensor.stride()}.")


class Cache(NamedTuple):
    """`pages` is [page, head, token, a key and then its value], in BF16 or E4M3. Only E4M3 has scales."""

    pages: Tensor
    key_scale: Tensor
    value_scale: Tensor

    def is_covered(self, heads: int, head: int, fp8: bool) -> bool:
        pages = self.pages
        if pages.ndim != 4 or (pages.shape[1], pages.shape[3], pages.itemsize) != (heads, 2 * head, 2 - fp8):
            return False
        offsets = (pages.data_ptr(), *(stride * pages.itemsize for stride in pages.stride()[:3]))
        aligned = all(offset % _CHUNK_BYTES == 0 for offset in offsets) and max(offsets[1:]) < 2**31 * _CHUNK_BYTES
        return aligned and pages.shape[2] % TILE == 0 and pages.stride(3) == 1

    def operands(self) -> tuple[Tensor | int, ...]:
        per_chunk, (page, head, token, _) = _CHUNK_BYTES // self.pages.itemsize, self.pages.stride()
        strides = (page // per_chunk, head // per_chunk, token // per_chunk)
        return self.pages, *strides, self.pages.shape[2], self.key_scale, self.value_scale
