// The errors between two runs, along the order of computation or along a curve.

import { axisTitle, themed, translucent } from "report/plot.js";
import { abridged, number, plain, shortened, whole } from "report/words.js";

// The colour and the meaning of each kind of point.
export const STANDINGS = {
  within: ["#2f6fde", "within rounding"],
  beyond: ["#d92d20", "beyond rounding"],
  after: ["#f0a35c", "after the first real change"],
};

/** `index` is the point to mark, or null. */
export function errorFigure(given, index, isCurve, width) {
  const { height, yaxis } = logAxis(given);
  const points = given.map((p, i) => ({ ...p, x: isCurve ? p.step : i, y: height(p.error) }));
  const [first, last] = [points.at(0).x, points.at(-1).x];
  const margin = Math.max((last - first) / 50, 0.5);
  const range = [first - margin, last + margin];
  const judged = points.filter((point) => point.standing !== "after");
  const limits = judged.map((point) => height(point.limit));
  const end = judged.at(-1).x + (isCurve ? margin : 0.5);
  const allowed = {
    x: [range[0], range[0], ...judged.map((point) => point.x), end, end],
    y: [yaxis.range[0], limits.at(0), ...limits, limits.at(-1), yaxis.range[0]],
    mode: "lines",
    line: { color: themed("border"), width: 1, shape: "hvh" },
    fill: "toself",
    fillcolor: translucent(themed("muted"), 0.12),
    hoverinfo: "skip",
  };
  const errors = {
    x: points.map((point) => point.x),
    y: points.map((point) => point.y),
    name: "error",
    mode: "lines+markers",
    line: { color: translucent(themed("muted"), 0.3), width: 1 },
    marker: {
      color: points.map((point) => STANDINGS[point.standing][0]),
      size: points.map((_, i) => (i === index ? 13 : points.length > 150 ? 4 : 7)),
      opacity: 1,
      line: { width: 0 },
    },
    text: points.map(hoverText),
    hovertemplate: "%{text}<extra></extra>",
  };
  const { xaxis, shapes } = isCurve
    ? { xaxis: { title: axisTitle("step") } }
    : phases(points, width);
  const annotations = index === null ? [] : [mark(points[index], range, yaxis.range, width)];
  return {
    data: [allowed, errors],
    layout: { xaxis: { ...xaxis, range }, yaxis, shapes, annotations },
  };
}

/** Powers of ten, with a place below them for zero and one above them for no distance at all. */
function logAxis(points) {
  const sizes = points.flatMap((p) => (p.standing === "after" ? [p.error] : [p.error, p.limit]));
  const powers = sizes.map(Math.log10).filter(Number.isFinite);
  const low = Math.floor(powers.reduce((a, b) => Math.min(a, b), -3));
  const high = Math.ceil(powers.reduce((a, b) => Math.max(a, b), low + 2));
  const stride = Math.ceil((high - low) / 8);
  const ticks = new Map([[low - stride, "identical"]]);
  for (let power = high; power >= low; power -= stride) ticks.set(power, number(10 ** power));
  const hasTop = points.some((point) => !Number.isFinite(point.error));
  if (hasTop) ticks.set(high + stride, "not comparable");
  // The mark's label has room of its own at the top.
  const range = [low - 1.5 * stride, high + (hasTop ? 2.6 : 1.6) * stride];
  return {
    height: (size) => (size < Infinity ? Math.max(Math.log10(size), low - stride) : high + stride),
    yaxis: { range, tickvals: [...ticks.keys()], ticktext: [...ticks.values()] },
  };
}

/** A border between each two kinds of tensor, and the names that fit. */
function phases(points, width) {
  const all = [];
  for (const { kind, x } of points) {
    if (all.at(-1)?.kind !== kind) all.push({ kind, first: x });
    all.at(-1).last = x;
  }
  const name = ({ kind }, i) => {
    if (kind === "weights") return i + 1 < all.length ? "starting weights" : "new weights";
    return kind === "activations" ? "outputs" : plain(kind);
  };
  const fits = ({ first, last }) => ((last - first + 1) / points.length) * width > 35;
  const line = { color: themed("border"), width: 1 };
  const border = (x) => ({ type: "line", x0: x, x1: x, yref: "paper", y0: 0, y1: 1, line });
  const ticktext = all.map((phase, i) => (fits(phase) ? name(phase, i).replace(" ", "<br>") : ""));
  const tickvals = all.map(({ first, last }) => (first + last) / 2);
  return {
    xaxis: { tickvals, ticktext, tickangle: 0, showgrid: false },
    shapes: all.slice(1).map(({ first }) => ({ ...border(first - 0.5), layer: "below" })),
  };
}

function hoverText({ label, step, error, limit, remark, standing }) {
  const explained = standing === "after" ? "" : `, rounding up to ${number(limit, 2)}`;
  const sizes = `step ${whole(step)}: error ${number(error, 2)}${explained}`;
  return [shortened(label, 80), sizes, remark].filter(Boolean).map(plain).join("<br>");
}

function mark({ x, y, label, error, remark, standing }, [left, right], [bottom, top], width) {
  const isAlarm = standing === "beyond";
  const name = abridged(label, Math.floor((width - 100) / 9));
  const room = Math.floor((width - 100) / 8);
  const facts = [Number.isFinite(error) && `error ${number(error, 2)}`, remark].filter(Boolean);
  const amount = facts.join(": ").length <= room ? facts.join(": ") : shortened(facts[0], room);
  // The label stands above its point, as far as it then stays within the chart.
  const letters = Math.max(name.length, amount.length);
  const inset = Math.min((4.5 * letters + 20) / (width - 100), 0.5) * (right - left);
  return {
    x,
    y,
    text: `<b>${plain(name)}</b><br>${plain(amount)}`,
    ax: Math.min(Math.max(x, left + inset), right - inset),
    ay: top - 0.06 * (top - bottom),
    axref: "x",
    ayref: "y",
    standoff: 7,
    arrowcolor: themed("text"),
    arrowwidth: 1.2,
    font: { color: themed(isAlarm ? "alarm" : "text"), size: 13 },
    bgcolor: themed(isAlarm ? "alarm-surface" : "surface"),
    bordercolor: themed(isAlarm ? "alarm" : "border"),
    borderpad: 4,
  };
}
