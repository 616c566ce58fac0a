"""Prints rows as a table or as CSV. Cells may hold untrusted text, so they are escaped."""

import csv
import re
import sys
from collections.abc import Iterable, Sequence

import typer
from rich.cells import cell_len

Cell = str | int


def _printable(cell: Cell) -> str:
    if isinstance(cell, int):
        return f"{cell:,}"
    return cell if cell.isprintable() else repr(cell)[1:-1]


def print_table(headings: Sequence[str], rows: Sequence[Sequence[Cell]]) -> None:
    """Print aligned columns without wrapping or truncation. Numbers are right-aligned."""
    lines = [[_printable(cell) for cell in row] for row in (headings, *rows)]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    pads = [str.rjust if isinstance(cell, int) else str.ljust for cell in (rows[0] if rows else headings)]
    padded = (
        "  ".join(
            pad(text, width + len(text) - cell_len(text)) for text, width, pad in zip(line, widths, pads, strict=True)
        )
        for line in lines
    )
    typer.echo("\n".join(line.rstrip() for line in padded))


def _escape_formulas(cell: Cell) -> Cell:
    if isinstance(cell, int):
        return cell
    # A spreadsheet runs a cell that starts with one of these as a formula, and some start a cell at each semicolon.
    return re.sub(r"""(^|;)(?=[\s"]*[-=+@])""", r"\1'", _printable(cell))


def print_csv(headings: Sequence[str], rows: Iterable[Sequence[Cell]]) -> None:
    csv.writer(sys.stdout).writerows([headings, *([_escape_formulas(cell) for cell in row] for row in rows)])
