// Draws the report of one search.
"use strict";

const { summary } = data;
const sign = summary.direction === "max" ? -1 : 1;
const PAGE_ROWS = 50;
const COLOURS = {
  completed: "#2f6fde", pruned: "#9aa5b1", diverged: "#8e44ad", failed: "#d23b3b",
  retried: "#e69500", running: "#2aa876", waiting: "#2aa876", unfinished: "#0e9aa7",
  stopped: "#8c564b", "finalist again": "#1c2430",
};
const span = [...data.trials, ...data.repeats].reduce((most, trial) => Math.max(most, trial.attempts.at(-1)?.[2] ?? 0), 0);
const [unit, perUnit] = span > 3 * 3600 ? ["hours", 3600] : span > 180 ? ["minutes", 60] : ["seconds", 1];

function drawHeader() {
  const pair = (list, name, value) => {
    const box = element("div", "", byId(list));
    element("dt", name, box);
    element("dd", show(value), box);
  };
  document.title = byId("title").textContent = data.title;
  const unfinished = data.failure ? "The search did not finish." : "The search had not ended when this was drawn.";
  byId("ending").textContent = data.ending ? `The search ended because ${data.ending}.` : unfinished;
  byId("failure").textContent = data.failure;
  byId("failure").hidden = !data.failure;
  if (summary.best) {
    byId("best-title").textContent = `Best trial: ${summary.best.trial_id}${summary.best.is_unfinished ? " (unfinished)" : ""}`;
    pair("best", `${data.finalists.length ? "first " : ""}${summary.objective} (${summary.direction})`, summary.best.score);
    for (const { mean, low, high, scores } of summary.confirmation.slice(0, 1)) {
      pair("best", `mean of ${scores.length} more runs`, mean);
      if (isNumber(low)) pair("best", "95% interval", `${show(low)} to ${show(high)}`);
    }
    const best = data.trials.find((trial) => trial.id === summary.best.trial_id);
    data.names.forEach((name, index) => best.values[index] !== null && pair("best", name, best.values[index]));
  } else {
    element("dt", "No trial completed.", byId("best"));
  }
  for (const [status, count] of Object.entries(summary.trials)) {
    if (count || status === "completed") pair("counts", status, count);
  }
  pair("counts", "workers", summary.workers);
  pair("counts", "worker-hours", Number(summary.worker_hours.toPrecision(2)));
  if (data.cost) {
    for (const [name, hours] of Object.entries(data.cost.machine_hours)) pair("counts", `hours of ${name}`, Number(hours.toPrecision(2)));
    pair("counts", "spent training", `${(100 * data.cost.training_share).toFixed(0)}%`);
    if (isNumber(data.cost.money)) pair("counts", "cost", Number(data.cost.money.toPrecision(3)));
  }
}

function drawFinalists() {
  if (!data.explanation.length) return;
  byId("finalists-section").hidden = false;
  data.explanation.forEach((text) => element("p", text, byId("explanation")));
  if (!data.finalists.length) return;
  const columns = [
    ["trial", (each, place) => each.trial + (place ? "" : " (winner)")], ["first score", (each) => each.first_score],
    ["more runs", (each) => each.scores.length + (each.failures ? `, ${each.failures} failed` : "")], ["their mean", (each) => each.mean],
    ["95% interval", (each) => (isNumber(each.low) ? `${show(each.low)} to ${show(each.high)}` : null)],
  ];
  columns.forEach(([name]) => element("th", name, byId("finalists").tHead.rows[0]));
  data.finalists.forEach((each, place) => {
    const row = byId("finalists").tBodies[0].insertRow();
    row.className = place ? "" : "winner";
    columns.forEach(([, read]) => element("td", show(read(each, place)), row));
  });
  const places = data.finalists.map((_, place) => place);
  const traces = [
    { name: "first score", x: data.finalists.map((each) => each.first_score), y: places, marker: { symbol: "diamond-open", size: 10, color: COLOURS.retried, line: { width: 2 } } },
    {
      name: "further runs", marker: { size: 6, color: COLOURS.pruned },
      x: data.finalists.flatMap((each) => each.scores), y: data.finalists.flatMap((each, place) => each.scores.map(() => place + 0.22)),
    },
    {
      name: "mean and interval", x: data.finalists.map((each) => each.mean), y: places, marker: { size: 9, color: COLOURS.completed },
      error_x: { array: data.finalists.map((each) => (isNumber(each.high) ? each.high - each.mean : 0)), color: COLOURS.completed },
    },
  ].map((trace) => ({ ...trace, mode: "markers", hoverinfo: "x+name" }));
  const yaxis = { tickvals: places, ticktext: data.finalists.map((each) => label(`trial ${each.trial}`)), range: [places.length - 0.5, -0.5], ticklabelstandoff: 6, showgrid: false };
  return plot("intervals", traces, { height: 90 + 36 * places.length, xaxis: { title: `${summary.objective} (${summary.direction})` }, yaxis });
}

