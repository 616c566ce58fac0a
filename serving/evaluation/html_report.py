"""Renders an evaluation as one self-contained HTML page, with no scripts."""

import math
from collections.abc import Sequence
from html import escape

from serving.catalog.references import logprob_diffs
from serving.evaluation.checks import CheckResult, Measure
from serving.evaluation.render import OUTCOME_LABELS, score_lines, verdict_lines
from serving.evaluation.runner import CHECKS, Evaluation
from serving.evaluation.tasks import Score

_STYLE = """
body {font: 16px/1.5 system-ui, sans-serif; max-width: 60rem; margin: 2rem auto; padding: 0 1rem; color: #222}
td {padding: .4rem .8rem .4rem 0; vertical-align: top; border-top: 1px solid #ddd} table {border-collapse: collapse}
.pass {color: #17663a} .fail {color: #b3261e} .unknown {color: #8a5a00} .absent {color: #666}
svg text {font-size: 12px; fill: #444} svg.plot {max-width: 40rem} small {display: block}
"""
_LEFT, _WIDTH, _HEIGHT = 50, 560, 260
_DECADES = range(-3, 2)
_BAR_WIDTH = 120


def render_html(evaluation: Evaluation, scores: Sequence[Score] = ()) -> str:
    server, reference = evaluation.target.server, evaluation.target.reference
    title = escape(f"{server.model} at {server.address}")
    verdict, *notes = map(escape, verdict_lines(evaluation))
    rows = "".join(_row(name, result) for name, result in evaluation.results.items())
    tasks = "".join(f"<p>{escape(line)}</p>" for line in score_lines(scores))
    plot = ""
    if reference and (errors := evaluation.results["texts"].gaps):
        plot = _plot(errors, logprob_diffs((text.exact, text.rounded) for text in reference.texts))
    return (
        f'<!doctype html><html lang="en"><meta charset="utf-8"><title>{title}</title><style>{_STYLE}</style>'
        f'<h1>{title}</h1><h2 class="{evaluation.verdict}">{verdict}</h2><p>{" ".join(notes)}</p>'
        f"{plot}<table>{rows}</table>{tasks and '<h3>Tasks</h3>'}{tasks}</html>\n"
    )


def _row(name: str, result: CheckResult) -> str:
    details = "".join(f"<small>{_bar(measure)} {escape(str(measure))}</small>" for measure in result.measures)
    cause = f"<small>The usual cause: {escape(CHECKS[name].usual_cause)}.</small>" if result.outcome == "fail" else ""
    outcome = f'<td class="{result.outcome}">{OUTCOME_LABELS[result.outcome].replace(" ", "&nbsp;")}'
    return f"<tr><td>{name}{outcome}<td>{escape(result.summary)}{details}{cause}"


def _bar(measure: Measure) -> str:
    """Return an SVG bar for the value. The dark mark in the middle is the limit, and the grey one the noise floor."""

    def x(value: float) -> float:
        return min(_BAR_WIDTH, _BAR_WIDTH / 2 * value / measure.limit)

    marks = [(measure.limit, "#222"), *([(measure.floor, "#999")] if measure.floor else [])]
    return (
        f'<svg width="{_BAR_WIDTH}" height="12" class="{"pass" if measure.passed else "fail"}">'
        f'<rect y="3" width="{x(measure.value):.1f}" height="6" fill="currentColor"/>'
        + "".join(f'<rect x="{x(value):.1f}" width="2" height="12" fill="{colour}"/>' for value, colour in marks)
        + "</svg>"
    )


def _plot(errors: list[float], floor: list[float]) -> str:
    def y(error: float) -> float:
        decade = min(max(math.log10(error or 1e-9), _DECADES[0]), _DECADES[-1])
        return 10 + _HEIGHT * (_DECADES[-1] - decade) / (len(_DECADES) - 1)

    def curve(values: list[float], colour: str, label: str, label_y: int) -> str:
        ordered = sorted(values)
        points = (f"{_LEFT + _WIDTH * n / 200:.1f},{y(ordered[n * (len(ordered) - 1) // 200]):.1f}" for n in range(201))
        line = f'<polyline points="{" ".join(points)}" fill="none" stroke="{colour}" stroke-width="2"/>'
        return line + f'<text x="{_LEFT + 10}" y="{label_y}" style="fill: {colour}">{label}</text>'

    grid = "".join(
        f'<path d="M{_LEFT} {y(10**n):.1f}h{_WIDTH}" stroke="#ddd"/><text y="{y(10**n) + 4:.1f}">{10**n:g}</text>'
        for n in _DECADES
    )
    grid += "".join(
        f'<text x="{_LEFT + _WIDTH * n / 100}" y="{_HEIGHT + 28}" text-anchor="middle">{n}%</text>'
        for n in range(0, 101, 25)
    )
    curves = curve(floor, "#777", "Noise floor (rounding only)", 50) + curve(errors, "#0b57d0", "The server", 32)
    return (
        "<h3>Log-probability error per token, by percentile</h3>"
        f'<svg class="plot" role="img" viewBox="0 0 {_LEFT + _WIDTH + 30} {_HEIGHT + 50}">{grid}{curves}</svg>'
    )
