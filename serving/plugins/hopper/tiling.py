"""The shapes in which the expert kernels can be compiled, and the layout of their shared memory."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum

_SHARED_BYTES_PER_SM = 228 * 1024
_RESERVED_PER_BLOCK = 1024
_ALIGNMENT = 1024
_BARRIER_BYTES = 512
_MOST_STAGES = 16
_CHUNK_BYTES = 2304


class Activation(Enum):
    """Named as in operands.cuh. NONE is the down projection."""

    NONE = "none"
    SILU = "silu"
    GELU_TANH = "gelu_tanh"
    RELU2 = "relu2_no_mul"

    @property
    def gated(self) -> bool:
        return self in (Activation.SILU, Activation.GELU_TANH)


@dataclass(frozen=True)
class Tiling:
    """A block multiplies up to `tokens` tokens by `groups` x `group_slabs` slabs, `chunks` chunks at a time.

    With `fp8` both operands are E4M3. With `both`, one launch computes both projections.
    """

    tokens: int
    groups: int
    group_slabs: int
    chunks: int
    blocks_per_sm: int
    fp8: bool = False
    both: bool = False

    @property
    def threads(self) -> int:
        return 128 * (self.groups + 1)

    @property
    def slabs(self) -> int:
        return self.groups * self.group_slabs

    @property
    def width_step(self) -> int:
        """The kernel has a loop for each multiple of this many tokens."""
        return next((step for step in (8, 16) if self.tokens <= 5 * step), 32)

    @property
    def _stage_bytes(self) -> tuple[int, int]:
        """For the tokens and for the weights."""
        return self.chunks * self.tokens * (64 if self.fp8 else 128), self.chunks * self.slabs * _CHUNK_BYTES

    def _staging_pitch(self, activation: Activation) -> int:
        # The 16 spreads rows over the banks.
        return self.group_slabs * (64 if activation.gated and not self.both else 128) + 16

    def _staging_bytes(self, activation: Activation) -> int:
        return self.groups * self.tokens * self._staging_pitch(activation)

    def _fixed_bytes(self, activation: Activation) -> int:
        return _ALIGNMENT + self._staging_bytes(activation) + _BARRIER_BYTES

    def stages(self, activation: Activation) -> int:
        room = shared_bytes_for(self.blocks_per_sm) - self._fixed_bytes(activation)
        return min(_MOST_STAGES, room // sum(self._stage_bytes))

    def shared_bytes(self, activation: Activation) -> int:
        return self._fixed_bytes(activation) + self.stages(activation) * sum(self._stage_bytes)

    def preamble(self, activation: Activation) -> str:
        """What tiles.cuh expects to be defined."""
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
        return settings + mma_functions(range(step, self.tokens + 1, step), fp8=self.fp8)


def shared_bytes_for(blocks_per_sm: int) -> int:
    return _SHARED_BYTES_PER_SM // blocks_per_sm - _RESERVED_PER_BLOCK


def defines(**settings: int | str) -> str:
    return "".join(f"#define {name} {value}\n" for name, value in settings.items())


def mma_functions(widths: Iterable[int], *, fp8: bool = False) -> str:
    """wgmma names each of its accumulators, so every width needs a function of its own."""
    types, options = ("k32.f32.e4m3.e4m3", "1, 1, 1") if fp8 else ("k16.f32.bf16.bf16", "1, 1, 1, 0")
    functions = ["template <int> DEVICE void mma(float (&)[TOKENS / 2], const u32 (&)[4], u64);"]
    for width in widths:
        count = width // 2
        sums = ", ".join(f"%{n}" for n in range(count))
        weights = ", ".join(f"%{count + n}" for n in range(4))
        outputs = ", ".join(f'"+f"(sums[{n}])' for n in range(count))
        functions.append(
            f"template <> DEVICE void mma<{width}>(float (&sums)[TOKENS / 2], const u32 (&w)[4], u64 tokens) {{\n"
            f'  asm volatile("wgmma.mma_async.sync.aligned.m64n{width}{types} '
            f'{{{sums}}}, {{{weights}}}, %{count + 4}, {options};"\n'
            f'    : {outputs} : "r"(w[0]), "r"(w[1]), "r"(w[2]), "r"(w[3]), "l"(tokens));\n}}'
        )
    return "\n".join(functions)
