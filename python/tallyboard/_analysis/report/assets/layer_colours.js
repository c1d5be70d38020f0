// The colours of a map: `z` for each value, and the scale that explains them.

import { themed } from "report/plot.js";
import { number } from "report/words.js";

const finiteIn = (rows) => rows.flat().filter(Number.isFinite);
const largest = (values, least) => values.reduce((most, v) => Math.max(most, Math.abs(v)), least);
const mapped = (rows, convert) => rows.map((row) => row.map(convert));

/** Each layer against its own start, since the layers of a trained model differ by design. */
export function byChange(rows, nature) {
  return nature === "share" ? byDifference(rows) : byFactor(rows);
}

export function byValue(rows, nature) {
  const values = finiteIn(rows);
  const most = largest(values, 0) || 1;
  if (nature === "share") return { z: rows, ...sequential(0, most), tickformat: ".2~%" };
  if (values.some((value) => value < 0)) return { z: rows, ...diverging(most) };
  const least = values.reduce((low, value) => (value > 0 ? Math.min(low, value) : low), most);
  if (nature !== "size" || most < 30 * least) return { z: rows, ...sequential(0, most) };
  const [low, high] = [Math.floor(Math.log10(least)), Math.log10(most)];
  const stride = Math.ceil((high - low) / 6);
  const tickvals = Array.from({ length: 7 }, (_, i) => low + i * stride);
  const ticktext = tickvals.map((power) => number(10 ** power));
  const z = mapped(rows, (value) => Math.max(Math.log10(value), low));
  return { z, ...sequential(low, high), tickvals, ticktext };
}

/** The median of the first few values, so that one odd batch does not colour a whole row. */
function startOf(values) {
  const count = values.length >= 15 ? 5 : values.length >= 9 ? 3 : 1;
  return values.slice(0, count).sort((a, b) => a - b)[(count - 1) / 2];
}

function byFactor(rows) {
  const z = rows.map((row) => {
    const isSize = (value) => value > 0 && Number.isFinite(value);
    const [start, first] = [startOf(row.filter(isSize)), row.findIndex(isSize)];
    // A layer that starts at zero has not fallen to it.
    const factor = (value, i) => (value === 0 && i < first ? 1 : value / start);
    return row.map((value, i) => (start ? Math.log10(factor(value, i)) : value * 0));
  });
  // A factor of two stays pale, and one of a thousand or more has the full colour.
  const limit = Math.min(Math.ceil(largest(finiteIn(z), 1)), 3);
  const tickvals = Array.from({ length: 2 * limit + 1 }, (_, i) => i - limit);
  const factorText = (power) => `${power < 0 ? "÷" : "×"}${10 ** Math.abs(power)}`;
  const ticktext = tickvals.map((power) => (power ? factorText(power) : "same"));
  const clipped = mapped(z, (power) => Math.max(-limit, Math.min(power, limit)));
  return { z: clipped, ...diverging(limit), tickvals, ticktext };
}

function byDifference(rows) {
  const z = rows.map((row) => {
    const start = startOf(row.filter(Number.isFinite));
    return row.map((value) => value - start);
  });
  return { z, ...diverging(largest(finiteIn(z), 0.5)), tickformat: "+.0%" };
}

function diverging(limit) {
  const colours = ["#1c4fa8", "#6ea3e6", themed("unchanged"), "#f29a63", "#c4221b"];
  return { zmin: -limit, zmax: limit, colorscale: colours.map((each, i) => [i / 4, each]) };
}

function sequential(zmin, zmax) {
  const colours = [themed("unchanged"), "#8fc6d9", "#2f6fde", "#5b2a9d"];
  return { zmin, zmax, colorscale: colours.map((each, i) => [i / 3, each]) };
}
