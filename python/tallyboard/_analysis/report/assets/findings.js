// The warnings and notes, and what could not be checked.

import { contents, runs, warnings } from "report/contents.js";
import { button, disclosure, element, fill, firstFew, layerName } from "report/dom.js";
import { placeOf } from "report/layer_data.js";
import { showLayer } from "report/layers.js";
import { swatch } from "report/legend.js";
import { follow, view } from "report/view.js";
import { counted, whole } from "report/words.js";

const { checked, unchecked } = contents.coverage;
// There the loss stands below the warnings, and should still be on the first screen.
const isNarrow = globalThis.matchMedia("(max-width: 960px)").matches;
const MOST_NAMES = 4;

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
    warnedNames(),
    firstFew(firstOfEachRunAhead(warnings), isNarrow ? 1 : 2, findingCard),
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

/** The runs or groups that have a warning, if the cards in view cannot name them all. */
function warnedNames() {
  const line = element("p.warned");
  follow(() => {
    const warned = view.series.filter((series) => series.warnings.length);
    const entry = ({ colour, name }) => element("span", {}, swatch(colour), name);
    const rest = warned.length > MOST_NAMES && `and ${whole(warned.length - MOST_NAMES)} more`;
    fill(line, warned.slice(0, MOST_NAMES).map(entry), rest);
  });
  return new Set(warnings.map((warning) => warning.run)).size > 1 && line;
}

/** A run's later warnings often follow from its first. */
function firstOfEachRunAhead(findings) {
  const firsts = findings.filter((finding, i) => finding.run !== findings[i - 1]?.run);
  return [...new Set([...firsts, ...findings])];
}

/** A message without the words that repeat its card's heading, such as "spike at step 5: ". */
function withoutOpening(message, step) {
  const rest = message.replace(new RegExp(`^(\\S+ )?at step ${step}[:,] `), "");
  // A word at the start may be a name, whose case matters.
  return rest.replace(/^(the|channel|one|an?) /, (word) => word[0].toUpperCase() + word.slice(1));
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
    element("p", {}, withoutOpening(message, step)),
    place && button("Show this layer ↓", () => showLayer(place)),
  );
}

function coverage() {
  const lacking = [...new Set(unchecked.flatMap((each) => each.checks))];
  const partly = lacking.filter((check) => checked.includes(check)).length;
  const lines = unchecked.map(({ reason, checks, runs: count }) => {
    const where = count < runs.length ? ` in ${counted(count, "run")}` : "";
    return `Not checked${where} (${reason}): ${checks.join(", ")}.`;
  });
  if (checked.length) lines.unshift(`Checked: ${checked.join(", ")}.`);
  const summary = `${counted(checked.length, "check")} ran` +
    (partly ? ` (${partly} not on every run)` : "") +
    (lacking.length > partly ? `, ${lacking.length - partly} could not` : "");
  return lines.length && disclosure(summary, ...lines.map((line) => element("p", {}, line)));
}
