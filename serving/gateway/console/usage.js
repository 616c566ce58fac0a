// Tokens by key and by model, from the ledger.
import { callGateway, byId, compact } from "./page.js";
import { COLOUR_COUNT, drawBars } from "./plots.js";

const LENGTHS = { month: 7, day: 10, hour: 13 };
const tokens = (row) => row.prompt_tokens + row.output_tokens;
const sum = (values) => values.reduce((total, value) => total + value, 0);

function periods({ since, until }, unit) {
  const names = new Set();
  for (let time = Date.parse(since); time < Date.parse(until) + 864e5; time += 36e5) {
    names.add(new Date(time).toISOString().slice(0, LENGTHS[unit]));
  }
  return [...names];
}

function plot(report, group, unit) {
  const names = periods(report, unit), byName = new Map();
  for (const row of report.rows) {
    if (!byName.has(row[group])) byName.set(row[group], names.map(() => 0));
    byName.get(row[group])[names.indexOf(row[unit])] += tokens(row);
  }
  const series = [...byName].map(([name, values]) => ({ name, values })).sort((a, b) => sum(b.values) - sum(a.values));
  if (series.length > COLOUR_COUNT) {
    const rest = series.splice(COLOUR_COUNT - 1);
    series.push({ name: `${rest.length} others`, values: names.map((_, index) => sum(rest.map((each) => each.values[index]))) });
  }
  const labels = names.map((name) => name.replace(/T(\d+)/, " $1:00"));
  drawBars(byId(`by-${group}`), labels, series.map((each) => ({ ...each, note: compact(sum(each.values)) })));
}

export async function showUsage() {
  const span = byId("span").value, [unit, since] = span.split(" ");
  const fetchUsage = async (group) => (await callGateway(`usage?by=${unit},${group}&since=${since}`)).json();
  const [byKey, byModel] = await Promise.all([fetchUsage("key"), fetchUsage("model")]);
  if (span !== byId("span").value) return;
  plot(byKey, "key", unit);
  plot(byModel, "model", unit);
  const { total, key, budgets } = byKey;
  byId("usage-note").textContent = [
    `${compact(tokens(total))} tokens in ${compact(total.requests)} requests${key === null ? "" : ` by ${key}`}, UTC`,
    ...(total.estimated_tokens ? [`${compact(total.estimated_tokens)} of the tokens are estimates`] : []),
    ...budgets.map((budget) => `${compact(budget.left)} of ${compact(budget.tokens)} left for the ${budget.period}`),
  ].join(" · ");
}
