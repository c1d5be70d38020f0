"""The scalars of all runs, in blocks that the page unpacks when a chart comes into view."""

import json
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tallyboard._analysis.report import charts
from tallyboard._analysis.report.charts import Metric
from tallyboard._analysis.report.omissions import Omissions
from tallyboard._analysis.report.packing import Packed, packed, packed_rising, rounded
from tallyboard._analysis.report.runs import Part
from tallyboard._analysis.report.thinning import fair_share, thin
from tallyboard._reading.feeding import size_of
from tallyboard._reading.listener import counted
from tallyboard._reading.names import escaped
from tallyboard._reading.table import Table, read_table

# More points than this in a curve make a chart slow, and show nothing more.
_MOST_POINTS, _FEWEST_POINTS = 5_000, 16
_POINTS_IN_A_BLOCK = 1 << 15


@dataclass
class _Curves:
    """A curve is a tag in one directory. Its points are `rows[start : start + length]`."""

    table: Table
    rows: NDArray[np.intp]
    starts: NDArray[np.intp]
    lengths: NDArray[np.intp]
    # When each curve's run began.
    origins: NDArray[np.float64]


def curves_section(
    parts: list[Part],
    wanted: Callable[[str], bool],
    superseded: bool,
    room: int,
    omissions: Omissions,
) -> dict[str, Any]:
    """The charts and their curves, thinned to about `room` bytes."""
    parts = [part for part in parts if any(map(wanted, part.directory.tags("scalars")))]
    sources = [part.directory.source for part in parts]
    omissions.begin("reading scalars", size_of(sources))
    table = read_table(sources, "scalars", wanted, superseded, omissions)
    keys = np.arange(len(parts)).repeat(table.rows_in_run) * len(table.names) + table.tags
    rows = np.argsort(keys, kind="stable")
    starts = np.flatnonzero(np.diff(keys[rows], prepend=-1))
    lengths = np.diff(starts, append=len(rows))
    part_of, tag_of = np.divmod(keys[rows[starts]], max(len(table.names), 1))
    metrics = [
        Metric(table.names[tag], parts[part].role)
        for part, tag in zip(part_of.tolist(), tag_of.tolist(), strict=True)
    ]
    longest: Counter[Metric] = Counter()
    for metric, length in zip(metrics, lengths.tolist(), strict=True):
        longest[metric] = max(longest[metric], length)
    listed = charts.charts_of(longest)
    numbers = {m: n for n, m in enumerate(m for chart in listed for m in chart.metrics)}
    metric_of = np.array([numbers[metric] for metric in metrics], np.intp)
    order = np.argsort(metric_of, kind="stable")
    run_of = np.array([part.run for part in parts], np.intp)[part_of[order]]
    curves = _Curves(table, rows, starts[order], lengths[order], _origins(table, parts)[run_of])
    last = rows[curves.starts + curves.lengths - 1]
    leading = charts.leading(listed, longest)
    section = {
        "charts": [_described(chart) for chart in listed],
        "leading": leading,
        "tabled": charts.tabled(listed, leading),
        "opensOnLoss": any(charts.is_loss(listed[number]) for number in leading),
        "metrics": packed_rising(metric_of[order]),
        "runs": packed(run_of),
        "logged": packed(curves.lengths),
        "lastValues": packed(table.numbers[last]),
        "lastSteps": packed(table.steps[last].astype(np.float64)),
    }
    blocks, kept = _fitted_blocks(curves, max(room - len(json.dumps(section)), 0), omissions)
    return section | {"kept": packed(kept), "blocks": blocks}


def _described(chart: charts.Chart) -> list[Any]:
    """The title, and each metric's tag, role and split. A tag that is the title is left empty."""
    metrics = [
        [
            "" if metric.tag == chart.title else escaped(metric.tag),
            escaped(metric.role),
            metric.split,
        ]
        for metric in chart.metrics
    ]
    return [escaped(chart.title), *metrics]


def _origins(table: Table, parts: list[Part]) -> NDArray[np.float64]:
    """The first wall time of each run. Some writers leave it at zero."""
    origins = np.full(max((part.run for part in parts), default=0) + 1, np.inf)
    ends = np.cumsum(table.rows_in_run, dtype=np.intp)
    for part, times in zip(parts, np.split(table.times, ends), strict=False):
        origins[part.run] = times.min(where=times > 0, initial=origins[part.run])
    return origins


def _fitted_blocks(
    curves: _Curves, room: int, omissions: Omissions
) -> tuple[list[dict[str, Any]], NDArray[np.intp]]:
    """The blocks, and how many points each curve has kept. Their size is known only by trying."""
    # A noisy float32 takes about five bytes of text.
    most = fair_share(curves.lengths, room // 4)
    while True:
        most = min(max(most, _FEWEST_POINTS), _MOST_POINTS)
        omissions.begin("packing curves", len(curves.rows))
        blocks, kept = _blocks(curves, most, omissions)
        size = sum(len(column["data"]) for block in blocks for column in block["columns"].values())
        if size <= room or most == _FEWEST_POINTS:
            break
        # The margin is for the means, which a curve gets once it is thinned.
        most = min(fair_share(kept, int(0.7 * kept.sum() * room / size)), most - 1)
    if thinned := int((kept < curves.lengths).sum()):
        omissions.add(
            f"Thinned {counted(thinned, 'curve')} with over {most:,} points, which leaves "
            f"{kept.sum():,} of all {len(curves.rows):,} points. Each stretch of such a curve "
            "keeps its lowest and highest value, and any NaN or infinity. Smoothing and means over "
            "runs use each stretch's mean."
        )
    return blocks, kept


def _blocks(
    curves: _Curves, most: int, omissions: Omissions
) -> tuple[list[dict[str, Any]], NDArray[np.intp]]:
    numbers = np.cumsum(curves.lengths.clip(max=most)) // _POINTS_IN_A_BLOCK
    firsts = np.flatnonzero(np.diff(numbers, prepend=-1)).tolist()
    blocks, kept = [], curves.lengths.copy()
    for first, end in zip(firsts, [*firsts[1:], len(kept)], strict=False):
        columns, kept[first:end] = _columns(curves, slice(first, end), most)
        blocks.append({"curves": end - first, "columns": columns})
        omissions.advance(int(curves.lengths[first:end].sum()))
    return blocks, kept


def _columns(curves: _Curves, span: slice, most: int) -> tuple[dict[str, Packed], NDArray[np.intp]]:
    table, lengths = curves.table, curves.lengths[span]
    shifts = curves.starts[span] - (np.cumsum(lengths) - lengths)
    rows = curves.rows[np.arange(lengths.sum()) + shifts.repeat(lengths)]
    columns = {}
    if lengths.max() > most:
        indices, kept, means = thin(table.numbers[rows], lengths, most)
        columns["means"] = packed(rounded(np.where((kept < lengths).repeat(kept), means, 0), 24))
        rows, lengths = rows[indices], kept
    with np.errstate(all="ignore"):
        milliseconds = np.round(1000 * (table.times[rows] - curves.origins[span].repeat(lengths)))
    columns["steps"] = packed_rising(table.steps[rows])
    columns["times"] = packed_rising(np.nan_to_num(milliseconds, posinf=0).clip(min=0))
    columns["values"] = packed(table.numbers[rows])
    return columns, lengths
