// Every chart, with a search. Cards are made as the reader scrolls.

import { contents } from "report/contents.js";
import { curveCard } from "report/curve_card.js";
import { charts } from "report/curves.js";
import { button, element, fill, section } from "report/dom.js";
import { histogramCard } from "report/histograms.js";
import { legend } from "report/legend.js";
import { discard } from "report/plot.js";
import { counted, shortened, whole } from "report/words.js";

const { IntersectionObserver } = globalThis;

const CARDS_AT_A_TIME = 24;
const MOST_PREFIXES = 16;

const entries = [
  ...charts.map((chart) => ({
    names: [chart.title, ...chart.metrics.map((metric) => metric.tag)],
    card: () => curveCard(chart),
  })),
  ...contents.histograms.tags.map((tag) => ({ names: [tag], card: () => histogramCard(tag) })),
];

export function gallerySection() {
  if (!entries.length) return undefined;
  const cards = element("div.cards");
  const end = element("div.end");
  const count = element("span.muted", { role: "status" });
  let waiting = [];
  const bottom = new IntersectionObserver((seen) => seen.at(-1).isIntersecting && addCards(), {
    rootMargin: "300px",
  });
  const addCards = () => {
    cards.append(...waiting.splice(0, CARDS_AT_A_TIME).map((entry) => entry.card()));
    // Observing anew gives a new report, also if the end is still in view.
    bottom.disconnect();
    if (waiting.length) bottom.observe(end);
  };
  const search = (text) => {
    box.value = text;
    waiting = matching(text);
    const all = counted(entries.length, "chart");
    count.textContent = text ? `${whole(waiting.length)} of ${all}` : all;
    discard(cards);
    fill(cards);
    addCards();
    if (gallery.getBoundingClientRect().top < 0) gallery.scrollIntoView();
  };
  const placeholder = "Search tags: words or a regular expression";
  const box = element("input", { type: "search", placeholder, ariaLabel: "Search tags" });
  box.oninput = () => search(box.value);
  const bar = element("div.search", {}, element("div", {}, box, count), legend());
  const gallery = section("charts", "Charts", bar, prefixes(search), cards, end);
  search("");
  return gallery;
}

/** The entries that have every word. If none has, the text may be a regular expression. */
function matching(text) {
  const words = text.toLowerCase().split(/\s+/);
  const having = (test) => entries.filter((entry) => entry.names.some(test));
  const found = having((name) => words.every((word) => name.toLowerCase().includes(word)));
  if (found.length) return found;
  try {
    const pattern = new RegExp(text, "i");
    return having((name) => pattern.test(name));
  } catch {
    return []; // It is no regular expression, or not yet.
  }
}

/** A shortcut to each group of tags. */
function prefixes(search) {
  const counts = new Map();
  for (const { names } of entries) {
    const [prefix] = names[0].match(/^[^/]+\//) ?? [];
    if (prefix) counts.set(prefix, (counts.get(prefix) ?? 0) + 1);
  }
  const shortcut = ([prefix, count]) => {
    const pattern = `^${prefix.replace(/[.*+?^${}()|[\]\\]/g, "\\$&")}`;
    const text = [shortened(prefix, 30), element("span.muted", {}, ` ${whole(count)}`)];
    return button(text, () => search(pattern));
  };
  const listed = [...counts].slice(0, MOST_PREFIXES).map(shortcut);
  return entries.length > 12 && element("div.prefixes", {}, listed);
}
