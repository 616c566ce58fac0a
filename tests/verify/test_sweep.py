import dataclasses
import json
import sys
from pathlib import Path

import pytest

from serving.errors import EngineError
from serving.verify.sweep import Case, Status, SweepCell, render_cells, run_sweep


def test_an_interpreter_without_the_engine_gives_an_error_and_no_cells():
    with pytest.raises(EngineError, match=r"cannot run expert layers on a GPU: .*No module named 'torch'"):
        run_sweep(Path(sys.executable))


def test_a_cell_round_trips_through_json():
    cell = SweepCell(Case("nvfp4", "marlin", False, "input", 352), Status.WRONG, 0.8, 0.02, "MarlinExperts")
    assert SweepCell.from_json(json.loads(json.dumps(dataclasses.asdict(cell)))) == cell


def test_the_table_shows_each_status():
    on_input = {"router_weight": "input"}
    lines = render_cells(
        [
            SweepCell(Case("nvfp4", "marlin"), Status.RIGHT, 0.0051),
            SweepCell(Case("nvfp4", "marlin", **on_input), Status.WRONG, 0.79),
            SweepCell(Case("nvfp4", "humming"), Status.DECLINED),
            SweepCell(Case("nvfp4", "humming", **on_input), Status.CRASHED, detail="AssertionError"),
            SweepCell(Case("int4", "triton"), Status.WRONG),
            SweepCell(Case("nvfp4", "cutlass"), Status.NOT_RUN),
        ]
    ).splitlines()
    assert [" ".join(line.split()) for line in lines[2:]] == [
        "on output on input",
        "nvfp4 marlin 0.005 WRONG 0.790",
        "nvfp4 humming declined CRASHED",
        "int4 triton WRONG NaN",
        "",
        "nvfp4 on humming, gated, width 512, router weight on input: AssertionError",
        "This host lacks cutlass for nvfp4.",
        "Expert layers against float32: 1 right, 2 wrong, 1 declined, 1 crashed, 1 not run.",
    ]
