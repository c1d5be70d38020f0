// What the reader has chosen to see. A series is a run, or a group of runs, with one colour.

import { contents, runs, warnings } from "report/contents.js";
import { lastOf, rankingMetric } from "report/curves.js";
import { byName } from "report/words.js";

const COLOURS = [
  ...["#2f6fde", "#f08a1c", "#1b9e77", "#a04fd6", "#e0508f"],
  ...["#17a8c4", "#9a6b3f", "#8aa514", "#6b7a90", "#d4ac0d"],
];
// More than these in one chart are slow to draw, and cannot be told apart.
const MOST_SHOWN_AT_FIRST = 20;
const MOST_WARNED_AT_FIRST = 3;
const listeners = [];

export const canGroup = contents.groups.some((group) => group.runs.length > 1);

export const view = {
  isGrouped: canGroup,
  band: "range",
  smoothing: 0,
  scale: "auto",
  axis: "steps",
  series: seriesOf(canGroup),
  // The charts whose last values the reader has added to the table.
  added: [],
};

export function change(choices) {
  Object.assign(view, choices);
  if ("isGrouped" in choices) view.series = seriesOf(view.isGrouped);
  for (const listener of listeners) listener();
}

/** Calls `render` now, and after each change. */
export function follow(render) {
  listeners.push(render);
  render();
}

export function show(series, isShown) {
  for (const each of series) each.isShown = isShown;
  change({});
}

export function colour(index) {
  return COLOURS[index % COLOURS.length];
}

/** The last loss, or infinity if there is none or a run has lost it. */
function lastLoss(series) {
  const last = rankingMetric && lastOf(rankingMetric, series.runs);
  return last && !last.others.length ? last.mean : Number.POSITIVE_INFINITY;
}

function seriesOf(isGrouped) {
  const groups = isGrouped ? contents.groups : runs.map(({ name }, i) => ({ name, runs: [i] }));
  const series = groups.map((group) => ({
    ...group,
    warnings: warnings.filter((warning) => group.runs.includes(warning.run)),
    loss: lastLoss(group),
  }));
  const best = series.toSorted((a, b) => a.loss - b.loss || 0);
  const warned = series.filter((each) => each.warnings.length).slice(0, MOST_WARNED_AT_FIRST);
  const count = series.length > MOST_SHOWN_AT_FIRST ? COLOURS.length : series.length;
  const shown = new Set([...new Set([...warned, ...best])].slice(0, count));
  series.sort((a, b) => shown.has(b) - shown.has(a) || byName(a.name, b.name));
  return series.map((each, i) => ({ ...each, colour: colour(i), isShown: shown.has(each) }));
}
