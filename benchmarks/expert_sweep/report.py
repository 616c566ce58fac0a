"""Records the expert sweep on stock and patched vLLM, and writes the table of docs/expert-sweep.md from the record."""

import argparse
import csv
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.pages import with_block
from serving.catalog.pin import current_pin
from serving.engine.hardware import visible_devices
from serving.environments.builder import engine_python
from serving.messages.sweep import Side
from serving.patching.installation import find_installation
from serving.verify.sweep import Case, Status, SweepCell, missing_backends, run_sweep, table_rows, totals

RECORD = Path(__file__).with_name("record.csv")
PAGE = Path(__file__).parents[2] / "docs" / "expert-sweep.md"
ENGINES = ("stock", "patched")
FIELDS = ("format", "backend", "gated", "router_weight", "width")
MARKS = {Status.DECLINED: "declined", Status.CRASHED: "**crash**", Status.NOT_RUN: "not run"}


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
    """The host, and the cells of stock and of patched vLLM."""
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
    before = {cell.case: cell for cell in stock}
    rows = table_rows(patched)
    columns = [cell.case for cell in next(iter(rows.values()))]
    titles = [f"{'gated' if c.gated else 'non-gated'} {c.width}, {c.router_weight}" for c in columns]
    table = [["Format", "Backend", *titles], ["---"] * (2 + len(titles))]
    table += [[*key, *(_entry(before[cell.case], cell) for cell in row)] for key, row in rows.items()]
    lacking = "; ".join(f"`{name}` ({', '.join(formats)})" for name, formats in missing_backends(patched).items())
    paragraphs = [
        f"Host: {host}.",
        f"- Stock: {totals(stock)}.\n- Patchbay: {totals(patched)}.",
        "\n".join(f"| {' | '.join(row)} |" for row in table),
        f"Not run, for lack of the library or of a Blackwell GPU: {lacking}.",
    ]
    return "\n\n".join(paragraphs) + "\n"


def _entry(stock: SweepCell, patched: SweepCell) -> str:
    before, after = _mark(stock), _mark(patched)
    return after if before == after else f"{before} → {after}"


def _mark(cell: SweepCell) -> str:
    error = "NaN" if cell.error is None else f"{cell.error:.3f}"
    return MARKS.get(cell.status) or (f"**{error}**" if cell.status == Status.WRONG else error)


def page() -> str:
    return with_block(PAGE, "make sweep-docs", results())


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
