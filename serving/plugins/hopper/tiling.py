"""The shapes in which the matmul kernel can be compiled."""

from dataclasses import dataclass
from enum import Enum

_SHARED_BYTES_PER_SM = 228 * 1024
_RESERVED_PER_BLOCK = 1024
_ALIGNMENT = 1024
_BARRIER_BYTES = 256
_MOST_STAGES = 16
_CHUNK_BYTES = 2304


class Activation(Enum):
    """Named as in matmul.cu. NONE is the down projection."""

    NONE = "none"
    SILU = "silu"
    GELU_TANH = "gelu_tanh"
    RELU2 = "relu2_no_mul"

    @property
    def gated(self) -> bool:
        return self in (Activation.SILU, Activation.GELU_TANH)


@dataclass(frozen=True)
class Tiling:
    """A block multiplies up to `tokens` tokens by `groups` x `group_slabs` slabs, `chunks` chunks at a time."""

    tokens: int
    groups: int
    group_slabs: int
    chunks: int
    blocks_per_sm: int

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
    def _stage_bytes(self) -> int:
        return self.chunks * (self.tokens * 128 + self.slabs * _CHUNK_BYTES)

    def _fixed_bytes(self, activation: Activation) -> int:
        staging = self.groups * self.tokens * (self.group_slabs * (64 if activation.gated else 128) + 16)
        return _ALIGNMENT + staging + _BARRIER_BYTES

    def stages(self, activation: Activation) -> int:
        room = _SHARED_BYTES_PER_SM // self.blocks_per_sm - _RESERVED_PER_BLOCK - self._fixed_bytes(activation)
        return min(_MOST_STAGES, room // self._stage_bytes)

    def shared_bytes(self, activation: Activation) -> int:
        return self._fixed_bytes(activation) + self.stages(activation) * self._stage_bytes

    def preamble(self, activation: Activation) -> str:
        """What matmul.cu expects to be defined."""
        if self.stages(activation) < 2:
            raise ValueError(f"{self} leaves no shared memory for a pipeline.")
        step = self.width_step
        settings = {
            "TOKENS": self.tokens,
            "WIDTH_STEP": step,
            "GROUPS": self.groups,
            "GROUP_SLABS": self.group_slabs,
            "CHUNKS": self.chunks,
            "STAGES": self.stages(activation),
            "BLOCKS_PER_SM": self.blocks_per_sm,
            "ACTIVATION": activation.name,
        }
        defines = [f"#define {name} {value}" for name, value in settings.items()]
        generic = "template <int> DEVICE void mma(float (&)[TOKENS / 2], const u32 (&)[4], u64);"
        return "\n".join([*defines, generic, *map(_mma_function, range(step, self.tokens + 1, step))])


def _mma_function(width: int) -> str:
    """wgmma names each of its accumulators, so every width needs a function of its own."""
    count = width // 2
    sums = ", ".join(f"%{n}" for n in range(count))
    weights = ", ".join(f"%{count + n}" for n in range(4))
    outputs = ", ".join(f'"+f"(sums[{n}])' for n in range(count))
    return (
        f"template <> DEVICE void mma<{width}>(float (&sums)[TOKENS / 2], const u32 (&w)[4], u64 tokens) {{\n"
        f'  asm volatile("wgmma.mma_async.sync.aligned.m64n{width}k16.f32.bf16.bf16 '
        f'{{{sums}}}, {{{weights}}}, %{count + 4}, 1, 1, 1, 0;"\n'
        f'    : {outputs} : "r"(w[0]), "r"(w[1]), "r"(w[2]), "r"(w[3]), "l"(tokens));\n}}'
    )
