// Turns the lines of a run or a group into plotly's traces.

import { band } from "report/averages.js";
import { translucent } from "report/plot.js";
import { plain, shortened } from "report/words.js";

// plotly drops larger values.
const LARGEST = 1e300;
const MOST_MARKERS = 40;

export function isDrawable(value) {
  return Math.abs(value) <= LARGEST;
}

/** A run's line. If it is smoothed, the values themselves stay faintly behind it. */
export function runTraces({ x, y, values, isSmoothed }, style) {
  const main = lineTrace(x, isSmoothed ? y : values, style);
  if (!isSmoothed) return [main];
  const line = { color: translucent(style.colour, 0.22), width: 1 };
  return [{ x, y: drawable(values), mode: "lines", line, hoverinfo: "skip" }, main];
}

/** A group's mean and band. The mean is faint where some of the runs have no value. */
export function groupTraces(lines, style, kind) {
  const { x, mean, deviation, low, high, count } = band(lines);
  const offset = (sign) => mean.map((middle, i) => middle + sign * deviation[i]);
  const [lower, upper] = kind === "range" ? [low, high] : [offset(-1), offset(1)];
  // A band that reaches below zero is cut off on a log scale.
  const floor = lower.map((value, i) => (style.isLog && value <= 0 ? low[i] : value));
  const inside = Array.from(x.keys()).filter(
    (i) => isDrawable(floor[i]) && isDrawable(upper[i]) && !(style.isLog && floor[i] <= 0),
  );
  const back = inside.toReversed();
  const area = {
    x: [...inside, ...back].map((i) => x[i]),
    y: [...inside.map((i) => upper[i]), ...back.map((i) => floor[i])],
    mode: "lines",
    line: { width: 0.5, color: translucent(style.colour, 0.25) },
    fill: "toself",
    fillcolor: translucent(style.colour, 0.15),
    hoverinfo: "skip",
  };
  const hover = {
    customdata: x.map((_, i) => [count[i], lower[i], upper[i]]),
    hovertemplate: `${nameOf(style)}<br>%{x:,.8~r}: mean %{y:.5~g} of %{customdata[0]} runs` +
      "<br>band from %{customdata[1]:.4~g} to %{customdata[2]:.4~g}<extra></extra>",
  };
  const ofAll = mean.map((value, i) => (count[i] === lines.length ? value : Number.NaN));
  const main = { ...lineTrace(x, ofAll, style), ...hover };
  const isPartial = count.some((each) => each > 0 && each < lines.length);
  const faint = isPartial && { ...lineTrace(x, mean, style), ...hover, opacity: 0.45 };
  return [area, faint, main].filter(Boolean);
}

/** A cross above the chart for each NaN or infinity. A long stretch of them gets a few. */
export function crossTrace({ x, values }, style) {
  const all = Array.from(values.keys()).filter((i) => !isDrawable(values[i]));
  if (!all.length) return undefined;
  const gap = Math.abs(x.at(-1) - x.at(0)) / 50;
  const shown = [];
  for (const i of all) {
    const isFirst = i === 0 || isDrawable(values[i - 1]);
    if (isFirst || Math.abs(x[i] - x[shown.at(-1)]) >= gap) shown.push(i);
  }
  return {
    x: shown.map((i) => x[i]),
    y: shown.map(() => 0.5),
    yaxis: "y2",
    mode: "markers",
    marker: { symbol: "x", size: 8, color: style.colour },
    text: shown.map((i) => String(values[i])),
    hovertemplate: `${nameOf(style)}<br>%{x:,.8~r}: %{text}<extra></extra>`,
  };
}

function lineTrace(x, values, style) {
  const y = drawable(values);
  const isGap = (i) => !(style.isLog ? y[i] > 0 : isDrawable(y[i]));
  // A point between two gaps has no line, so it needs a marker.
  const isMarked = (i) => y.length <= MOST_MARKERS || (isGap(i - 1) && isGap(i + 1));
  const sizes = Array.from(y, (_, i) => (!isGap(i) && isMarked(i) ? (y.length > 1 ? 5 : 8) : 0));
  return {
    x,
    y,
    name: nameOf(style),
    mode: sizes.some(Boolean) ? "lines+markers" : "lines",
    line: { color: style.colour, width: style.width, dash: style.dash },
    marker: { color: style.colour, size: sizes, opacity: 1, line: { width: 0 } },
    hovertemplate: `${nameOf(style)}<br>%{x:,.8~r}: %{y:.6~g}<extra></extra>`,
  };
}

function drawable(values) {
  return Float64Array.from(values, (value) => (isDrawable(value) ? value : Number.NaN));
}

function nameOf(style) {
  return style.names.map((name) => plain(shortened(name, 60))).join("<br>");
}
