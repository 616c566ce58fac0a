// A series is {name, values, note}. All have one value for each label.
import { html, compact, svg } from "./page.js";

const HEIGHT = 140, LEFT = 42, TOP = 8, BOTTOM = HEIGHT - 20;
export const COLOUR_COUNT = 8;
const colour = (number) => ({ class: `series-${number % COLOUR_COUNT}` });

function axisMaximum(value) {
  const power = 10 ** Math.floor(Math.log10(value || 1));
  return [1, 2, 3, 4, 6, 8, 10].find((step) => step * power >= value) * power;
}

function draw(container, labels, series, highest, marks) {
  const width = container.clientWidth, top = axisMaximum(highest), step = (width - LEFT) / labels.length;
  const x = (index) => LEFT + (index + 0.5) * step, y = (value) => BOTTOM - (value / top) * (BOTTOM - TOP);
  const axes = [0, top / 2, top].flatMap((value) => [
    svg("line", { class: "grid", x1: LEFT, x2: width, y1: y(value), y2: y(value) }),
    svg("text", { x: LEFT - 6, y: y(value) + 4, "text-anchor": "end" }, compact(value)),
  ]);
  const ends = [
    svg("text", { x: LEFT, y: HEIGHT - 5 }, labels[0]),
    svg("text", { x: width, y: HEIGHT - 5, "text-anchor": "end" }, labels.at(-1)),
  ];
  const legend = series.map(({ name, note }, number) =>
    html("li", {}, html("i", colour(number)), html("span", {}, name), html("small", {}, note)));
  container.replaceChildren(
    svg("svg", { height: HEIGHT, "aria-hidden": true }, ...axes, ...ends, ...marks(x, y, step)),
    html("ul", { class: "legend" }, ...legend),
  );
}

export function drawLines(container, labels, series) {
  const highest = Math.max(0, ...series.flatMap(({ values }) => values));
  draw(container, labels, series, highest, (x, y) =>
    series.map(({ values }, number) => {
      const steps = values.map((value, index) =>
        value === null ? "" : `${(values[index - 1] ?? null) === null ? "M" : "L"}${x(index)},${y(value)}h0`);
      return svg("path", { ...colour(number), d: steps.join("") });
    }));
}

export function drawBars(container, labels, series) {
  const below = (index, count) => series.slice(0, count).reduce((sum, { values }) => sum + values[index], 0);
  const highest = Math.max(...labels.map((_, index) => below(index, series.length)));
  draw(container, labels, series, highest, (x, y, step) =>
    series.flatMap(({ name, values }, number) =>
      values.flatMap((value, index) => {
        const box = { x: x(index) - step * 0.4, y: y(below(index, number + 1)), width: step * 0.8, height: y(0) - y(value) };
        const title = svg("title", {}, `${name}, ${labels[index]}: ${value.toLocaleString("en")} tokens`);
        return value ? [svg("rect", { ...colour(number), ...box }, title)] : [];
      })));
}
