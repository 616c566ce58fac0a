"""The expert layers' times as an SVG: a panel for each model, with each backend's distance from the hardware floor."""

import math

PANEL, GAP, HEIGHT, LEFT, TOP = 190, 30, 200, 45, 60
COLOURS = {"marlin": "#d55e00", "humming": "#888888", "patchbay": "#0072b2"}


def _text(x, y, words, anchor="middle", colour="#222"):
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}" fill="{colour}">{words}</text>'


def _panel(cells, left, highest):
    def x(cell):
        return left + PANEL * math.log(cell["tokens"], cells[-1]["tokens"])

    def y(ratio):
        return TOP + HEIGHT * (highest - ratio) / (highest - 1)

    yield _text(left + PANEL / 2, TOP - 12, cells[0]["model"])
    for ratio in range(1, highest + 1):
        yield f'<path d="M{left} {y(ratio):.0f}h{PANEL}" stroke="{"#222" if ratio == 1 else "#e4e4e4"}"/>'
        if left == LEFT:
            yield _text(left - 8, y(ratio) + 4, ratio, "end")
    for cell in cells[::2]:
        yield _text(x(cell), TOP + HEIGHT + 16, cell["tokens"])
    for name, colour in COLOURS.items():
        points = " ".join(f"{x(cell):.0f},{y(cell[name]['us'] / cell['floor']):.0f}" for cell in cells)
        yield f'<polyline points="{points}" fill="none" stroke="{colour}" stroke-width="2"/>'


def plot(cells):
    models = list(dict.fromkeys(cell["model"] for cell in cells))
    highest = math.ceil(max(cell[name]["us"] / cell["floor"] for cell in cells for name in COLOURS))
    width, height = LEFT + len(models) * (PANEL + GAP), TOP + HEIGHT + 45
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" font-family="sans-serif" '
        'font-size="13">',
        '<rect width="100%" height="100%" fill="#fff"/>',
        _text(LEFT, 22, "An expert layer's time, in multiples of the hardware floor. Lower is better.", "start"),
        _text(width / 2, height - 8, "Tokens"),
    ]
    for place, (name, colour) in enumerate(reversed(COLOURS.items())):
        lines.append(_text(width - GAP - 80 * place, 22, name.title(), "end", colour))
    for place, model in enumerate(models):
        lines += _panel([cell for cell in cells if cell["model"] == model], LEFT + place * (PANEL + GAP), highest)
    return "\n".join([*lines, "</svg>\n"])
