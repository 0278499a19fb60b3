// What both pages draw with. Users' text reaches a page only through textContent, and Plotly only through label().
"use strict";

const data = JSON.parse(document.getElementById("data").textContent);
const byId = (id) => document.getElementById(id);
const isNumber = (value) => typeof value === "number";

function element(tag, text, parent) {
  const made = document.createElement(tag);
  made.textContent = text;
  return parent.appendChild(made);
}

function show(value) {
  if (value === null || value === undefined) return "";
  return isNumber(value) && !Number.isInteger(value) ? String(Number(value.toPrecision(5))) : String(value);
}

// Plotly reads a subset of HTML in every label.
function label(text) {
  const short = text.length > 32 ? `${text.slice(0, 31)}…` : text;
  return short.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
}

function plot(id, traces, layout, whenEmpty) {
  Plotly.purge(id);
  byId(id).replaceChildren();
  byId(id).className = "";
  if (!traces.length) {
    element("p", whenEmpty, byId(id)).className = "note";
    return;
  }
  const axis = (given) => ({ automargin: true, zeroline: false, gridcolor: "#eef0f3", ...given, title: { text: label(given?.title ?? "") } });
  const base = { height: 280, margin: { l: 10, r: 10, t: 24, b: 10 }, font: { size: 12 }, legend: { orientation: "h", x: 0, y: 1, yanchor: "bottom" } };
  const full = { ...base, ...layout, xaxis: axis(layout.xaxis), yaxis: axis(layout.yaxis) };
  return Plotly.newPlot(id, traces, full, { responsive: true, displayModeBar: false });
}

// One poor trial would otherwise flatten all the good ones.
function isWide(values) {
  const finite = values.filter(isNumber);
  const low = finite.reduce((a, b) => Math.min(a, b), Infinity);
  return low > 0 && finite.some((value) => value > 50 * low);
}

const metric = () => byId("metric").selectedIndex;

function metricAxis() {
  const isLog = byId("log").checked;
  return { title: data.metrics[metric()], type: isLog ? "log" : "linear", tickformat: isLog ? "~g" : undefined, nticks: 5 };
}

function epochAxis(lastStep) {
  return { title: "epoch", tickformat: "d", dtick: Math.ceil(Math.max(1, lastStep) / 10) };
}

// The completed trials, in the order in which they ended, that each beat all before them.
function records(trials, direction) {
  const sign = direction === "max" ? -1 : 1, found = [];
  for (const trial of trials.filter((each) => ["completed", "unfinished"].includes(each.status))) {
    if (!found.length || sign * trial.score < sign * found.at(-1).score) found.push(trial);
  }
  return found;
}

// One chart that cannot be drawn, as where WebGL is off, leaves the others.
function drawAll(charts) {
  delete document.body.dataset.drawn;
  Promise.all(charts.map(async (draw) => draw())).finally(() => (document.body.dataset.drawn = "true"));
}

function start(valuesOfMetric, chartsOfMetric, otherCharts) {
  data.metrics.forEach((name) => element("option", name, byId("metric")));
  const chooseScale = () => (byId("log").checked = isWide(valuesOfMetric()));
  byId("metric").onchange = () => {
    chooseScale();
    drawAll(chartsOfMetric);
  };
  byId("log").onchange = () => drawAll(chartsOfMetric);
  chooseScale();
  drawAll([...chartsOfMetric, ...otherCharts]);
}
