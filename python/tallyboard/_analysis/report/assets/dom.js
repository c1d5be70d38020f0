// Builds elements. A string always becomes a text node, so no name is ever read as markup.

const { document } = globalThis;

/** `name` is a tag with optional classes, such as "span.muted". Empty children are skipped. */
export function element(name, properties = {}, ...children) {
  const [tag, ...classes] = name.split(".");
  const made = Object.assign(document.createElement(tag), properties);
  made.classList.add(...classes);
  return fill(made, ...children);
}

export function fill(parent, ...children) {
  parent.replaceChildren();
  for (const child of children.flat(2)) {
    if (child) parent.append(child);
  }
  return parent;
}

export function button(text, onclick, properties = {}) {
  return element("button", { type: "button", onclick, ...properties }, text);
}

export function section(id, title, ...children) {
  return element("section", { id, ariaLabel: title }, element("h2", {}, title), ...children);
}

export function disclosure(summary, ...children) {
  return element("details", {}, element("summary", {}, summary), ...children);
}

/** A layer's name, which breaks after its dots where the line is too short. */
export function layerName(name) {
  return element("code", {}, name.split(/(?<=[./])/).map((piece) => [piece, element("wbr")]));
}

/** A labelled drop-down list. `options` are pairs of a value and its text. */
export function menu(label, options, chosen, onchoose) {
  const list = element(
    "select",
    { ariaLabel: label, onchange: () => onchoose(options[list.selectedIndex][0]) },
    options.map(([value, text]) => element("option", { selected: value === chosen }, text)),
  );
  return element("label.control", {}, element("span", {}, label), list);
}

/** Like `menu`, with all options in view. */
export function switcher(label, options, chosen, onchoose) {
  const buttons = options.map(([value, text]) => {
    const choose = (event) => {
      for (const each of buttons) each.ariaPressed = each === event.currentTarget;
      onchoose(value);
    };
    return button(text, choose, { ariaPressed: value === chosen });
  });
  const group = element("span.switcher", { role: "group", ariaLabel: label }, buttons);
  return element("span.control", {}, element("span", {}, label), group);
}

/** The first items as elements, and a button for more. */
export function firstFew(items, count, make) {
  if (items.length <= count) return items.map(make);
  const rest = items.slice(count);
  const more = button(
    `Show ${rest.length.toLocaleString("en")} more`,
    () => more.replaceWith(...firstFew(rest, 200, make)),
  );
  more.classList.add("more");
  return [...items.slice(0, count).map(make), more];
}
