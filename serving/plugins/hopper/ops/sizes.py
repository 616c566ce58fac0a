"""Arithmetic for grids and shared memory."""

_SHARED_BYTES_PER_SM = 228 * 1024
_RESERVED_BYTES_PER_BLOCK = 1024


def cdiv(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def max_shared_bytes(blocks_per_sm: int) -> int:
    """The shared memory that a block may use if this many blocks are to fit on one SM."""
    return _SHARED_BYTES_PER_SM // blocks_per_sm - _RESERVED_BYTES_PER_BLOCK
