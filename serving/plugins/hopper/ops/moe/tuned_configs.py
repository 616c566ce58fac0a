"""Tuned GEMM configs for large BF16 batches, by expert shape. `make tune-gpu` writes tuned_configs.json."""

import json
import math
from dataclasses import astuple, dataclass
from functools import cache
from pathlib import Path

from serving.plugins.hopper.ops.moe.tiling import GemmConfig, Tiling

TABLE = Path(__file__).with_suffix(".json")


@dataclass(frozen=True)
class TunedConfigs:
    """The configs of one expert shape, keyed by the mean tokens per expert at which each was fastest.

    `width` is the experts' intermediate size.
    """

    width: int
    hidden: int
    gated: bool
    by_tokens_per_expert: dict[float, GemmConfig]

    def nearest(self, tokens_per_expert: float) -> GemmConfig:
        key = min(self.by_tokens_per_expert, key=lambda tuned_at: _distance(tuned_at, tokens_per_expert))
        return self.by_tokens_per_expert[key]


def _distance(first: float, second: float) -> float:
    return abs(math.log(first / second))


@cache
def configs_for_shape(width: int, hidden: int, gated: bool) -> TunedConfigs:
    """Returns the configs of the nearest tuned shape."""
    # A gated layer's tiling may leave too little shared memory for a non-gated one.
    candidates = (tuned for tuned in read_table() if tuned.gated == gated)
    return min(candidates, key=lambda tuned: _distance(tuned.width, width) + _distance(tuned.hidden, hidden))


def read_table(path: Path = TABLE) -> list[TunedConfigs]:
    shapes: dict[tuple[int, int, bool], dict[float, GemmConfig]] = {}
    for row in json.loads(path.read_text()):
        configs = shapes.setdefault((row["width"], row["hidden"], row["gated"]), {})
        configs[row["tokens"]] = GemmConfig(Tiling(*row["up"]), Tiling(*row["down"]))
    return [TunedConfigs(*shape, configs) for shape, configs in shapes.items()]


def write_table(table: list[TunedConfigs], path: Path = TABLE) -> None:
    rows = [
        {"width": tuned.width, "hidden": tuned.hidden, "gated": tuned.gated, "tokens": tokens}
        | {"up": astuple(config.up)[:5], "down": astuple(config.down)[:5]}
        for tuned in table
        for tokens, config in tuned.by_tokens_per_expert.items()
    ]
    path.write_text("[\n" + ",\n".join(map(json.dumps, rows)) + "\n]\n")
