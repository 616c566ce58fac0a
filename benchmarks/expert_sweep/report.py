"""Records the expert sweep on stock and patched vLLM, and writes its table in docs/benchmarks.md from the record."""

import argparse
import csv
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.pages import markdown_table, with_blocks
from serving.catalog.pin import current_pin
from serving.engine.hardware import visible_devices
from serving.environments.builder import engine_python
from serving.messages.sweep import Side
from serving.patching.installation import find_installation
from serving.verify.sweep import Case, Status, SweepCell, missing_backends, run_sweep, table_rows, totals

RECORD = Path(__file__).with_name("record.csv")
PAGE = Path(__file__).parents[2] / "docs" / "benchmarks.md"
ENGINES = ("stock", "patched")
FIELDS = ("format", "backend", "gated", "router_weight", "width")


def record(stock: Path, patched: Path, target: Path) -> None:
    with ThreadPoolExecutor() as pool:
        sweeps = list(pool.map(run_sweep, (stock, patched)))
    torch = find_installation(patched, "torch")
    assert torch is not None
    host = f"{visible_devices(os.environ)[0].name}, vLLM {current_pin().vllm}, torch {torch.release}"
    write_record(target, host, *sweeps)


def write_record(target: Path, host: str, stock: list[SweepCell], patched: list[SweepCell]) -> None:
    with target.open("w", newline="") as file:
        file.write(f"# {host}\n")
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow([*FIELDS, *(f"{engine}{part}" for engine in ENGINES for part in ("", "_error"))])
        for pair in zip(stock, patched, strict=True):
            outcomes = [part for cell in pair for part in (cell.status, cell.error and f"{cell.error:.6f}")]
            writer.writerow([*(getattr(pair[0].case, field) for field in FIELDS), *outcomes])


def read_record() -> tuple[str, list[SweepCell], list[SweepCell]]:
    """Return the host, and the cells of stock and of patched vLLM."""
    host, *lines = RECORD.read_text().splitlines()
    stock, patched = ([_cell(row, engine) for row in csv.DictReader(lines)] for engine in ENGINES)
    return host.removeprefix("# "), stock, patched


def _cell(row: dict[str, str], engine: str) -> SweepCell:
    side: Side = "input" if row["router_weight"] == "input" else "output"
    case = Case(row["format"], row["backend"], row["gated"] == "True", side, int(row["width"]))
    error = row[f"{engine}_error"]
    return SweepCell(case, Status(row[engine]), float(error) if error else None)


def results() -> str:
    host, stock, patched = read_record()
    stock_by_case = {cell.case: cell for cell in stock}
    rows = []
    for key, cells in table_rows(patched).items():
        sides = [[cell for cell in cells if cell.case.router_weight == side] for side in ("output", "input")]
        rows.append([*key, *(_comparison([stock_by_case[cell.case] for cell in side], side) for side in sides)])
    missing = "; ".join(f"`{name}` ({', '.join(formats)})" for name, formats in missing_backends(patched).items())
    paragraphs = [
        f"Host: {host}. [The record](../benchmarks/expert_sweep/{RECORD.name}) has every case.\n",
        f"- Stock: {totals(stock)}.\n- Patchbay: {totals(patched)}.\n",
        markdown_table(("Format", "Backend", "Router weight on the output", "On the input (Llama 4)"), rows),
        f"Not run, for lack of the library or a Blackwell GPU: {missing}.\n",
    ]
    return "\n".join(paragraphs)


def _comparison(stock: list[SweepCell], patched: list[SweepCell]) -> str:
    before, after = _worst(stock), _worst(patched)
    return after if before == after else f"{before} → {after}"


def _worst(cells: list[SweepCell]) -> str:
    """Return the largest error of the cells that answered, and whether any crashed."""
    statuses = {cell.status for cell in cells}
    errors = [cell.error for cell in cells if cell.status in (Status.RIGHT, Status.WRONG)]
    marks = []
    if errors:
        error = "NaN" if None in errors else f"{max(error or 0 for error in errors):.3f}"
        marks.append(f"**{error}**" if Status.WRONG in statuses else error)
    if Status.CRASHED in statuses:
        marks.append("**crash**")
    return ", ".join(marks) or ("declined" if Status.DECLINED in statuses else "not run")


def page() -> str:
    return with_blocks(PAGE, {"make sweep-docs": results()})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("page", help="rewrite the page from the record")
    recording = commands.add_parser("record", help="run both sweeps on this host's GPU")
    for engine in ENGINES:
        recording.add_argument(f"--{engine}", type=Path, help=f"an interpreter with {engine} vLLM")
    recording.add_argument("--output", type=Path, default=RECORD)
    options = parser.parse_args()
    if options.command == "page":
        PAGE.write_text(page())
    else:
        record(options.stock or engine_python(stock=True), options.patched or engine_python(), options.output)


if __name__ == "__main__":
    main()
