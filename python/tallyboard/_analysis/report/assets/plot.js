// Gives figures to plotly, but only those that are in view.

import { element } from "report/dom.js";
import { plotlyLoaded } from "report/plotly_loader.js";

const { IntersectionObserver, ResizeObserver, document, getComputedStyle, matchMedia } = globalThis;

const MOST_KEPT = 60;
const plots = new WeakMap();
const drawn = new Set();
const nearby = new Set();
const darkness = matchMedia("(prefers-color-scheme: dark)");
let Plotly;
let isDrawing = false;

const CONFIG = {
  displaylogo: false,
  showTips: false,
  doubleClick: "autosize",
  typesetMath: false,
  modeBarButtons: [["zoom2d", "pan2d", "autoScale2d", "toImage"]],
};

const visibility = new IntersectionObserver(
  (entries) => {
    for (const { target, isIntersecting } of entries) {
      nearby[isIntersecting ? "add" : "delete"](target);
    }
    drawNearby();
  },
  { rootMargin: "100px" },
);

const sizes = new ResizeObserver((entries) => {
  for (const { target } of entries) {
    if (drawn.has(target) && plots.get(target).width !== target.clientWidth) redraw(target);
  }
});

darkness.addEventListener("change", () => [...drawn].forEach(redraw));

/** An element for a chart. `figure(width)` gives its `data` and `layout`, when they are needed. */
export function plot(label, figure, events = {}) {
  const target = element("div.plot", { role: "figure", ariaLabel: label, ariaBusy: true });
  plots.set(target, { figure, events, isStale: true });
  visibility.observe(target);
  sizes.observe(target);
  return target;
}

export function redraw(target) {
  plots.get(target).isStale = true;
  target.ariaBusy = true;
  queueMicrotask(drawNearby);
}

/** Frees the charts within an element that is about to be emptied. */
export function discard(parent) {
  for (const target of parent.querySelectorAll(".plot")) {
    visibility.unobserve(target);
    sizes.unobserve(target);
    nearby.delete(target);
    if (drawn.delete(target)) Plotly.purge(target);
  }
}

/** One of the style sheet's colours. */
export function themed(name) {
  return getComputedStyle(document.documentElement).getPropertyValue(`--${name}`);
}

export function translucent(colour, opacity) {
  const [red, green, blue] = colour.match(/\w\w/g).map((pair) => Number.parseInt(pair, 16));
  return `rgba(${red},${green},${blue},${opacity})`;
}

export function axisTitle(text) {
  return { text, standoff: 6 };
}

async function drawNearby() {
  if (isDrawing) return;
  isDrawing = true;
  Plotly = await plotlyLoaded;
  const next = () => [...nearby].find((target) => plots.get(target).isStale);
  for (let target = next(); target; target = next()) {
    await draw(target).catch(reportError);
    target.ariaBusy = plots.get(target).isStale;
    // The page stays responsive between two charts.
    await new Promise((resolve) => setTimeout(resolve));
  }
  isDrawing = false;
}

async function draw(target) {
  const state = plots.get(target);
  Object.assign(state, { isStale: false, width: target.clientWidth });
  const { data, layout } = await state.figure(state.width);
  if (!target.isConnected) return;
  const size = { width: state.width, height: target.clientHeight };
  await Plotly.react(target, data, { ...styled(layout), ...size }, CONFIG);
  if (!drawn.delete(target)) {
    for (const [name, handler] of Object.entries(state.events)) target.on(name, handler);
  }
  drawn.add(target);
  const oldest = [...drawn].find((each) => !nearby.has(each));
  if (drawn.size > MOST_KEPT && oldest) {
    drawn.delete(oldest);
    Plotly.purge(oldest);
    redraw(oldest);
  }
}

function styled(layout) {
  const axis = {
    gridcolor: themed("grid"),
    linecolor: themed("border"),
    zeroline: false,
    ticks: "",
    ticklabelstandoff: 3,
    automargin: true,
    exponentformat: "e",
    minorloglabels: "complete",
  };
  return {
    font: { family: themed("font"), size: 11, color: themed("muted") },
    margin: { l: 44, r: 12, t: 14, b: 34 },
    paper_bgcolor: themed("surface"),
    plot_bgcolor: themed("surface"),
    showlegend: false,
    hovermode: "closest",
    hoverlabel: { bgcolor: themed("surface"), font: { color: themed("text") }, align: "left" },
    modebar: { bgcolor: themed("surface"), color: themed("border"), activecolor: themed("muted") },
    // On a touch screen, a drag must scroll the page. The chart's buttons turn zooming on.
    dragmode: matchMedia("(pointer: coarse)").matches ? false : "zoom",
    ...layout,
    xaxis: { ...axis, showline: true, ...layout.xaxis },
    yaxis: { ...axis, ...layout.yaxis },
  };
}
