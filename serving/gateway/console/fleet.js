// The models and their replicas, and what they have done since the page was opened.
import { byId, html, short } from "./page.js";
import { drawLines } from "./plots.js";

const KEPT = 120;
const LABELS = Array.from({ length: KEPT }, (_, at) => (at ? "now" : "2 min ago"));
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

const past = (name, field) =>
  LABELS.map((_, at) => history[at - KEPT + history.length]?.get(name)?.[field] ?? null);

export function showFleet(models) {
  const running = models.filter((model) => model.replicas.length);
  const table = html("tbody", { id: "replicas" }, ...[...new Set([...running, ...models])].flatMap(rows));
  // Replacing an unchanged table would drop the text that someone is selecting.
  if (!table.isEqualNode(byId("replicas"))) byId("replicas").replaceWith(table);

  history = [...history.slice(1 - KEPT), new Map(running.map((model) => [model.name, model.traffic]))];
  drawLines(byId("throughput"), LABELS, running.map(({ name, traffic }) => ({
    name,
    values: past(name, "output_tokens_per_second"),
    note: `${short(traffic.output_tokens_per_second)} tokens/s, ${short(traffic.requests_per_second)} requests/s`,
  })));
  drawLines(byId("latency"), LABELS, running.flatMap(({ name, traffic }) =>
    [["first_token", "first token"], ["duration", "whole reply"]].map(([field, words]) => {
      const [median, slow] = [traffic[`${field}_seconds_p50`], traffic[`${field}_seconds_p95`]];
      const note = median === null ? "idle" : `${short(median)} s, p95 ${short(slow)} s`;
      return { name: `${name}, ${words}`, values: past(name, `${field}_seconds_p50`), note };
    })));
}

export function forgetFleet() {
  history = [];
}
