"""Formats the recorded figures as Markdown. Run as a program, it updates docs/benchmarks.md and its plot."""

import json
import statistics
from pathlib import Path

from benchmarks.hopper.plot import plot
from benchmarks.pages import markdown_table, with_blocks

RECORDS = Path(__file__).parent
PAGE = RECORDS.parents[1] / "docs" / "benchmarks.md"
TITLES = {"stock": "Stock NVFP4", "stock-fp8": "Stock FP8", "patchbay": "Patchbay"}
STOCKS, DRAFT_PAIR = ("stock", "stock-fp8"), ("patchbay", "patchbay-mtp")


def _by_tokens(cells, describe):
    models = list(dict.fromkeys(cell["model"] for cell in cells))
    rows = {}
    for cell in cells:
        rows.setdefault(cell["tokens"], []).append(describe(cell))
    return markdown_table(["Tokens", *models], ([f"{tokens:,}", *row] for tokens, row in rows.items()))


def _times(cell, *stock):
    times = " / ".join([*(f"{cell[name]['us']:.0f}" for name in stock), f"**{cell['patchbay']['us']:.0f}**"])
    return times + (f" ({cell['fp8']['us']:.0f})" if "fp8" in cell else "")


def speedup(cell, *stock):
    return min(cell[name]["us"] for name in stock) / cell["patchbay"]["us"]


def mean_speedup(cells):
    return statistics.geometric_mean(speedup(cell, "marlin", "humming") for cell in cells)


def _with_fp8(cells):
    if not (errors := [cell["fp8"]["error"] for cell in cells if "fp8" in cell]):
        return ""
    mean = mean_speedup([cell | {"patchbay": cell.get("fp8", cell["patchbay"])} for cell in cells])
    return f" With FP8 prefill, the mean is {mean:.2f} and that error {max(errors)}."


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
        f"Time per MoE layer (µs): floor / Marlin / Humming / **Patchbay**. {_host(record['experts'])}.\n\n"
        + _by_tokens(cells, lambda cell: f"{cell['floor']:.0f} / {_times(cell, 'marlin', 'humming')}")
        + f"\nThe geometric mean is {mean_speedup(cells):.2f} times the speed of the faster stock backend. "
        f"The smallest speedup over Marlin is {speedup(least, 'marlin'):.2f}, "
        f"for {least['model']} at {least['tokens']:,} tokens. "
        f"The weights take at most {memory:.1%} of Marlin's memory, and the worst token's relative error is "
        f"{max(cell['patchbay']['error'] for cell in cells)}.{_with_fp8(cells)}\n\n"
        f"Time per dense layer (µs): Marlin / Humming / **Patchbay**. {_host(record['dense'])}.\n\n"
        + _by_tokens(dense, lambda cell: _times(cell, "marlin", "humming"))
    )


def attention_table(cells):
    rows = {}
    for cell in cells:
        rows.setdefault(cell["contexts"], []).append(f"{cell['stock']:.0f} / **{cell['patchbay']:.0f}**")
    header = ["Requests and context tokens", *dict.fromkeys(cell["layer"] for cell in cells)]
    caption = "Decode attention time per layer (µs): FlashAttention 3 / **Patchbay**.\n\n"
    return caption + markdown_table(header, ([title, *row] for title, row in rows.items()))


def _ratio(row, stocks):
    best = max(row.get(name, 0) for name in stocks)
    return row["patchbay"] / best if best and "patchbay" in row else None


def ratios(rows, model, stocks=STOCKS):
    """Return Patchbay's throughput in each workload, divided by that of the fastest of `stocks`."""
    return [ratio for row in rows if row["model"] == model and (ratio := _ratio(row, stocks))]


def _cell(value, form):
    return "" if value is None else form.format(value)


def _throughput_table(model, rows):
    names = [name for name in TITLES if any(name in row for row in rows)]
    over = (
        {"Speedup over NVFP4": ["stock"], "Over the faster": STOCKS} if set(STOCKS) <= set(names) else {"Ratio": STOCKS}
    )

    def line(title, rates, gains):
        forms = [*["{:.2f}"] * (len(over) - 1), "**{:.2f}**"]
        return [title, *(_cell(rates.get(name), "{:,.0f}") for name in names), *map(_cell, gains, forms)]

    lines = [line(row["workload"], row, [_ratio(row, stocks) for stocks in over.values()]) for row in rows]
    gains = [ratios(rows, model, stocks) for stocks in over.values()]
    lines.append(line("Geometric mean", {}, [statistics.geometric_mean(each) if each else None for each in gains]))
    return markdown_table([f"{model}, tokens/s", *map(TITLES.get, names), *over], lines)


def _short(workload):
    """Leave out the lengths, which the throughput table gives."""
    return workload.partition(", ")[0]


def _latency_table(model, rows):
    names = [name for name in TITLES if any(name in row.get("ms", ()) for row in rows)]

    def cell(row, key):
        times = [row["ms"].get(name, {}).get(key) for name in names]
        forms = ["**{:,.1f}**" if name == "patchbay" else "{:,.1f}" for name in names]
        return " / ".join(_cell(*each) or "-" for each in zip(times, forms, strict=True)) if any(times) else ""

    lines = [[_short(row["workload"]), cell(row, "first"), cell(row, "between")] for row in rows if "ms" in row]
    caption = f"Latency of {' / '.join(map(TITLES.get, names))}.\n\n"
    return lines and caption + markdown_table([model, "TTFT p99 (ms)", "ITL p99 (ms)"], lines)


def _draft_table(model, rows):
    steps = {row["workload"]: [row.get("ms", {}).get(name, {}).get("step") for name in DRAFT_PAIR] for row in rows}
    lines = [[_short(title), f"{a:.1f}", f"{b:.1f}", f"{b / a:.2f}"] for title, (a, b) in steps.items() if a and b]
    header = [f"{model}, ms per step", "Patchbay", "With speculative decoding", "Break-even tokens per step"]
    return lines and markdown_table(header, lines)


def _routing_summary(model, rows):
    seen = {name: each for row in rows for name, each in row.get("spread", {}).items() if each}
    if not seen:
        return None
    spread = seen[name := next(name for name in TITLES if name in seen)]
    counts = ", ".join(f"{count:.0f}" for count in spread["touched"].values())
    return (
        f"In a layer of {model}, batches of {', '.join(spread['touched'])} tokens touch {counts} of its "
        f"{spread['experts']} experts, and the busiest gets {spread['busiest']} times the mean ({TITLES[name]}).\n"
    )


def engine_tables(rows):
    by_model = {row["model"]: [each for each in rows if each["model"] == row["model"]] for row in rows}
    sections = (_throughput_table, _routing_summary, _latency_table, _draft_table)
    parts = (section(*own) for own in by_model.items() for section in sections)
    return "\n".join(filter(None, parts))


def records():
    return [json.loads((RECORDS / name).read_text()) for name in ("layers.json", "engines.json")]


def documents():
    """Return the up-to-date text of the page and its plot, by path."""
    layers, engines = records()
    picture = PAGE.with_suffix(".svg")
    results = f"{engine_tables(engines)}\n![MoE layer times]({picture.name})\n\n{layer_tables(layers)}"
    results += "\n" + attention_table(json.loads((RECORDS / "attention.json").read_text()))
    return {PAGE: with_blocks(PAGE, {"make bench-gpu": results}), picture: plot(layers["experts"]["cells"])}


if __name__ == "__main__":
    for path, text in documents().items():
        path.write_text(text)
