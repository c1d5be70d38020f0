// What the page opens on: the findings, the loss, and how the runs are grouped.

import { contents, runs, warnings } from "report/contents.js";
import { curveCard } from "report/curve_card.js";
import { lastOf, leading, rankingMetric } from "report/curves.js";
import { element, fill, switcher } from "report/dom.js";
import { findingsPanel } from "report/findings.js";
import { legend, swatch } from "report/legend.js";
import { lastValue } from "report/table.js";
import { canGroup, change, follow, view } from "report/view.js";
import { counted } from "report/words.js";

export function overviewSection() {
  const cards = leading.map((chart) => curveCard(chart, true));
  const charts = element("div.leading", {}, cards);
  const none = !cards.length && element("p.card.muted", {}, "This log has no scalars to draw.");
  const curves = element(
    "div.curves",
    {},
    rankingMetric && !contents.comparison && best(),
    legend(),
    none || charts,
  );
  if (canGroup) curves.append(grouping());
  const name = warnings.length ? "section.beside" : "section";
  return element(name, { id: "overview", ariaLabel: "Overview" }, findingsPanel(), curves);
}

function best() {
  const line = element("p.best");
  follow(() => {
    const [first, ...others] = view.series
      .filter((series) => lastOf(rankingMetric, series.runs))
      .sort((a, b) => a.loss - b.loss || 0);
    if (!others.length || !Number.isFinite(first.loss)) return fill(line);
    const name = element("strong", {}, swatch(first.colour), first.name);
    const last = lastOf(rankingMetric, first.runs);
    const value = element("span.value", {}, lastValue(last));
    // Seeds alone could explain such a lead.
    const close = others.filter((other) => other.loss - first.loss <= last.deviation);
    const rivals = close.length === 1 ? `${close[0].name} is` : `${close.length} others are`;
    const doubt = close.length && element("span.muted", {}, ` (${rivals} within that spread)`);
    fill(line, `Lowest last ${rankingMetric.name}: `, name, " with ", value, doubt);
  });
  return line;
}

function grouping() {
  const { groups, groupedBy } = contents;
  const rule = groupedBy.length ? `by ${groupedBy.join(" and ")}` : "seeds";
  const box = element("input", { type: "checkbox", checked: true });
  box.onchange = () => change({ isGrouped: box.checked });
  const text = `Group ${rule}: ${counted(runs.length, "run")} in ${
    counted(groups.length, "group")
  }`;
  const kinds = [
    ["range", "Lowest to highest"],
    ["deviation", "± 1 std"],
  ];
  const means = element(
    "span.means",
    {},
    switcher("Band", kinds, view.band, (band) => change({ band })),
    element("span.muted", {}, "A line is a mean. It is faint where a run has no value."),
  );
  follow(() => {
    means.hidden = !view.isGrouped;
  });
  return element("div.grouping", {}, element("label.control", {}, box, text), means);
}
