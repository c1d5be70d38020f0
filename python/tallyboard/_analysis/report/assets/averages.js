// Smoothing, and the mean of curves whose steps differ.

const MOST_POINTS_IN_A_BAND = 4000;

/** The sample's standard deviation is undefined for one value. */
export function meanAndDeviation(values) {
  const mean = values.length ? values.reduce((sum, v) => sum + v / values.length, 0) : Number.NaN;
  if (values.length < 2) return { mean };
  const spread = values.reduce((sum, value) => Math.hypot(sum, value - mean), 0);
  return { mean, deviation: spread / Math.sqrt(values.length - 1) };
}

/** An exponential moving average with no bias at its start. What is not finite stays as it is. */
export function smoothed(values, weight) {
  let average = 0;
  let total = 0;
  return Float64Array.from(values, (value) => {
    if (!Number.isFinite(value)) return value;
    total = total * weight + 1;
    average = average * (1 - 1 / total) + value / total;
    return average;
  });
}

/**
 * The mean of several lines `{x, y, extremes}`, with their range and deviation. Each line counts
 * from its first point to its last, and is interpolated in between. `count` says how many do.
 */
export function band(lines) {
  const sorted = lines.map(risingInX);
  const x = commonGrid(sorted);
  const columns = sorted.map((line) => interpolated(line.x, line.y, x));
  const result = { x, mean: [], deviation: [], low: [], high: [], count: [] };
  x.forEach((_, i) => {
    const values = columns.map((column) => column[i]).filter(Number.isFinite);
    const { mean, deviation = 0 } = meanAndDeviation(values);
    result.mean.push(mean);
    result.deviation.push(deviation);
    result.low.push(values.reduce((a, b) => Math.min(a, b), mean));
    result.high.push(values.reduce((a, b) => Math.max(a, b), mean));
    result.count.push(values.length);
  });
  for (const line of sorted) widen(result, line);
  return result;
}

function risingInX(line) {
  if (line.x.every((x, i) => !i || x >= line.x[i - 1])) return line;
  const order = Array.from(line.x.keys()).sort((a, b) => line.x[a] - line.x[b]);
  const [x, y, extremes] = [line.x, line.y, line.extremes].map((all) => order.map((i) => all[i]));
  return { x, y, extremes };
}

function commonGrid(lines) {
  const all = Float64Array.from(new Set(lines.flatMap((line) => Array.from(line.x)))).sort();
  const stride = Math.ceil(all.length / MOST_POINTS_IN_A_BAND);
  const ends = new Set(lines.flatMap((line) => [line.x.at(0), line.x.at(-1)]));
  return Array.from(all.filter((x, i) => i % stride === 0 || ends.has(x)));
}

function interpolated(xs, ys, grid) {
  let left = 0;
  return grid.map((x) => {
    while (xs[left + 1] <= x) left++;
    if (xs[left] === x) return ys[left];
    if (x < xs[left] || left + 1 === xs.length) return Number.NaN;
    const share = (x - xs[left]) / (xs[left + 1] - xs[left]);
    return ys[left] * (1 - share) + ys[left + 1] * share;
  });
}

/** The range takes in every point, also those between the grid's, so that no spike vanishes. */
function widen({ x, low, high }, line) {
  let i = 0;
  line.extremes.forEach((value, point) => {
    while (x[i] < line.x[point]) i++;
    if (!Number.isFinite(value)) return;
    if (!(low[i] <= value)) low[i] = value;
    if (!(high[i] >= value)) high[i] = value;
  });
}
