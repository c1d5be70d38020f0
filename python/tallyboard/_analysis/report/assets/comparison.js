// The result of `tallyboard diff`: the verdict, the errors as a chart, and the terminal's text.

import { element } from "report/dom.js";
import { errorFigure, STANDINGS } from "report/error_figure.js";
import { swatch } from "report/legend.js";
import { plot } from "report/plot.js";
import { whole } from "report/words.js";

export function comparisonSection(comparison) {
  const { verdict, headline, hint, text, points } = comparison;
  const mood = verdict === "different" ? "alarming" : "calm";
  return element(
    "section",
    { id: "comparison", ariaLabel: "Comparison" },
    element(`div.${mood}`, {}, element("h2", {}, headline)),
    hint && element("p.hint", {}, hint),
    points.length && errorCard(comparison),
    element("pre.card", {}, text),
  );
}

function errorCard({ verdict, name, points: given, index, isCurve }) {
  const jump = verdict === "different" ? index : null;
  const points = given.map((point, i) => {
    // JSON has no infinity, so these may come as text.
    const [error, limit] = [Number(point.error), Number(point.limit)];
    const isBeyond = i === jump || error > limit;
    // What follows from the first real change cannot be judged.
    const standing = jump !== null && i > jump ? "after" : isBeyond ? "beyond" : "within";
    return { ...point, error, limit, standing };
  });
  const title = isCurve
    ? `Relative difference of ${name}`
    : `Relative error at step ${whole(points[0].step)}, in the order of computation`;
  const entry = ([colour, label]) => element("span", {}, swatch(colour), label);
  const used = Object.keys(STANDINGS).filter((each) => points.some((p) => p.standing === each));
  const shade = ["var(--border)", "what rounding would explain"];
  return element(
    "div.card.errors",
    {},
    element("h3", {}, title),
    plot(title, (width) => errorFigure(points, index, isCurve, width)),
    element("p.key", {}, used.map((each) => entry(STANDINGS[each])), entry(shade)),
  );
}
