"""The code predictor's attention, whose sequence is the codes of one frame."""

from dataclasses import dataclass
from functools import cached_property

from torch import Tensor

from serving.plugins.hopper.jit.codegen import defines
from serving.plugins.hopper.jit.launch import Kernel

HEAD_SIZE = 128
# A warp holds every key and value in registers.
_MAX_POSITIONS, _MAX_GROUP = 32, 8


@dataclass(frozen=True)
class PredictorAttention:
    """GQA with QK-norm and RoPE, for one position at a time."""

    num_heads: int
    num_kv_heads: int
    positions: int
    epsilon: float

    @property
    def is_supported(self) -> bool:
        return self.positions <= _MAX_POSITIONS and self.num_heads <= _MAX_GROUP * self.num_kv_heads

    @cached_property
    def kernel(self) -> Kernel:
        group = self.num_heads // self.num_kv_heads
        settings = defines(GROUP=group, POSITIONS=self.positions, EPSILON=repr(self.epsilon))
        return Kernel("predictor_attention", 32 * group, settings)

    def cache_shape(self, tokens: int) -> tuple[int, ...]:
        return tokens, self.num_kv_heads, self.positions, 2, HEAD_SIZE

    def run(self, qkv: Tensor, weights: tuple[Tensor, Tensor], cos_sin: Tensor, cache: Tensor, position: int) -> Tensor:
        """Writes the key and the value at `position`, and returns BF16 [tokens, num_heads * 128].

        qkv: BF16 [tokens, (num_heads + 2 * num_kv_heads) * 128]
        weights: the norms of the query and the key, each BF16 [128]
        cos_sin: float32 [positions, 128], the cosines and then the sines
        cache: BF16 of `cache_shape`, written at all earlier positions
        """
        output = qkv.new_empty(qkv.shape[0], self.num_heads * HEAD_SIZE)
        self.kernel.launch(
            (self.num_kv_heads, qkv.shape[0]),
            qkv=qkv,
            query_weight=weights[0],
            key_weight=weights[1],
            cos_sin=cos_sin,
            cache=cache,
            output=output,
            position=position,
        )
        return output
