// Puts the page together.

import { comparisonSection } from "report/comparison.js";
import { contents, runs } from "report/contents.js";
import { topBar } from "report/controls.js";
import { charts, pointCount } from "report/curves.js";
import { disclosure, element, firstFew, section } from "report/dom.js";
import { gallerySection } from "report/gallery.js";
import { layersSection } from "report/layers.js";
import { overviewSection } from "report/overview.js";
import { runsSection } from "report/table.js";
import { counted, whole } from "report/words.js";

const { document } = globalThis;

function heading() {
  const { omissions, title, version } = contents;
  const facts = [
    counted(runs.length, "run"),
    counted(charts.length + contents.histograms.tags.length, "chart"),
    counted(pointCount, "point"),
  ];
  const items = firstFew(omissions, 20, (sentence) => element("li", {}, sentence));
  const summary = `What is thinned or left out (${whole(omissions.length)})`;
  return element(
    "header.heading",
    {},
    element("h1", {}, title),
    element("p.muted", { title: `Written by tallyboard ${version}` }, facts.join(" · ")),
    omissions.length && disclosure(summary, element("ul", { id: "omissions" }, items)),
  );
}

function textsSection() {
  const entry = ({ run, tag, step, text }) => {
    const where = element("span.muted", {}, ` ${runs[run].name}, step ${whole(step)}`);
    return disclosure([tag, where], element("pre", {}, text));
  };
  const entries = firstFew(contents.texts, 5, entry);
  return entries.length && section("texts", "Texts", element("div.card.texts", {}, entries));
}

const middle = [runsSection(), layersSection()];
const sections = [
  contents.comparison && comparisonSection(contents.comparison),
  overviewSection(),
  // Of one run, the layers say more than the table.
  ...(runs.length > 1 ? middle : middle.reverse()),
  textsSection(),
  gallerySection(),
].filter(Boolean);

document
  .getElementById("loading")
  .replaceWith(topBar(sections), element("main", {}, heading(), sections));
