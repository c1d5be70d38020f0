// A Monitor's maps. A source is a directory of a run, and has a map for each kind of tensor.

import { contents } from "report/contents.js";

export const sources = contents.layers;

for (const map of sources.flatMap((source) => source.maps)) {
  map.tensors = map.tensors.map(([label, layer, tag]) => ({ label, layer, tag }));
}

const KINDS = new Map([
  ["activations", "outputs"],
  ["activation_gradients", "gradients of outputs"],
]);

// A size changes by a factor, and a share by a difference. Other measures are shown as they are.
const MEASURES = new Map([
  ["rms", ["root mean square", "size"]],
  ["largest", ["largest magnitude", "size"]],
  ["update_ratio", ["update ratio", "size"]],
  ["dead_share", ["share of dead channels", "share"]],
  ["zero_share", ["share of zeros", "share"]],
  ["outlier_ratio", ["highest channel over typical", "size"]],
  ["unchanged_share", ["share that a step left unchanged", "share"]],
  ["not_finite", ["NaN and infinite values"]],
  ["norm", ["norm", "size"]],
  ["std", ["standard deviation", "size"]],
  ["outlier_channel", ["index of the highest channel"]],
  ["count", ["number of values"]],
]);

// The measure that shows what a check has found, and the kind of tensor if that is not clear.
const EVIDENCE = new Map([
  ["update-ratio", ["update_ratio"]],
  ["outlier-channel", ["outlier_ratio"]],
  ["dead-units", ["dead_share"]],
  ["largest-magnitude", ["largest"]],
  ["zeros", ["zero_share"]],
  ["vanishing-gradient", ["rms", "gradients"]],
]);

export function kindName(map) {
  return KINDS.get(map.kind) ?? map.kind;
}

export function measureName(measure) {
  return MEASURES.get(measure)?.[0] ?? measure.replaceAll("_", " ");
}

/** "size", "share" or undefined. */
export function natureOf(measure) {
  return /_share$|flow$/.test(measure) ? "share" : MEASURES.get(measure)?.[1];
}

export function measuresOf(map) {
  const all = Object.keys(map.measures);
  return [...new Set([...[...MEASURES.keys()].filter((name) => all.includes(name)), ...all])];
}

/** The source, map, measure and row that show a finding, if it names a layer. */
export function placeOf(finding) {
  const source = sources.find((each) => each.run === finding.run);
  const [measure, kind] = EVIDENCE.get(finding.check) ?? ["rms"];
  const maps = (source?.maps ?? []).toSorted((a, b) => (b.kind === kind) - (a.kind === kind));
  // A subject is one name, or a list. A message may name the layer of a metric's fault.
  const names = [finding.subject, ...finding.subject.split(/,? /)];
  const quoted = Array.from(finding.message.matchAll(/'([^' ]+)'/g), (match) => match[1]);
  for (const name of [...names, ...quoted]) {
    for (const field of ["tag", "label", "layer"]) {
      for (const map of maps.filter((each) => measure in each.measures)) {
        const row = map.tensors.findIndex((tensor) => tensor[field] === name);
        if (row >= 0) return { source, map, measure, row };
      }
    }
  }
  return undefined;
}
