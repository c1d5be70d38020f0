// The warnings and notes, and what could not be checked.

import { contents, runs, warnings } from "report/contents.js";
import { button, disclosure, element, firstFew, layerName } from "report/dom.js";
import { placeOf } from "report/layer_data.js";
import { showLayer } from "report/layers.js";
import { counted, whole } from "report/words.js";

const { checked, unchecked } = contents.coverage;

export function findingsPanel() {
  const notes = contents.findings.filter((finding) => finding.level !== "warning");
  const asides = [
    notes.length && disclosure(counted(notes.length, "note"), firstFew(notes, 10, findingCard)),
    coverage(),
  ];
  return element(
    `div.findings.${warnings.length ? "alarming" : "calm"}`,
    { id: "findings" },
    element("h2", {}, headline()),
    firstFew(warnings, 2, findingCard),
    element("div.asides", {}, asides),
  );
}

function headline() {
  if (!warnings.length) {
    return checked.length ? "No warnings" : "Nothing could be checked";
  }
  const warned = new Set(warnings.map((warning) => warning.run)).size;
  const where = runs.length > 1 ? ` in ${whole(warned)} of ${counted(runs.length, "run")}` : "";
  return counted(warnings.length, "warning") + where;
}

function findingCard(finding) {
  const { check, level, subject, step, message, run } = finding;
  const place = placeOf(finding);
  const facts = [`step ${whole(step)}`, runs.length > 1 && runs[run].name].filter(Boolean);
  return element(
    `article.finding.${level === "warning" ? "warning" : "note"}`,
    {},
    element("h3", {}, element("span.check", {}, check), layerName(subject)),
    element("p.muted", {}, facts.join(" · ")),
    element("p", {}, message.replace(/^at step/, "At step")),
    place && button("Show this layer ↓", () => showLayer(place)),
  );
}

function coverage() {
  const lacking = new Set(unchecked.flatMap((each) => each.checks));
  const lines = unchecked.map(({ reason, checks, runs: count }) => {
    const where = count < runs.length ? ` in ${counted(count, "run")}` : "";
    return `Not checked${where} (${reason}): ${checks.join(", ")}.`;
  });
  if (checked.length) lines.unshift(`Checked: ${checked.join(", ")}.`);
  const summary = `${counted(checked.length, "check")} ran` +
    (lacking.size ? `, ${lacking.size} could not` : "");
  return lines.length && disclosure(summary, ...lines.map((line) => element("p", {}, line)));
}
