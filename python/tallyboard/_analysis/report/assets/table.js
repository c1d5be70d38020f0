// The sortable table of runs or groups, with their hyperparameters and last values.

import { contents, runs, warnings } from "report/contents.js";
import { lastOf, rankingMetric, tabled } from "report/curves.js";
import { button, disclosure, element, fill, section } from "report/dom.js";
import { swatch } from "report/legend.js";
import { follow, show, view } from "report/view.js";
import { byName, counted, number, whole } from "report/words.js";

const ROWS_AT_FIRST = 100;

const hparamsOf = (numbers, name) => [
  ...new Set(numbers.map((run) => runs[run].hparams.get(name))),
];
const everyRun = [...runs.keys()];
const varying = contents.hparams.filter((name) => hparamsOf(everyRun, name).length > 1);

// A column is known by its `id`. `key` gives what to sort by, and `cell` what to show.
let order = { id: rankingMetric ?? "name", direction: 1 };
let rowLimit = ROWS_AT_FIRST;

export function runsSection() {
  const holder = element("div.card.table");
  const render = () => fill(holder, table(render), moreButton(render));
  follow(render);
  return section("runs", runs.length > 1 ? "Runs" : "Run", holder, sharedHparams());
}

/** Such as "0.231 ± 0.01", with what is not finite in red. */
export function lastValue({ mean, deviation, others, count }) {
  const share = count > 1 ? ` in ${others.length} of ${count}` : "";
  return [
    others.length < count && number(mean),
    deviation > 0 && element("span.muted", {}, ` ± ${number(deviation, 2)}`),
    others.length && element("span.alarm", {}, ` ${number(others[0])}${share}`),
  ];
}

function table(render) {
  const all = columns();
  const sorter = all.find((column) => column.id === order.id) ?? all[0];
  const keyed = view.series.map((series) => ({ series, key: sorter.key(series) }));
  const rows = keyed.sort((a, b) => compare(a.key, b.key)).slice(0, rowLimit);
  const cell = (column, series) => element(`td.${column.style}`, {}, column.cell(series));
  const row = ({ series }) =>
    element(
      "tr",
      {},
      element("td", {}, tick([series], `Draw ${series.name}`)),
      all.map((column) => cell(column, series)),
    );
  const heads = all.map((column) => head(column, column === sorter, render));
  const top = element("tr", {}, element("th", {}, tick(view.series, "Draw all")), heads);
  return element("table", {}, element("thead", {}, top), element("tbody", {}, rows.map(row)));
}

function moreButton(render) {
  const showAll = () => {
    rowLimit = Number.POSITIVE_INFINITY;
    render();
  };
  const text = `Show all ${whole(view.series.length)} rows`;
  return view.series.length > rowLimit && button(text, showAll, { className: "more" });
}

function head(column, isSorted, render) {
  const sort = () => {
    order = { id: column.id, direction: isSorted ? -order.direction : 1 };
    render();
  };
  const ariaSort = isSorted ? (order.direction > 0 ? "ascending" : "descending") : "none";
  return element(`th.${column.style}`, { ariaSort, scope: "col" }, button(column.title, sort));
}

/** What is missing or NaN goes last in both directions. */
function compare(a, b) {
  const [lacksA, lacksB] = [a, b].map((key) => key === undefined || Number.isNaN(key));
  if (lacksA || lacksB) return lacksA - lacksB;
  const areNumbers = typeof a === "number" && typeof b === "number";
  return order.direction * (areNumbers ? a - b : byName(String(a), String(b)));
}

function tick(series, ariaLabel) {
  const checked = series.every((each) => each.isShown);
  const onchange = () => show(series, !checked);
  return element("input", { type: "checkbox", checked, ariaLabel, onchange });
}

function columns() {
  const [added, usual] = [view.added, tabled].map((all) => all.flatMap((chart) => chart.metrics));
  const metrics = [...new Set([...added, rankingMetric, ...usual])].filter(Boolean);
  const name = { id: "name", title: view.isGrouped ? "Group" : "Run", style: "name" };
  const [first, ...others] = metrics.map(metricColumn);
  return [
    { ...name, key: (series) => series.name, cell: nameCell },
    warnings.length && warningsColumn(),
    first,
    ...varying.map(hparamColumn),
    ...others,
    usual.length && stepColumn(usual[0]),
  ].filter(Boolean);
}

function nameCell({ name, colour, runs: numbers }) {
  if (numbers.length === 1) return [swatch(colour), name];
  const count = element("span.muted", {}, ` ${counted(numbers.length, "run")}`);
  const members = numbers.map((run) => element("p.muted", {}, runs[run].name));
  return disclosure([swatch(colour), name, count], members);
}

function warningsColumn() {
  const checks = (series) => [...new Set(series.warnings.map((warning) => warning.check))];
  const cell = (series) => element("span.alarm", {}, checks(series).join(", "));
  return { id: "warnings", title: "Warnings", style: "text", key: (s) => -s.warnings.length, cell };
}

function metricColumn(metric) {
  const key = (series) => {
    const last = lastOf(metric, series.runs);
    return last?.others.length ? Number.NaN : last?.mean;
  };
  const cell = (series) => {
    const last = lastOf(metric, series.runs);
    return last ? lastValue(last) : "–";
  };
  return { id: metric, title: metric.name, style: "number", key, cell };
}

function hparamColumn(name) {
  const cell = (series) => {
    const values = hparamsOf(series.runs, name).map((value) => String(value ?? "–"));
    const text = values.sort(byName).join(", ");
    return element("span", { title: text }, text);
  };
  const key = (series) => hparamsOf(series.runs, name)[0];
  return { id: `hparam ${name}`, title: name, style: "hparam", key, cell };
}

function stepColumn(metric) {
  const steps = (series) => lastOf(metric, series.runs)?.steps.toSorted((a, b) => a - b) ?? [];
  const ends = (all) => (all.length ? [...new Set([all.at(0), all.at(-1)])] : []);
  const cell = (series) => ends(steps(series)).map(whole).join(" to ") || "–";
  return { id: "step", title: "Last step", style: "number", key: (s) => steps(s).at(-1), cell };
}

function sharedHparams() {
  const names = contents.hparams.filter((name) => !varying.includes(name));
  const pair = (name) =>
    element("div", {}, element("dt", {}, name), element("dd", {}, `${runs[0].hparams.get(name)}`));
  const summary = counted(names.length, "hyperparameter") + (runs.length > 1 ? " in common" : "");
  return names.length && disclosure(summary, element("dl", {}, names.map(pair)));
}
