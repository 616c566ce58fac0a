"""The recorded figures as Markdown. Run as a program, it brings docs/performance.md and its plot up to date."""

import json
import statistics
from pathlib import Path

from benchmarks.hopper.plot import plot
from benchmarks.pages import with_block

RECORDS = Path(__file__).parent
PAGE = RECORDS.parents[1] / "docs" / "performance.md"


def _table(header, rows):
    return "".join(f"| {' | '.join(row)} |\n" for row in (header, ["---"] * len(header), *rows))


def _by_tokens(cells, describe):
    models = list(dict.fromkeys(cell["model"] for cell in cells))
    rows = {}
    for cell in cells:
        rows.setdefault(cell["tokens"], []).append(describe(cell))
    return _table(["Tokens", *models], ([f"{tokens:,}", *row] for tokens, row in rows.items()))


def _times(cell, *stock):
    return " / ".join([*(f"{cell[name]['us']:.0f}" for name in stock), f"**{cell['patchbay']['us']:.0f}**"])


def speedup(cell, *stock):
    return min(cell[name]["us"] for name in stock) / cell["patchbay"]["us"]


def mean_speedup(cells):
    return statistics.geometric_mean(speedup(cell, "marlin", "humming") for cell in cells)


def _host(part):
    return (
        f"{part['gpu']}, vLLM {part['vllm']}, torch {part['torch']}; "
        f"{part['bytes_per_us'] / 1e6:.2f} TB/s and {part['flop_per_us'] / 1e6:.0f} TFLOP/s"
    )


def layer_tables(record):
    cells, dense = record["experts"]["cells"], record["dense"]["cells"]
    least = min(cells, key=lambda cell: speedup(cell, "marlin"))
    memory = max(cell["patchbay"]["bytes"] / cell["marlin"]["bytes"] for cell in cells)
    return (
        f"Microseconds for an expert layer: floor / Marlin / Humming / **Patchbay**. {_host(record['experts'])}.\n\n"
        + _by_tokens(cells, lambda cell: f"{cell['floor']:.0f} / {_times(cell, 'marlin', 'humming')}")
        + f"\nThe geometric mean is {mean_speedup(cells):.2f} times the speed of the faster stock backend. "
        f"The least gain over Marlin is {speedup(least, 'marlin'):.2f}, for {least['model']} at {least['tokens']:,}. "
        f"The weights take at most {memory:.1%} of Marlin's memory, and the worst token's relative error is "
        f"{max(cell['patchbay']['error'] for cell in cells)}.\n\n"
        f"Microseconds for a dense layer: Marlin / Humming / **Patchbay**. {_host(record['dense'])}.\n\n"
        + _by_tokens(dense, lambda cell: _times(cell, "marlin", "humming"))
    )


def ratios(rows, model):
    return [row["patchbay"] / row["stock"] for row in rows if row["model"] == model]


def engine_table(rows):
    models = list(dict.fromkeys(row["model"] for row in rows))
    cells = {}
    for row in rows:
        rates = [f"{row['stock']:,.0f}", f"{row['patchbay']:,.0f}", f"**{row['patchbay'] / row['stock']:.2f}**"]
        cells.setdefault(row["workload"], []).extend(rates)
    means = (statistics.geometric_mean(ratios(rows, model)) for model in models)
    cells["Geometric mean"] = [cell for mean in means for cell in ("", "", f"**{mean:.2f}**")]
    header = [title for model in models for title in (f"{model}: stock", "Patchbay", "Ratio")]
    return _table(["Tokens a second", *header], ([workload, *row] for workload, row in cells.items()))


def records():
    return [json.loads((RECORDS / name).read_text()) for name in ("layers.json", "engines.json")]


def documents():
    """What the records make of the page and its plot, by path."""
    layers, engines = records()
    picture = PAGE.with_suffix(".svg")
    results = f"{engine_table(engines)}\n![Expert layers against the floor]({picture.name})\n\n{layer_tables(layers)}"
    return {PAGE: with_block(PAGE, "make bench-gpu", results), picture: plot(layers["experts"]["cells"])}


if __name__ == "__main__":
    for path, text in documents().items():
        path.write_text(text)
