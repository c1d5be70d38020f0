// Two views of histograms over time. Each takes `{name, colour, histograms}` for one or two runs.

import { axisTitle, themed, translucent } from "report/plot.js";
import { number, plain, shortened, whole } from "report/words.js";

/** One shape for each step, with the latest in front. */
export function ridgeFigure(layers) {
  const steps = layers.flatMap(({ histograms }) => histograms.map((each) => each.step));
  const [first, last] = [Math.min(...steps), Math.max(...steps)];
  const most = Math.max(...layers.map(({ histograms }) => histograms.length));
  const height = ((last - first || 1) / Math.max(most - 1, 1)) * Math.min(1 + most / 12, 3);
  const ridges = layers.flatMap((layer) => layer.histograms.map((each) => ({ ...layer, ...each })));
  ridges.sort((a, b) => a.step - b.step);
  const opacity = layers.length > 1 ? 0.3 : 0.55;
  const data = ridges.map((ridge) => ridgeTrace(ridge, height, opacity));
  const tickvals = roundSteps(first, last);
  const yaxis = { autorange: "reversed", tickvals, tickformat: ",d", title: axisTitle("step") };
  return { data, layout: { xaxis: { title: axisTitle("value") }, yaxis } };
}

/** plotly's own ticks would go on above the first step, where the shapes reach. */
function roundSteps(first, last) {
  if (first === last) return [first];
  const least = Math.max((last - first) / 6, 1);
  const power = 10 ** Math.floor(Math.log10(least));
  const gap = power * [1, 2, 5, 10].find((factor) => factor * power >= least);
  const steps = Array.from({ length: 7 }, (_, i) => (Math.ceil(first / gap) + i) * gap);
  return steps.filter((step) => step <= last);
}

function ridgeTrace({ name, colour, step, heights, low, high, quantile }, height, opacity) {
  const width = high / heights.length - low / heights.length;
  // If nearly all values are equal, the shape is a line.
  const tops = width > 0 ? heights : [1];
  const [least, median, most] = [0, 0.5, 1].map((share) => number(quantile(share)));
  const facts = `median ${median}, from ${least} to ${most}`;
  return {
    x: [low, ...tops.map((_, i) => low + (i + 0.5) * width), high],
    y: [step, ...tops.map((top) => step - top * height), step],
    mode: "lines",
    fill: "toself",
    fillcolor: translucent(colour, opacity),
    line: { color: colour, width: width > 0 ? 1 : 3 },
    hoveron: "points",
    name: plain(name),
    hovertemplate: `${plain(shortened(name, 60))}<br>step ${whole(step)}: ${facts}<extra></extra>`,
  };
}

/** The median, with bands for the middle half, the middle 90% and all values. */
export function quantileFigure(layers) {
  const data = layers.flatMap(({ name, colour, histograms }) => {
    const x = histograms.map((each) => each.step);
    const curve = (share) => histograms.map((each) => each.quantile(share));
    const area = (share, opacity) => ({
      x: [...x, ...x.toReversed()],
      y: [...curve(share), ...curve(1 - share).reverse()],
      mode: "lines",
      fill: "toself",
      fillcolor: translucent(colour, opacity),
      line: { width: x.length > 1 ? 0.7 : 8, color: translucent(colour, 0.4) },
      hoverinfo: "skip",
    });
    const median = {
      x,
      y: curve(0.5),
      mode: "lines+markers",
      line: { color: colour, width: 2 },
      marker: { size: 4, line: { color: themed("surface") } },
      hovertemplate: `${plain(shortened(name, 60))}<br>%{x:,d}: median %{y:.4~g}<extra></extra>`,
    };
    return [area(0, 0.1), area(0.05, 0.18), area(0.25, 0.26), median];
  });
  return { data, layout: { xaxis: { title: axisTitle("step"), exponentformat: "B" } } };
}
