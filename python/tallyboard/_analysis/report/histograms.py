"""Histograms over time, each as a few quantiles and a coarse shape."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tallyboard import _native
from tallyboard._analysis.report.charts import natural
from tallyboard._analysis.report.omissions import Omissions
from tallyboard._analysis.report.packing import packed, rounded
from tallyboard._analysis.report.runs import Part
from tallyboard._analysis.report.thinning import fair_share
from tallyboard._histogram.value import wrap
from tallyboard._reading.feeding import size_of
from tallyboard._reading.listener import counted, some
from tallyboard._reading.names import escaped
from tallyboard._reading.table import read_table

# The shape covers the values from the second of these to the last but one.
SHARES = (0, 0.005, 0.05, 0.25, 0.5, 0.75, 0.95, 0.995, 1)
BINS = 40
# One takes about 70 bytes of text.
_BUDGET = 36_000
_MOST_STEPS, _FEWEST_STEPS = 40, 8


def histograms_section(
    parts: list[Part], wanted: Callable[[str], bool], superseded: bool, omissions: Omissions
) -> dict[str, Any]:
    """A block for each directory. If there is no room for all, the first are taken."""
    chosen, most = _within_budget(parts, wanted, omissions)
    omissions.begin("reading histograms", 2 * size_of(part.directory.source for part in chosen))
    blocks: list[dict[str, Any]] = []
    thinned = 0
    for part in chosen:
        source = part.directory.source
        table = read_table([source], "histograms", wanted, superseded, omissions)
        by_tag = defaultdict(list)
        for row, tag in enumerate(table.tags.tolist()):
            by_tag[table.names[tag]].append(row)
        logged = {tag: len(rows) for tag, rows in by_tag.items()}
        summaries = []
        for tag, rows in by_tag.items():
            rows[:] = _chosen_rows(rows, table.points, most)
            summaries += [_summary(*_buckets(table.points[row])) for row in rows]
            thinned += len(rows) < logged[tag]
            omissions.advance(size_of([source]) // len(by_tag))
        if summaries:
            quantiles, shapes = map(np.array, zip(*summaries, strict=True))
            blocks.append({
                "run": part.run,
                "role": escaped(part.role),
                "tags": [[escaped(tag), len(rows), logged[tag]] for tag, rows in by_tag.items()],
                "steps": packed(table.steps[[r for rows in by_tag.values() for r in rows]] + 0.0),
                "quantiles": packed(rounded(quantiles, 24)),
                "shapes": packed(shapes),
            })  # fmt: skip
    if blocks:
        omissions.add(
            f"Each histogram is reduced to {len(SHARES)} quantiles, with its minimum and maximum "
            f"among them, and to {BINS} bins over the middle 99% of its values. Both are "
            "estimated from the logged buckets."
        )
    if thinned:
        omissions.add(
            f"Of {counted(thinned, 'histogram tag')}, only {most} steps are shown: the first, the "
            "last, and the one with the widest range in each stretch between them."
        )
    tags = {tag for block in blocks for tag, _, _ in block["tags"]}
    return {"shares": SHARES, "bins": BINS, "tags": sorted(tags, key=natural), "blocks": blocks}


def _within_budget(
    parts: list[Part], wanted: Callable[[str], bool], omissions: Omissions
) -> tuple[list[Part], int]:
    """The directories whose histograms are shown, and how many steps a tag may have."""
    chosen: list[Part] = []
    left_out, counts, least = [], [], 0
    for part in parts:
        own = [count for tag, count in part.directory.tags("histograms").items() if wanted(tag)]
        least += sum(min(count, _FEWEST_STEPS) for count in own)
        if own and chosen and least > _BUDGET:
            left_out.append(repr(part.directory.source.name))
        elif own:
            chosen.append(part)
            counts += own
    if left_out:
        omissions.add(
            f"There was no room for the histograms of {some(left_out, len(left_out))}. "
            "Choose fewer with --runs or --tags."
        )
    return chosen, min(max(fair_share(np.array(counts), _BUDGET), _FEWEST_STEPS), _MOST_STEPS)


def _chosen_rows(rows: list[int], points: list[Any], most: int) -> list[int]:
    if len(rows) <= most:
        return rows
    stretches = np.array_split(rows[1:-1], most - 2)
    widest = [max(each.tolist(), key=lambda row: _width(points[row])) for each in stretches]
    return [rows[0], *widest, rows[-1]]


def _width(point: Any) -> float:
    if isinstance(point, _native.Histogram):
        return point.stats.max - point.stats.min
    edges, _ = _buckets(point)
    return float(edges[-1]) - float(edges[0])


def _buckets(point: Any) -> tuple[NDArray[np.float64], NDArray[Any]]:
    """Finite, rising edges and their counts."""
    if isinstance(point, _native.Histogram):
        return wrap(point)._within_values()
    buckets = np.frombuffer(point).reshape(-1, 3)
    buckets = buckets[np.isfinite(buckets).all(axis=1) & (buckets[:, 2] > 0)]
    if not len(buckets):
        return np.zeros(1), np.zeros(0)
    # The gap behind each bucket is a bucket with nothing in it.
    counts = np.column_stack([buckets[:, 2], np.zeros(len(buckets))]).ravel()[:-1]
    return np.sort(buckets[:, :2].ravel()), counts


def _summary(
    edges: NDArray[np.float64], counts: NDArray[Any]
) -> tuple[NDArray[np.float64], NDArray[np.uint8]]:
    """The quantiles, and the bins' heights from 0 to 255."""
    if not counts.any():
        return np.full(len(SHARES), np.nan), np.zeros(BINS, np.uint8)
    with np.errstate(all="ignore"):
        below = np.concatenate([[0], np.cumsum(counts / counts.max())])
        quantiles = np.interp(SHARES, below / below[-1], edges)
        quantiles[0], quantiles[-1] = edges[0], edges[-1]
        low, high = quantiles[1], quantiles[-2]
        reached = np.interp(low + (high - low) / BINS * np.arange(BINS + 1), edges, below)
        # Many values can be exactly the lowest one, as the zeros of a ReLU are.
        reached[0] = SHARES[1] * below[-1]
        heights = np.diff(reached).clip(min=0)
        return quantiles, np.nan_to_num(255 * heights / heights.max()).round().astype(np.uint8)
