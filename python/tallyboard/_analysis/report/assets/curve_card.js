// A chart of scalars, with its title and the key to its lines.

import { curveFigure, metricStyle } from "report/curve_figure.js";
import { button, element, fill } from "report/dom.js";
import { plot, redraw } from "report/plot.js";
import { change, follow, view } from "report/view.js";

const { document } = globalThis;

follow(() => document.querySelectorAll(".curve .plot").forEach(redraw));

export function curveCard(chart, isLeading = false) {
  const key = element("p.key");
  const drawing = plot(chart.title, async () => {
    const figure = await curveFigure(chart);
    const hasKey = chart.metrics.length > 1 || chart.metrics[0].label !== chart.title;
    const samples = hasKey ? chart.metrics.map((metric) => sample(chart, metric)) : [];
    fill(key, samples, element("span.remark", {}, figure.remarks.join(" · ")));
    return figure;
  });
  const tabulate = () => {
    change({ added: [...new Set([chart, ...view.added])] });
    document.getElementById("runs").scrollIntoView();
  };
  const actions = [
    !isLeading && button("To table", tabulate, { title: "Add the last values to the table" }),
    !isLeading && enlarger(),
  ];
  const header = element("header", {}, element("h3", {}, chart.title), actions);
  return element("article.card.curve", {}, header, drawing, key);
}

/** A button that gives its card the page's whole width. */
export function enlarger(ontoggle = () => {}) {
  return button("Enlarge", ({ currentTarget }) => {
    const isLarge = currentTarget.closest(".card").classList.toggle("large");
    currentTarget.textContent = isLarge ? "Shrink" : "Enlarge";
    ontoggle(isLarge);
  });
}

function sample(chart, metric) {
  const { colour, dash } = metricStyle(chart, metric);
  const line = element(`i.line.${dash}`);
  line.style.color = colour ?? "";
  return element("span", {}, line, metric.label);
}
