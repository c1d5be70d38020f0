"""Values of any kind to native histograms: in one call where they can be borrowed, or in pieces."""

from __future__ import annotations

from collections.abc import Mapping
from functools import reduce
from typing import Any, TypeVar

import numpy as np

from tallyboard import _arrays, _bins, _native, _tensors
from tallyboard._problems import INPUT_ERRORS

Key = TypeVar("Key")

# For when only the statistics matter: one pass, and no counters to speak of.
STATISTICS = _native.Bins.histc(1, 0, 1)


def histogram(values: object, rule: _native.Bins | str) -> _native.Histogram:
    """The histogram of the real part of `values`, which may be empty."""
    if not isinstance(rule, str) and (array := _arrays.borrow(values)) is not None:
        return _native.reduce(array, rule)
    values = _arrays.prepared(values)
    if isinstance(rule, str) or rule.needs_extent:
        low, high, size, *_ = _of_pieces(values, _bins.DEFAULT).stats
        if isinstance(rule, str):
            rule = _bins.estimated(rule, values, size, low, high) if size else _bins.DEFAULT
        if size:
            rule = rule.over(low, high)
    return _of_pieces(values, rule)


def histograms(
    jobs: Mapping[Key, tuple[object, _native.Bins | str]],
) -> dict[Key, _native.Histogram | Exception]:
    """`histogram` for each pair of values and rule, or the error that it raises for them."""
    results: dict[Key, _native.Histogram | Exception] = {}
    borrowed: dict[Key, tuple[_native.Array, _native.Bins]] = {}
    for key, (values, rule) in jobs.items():
        try:
            if not isinstance(rule, str) and (array := _arrays.borrow(values)) is not None:
                borrowed[key] = (array, rule)
            else:
                results[key] = histogram(values, rule)
        except INPUT_ERRORS as error:
            results[key] = error
    results.update(zip(borrowed, _native.reduce_all(list(borrowed.values())), strict=True))
    return {key: results[key] for key in jobs}


def require_values(histogram: _native.Histogram) -> _native.Histogram:
    """Raises if the histogram was made from no elements at all."""
    _, _, finite, _, _, nan_count, inf_count = histogram.stats
    if not (finite or nan_count or inf_count):
        raise ValueError("the input has no element")
    return histogram


def is_single(values: object) -> bool:
    """Whether a tensor's real parts are binned as float32 by the histc rule."""
    if not _tensors.is_tensor(values):
        return False
    dtype = values.dtype.to_real()
    return dtype.itemsize <= (4 if dtype.is_floating_point else 2)


def empty(rule: _native.Bins, *, single: bool) -> _native.Histogram:
    """The edges that `rule` gives to values that are `single` or not, with nothing counted."""
    return histogram(np.empty(0, np.float32 if single else np.float64), rule)


def with_stats(histogram: _native.Histogram, stats: _native._Stats) -> _native.Histogram:
    """The same buckets with other statistics."""
    return _native.Histogram(histogram.edges, histogram.counts, stats)


def _of_pieces(values: Any, rule: _native.Bins) -> _native.Histogram:
    parts = (_native.reduce(piece, rule) for piece in _arrays.pieces(values))
    first = next(parts, None) or histogram(np.empty(0), rule)
    return reduce(_native.Histogram.merged, parts, first)