function drawHistory() {
  const end = (trial) => trial.attempts.at(-1)[2] / perUnit, value = (trial) => trial.metrics[metric()];
  const scored = data.trials.filter((trial) => isNumber(trial.score) && isNumber(value(trial))).sort((a, b) => end(a) - end(b));
  const points = (trials) => ({ x: trials.map(end), y: trials.map(value), text: trials.map((t) => `trial ${label(t.id)}`) });
  const traces = ["pruned", "completed", "unfinished"].map((status) => ({
    ...points(scored.filter((trial) => trial.status === status)), name: status, mode: "markers",
    marker: { color: COLOURS[status], size: scored.length > 500 ? 3 : 6, opacity: 0.6 },
  }));
  const { x, y } = points(records(scored, summary.direction));
  if (x.length) {
    const name = metric() ? `of the best by ${label(summary.objective)}` : `best ${data.finalists.length ? "first score " : ""}so far`;
    traces.push({ x: [...x, span / perUnit], y: [...y, y.at(-1)], name, mode: "lines", line: { shape: "hv", color: "#1c2430" } });
  }
  const layout = { xaxis: { title: unit, rangemode: "tozero" }, yaxis: metricAxis() };
  return plot("history", traces.filter((trace) => trace.x.length), layout, "No trial has a score.");
}

function drawCurves() {
  const all = data.curves.map((curve) => ({ ...curve, points: curve.points[metric()] })).filter((curve) => curve.points.length);
  // A null ends a line, so that one trace can hold many trials.
  const joined = (curves) => ({
    x: curves.flatMap((curve) => [...curve.points.map(([step]) => step), null]),
    y: curves.flatMap((curve) => [...curve.points.map(([, value]) => (isNumber(value) ? value : null)), null]),
    text: curves.flatMap((curve) => [...curve.points, null].map(() => `trial ${label(curve.id)}`)),
    mode: "lines+markers", marker: { size: 3 },
  });
  const groups = [...new Set(all.map((curve) => curve.group))].filter((group) => group !== "best");
  const traces = groups.map((group) => ({
    ...joined(all.filter((curve) => curve.group === group)), name: group, opacity: 0.45, line: { width: 1, color: COLOURS[group] },
  }));
  const best = all.filter((curve) => curve.group === "best");
  if (best.length) traces.push({ ...joined(best), name: `best ${best.length}`, line: { width: 1.5, color: "#1c2430" } });
  const layout = { showlegend: true, xaxis: epochAxis(Math.max(...all.map(({ points }) => points.at(-1)[0]))), yaxis: metricAxis() };
  return plot("curves", traces, layout, "No trial reported this between epochs. A custom loop can call tfx_flock.report_progress.");
}

function drawPareto() {
  if (!data.objectives.length) return;
  byId("pareto-section").hidden = false;
  const front = new Set(data.front);
  const trace = (isFront) => {
    const rows = data.objectives.filter(([id]) => front.has(id) === isFront);
    return {
      x: rows.map((row) => row[1]), y: rows.map((row) => row[2]), text: rows.map(([id]) => `trial ${label(id)}`), mode: "markers",
      name: isFront ? "on the front" : "dominated", marker: { color: isFront ? COLOURS.completed : COLOURS.pruned, size: isFront ? 9 : 5 },
    };
  };
  const [xaxis, yaxis] = data.directions.map(([name, direction]) => ({ title: `${name} (${direction})` }));
  return plot("pareto", [trace(false), trace(true)], { xaxis, yaxis, height: 340 });
}

