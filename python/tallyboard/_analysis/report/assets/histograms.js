// The histograms of one tag: as a small card, and as a panel that can overlay two runs.

import { sourceName } from "report/contents.js";
import { enlarger } from "report/curve_card.js";
import { element, fill, menu } from "report/dom.js";
import { histogramsOf, sourcesOf } from "report/histogram_data.js";
import { quantileFigure, ridgeFigure } from "report/histogram_figures.js";
import { swatch } from "report/legend.js";
import { discard, plot } from "report/plot.js";
import { colour } from "report/view.js";
import { whole } from "report/words.js";

const PRECISION = "Only the extremes are exact. An outlier can widen a log's buckets, and one " +
  "wide bucket is drawn as a flat top.";

// The overlaid directory stays chosen from one layer to the next.
let overlaidBlock;

export function histogramCard(tag) {
  const sources = sourcesOf(tag);
  const body = element("div");
  const render = (isLarge) => {
    discard(body);
    if (isLarge) return fill(body, histogramPanel(tag, sources[0], true));
    const hint = sources.length > 1 && "enlarge for the other runs";
    const drawing = plot(tag, async () => ridgeFigure(await layersOf([sources[0]])));
    return fill(body, drawing, key([sources[0]], hint));
  };
  render(false);
  const header = element("header", {}, element("h3", {}, tag), enlarger(render));
  return element("article.card", {}, header, body);
}

export function histogramPanel(tag, firstSource, offersRuns = false) {
  const panel = element("div.histograms");
  const render = (source) => {
    const others = sourcesOf(tag).filter((each) => each !== source);
    const overlaid = others.find((each) => each.block === overlaidBlock);
    const shown = overlaid ? [source, overlaid] : [source];
    const options = (sources) => sources.map((each) => [each, sourceName(each)]);
    const overlay = (chosen) => {
      overlaidBlock = chosen?.block;
      render(source);
    };
    const menus = others.length && [
      offersRuns && menu("Run", options(sourcesOf(tag)), source, render),
      menu("Overlay", [[undefined, "no other run"], ...options(others)], overlaid, overlay),
    ];
    const figure = (caption, make) => {
      const drawing = plot(caption, async () => make(await layersOf(shown)));
      return element("figure", {}, element("figcaption", {}, caption), drawing);
    };
    discard(panel);
    fill(
      panel,
      element("div.choices", {}, menus, key(shown)),
      figure("Histograms over time, of the middle 99% of the values", ridgeFigure),
      figure("Median, with the middle 50%, 90% and 100% of the values", quantileFigure),
      element("p.key.muted", {}, PRECISION),
    );
  };
  render(firstSource);
  return panel;
}

function layersOf(sources) {
  const layer = async (source, i) => {
    return { name: sourceName(source), colour: colour(i), histograms: await histogramsOf(source) };
  };
  return Promise.all(sources.map(layer));
}

function key(sources, hint) {
  const entry = (source, i) => {
    const { kept, logged } = source;
    const steps = kept < logged && ` (${whole(kept)} of ${whole(logged)} steps)`;
    return element("span", {}, swatch(colour(i)), sourceName(source), steps);
  };
  return element("p.key", {}, sources.map(entry), hint && element("span.remark", {}, hint));
}
