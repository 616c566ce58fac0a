"""The numeric sweep of expert layers, run on an engine's GPU."""

import dataclasses
import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from serving.engine.run_in_engine import run_in_engine
from serving.errors import EngineError
from serving.messages.sweep import Case, Status, SweepAnswer, SweepCell, SweepRequest, all_cases

__all__ = ["Case", "Status", "SweepCell", "missing_backends", "render_cells", "run_sweep", "table_rows", "totals"]

_MAX_WORKERS = 8  # each holds a copy of vLLM and a CUDA context
_CASE_TIMEOUT_SECONDS = 900  # FlashInfer can take minutes to compile a kernel
_STATUS_LABELS = {Status.DECLINED: "declined", Status.CRASHED: "CRASHED", Status.NOT_RUN: "not run"}


def run_sweep(python: Path, cases: Sequence[Case] | None = None) -> list[SweepCell]:
    """Return a cell for each case (default: all), in order. Raises EngineError if the engine cannot use a GPU."""
    request: SweepRequest = {
        "cases": [dataclasses.asdict(case) for case in (all_cases() if cases is None else cases)],
        "workers": min(_MAX_WORKERS, len(os.sched_getaffinity(0))),
        "seconds": _CASE_TIMEOUT_SECONDS,
    }
    answer: SweepAnswer = run_in_engine(python, "sweep.runner", request)
    if "failure" in answer:
        raise EngineError(f"{python} cannot run expert layers on a GPU: {answer['failure']}")
    return [SweepCell.from_json(fields) for fields in answer["cells"]]


def table_rows(cells: Sequence[SweepCell]) -> dict[tuple[str, str], list[SweepCell]]:
    """Group the cells by format and backend, without the rows in which nothing ran."""
    rows: dict[tuple[str, str], list[SweepCell]] = {}
    for cell in cells:
        rows.setdefault((cell.case.format, cell.case.backend), []).append(cell)
    return {key: row for key, row in rows.items() if any(cell.status != Status.NOT_RUN for cell in row)}


def missing_backends(cells: Sequence[SweepCell]) -> dict[str, list[str]]:
    """Return each backend that the host lacks, with the formats that were skipped for it."""
    missing: dict[str, list[str]] = {}
    for backend, format in dict.fromkeys((c.case.backend, c.case.format) for c in cells if c.status == Status.NOT_RUN):
        missing.setdefault(backend, []).append(format)
    return missing


def totals(cells: Sequence[SweepCell]) -> str:
    counts = Counter(cell.status for cell in cells)
    return ", ".join(f"{counts[status]} {status.replace('-', ' ')}" for status in Status)


def render_cells(cells: Sequence[SweepCell]) -> str:
    """Render the errors of each backend that ran, the cause of each crash, and the totals, as plain text."""
    columns = list(dict.fromkeys(_column(cell.case) for cell in cells))
    lines = [_line("", "", [column[level] for column in columns]) for level in range(3)]
    for (format, backend), row in table_rows(cells).items():
        texts = {_column(cell.case): _cell_text(cell) for cell in row}
        lines.append(_line(format, backend, [texts.get(column, "") for column in columns]))
    lines.append("")
    lines += [f"{cell.case}: {cell.detail}" for cell in cells if cell.status == Status.CRASHED]
    lines += [f"This host lacks {name} for {', '.join(formats)}." for name, formats in missing_backends(cells).items()]
    return "\n".join([*lines, f"Expert layers against float32: {totals(cells)}."])


def _column(case: Case) -> tuple[str, str, str]:
    return "gated" if case.gated else "non-gated", f"width {case.width}", f"on {case.router_weight}"


def _cell_text(cell: SweepCell) -> str:
    error = "NaN" if cell.error is None else f"{cell.error:.3f}"
    return _STATUS_LABELS.get(cell.status) or (f"WRONG {error}" if cell.status == Status.WRONG else error)


def _line(format: str, backend: str, entries: Sequence[str]) -> str:
    return f"{format:<12}{backend:<19}" + " ".join(f"{entry:>11}" for entry in entries)