function drawImportance() {
  const top = data.importances.slice(0, 12).reverse();
  const bars = { type: "bar", orientation: "h", x: top.map(([, share]) => share), y: top.map((_, index) => index), marker: { color: COLOURS.completed }, hoverinfo: "x" };
  const layout = { xaxis: { title: "share (Optuna's PED-ANOVA)", tickformat: ".0%" }, yaxis: { tickvals: bars.y, ticktext: top.map(([name]) => label(name)), ticklabelstandoff: 6, showgrid: false } };
  return plot("importance", top.length ? [bars] : [], layout, "This needs five scored trials that differ.");
}

function drawTimeline() {
  const again = new Set(data.repeats);
  const bars = [...data.trials, ...data.repeats].flatMap((trial) => trial.attempts.map(([worker, start, end, outcome], index) => ({
    worker, start, end, text: `trial ${label(trial.id)}, attempt ${index + 1}: ${outcome ?? "running"}`,
    kind: index < trial.attempts.length - 1 || trial.status === "waiting" ? "retried" : again.has(trial) && trial.status === "completed" ? "finalist again" : trial.status,
  })));
  const workers = [...new Set(bars.map((bar) => bar.worker))].sort((a, b) => a.localeCompare(b, "en", { numeric: true }));
  const rows = new Map(workers.map((worker, index) => [worker, index]));
  const kinds = [...new Set(bars.map((bar) => bar.kind))];
  // Bars thinner than a pixel would hide each other, so each kind then gets a lane of its own.
  const isDense = bars.length > 150 * workers.length, width = isDense ? 0.7 / kinds.length : 0.7;
  const traces = kinds.map((kind, lane) => {
    const mine = bars.filter((bar) => bar.kind === kind);
    return {
      type: "bar", orientation: "h", name: kind, width, offset: (isDense ? lane * width : 0) - 0.35, hoverinfo: "text", hovertext: mine.map((bar) => bar.text),
      y: mine.map((bar) => rows.get(bar.worker)), base: mine.map((bar) => bar.start / perUnit), x: mine.map((bar) => (bar.end - bar.start) / perUnit),
      marker: { color: COLOURS[kind], line: { color: "#fff", width: isDense ? 0 : 0.5 } },
    };
  });
  if (bars.length && span) {
    const busy = bars.reduce((sum, bar) => sum + bar.end - bar.start, 0) / (span * Math.max(summary.workers, workers.length));
    byId("idle").textContent = `Gaps are idle time: ${(100 * Math.max(0, 1 - busy)).toFixed(0)}% of the whole.`;
  }
  const named = workers.filter((_, index) => index % Math.ceil(workers.length / 12) === 0);
  const yaxis = { tickvals: named.map((worker) => rows.get(worker)), ticktext: named.map(label), autorange: "reversed", ticklabelstandoff: 6, showgrid: false };
  return plot("timeline", traces, { barmode: "overlay", showlegend: true, height: 255, xaxis: { title: unit, rangemode: "tozero" }, yaxis }, "No trial has started.");
}

function dimension({ name, positions, labels, is_log: isLog }) {
  const given = positions.filter(isNumber);
  const [low, high] = [Math.min(...given), Math.max(...given)];
  const distinct = [...new Set(given)];
  const tickvals = labels || distinct.length <= 8 ? distinct : [0, 1, 2, 3, 4].map((step) => low + (step * (high - low)) / 4);
  const ticktext = tickvals.map((at) => (labels ? label(labels[at]) : String(Number((isLog ? 10 ** at : at).toPrecision(tickvals === distinct ? 7 : 3)))));
  const gap = low - ((high - low) / 6 || 1);
  if (given.length < positions.length) {
    tickvals.push(gap);
    ticktext.push("inactive");
  }
  return { label: label(name), values: positions.map((at) => at ?? gap).reverse(), tickvals, ticktext };
}

