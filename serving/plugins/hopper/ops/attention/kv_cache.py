"""One layer's paged KV cache, as the kernels address it."""

from typing import NamedTuple

from torch import Tensor

KV_TILE = 16
_STRIDE_UNIT_BYTES = 16


def require_dense_rows(*indices: Tensor) -> None:
    """The kernels would silently misread a tensor whose last dimension is strided."""
    for tensor in indices:
        if tensor.stride(-1) != 1 and tensor.shape[-1] != 1:
            raise ValueError(f"Expected indices with a last stride of 1, not strides {tensor.stride()}.")


class KvCache(NamedTuple):
    """pages: BF16, or E4M3 (also as uint8) [pages, kv_heads, page_tokens, 2 * head_size], each key before its value.
        The first three dimensions may have any order in memory.
    key_scale, value_scale: float32 scalars, read only for E4M3
    """

    pages: Tensor
    key_scale: Tensor
    value_scale: Tensor

    def supports(self, num_kv_heads: int, head_size: int, fp8: bool) -> bool:
        """Whether the cache has this shape, and a layout that the kernels can address."""
        pages, expected = self.pages, (num_kv_heads, 2 * head_size, 2 - fp8)
        if pages.ndim != 4 or (pages.shape[1], pages.shape[3], pages.itemsize) != expected:
            return False
        offsets = (pages.data_ptr(), *(stride * pages.itemsize for stride in pages.stride()[:3]))
        aligned = all(offset % _STRIDE_UNIT_BYTES == 0 for offset in offsets)
        fits_int32 = max(offsets[1:]) < 2**31 * _STRIDE_UNIT_BYTES
        return aligned and fits_int32 and pages.shape[2] % KV_TILE == 0 and pages.stride(3) == 1

    def arguments(self) -> dict[str, Tensor | int]:
        """The launch arguments that describe the cache."""
        unit, (page, head, token, _) = _STRIDE_UNIT_BYTES // self.pages.itemsize, self.pages.stride()
        return {
            "cache": self.pages,
            "page_stride": page // unit,
            "head_stride": head // unit,
            "token_stride": token // unit,
            "page_tokens": self.pages.shape[2],
            "key_scale": self.key_scale,
            "value_scale": self.value_scale,
        }
