// The histograms of each tag. A source is a directory of a run.

import { contents } from "report/contents.js";
import { unpack } from "report/packed.js";

const { shares, bins, blocks } = contents.histograms;
const byTag = new Map();

for (const block of blocks) {
  let start = 0;
  for (const [tag, kept, logged] of block.tags) {
    if (!byTag.has(tag)) byTag.set(tag, []);
    byTag.get(tag).push({ run: block.run, role: block.role, block, start, kept, logged });
    start += kept;
  }
}

export function sourcesOf(tag) {
  return byTag.get(tag) ?? [];
}

/** For each step: `quantile(share)`, and the `heights` of equal bins from `low` to `high`. */
export async function histogramsOf({ block, start, kept }) {
  const [steps, quantiles, shapes] = await Promise.all(
    [block.steps, block.quantiles, block.shapes].map(unpack),
  );
  return Array.from({ length: kept }, (_, offset) => {
    const row = start + offset;
    const quantile = (share) => quantiles[row * shares.length + shares.indexOf(share)];
    const heights = Array.from(shapes.subarray(row * bins, (row + 1) * bins), (h) => h / 255);
    const [low, high] = [quantile(shares.at(1)), quantile(shares.at(-2))];
    return { step: steps[row], quantile, heights, low, high };
  }).filter((histogram) => !Number.isNaN(histogram.low));
}