function drawParallel() {
  const scores = data.axis_scores;
  const isLog = isWide(scores);
  const score = { name: summary.objective, positions: isLog ? scores.map(Math.log10) : scores, is_log: isLog };
  const traces = data.axes.length ? [{
    type: "parcoords", dimensions: [...data.axes.slice(0, 20), score].map(dimension),
    // Coloured by rank, and drawn worst first, so that the best lie on top.
    line: { color: scores.map((_, rank) => -rank).reverse(), colorscale: [[0, "#dfe3e8"], [0.75, "#9dbcf0"], [1, "#0b3d91"]] },
  }] : [];
  const drawn = plot("parallel", traces, { height: 340, margin: { l: 70, r: 60, t: 50, b: 20 } }, "This needs two scored trials that differ.");
  if (drawn) element("p", `The best ${scores.length} trials; darker is better, and pruned ones rank last. Drag along an axis to filter.`, byId("parallel").parentNode).className = "note";
  return drawn;
}

function drawTable() {
  const places = new Map(data.finalists.map((each, place) => [each.trial, place]));
  const error = (trial) => data.errors[trial.error] ?? null;
  const columns = [
    ["trial", (trial) => trial.id], ["status", (trial) => trial.status], [summary.objective, (trial) => trial.score],
    ...(data.finalists.length ? [["mean of more runs", (trial) => data.finalists[places.get(trial.id)]?.mean ?? null]] : []),
    ...data.names.map((name, index) => [name, (trial) => trial.values[index]]),
    ...data.metrics.slice(1).map((name, index) => [name, (trial) => trial.metrics[index + 1]]),
    ["seconds", (trial) => Number(trial.seconds.toFixed(2))], ["attempts", (trial) => trial.attempts.length], ["error", error],
  ];
  const collator = new Intl.Collator("en", { numeric: true });
  let rows = [...data.trials], page = 0;

  function render() {
    const wanted = byId("filter").value.toLowerCase();
    const shown = wanted ? rows.filter((trial) => columns.some(([, read]) => show(read(trial)).toLowerCase().includes(wanted))) : rows;
    page = Math.max(0, Math.min(page, Math.ceil(shown.length / PAGE_ROWS) - 1));
    const visible = shown.slice(page * PAGE_ROWS, (page + 1) * PAGE_ROWS), body = byId("trials").tBodies[0];
    body.replaceChildren();
    for (const trial of visible) {
      const row = body.insertRow();
      row.className = trial.id === summary.best?.trial_id ? "winner" : "";
      for (const [, read] of columns.slice(0, -1)) element("td", show(read(trial)), row).title = read(trial) ?? "";
      row.cells[1].style.color = trial.status === "pruned" ? "#5a6675" : COLOURS[trial.status];
      const cell = row.insertCell();
      if (error(trial)) {
        const details = element("details", "", cell);
        element("summary", error(trial).trim().split("\n").at(-1), details);
        element("pre", error(trial), details);
      }
    }
    byId("range").textContent = shown.length ? `${page * PAGE_ROWS + 1} to ${page * PAGE_ROWS + visible.length} of ${shown.length}` : "none";
    byId("previous").disabled = page === 0;
    byId("next").disabled = (page + 1) * PAGE_ROWS >= shown.length;
  }

  function sort(index, order) {
    const read = columns[index][1];
    // Blanks go last either way, and by score only completed trials come first.
    const tier = (trial) => (read(trial) === null ? 2 : index === 2 && trial.status !== "completed" ? 1 : 0);
    const compare = (a, b) => (isNumber(a) && isNumber(b) ? a - b : collator.compare(a, b));
    rows.sort((a, b) => tier(a) - tier(b) || order * compare(read(a), read(b)));
    headers.forEach((header, at) => (header.ariaSort = at !== index ? "none" : order > 0 ? "ascending" : "descending"));
    page = 0;
    render();
  }

  const headers = columns.map(([name], index) => {
    const header = element("th", "", byId("trials").tHead.rows[0]);
    element("button", name, header).onclick = () => sort(index, header.ariaSort === "ascending" ? -1 : 1);
    return header;
  });
  byId("filter").oninput = render;
  byId("previous").onclick = () => render(page--);
  byId("next").onclick = () => render(page++);
  sort(2, sign);
  if (places.size) {
    // As they are published: the finalists by their standing, and then the rest by their one score.
    rows.sort((a, b) => (places.get(a.id) ?? places.size) - (places.get(b.id) ?? places.size));
    headers[2].ariaSort = "none";
    render();
  }
}

drawHeader();
drawTable();
start(() => data.trials.map((trial) => trial.metrics[metric()]), [drawHistory, drawCurves], [drawFinalists, drawPareto, drawImportance, drawTimeline, drawParallel]);
