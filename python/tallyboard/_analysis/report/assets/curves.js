// The charts of scalars. A chart has metrics, and a metric has a curve for each run.

import { meanAndDeviation } from "report/averages.js";
import { contents } from "report/contents.js";
import { unpack } from "report/packed.js";

const packed = contents.curves;
const [metricOf, runOf, logged, kept, lastValues, lastSteps] = await Promise.all(
  ["metrics", "runs", "logged", "kept", "lastValues", "lastSteps"].map((n) => unpack(packed[n])),
);

export const charts = packed.charts.map(([title, ...described]) => {
  const metrics = described.map(([tag, role, split]) => ({ tag: tag || title, role, split }));
  const hasOneTag = metrics.every((metric) => metric.tag === title);
  for (const metric of metrics) {
    const role = metric.role === "train" && metrics.length === 1 ? "" : metric.role;
    metric.name = role ? `${metric.tag} (${role})` : metric.tag;
    metric.label = hasOneTag ? role || metric.tag : metric.name;
    metric.curves = [];
  }
  return { title, metrics };
});

const metrics = charts.flatMap((chart) => chart.metrics);
let index = 0;
for (const block of packed.blocks) {
  let start = 0;
  for (const end = index + block.curves; index < end; index++) {
    metrics[metricOf[index]].curves.push({
      run: runOf[index],
      logged: logged[index],
      kept: kept[index],
      lastValue: lastValues[index],
      lastStep: lastSteps[index],
      columns: block.columns,
      start,
    });
    start += kept[index];
  }
}

export const leading = packed.leading.map((number) => charts[number]);
export const tabled = packed.tabled.map((number) => charts[number]);
export const pointCount = logged.reduce((sum, count) => sum + count, 0);

/** The metric that ranks the runs: the validation loss, or else the loss. */
export const rankingMetric = packed.opensOnLoss
  ? (leading[0].metrics.find((metric) => metric.split === "validation") ?? leading[0].metrics[0])
  : undefined;

/** A curve's points. In a thinned curve, `values` are extremes, and `means` are what is usual. */
export async function pointsOf(curve) {
  const names = ["steps", "times", "values", curve.kept < curve.logged ? "means" : "values"];
  const columns = await Promise.all(names.map((name) => unpack(curve.columns[name])));
  const [steps, times, values, means] = columns.map((column) =>
    column.subarray(curve.start, curve.start + curve.kept)
  );
  return { steps, times, values, means, stride: curve.logged / curve.kept };
}

/** The last values of some runs: the mean and deviation of the finite ones, and the others. */
export function lastOf(metric, runs) {
  metric.byRun ??= new Map(metric.curves.map((curve) => [curve.run, curve]));
  const curves = runs.map((run) => metric.byRun.get(run)).filter(Boolean);
  if (!curves.length) return undefined;
  const values = curves.map((curve) => curve.lastValue);
  const finite = values.filter(Number.isFinite);
  return {
    ...meanAndDeviation(finite),
    count: values.length,
    others: values.filter((value) => !Number.isFinite(value)),
    steps: curves.map((curve) => curve.lastStep),
  };
}
