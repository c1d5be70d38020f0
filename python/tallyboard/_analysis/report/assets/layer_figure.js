// The map of layers against steps.

import { byChange, byValue } from "report/layer_colours.js";
import { natureOf } from "report/layer_data.js";
import { unpack } from "report/packed.js";
import { axisTitle, themed } from "report/plot.js";
import { abridged, number, plain, shortened, whole } from "report/words.js";

const LINE_HEIGHT = 14;
const MARGINS = 88;

export function mapHeight(map) {
  return MARGINS + Math.min(60 * map.tensors.length, 480);
}

/** `marks` are the rows that have a warning, and `zoom` has the ranges that are in view. */
export async function layerFigure({ map, measure, row, showsChange, zoom }, marks, width) {
  const rows = await rowsOf(map, measure);
  const nature = natureOf(measure);
  const { tickvals, ticktext, tickformat, ...colours } = (
    showsChange && nature ? byChange : byValue
  )(rows, nature);
  const broken = await rowsOf(map, "not_finite");
  const cells = { type: "heatmap", x: map.steps, y: [...rows.keys()] };
  const data = [
    {
      ...cells,
      ...colours,
      colorbar: { ...colourBar(width), tickvals, ticktext, tickformat },
      text: hoverTexts(map, rows, broken, nature),
      hovertemplate: "%{text}<extra></extra>",
    },
  ];
  const isBroken = broken.some((counts) => counts.some((count) => count > 0));
  if (isBroken) {
    const z = broken.map((counts) => counts.map((count) => (count > 0 ? 1 : null)));
    const colorscale = [0, 1].map((end) => [end, themed("text")]);
    data.push({ ...cells, z, colorscale, showscale: false, hoverinfo: "skip" });
  }
  const shown = zoom.rows ?? [rows.length - 0.5, -0.5];
  const outline = { color: themed("text"), width: 1 };
  const frame = { type: "rect", xref: "paper", x0: 0, x1: 1, y0: row - 0.5, y1: row + 0.5 };
  const layout = {
    margin: { l: 40, r: 12, t: 44, b: 40 },
    xaxis: { title: axisTitle("step"), showgrid: false, range: zoom.steps, ...stepTicks(map) },
    yaxis: { range: shown, showgrid: false, ...layerTicks(map, row, shown, width) },
    shapes: [{ ...frame, line: outline }],
    annotations: marks.map((mark) => annotation(mark, map)),
  };
  return { data, layout, isBroken };
}

function colourBar(width) {
  const place = { orientation: "h", x: 1, xanchor: "right", y: 1, yanchor: "bottom" };
  const size = { len: Math.min(500 / width, 1), thickness: 8 };
  return { ...place, ...size, ypad: 8, outlinewidth: 0, tickangle: 0 };
}

async function rowsOf(map, measure) {
  const values = measure in map.measures ? await unpack(map.measures[measure]) : [];
  const width = map.steps.length;
  return map.tensors.map((_, row) => Array.from(values.slice(row * width, (row + 1) * width)));
}

function hoverTexts({ tensors, steps, lastSteps }, rows, broken, nature) {
  const spans = steps.map((step, i) =>
    step === lastSteps[i] ? `step ${whole(step)}` : `steps ${whole(step)} to ${whole(lastSteps[i])}`
  );
  const amount = (value) => (nature === "share" ? `${number(100 * value, 3)}%` : number(value, 3));
  return rows.map((values, row) => {
    const name = plain(shortened(tensors[row].label, 80));
    return values.map((value, i) => {
      const count = broken[row][i];
      const text = Number.isNaN(value) ? "not measured" : amount(value);
      return `${name}<br>${spans[i]}: ${count > 0 ? `${whole(count)} NaN or infinite` : text}`;
    });
  });
}

function stepTicks({ steps }) {
  return steps.length <= 6 ? { tickvals: steps, tickformat: ",d" } : { exponentformat: "B" };
}

/** As many names as fit, and always that of the chosen layer. */
function layerTicks(map, chosen, [bottom, top], width) {
  const stride = Math.ceil(((bottom - top) * LINE_HEIGHT) / (mapHeight(map) - MARGINS));
  const tickvals = [...map.tensors.keys()].filter((row) => (row - chosen) % stride === 0);
  const length = Math.min(Math.floor(width / 17), 44);
  const ticktext = tickvals.map((row) => {
    const name = plain(abridged(map.tensors[row].label, length));
    return row === chosen ? `<b><span style="color:${themed("text")}">${name}</span></b>` : name;
  });
  return { tickvals, ticktext };
}

function annotation({ row, step, check }, { steps }) {
  const isLate = step > (steps.at(0) + steps.at(-1)) / 2;
  return {
    x: Math.min(Math.max(step, steps.at(0)), steps.at(-1)),
    y: row,
    text: plain(check),
    ax: isLate ? -70 : 70,
    ay: row < 2 ? 22 : -22,
    arrowcolor: themed("text"),
    arrowwidth: 1.2,
    arrowhead: 2,
    font: { color: themed("alarm"), size: 12 },
    bgcolor: themed("alarm-surface"),
    bordercolor: themed("alarm"),
  };
}
