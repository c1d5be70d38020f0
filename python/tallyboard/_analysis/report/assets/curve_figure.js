// The figure of one chart of scalars, as the reader has chosen to see it.

import { smoothed } from "report/averages.js";
import { runs } from "report/contents.js";
import { leading, pointsOf } from "report/curves.js";
import { axisTitle, themed } from "report/plot.js";
import { crossTrace, groupTraces, isDrawable, runTraces } from "report/traces.js";
import { colour, view } from "report/view.js";
import { counted, plain, shortened, whole } from "report/words.js";

const DASHES = ["solid", "dash", "dot", "dashdot", "longdash", "longdashdot"];
const TIME_UNITS = [
  ["days", 864e5],
  ["hours", 36e5],
  ["minutes", 6e4],
];
const MOST_MARKED_WARNINGS = 4;

/** With one series, each metric has a colour. With more, colours are theirs, and dashes differ. */
export function metricStyle(chart, metric) {
  const index = chart.metrics.indexOf(metric);
  const width = chart.metrics.length === 1 ? 1.5 : metric.split === "validation" ? 2.4 : 1.1;
  if (view.series.length === 1) return { colour: colour(index), dash: "solid", width };
  return { dash: DASHES[index % DASHES.length], width };
}

/** Besides `data` and `layout`, it gives `remarks` on what the picture alone does not tell. */
export async function curveFigure(chart) {
  const bundles = await bundlesOf(chart);
  const all = bundles.flatMap((bundle) => bundle.lines);
  const unit = unitOf(all);
  const isLog = view.scale === "auto" ? spansMagnitudes(all) : view.scale === "log";
  const data = [];
  const crosses = [];
  for (const { series, metric, lines } of bundles) {
    for (const line of lines) prepare(line, unit);
    const names = [series.name, metric.name];
    const style = { colour: series.colour, names, isLog, ...metricStyle(chart, metric) };
    const isGroup = lines.length > 1;
    data.push(...(isGroup ? groupTraces(lines, style, view.band) : runTraces(lines[0], style)));
    for (const line of lines) {
      const trace = crossTrace(line, { ...style, names: [runs[line.run].name, metric.name] });
      if (trace) crosses.push(trace);
    }
  }
  const layout = {
    uirevision: `${view.axis} ${unit.name} ${isLog}`,
    xaxis: { title: axisTitle(unit.name), exponentformat: "B", minexponent: 4 },
    yaxis: { type: isLog ? "log" : "linear", domain: [0, crosses.length ? 0.91 : 1], nticks: 7 },
    yaxis2: crossAxis(crosses.length > 0),
    ...(view.axis === "steps" && warningMarks(chart, bundles)),
  };
  if (!isLog) Object.assign(layout.yaxis, rangeIfConstant(all));
  return { data: [...data, ...crosses], layout, remarks: remarksOn(all, isLog) };
}

/** For each series and metric, the lines of its runs. */
async function bundlesOf(chart) {
  const bundles = [];
  for (const metric of chart.metrics) {
    for (const series of view.series.filter((each) => each.isShown)) {
      const curves = metric.curves.filter((curve) => series.runs.includes(curve.run));
      const lines = await Promise.all(curves.map(async (c) => ({ ...c, ...(await pointsOf(c)) })));
      if (lines.length) bundles.push({ series, metric, lines });
    }
  }
  return bundles;
}

function unitOf(lines) {
  if (view.axis === "steps") return { name: "step", size: 1 };
  const longest = Math.max(...lines.map((line) => line.times.at(-1)));
  const [name, size] = TIME_UNITS.find(([, each]) => longest >= 3 * each) ?? ["seconds", 1000];
  return { name: `${name} since the run began`, size };
}

function prepare(line, unit) {
  line.x = line[view.axis].map((value) => value / unit.size);
  line.isSmoothed = view.smoothing > 0 && line.logged > 1;
  line.y = line.isSmoothed ? smoothed(line.means, view.smoothing ** line.stride) : line.means;
  line.extremes = line.isSmoothed ? line.y : line.values;
}

/** Whether the values are all positive, and most would lie flat on a linear axis. */
function spansMagnitudes(lines) {
  const values = Float64Array.from(lines.flatMap((line) => [...line.values].filter(isDrawable)));
  values.sort();
  return values[0] > 0 && values.at(-1) > 6 * values[Math.floor(values.length / 2)];
}

/** plotly would show one unit on either side, where a small learning rate looks like zero. */
function rangeIfConstant(lines) {
  const value = lines[0]?.values[0];
  const isConstant = lines.every((line) => line.values.every((each) => each === value));
  if (!value || !isConstant || !isDrawable(value)) return {};
  return { range: [Math.min(0, 2 * value), Math.max(0, 2 * value)] };
}

function crossAxis(visible) {
  const ticks = { tickvals: [0.5], ticktext: ["NaN/inf"], tickfont: { color: themed("alarm") } };
  const strip = { domain: [0.93, 1], range: [0, 1], fixedrange: true };
  return { visible, ...strip, ...ticks, showgrid: false, zeroline: false };
}

/** A line at the step of a warning, on the first chart or on the warning's own. */
function warningMarks(chart, bundles) {
  const isAbout = ({ subject }) => chart.metrics.some((metric) => metric.tag === subject);
  const isAlone = view.series.length === 1;
  const found = [...new Set(bundles.map((bundle) => bundle.series))].flatMap((series) => {
    const own = series.warnings.filter((warning) => chart === leading[0] || isAbout(warning));
    const where = isAlone ? "" : ` in ${shortened(series.name, 24)}`;
    const marks = own.map(({ step, check }) => ({ step, label: check + where }));
    // Among several series, each gets only its first, or the labels would cover the curves.
    return marks.sort((a, b) => a.step - b.step).slice(0, isAlone ? undefined : 1);
  });
  const marked = found.sort((a, b) => a.step - b.step).slice(0, MOST_MARKED_WARNINGS);
  const line = { color: themed("alarm"), width: 1, dash: "dot" };
  const shapes = marked.map(({ step }) => {
    return { type: "line", x0: step, x1: step, yref: "paper", y0: 0, y1: 1, line };
  });
  const last = Math.max(...bundles.flatMap(({ lines }) => lines.map((each) => each.lastStep)));
  const annotations = marked.map(({ step, label }, i) => ({
    x: step,
    y: 0.9,
    yref: "paper",
    yshift: -8 - 17 * i,
    xanchor: step > last / 2 ? "right" : "left",
    showarrow: false,
    text: plain(label),
    font: { color: themed("alarm") },
    bgcolor: themed("alarm-surface"),
  }));
  return { shapes, annotations };
}

function remarksOn(lines, isLog) {
  if (!lines.length) return ["none of the runs that are shown has this"];
  const total = (count) => lines.reduce((sum, line) => sum + count(line), 0);
  const [kept, logged] = [total((line) => line.kept), total((line) => line.logged)];
  const hidden = isLog ? total((line) => line.values.filter((value) => value <= 0).length) : 0;
  const isHuge = (value) => Number.isFinite(value) && !isDrawable(value);
  return [
    isLog && "log scale",
    hidden && `hides ${counted(hidden, "point")} at or below zero`,
    kept < logged && `thinned to ${whole(kept)} of ${whole(logged)} points, with all extremes`,
    lines.some((line) => line.values.some(isHuge)) && "values beyond 1e300 are drawn as crosses",
  ].filter(Boolean);
}
