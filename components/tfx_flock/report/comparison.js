// Lays several searches over each other.
"use strict";

const PALETTE = ["#2f6fde", "#e69500", "#2aa876", "#d23b3b", "#8e44ad", "#56b4e9", "#8c564b", "#e377c2", "#7f7f7f", "#1c2430"];
const most = Math.max(...data.searches.map((search) => search.summary.worker_hours));
const [unit, perHour] = most > 3 ? ["worker-hours", 1] : most > 0.05 ? ["worker-minutes", 60] : ["worker-seconds", 3600];
const nameOf = ({ began, spans, lasted }, index) => `${index + 1}: ${began}, ${spans || lasted}`;
const styled = (index) => ({ name: nameOf(data.searches[index], index), legendgroup: String(index) });

function drawTable() {
  const rounded = (value) => (isNumber(value) ? Number(value.toPrecision(3)) : null);
  const columns = [
    ["search (UTC)", nameOf], ["step", (search) => search.title], ["lasted", (search) => search.lasted],
    ["objective", ({ summary }) => `${summary.objective} (${summary.direction})`],
    ["best", ({ summary }) => summary.best?.score],
    ...(data.searches.some(({ summary }) => summary.confirmation.length) ? [["mean of more runs", ({ summary }) => summary.confirmation[0]?.mean]] : []),
    ["completed", ({ summary }) => summary.trials.completed],
    ["pruned", ({ summary }) => summary.trials.pruned], ["worker-hours", ({ summary }) => rounded(summary.worker_hours)],
    ["cost", (search) => rounded(search.cost?.money)], ["ended because", (search) => search.ending],
    ["best values", (search) => search.best_values], ["path", (search) => search.path],
  ];
  columns.forEach(([name]) => element("th", name, byId("searches").tHead.rows[0]));
  data.searches.forEach((search, index) => {
    const row = byId("searches").tBodies[0].insertRow();
    columns.forEach(([, read]) => element("td", show(read(search, index)), row));
    row.cells[0].style.color = PALETTE[index];
  });
}

function drawHistory() {
  const value = (trial) => trial.metrics[metric()];
  const traces = data.searches.flatMap(({ trials, summary }, index) => {
    const scored = trials.filter((trial) => isNumber(value(trial))), best = records(scored, summary.direction), color = PALETTE[index];
    const points = (some) => ({ ...styled(index), x: some.map((t) => t.hours * perHour), y: some.map(value), text: some.map((t) => `trial ${label(t.id)}`) });
    return scored.length ? [
      { ...points(scored), mode: "markers", showlegend: false, marker: { color, size: scored.length > 500 ? 2 : 6, opacity: 0.35 } },
      { ...points([...best, { ...best.at(-1), hours: summary.worker_hours }]), mode: "lines", line: { shape: "hv", color } },
    ] : [];
  });
  return plot("history", traces, { height: 380, showlegend: true, xaxis: { title: unit, rangemode: "tozero" }, yaxis: metricAxis() }, "No completed trial has this metric.");
}

function drawCurves() {
  const traces = data.searches.map(({ curve }, index) => ({
    ...styled(index), x: curve[metric()].map(([step]) => step), y: curve[metric()].map(([, value]) => value),
    mode: "lines+markers", marker: { size: 4 }, line: { color: PALETTE[index] },
  })).filter((trace) => trace.x.length);
  const layout = { height: 380, showlegend: true, xaxis: epochAxis(Math.max(...traces.map((trace) => trace.x.at(-1)))), yaxis: metricAxis() };
  return plot("curves", traces, layout, "No best trial reported this between epochs.");
}

document.title = byId("title").textContent = `${data.searches.length} searches`;
byId("ending").textContent = "Each line follows the trial that was best so far by its own search's objective.";
drawTable();
start(() => data.searches.flatMap(({ trials }) => trials.map((trial) => trial.metrics[metric()])), [drawHistory, drawCurves], []);
