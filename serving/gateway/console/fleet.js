// The table of models and replicas, and the throughput and latency plots.
import { byId, html, compact } from "./page.js";
import { drawLines } from "./plots.js";

const HISTORY_LENGTH = 120;
const LABELS = Array.from({ length: HISTORY_LENGTH }, (_, index) => (index ? "now" : "2 min ago"));
let history = [];

function verdict({ problem, check }) {
  if (problem || !check) return problem ?? "";
  if (check.outcome === "passed" || !(check.asked || check.said)) return check.outcome;
  return check.asked ? `${check.outcome}: asked “${check.asked}”, got “${check.said}”` : `${check.outcome}: ${check.said}`;
}

function rows(model) {
  const notes = [...model.aliases, ...(model.queued ? [`${model.queued} queued`] : [])].join(" · ");
  const name = html("td", { rowspan: model.replicas.length || 1 }, html("b", {}, model.name), html("small", {}, notes));
  if (!model.replicas.length) return [html("tr", {}, name, html("td", { colspan: 4, class: "dim" }, "no replicas"))];
  return model.replicas.map((replica, number) =>
    html("tr", {}, ...(number ? [] : [name]),
      html("td", {}, replica.url),
      html("td", { class: replica.state }, replica.state),
      html("td", { class: "number" }, replica.load),
      html("td", {}, verdict(replica))));
}

const seriesOf = (name, field) =>
  LABELS.map((_, index) => history[index - HISTORY_LENGTH + history.length]?.get(name)?.[field] ?? null);

export function showFleet(models) {
  const running = models.filter((model) => model.replicas.length);
  const table = html("tbody", { id: "replicas" }, ...[...new Set([...running, ...models])].flatMap(rows));
  // Replacing an unchanged table would drop the text that someone is selecting.
  if (!table.isEqualNode(byId("replicas"))) byId("replicas").replaceWith(table);

  history = [...history.slice(1 - HISTORY_LENGTH), new Map(running.map((model) => [model.name, model.traffic]))];
  drawLines(byId("throughput"), LABELS, running.map(({ name, traffic }) => ({
    name,
    values: seriesOf(name, "output_tokens_per_second"),
    note: `${compact(traffic.output_tokens_per_second)} tokens/s, ${compact(traffic.requests_per_second)} requests/s`,
  })));
  drawLines(byId("latency"), LABELS, running.flatMap(({ name, traffic }) =>
    [["first_token", "TTFT"], ["duration", "end to end"]].map(([field, label]) => {
      const [median, p95] = [traffic[`${field}_seconds_p50`], traffic[`${field}_seconds_p95`]];
      const note = median === null ? "idle" : `${compact(median)} s, p95 ${compact(p95)} s`;
      return { name: `${name}, ${label}`, values: seriesOf(name, `${field}_seconds_p50`), note };
    })));
}

export function clearHistory() {
  history = [];
}
