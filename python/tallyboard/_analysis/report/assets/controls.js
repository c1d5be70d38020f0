// The bar at the top: links to the sections, and the choices that apply to all curves.

import { button, element, switcher } from "report/dom.js";
import { change, view } from "report/view.js";

export function topBar(sections) {
  const links = sections.map(({ id, ariaLabel }) => element("a", { href: `#${id}` }, ariaLabel));
  const scales = [
    ["auto", "Auto"],
    ["linear", "Linear"],
    ["log", "Log"],
  ];
  const axes = [
    ["steps", "Step"],
    ["times", "Time"],
  ];
  const choices = element(
    "div.choices",
    {},
    smoothing(),
    switcher("Scale", scales, view.scale, (scale) => change({ scale })),
    switcher("Against", axes, view.axis, (axis) => change({ axis })),
  );
  // A narrow screen has room for the choices only on request.
  const opener = button("Display", () => {
    opener.ariaExpanded = choices.classList.toggle("open");
  });
  opener.classList.add("opener");
  return element("div.top", {}, element("div.bar", {}, element("nav", {}, links), opener, choices));
}

function smoothing() {
  // The last few hundredths matter most, so the slider has steps of its own.
  const weights = [0, 0.3, 0.6, 0.8, 0.9, 0.95, 0.98, 0.99, 0.995, 0.999];
  const shown = element("output", {}, "off");
  const slider = element("input", { type: "range", max: weights.length - 1, value: 0 });
  slider.ariaLabel = "Smoothing";
  slider.oninput = () => {
    shown.textContent = weights[slider.value] || "off";
    change({ smoothing: weights[slider.value] });
  };
  return element("label.control", {}, element("span", {}, "Smoothing"), slider, shown);
}
