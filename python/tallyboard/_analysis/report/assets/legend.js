// Which colour is which run or group. A click hides or shows it.

import { button, element, fill } from "report/dom.js";
import { follow, show, view } from "report/view.js";
import { shortened, whole } from "report/words.js";

const MOST_ENTRIES = 12;

export function legend() {
  const list = element("div.legend");
  follow(() => {
    const { series } = view;
    const shown = series.filter((each) => each.isShown);
    const listed = series.length > MOST_ENTRIES ? shown.slice(0, MOST_ENTRIES) : series;
    const rest = shown.length < series.length
      ? `${whole(shown.length)} of ${whole(series.length)} are drawn: choose in the table`
      : `and ${whole(series.length - listed.length)} more in the table`;
    const link = listed.length < series.length && element("a", { href: "#runs" }, rest);
    fill(list, series.length > 1 && listed.map(entry), link);
  });
  return list;
}

export function swatch(colour) {
  const dot = element("i.swatch");
  dot.style.background = colour;
  return dot;
}

function entry(series) {
  const size = series.runs.length > 1 && element("span.muted", {}, ` ×${series.runs.length}`);
  const content = [swatch(series.colour), shortened(series.name, 40), size];
  const properties = { ariaPressed: series.isShown, title: series.name };
  return button(content, () => show([series], !series.isShown), properties);
}
