"""The tilings of large BF16 batches, by shape. `make tune-gpu` writes the table, schedules.json."""

import json
import math
from dataclasses import astuple, dataclass
from functools import cache
from pathlib import Path

from serving.plugins.hopper.tiling import Tiling

TABLE = Path(__file__).with_name("schedules.json")


@dataclass(frozen=True)
class Schedule:
    """Both tilings take the same number of tokens."""

    up: Tiling
    down: Tiling


@dataclass(frozen=True)
class Ladder:
    """The schedules of one expert shape, each by the mean number of tokens for an expert at which it is best."""

    width: int
    hidden: int
    gated: bool
    rungs: dict[float, Schedule]

    def at(self, tokens_per_expert: float) -> Schedule:
        return self.rungs[min(self.rungs, key=lambda rung: _distance(rung, tokens_per_expert))]


def _distance(first: float, second: float) -> float:
    return abs(math.log(first / second))


@cache
def nearest_ladder(width: int, hidden: int, gated: bool) -> Ladder:
    # A gated layer's tiling may leave too little shared memory for a non-gated one.
    alike = (ladder for ladder in read_table() if ladder.gated == gated)
    return min(alike, key=lambda ladder: _distance(ladder.width, width) + _distance(ladder.hidden, hidden))


def read_table(path: Path = TABLE) -> list[Ladder]:
    shapes: dict[tuple[int, int, bool], dict[float, Schedule]] = {}
    for row in json.loads(path.read_text()):
        rungs = shapes.setdefault((row["width"], row["hidden"], row["gated"]), {})
        rungs[row["tokens"]] = Schedule(Tiling(*row["up"]), Tiling(*row["down"]))
    return [Ladder(*shape, rungs) for shape, rungs in shapes.items()]


def write_table(ladders: list[Ladder], path: Path = TABLE) -> None:
    rows = [
        {"width": ladder.width, "hidden": ladder.hidden, "gated": ladder.gated, "tokens": tokens}
        | {"up": astuple(schedule.up)[:5], "down": astuple(schedule.down)[:5]}
        for ladder in ladders
        for tokens, schedule in ladder.rungs.items()
    ]
    path.write_text("[\n" + ",\n".join(map(json.dumps, rows)) + "\n]\n")
