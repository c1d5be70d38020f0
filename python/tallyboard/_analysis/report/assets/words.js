// Numbers and names as text.

export function number(value, digits = 4) {
  if (!Number.isFinite(value)) return Number.isNaN(value) ? "NaN" : value > 0 ? "inf" : "-inf";
  const size = Math.abs(value);
  if ((Number.isInteger(value) || size >= 1e4) && size < 1e7) return whole(value);
  if (size < 1e-3 || size >= 1e7) return value.toExponential(digits - 1).replace(/\.?0*e\+?/, "e");
  return String(Number(value.toPrecision(digits)));
}

export function whole(value) {
  return Math.round(value).toLocaleString("en");
}

export function counted(count, noun) {
  return `${whole(count)} ${noun}${count === 1 ? "" : "s"}`;
}

/** The end of a long name, which is the part that tells layers and runs apart. */
export function shortened(name, length) {
  const letters = [...name];
  return letters.length > length ? `…${letters.slice(1 - length).join("")}` : name;
}

/** A layer's name in little room. It keeps its block's number, as in "3.atten…query". */
export function abridged(name, length) {
  const letters = [...(name.length > length ? name.replace(/^\D*\.(?=\d)/, "…") : name)];
  if (letters.length <= length) return letters.join("");
  const head = Math.floor(length / 2);
  return [...letters.slice(0, head), "…", ...letters.slice(head + 1 - length)].join("");
}

/** Text for plotly, which reads some HTML, `%{…}` and `$…$` in labels. */
export function plain(text) {
  return text.replace(/[&<>%$]/g, (letter) => `&#${letter.charCodeAt(0)};`);
}

/** Sorts the numbers in names by their values, so that `lr0.03` comes before `lr0.1`. */
export function byName(a, b) {
  const [left, right] = [a, b].map((name) => name.split(/(\d+(?:\.\d+)?(?:e-\d+)?)/));
  for (let i = 0; i < Math.min(left.length, right.length); i++) {
    const order = i % 2 ? left[i] - right[i] : left[i].localeCompare(right[i]);
    if (order) return order;
  }
  return left.length - right.length;
}
