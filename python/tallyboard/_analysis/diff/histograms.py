"""How far apart two histogram records are."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tallyboard import _native

# Rounding may move a value by this share of the largest one, and so into another bucket.
_SLACK = 1e-4
_LEAST_ERROR = 1e-16


class _Buckets(NamedTuple):
    """The edges, the share of the values below each edge, and the statistics."""

    edges: NDArray[np.float64]
    below: NDArray[np.float64]
    total: float
    # The least and the greatest value, the mean and the root mean square. NaN if not recorded.
    extremes: tuple[float, float]
    moments: tuple[float, float]


def histogram_error(a: _native.Histogram | bytes, b: _native.Histogram | bytes) -> float:
    """The largest relative change of a statistic, or the share of values that clearly moved."""
    if _contents(a) == _contents(b):
        return 0.0
    first, second = _buckets(a), _buckets(b)
    with np.errstate(all="ignore"):
        largest = np.fmax.reduce(np.abs([*first.extremes, *second.extremes]))
        rms = np.fmax(first.moments[1], second.moments[1])
        errors = [
            abs(first.total - second.total) / np.float64(max(first.total, second.total)),
            *np.abs(np.subtract(first.extremes, second.extremes)) / largest,
            *np.abs(np.subtract(first.moments, second.moments)) / rms,
            _share_moved(first, second, _SLACK * np.nan_to_num(largest)),
            _share_moved(second, first, _SLACK * np.nan_to_num(largest)),
        ]
    return float(np.fmax.reduce([_LEAST_ERROR, *errors]))


def _contents(record: _native.Histogram | bytes) -> object:
    if not isinstance(record, _native.Histogram):
        return bytes(record)
    stats = record.stats
    # As text, NaN equals itself.
    return record.trimmed(), repr((stats.min, stats.max, stats.num, stats.sum, stats.sum_squares))


def _buckets(record: _native.Histogram | bytes) -> _Buckets:
    extremes = moments = math.nan, math.nan
    counts: NDArray[Any]
    if isinstance(record, _native.Histogram):
        edges, counts = np.frombuffer(record.edges), np.frombuffer(record.counts, np.int64)
        if (stats := record.stats).num:
            extremes = stats.min, stats.max
            moments = stats.sum / stats.num, abs(stats.sum_squares / stats.num) ** 0.5
    else:
        left, right, counts = np.frombuffer(record).reshape(-1, 3).T
        edges = np.concatenate([left[:1] if len(left) else [0.0], right])
    below = np.concatenate([[0.0], np.cumsum(counts)])
    with np.errstate(all="ignore"):
        return _Buckets(edges, below / below[-1], float(below[-1]), extremes, moments)


def _share_moved(a: _Buckets, b: _Buckets, slack: float) -> float:
    """At least this share of the values is larger in `b`, whatever the edges of the two."""
    next_edge = np.searchsorted(b.edges, a.edges + slack, "right").clip(max=len(b.edges) - 1)
    return float(np.max(a.below - b.below[next_edge]))
