"""What `tallyboard export` can write besides scalars: hyperparameters and histograms."""

import json
import math
from collections import defaultdict
from dataclasses import replace
from typing import Any

import numpy as np

from tallyboard import _native
from tallyboard._cli.export_shapes import Hparams
from tallyboard._histogram.value import wrap
from tallyboard._reading.table import Table, objects

_STATISTICS = ("num", "min", "max", "mean", "std")


def hparams_by_run(hparams: Table, runs: list[str]) -> Hparams:
    """Each hyperparameter's value in each of `runs`. One of mixed types becomes text."""
    found: dict[str, dict[str, Any]] = defaultdict(dict)
    run_of = objects(hparams.runs).repeat(hparams.rows_in_run)
    for run, name, value in zip(run_of, hparams.names, hparams.points, strict=True):
        found[name][run] = value
    columns = {}
    for name in sorted(found):
        values = [found[name].get(run) for run in runs]
        types = {type(value) for value in values if value is not None}
        if types not in ({float}, {bool}):
            values = [v if v is None or isinstance(v, str) else json.dumps(v) for v in values]
        if types:
            columns[name] = objects(values)
    return columns


def statistics_as_scalars(histograms: Table) -> Table:
    """For a histogram `w`, the scalars `w/num`, `w/min` and so on."""
    each = len(_STATISTICS)
    return replace(
        histograms,
        rows_in_run=[each * rows for rows in histograms.rows_in_run],
        names=[f"{name}/{statistic}" for name in histograms.names for statistic in _STATISTICS],
        tags=(histograms.tags[:, None] * each + np.arange(each)).astype(np.uint32).ravel(),
        steps=histograms.steps.repeat(each),
        times=histograms.times.repeat(each),
        numbers=np.array(list(map(_statistics_of, histograms.points)), np.float64).ravel(),
        points=[],
    )


def _statistics_of(point: Any) -> list[float]:
    if isinstance(point, _native.Histogram):
        histogram = wrap(point)
        return [getattr(histogram, statistic) for statistic in _STATISTICS]
    # The rows of a record that is no `Histogram` have only edges and counts.
    buckets = np.frombuffer(point).reshape(-1, 3).tolist()
    low, high = (buckets[0][0], buckets[-1][1]) if buckets else (math.nan, math.nan)
    return [sum(count for _, _, count in buckets), low, high, math.nan, math.nan]
