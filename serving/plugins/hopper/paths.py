"""Which kernels an expert layer takes at each batch size."""

from dataclasses import dataclass

from torch import Tensor

from serving.plugins.hopper import experts as tiled
from serving.plugins.hopper import few_tokens
from serving.plugins.hopper.experts import Experts
from serving.plugins.hopper.layout import TILE
from serving.plugins.hopper.runtime import load_variants
from serving.plugins.hopper.schedules import Ladder, Schedule, nearest_ladder
from serving.plugins.hopper.tiling import Tiling


def _alike(tiling: Tiling) -> Schedule:
    return Schedule(tiling, tiling)


# By the most tokens that an expert gets on average. Real routers are uneven, so each tile has room for far more.
BOUND_BY_MEMORY = {
    6: _alike(Tiling(16, 4, 1, 4, 1, both=True)),
    20: _alike(Tiling(32, 4, 1, 4, 1, both=True)),
    44: _alike(Tiling(64, 2, 2, 2, 1, both=True)),
}
# With fewer tokens for each expert, 8 bits would add noise and no speed.
FEWEST_FOR_FP8 = 96
IN_FP8 = _alike(Tiling(192, 3, 1, 2, 1, fp8=True))


@dataclass(frozen=True)
class Paths:
    """`fp8` lets large batches run on 8-bit tensor cores."""

    experts: Experts
    fp8: bool = False

    @property
    def _columns(self) -> tuple[int, int]:
        """The width and the hidden size."""
        return self.experts.down.weights.shape[2] * TILE, self.experts.up.weights.shape[2] * TILE

    @property
    def _ladder(self) -> Ladder:
        return nearest_ladder(*self._columns, self.experts.activation.gated)

    def schedule(self, tokens_per_expert: float) -> Schedule:
        if self.fp8 and tokens_per_expert >= FEWEST_FOR_FP8:
            return IN_FP8
        fitting = (schedule for most, schedule in BOUND_BY_MEMORY.items() if tokens_per_expert <= most)
        return next(fitting, None) or self._ladder.at(tokens_per_expert)

    def load(self, top_k: int) -> None:
        """Every kernel that `run` may launch."""
        few = [n for n in range(1, few_tokens.MOST_TOKENS + 1) if few_tokens.suits(n, top_k, self.experts.global_count)]
        schedules = [*BOUND_BY_MEMORY.values(), *self._ladder.rungs.values(), *[IN_FP8] * self.fp8]
        variants = tiled.variants(schedules, self.experts.activation)
        variants.update(variant for tokens in few for variant in few_tokens.variants(self.experts, tokens, top_k))
        load_variants(variants.union(map(tiled.quantizer, self._columns if self.fp8 else ())))

    def run(self, hidden: Tensor, ids: Tensor, router_weights: Tensor | None, output: Tensor) -> None:
        """As `run_experts`."""
        (tokens, top_k), count = ids.shape, self.experts.global_count
        if tokens and few_tokens.suits(tokens, top_k, count):
            few_tokens.run(self.experts, hidden, ids, router_weights, output)
        else:
            tiled.run_experts(self.experts, self.schedule(ids.numel() / count), hidden, ids, router_weights, output)
