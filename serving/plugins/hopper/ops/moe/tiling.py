"""Tile sizes of the grouped GEMMs, and the layout of their shared memory."""

from dataclasses import dataclass

from serving.plugins.hopper.jit.codegen import defines, wgmma_functions
from serving.plugins.hopper.ops.activation import Activation
from serving.plugins.hopper.ops.sizes import max_shared_bytes

_ALIGNMENT = 1024
_BARRIER_BYTES = 512
_MAX_STAGES = 16
_CHUNK_BYTES = 2304


@dataclass(frozen=True)
class Tiling:
    """A block multiplies up to `tokens` tokens by `groups` x `group_slabs` slabs, `chunks` chunks at a time.

    `groups` counts the MMA warpgroups, and weights.py defines slabs and chunks. With `fp8` both operands are E4M3.
    With `fuse_up_down`, one launch computes both projections.
    """

    tokens: int
    groups: int
    group_slabs: int
    chunks: int
    blocks_per_sm: int
    fp8: bool = False
    fuse_up_down: bool = False

    @property
    def threads(self) -> int:
        return 128 * (self.groups + 1)

    @property
    def slabs(self) -> int:
        return self.groups * self.group_slabs

    @property
    def width_step(self) -> int:
        """The kernel has a main loop for each multiple of this many tokens."""
        return next((step for step in (8, 16) if self.tokens <= 5 * step), 32)

    @property
    def _stage_bytes(self) -> tuple[int, int]:
        """One pipeline stage's bytes of tokens and of weights."""
        return self.chunks * self.tokens * (64 if self.fp8 else 128), self.chunks * self.slabs * _CHUNK_BYTES

    def _staging_pitch(self, activation: Activation) -> int:
        # The 16 bytes of padding avoid bank conflicts.
        return self.group_slabs * (64 if activation.gated and not self.fuse_up_down else 128) + 16

    def _staging_bytes(self, activation: Activation) -> int:
        return self.groups * self.tokens * self._staging_pitch(activation)

    def _fixed_bytes(self, activation: Activation) -> int:
        return _ALIGNMENT + self._staging_bytes(activation) + _BARRIER_BYTES

    def stages(self, activation: Activation) -> int:
        room = max_shared_bytes(self.blocks_per_sm) - self._fixed_bytes(activation)
        return min(_MAX_STAGES, room // sum(self._stage_bytes))

    def shared_bytes(self, activation: Activation) -> int:
        return self._fixed_bytes(activation) + self.stages(activation) * sum(self._stage_bytes)

    def preamble(self, activation: Activation) -> str:
        """The compile-time parameters of cuda/moe/gemm_mainloop.cuh."""
        if (stages := self.stages(activation)) < 2:
            raise ValueError(f"{self} leaves no shared memory for a pipeline.")
        step, ring_bytes = self.width_step, stages * sum(self._stage_bytes)
        settings = defines(
            TOKENS=self.tokens,
            WIDTH_STEP=step,
            GROUPS=self.groups,
            GROUP_SLABS=self.group_slabs,
            CHUNKS=self.chunks,
            STAGES=stages,
            BLOCKS_PER_SM=self.blocks_per_sm,
            FP8=int(self.fp8),
            ACTIVATION=activation.name,
            TOKEN_STAGE_BYTES=self._stage_bytes[0],
            WEIGHT_STAGE_BYTES=self._stage_bytes[1],
            STAGING_PITCH=self._staging_pitch(activation),
            STAGING_AT=ring_bytes,
            BARRIERS_AT=ring_bytes + self._staging_bytes(activation),
            SHARED_BYTES=self.shared_bytes(activation),
        )
        return settings + wgmma_functions(range(step, self.tokens + 1, step), fp8=self.fp8)


@dataclass(frozen=True)
class GemmConfig:
    """The tilings of the up and the down projection. Both have the same `tokens`."""

    up: Tiling
    down: Tiling
