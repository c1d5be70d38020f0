// The section with the map of layers, and beside it the histograms of the chosen layer.

import { sourceName, warnings } from "report/contents.js";
import { element, fill, layerName, menu, section, switcher } from "report/dom.js";
import { sourcesOf } from "report/histogram_data.js";
import { histogramPanel } from "report/histograms.js";
import {
  kindName,
  measureName,
  measuresOf,
  natureOf,
  placeOf,
  sources,
} from "report/layer_data.js";
import { layerFigure, mapHeight } from "report/layer_figure.js";
import { discard, plot, redraw } from "report/plot.js";

const { document } = globalThis;

const MOST_MARKS = 3;
const marks = warnings.map((warning) => ({ ...warning, ...placeOf(warning) })).filter((m) => m.map);
const chosen = { showsChange: true };
const choices = element("div.choices");
const caption = element("p.key");
const details = element("div.card.layer");
const drawing = plot("Map of layers", figure, { plotly_click: click, plotly_relayout: zoom });

export function layersSection() {
  if (!sources.length) return undefined;
  const [source] = sources;
  const { map, measure, row } = marks[0] ?? { map: source.maps[0], measure: "rms", row: 0 };
  choose({ source: marks[0]?.source ?? source, map, measure, row });
  const mapCard = element("div.card.map", {}, choices, drawing, caption);
  return section("layers", "Layers", element("div.layers", {}, mapCard, details));
}

export function showLayer(place) {
  choose(place);
  document.getElementById("layers").scrollIntoView();
}

function choose(change) {
  if (change.map && change.map !== chosen.map) chosen.zoom = {};
  Object.assign(chosen, change);
  const measures = measuresOf(chosen.map);
  if (!measures.includes(chosen.measure)) [chosen.measure] = measures;
  drawing.style.height = `${mapHeight(chosen.map)}px`;
  renderChoices();
  renderDetails();
  redraw(drawing);
}

/** Goes to another map, and stays with the tensor or its layer if that map has it. */
function chooseMap(source, map) {
  const { label, layer } = chosen.map.tensors[chosen.row];
  const same = map.tensors.findIndex((tensor) => tensor.label === label);
  const row = same >= 0 ? same : map.tensors.findIndex((tensor) => tensor.layer === layer);
  choose({ source, map, row: Math.max(row, 0) });
}

function chooseSource(source) {
  chooseMap(source, source.maps.find((map) => map.kind === chosen.map.kind) ?? source.maps[0]);
}

function renderChoices() {
  const { source, map, measure, showsChange } = chosen;
  const named = (items, name) => items.map((item) => [item, name(item)]);
  const modes = [
    [true, "Change"],
    [false, "Value"],
  ];
  fill(
    choices,
    sources.length > 1 && menu("Run", named(sources, sourceName), source, chooseSource),
    menu("Tensors", named(source.maps, kindName), map, (other) => chooseMap(source, other)),
    menu("Measure", named(measuresOf(map), measureName), measure, (m) => choose({ measure: m })),
    natureOf(measure) && switcher("Colour", modes, showsChange, (m) => choose({ showsChange: m })),
  );
}

function renderDetails() {
  const { source, map, row } = chosen;
  const { tag, label } = map.tensors[row];
  const own = sourcesOf(tag).find(({ run, role }) => run === source.run && role === source.role);
  const rows = map.tensors.map((tensor, index) => [index, tensor.label]);
  const lacking = "The report has no histograms of this tensor.";
  discard(details);
  fill(
    details,
    element(
      "h3",
      {},
      element("span.muted", {}, `The ${kindName(map)} of `),
      layerName(label),
    ),
    menu("Layer", rows, row, (index) => choose({ row: index })),
    own ? histogramPanel(tag, own) : element("p.muted", {}, lacking),
  );
}

async function figure(width) {
  const own = marks.filter((mark) => mark.map === chosen.map).slice(0, MOST_MARKS);
  const made = await layerFigure(chosen, own, width);
  const isChange = chosen.showsChange && natureOf(chosen.measure);
  fill(
    caption,
    made.isBroken && element("span", {}, element("i.swatch.broken"), "NaN or infinite values"),
    element(
      "span.remark",
      {},
      isChange && "Colour is the change since each layer's first steps. ",
      "Click a layer for its histograms, and drag to zoom.",
    ),
  );
  return made;
}

function click({ points }) {
  choose({ row: points[0].y });
}

/** After a zoom, more names fit. */
function zoom(changes) {
  if (!Object.keys(changes).some((name) => name.includes("range"))) return;
  const inView = (axis) => (axis.autorange ? undefined : [...axis.range]);
  chosen.zoom = { steps: inView(drawing.layout.xaxis), rows: inView(drawing.layout.yaxis) };
  redraw(drawing);
}
