"""The `bins` and `max_bins` arguments."""

import operator
from typing import Any, TypeAlias

import numpy as np

from tallyboard import _native
from tallyboard._errors import converting, refused
from tallyboard._histogram import estimators
from tallyboard._input import arrays, tensors

# A native rule, or the name of a numpy rule, which needs the values first.
Rule: TypeAlias = _native.Bins | str

DEFAULT = _native.Bins.tensorflow()
# For when only the statistics matter: one pass, and no counters to speak of.
STATISTICS = _native.Bins.histc(1, 0, 1)


def rule(bins: Any) -> Rule:
    """The checked rule for `bins`."""
    if isinstance(bins, _native.Bins):
        return bins
    if isinstance(bins, str):
        if bins == "tensorflow":
            return DEFAULT
        if bins in estimators.NAMES:
            return bins
        names = ", ".join(["tensorflow", *estimators.NAMES])
        raise refused(ValueError(f"bins={bins!r} is not one of {names}"))
    if isinstance(bins, (list, tuple, range)) or getattr(bins, "ndim", 0) > 0:
        return _explicit(bins)
    return _native.Bins.equal(count(bins))


def rule_without_values(bins: Any) -> _native.Bins:
    """`rule`, for callers that cannot give numpy's rules all the values."""
    if isinstance(checked := rule(bins), str):
        raise refused(ValueError(f"bins must be 'tensorflow', a count or edges here, not {bins!r}"))
    return checked


def count(bins: Any) -> int:
    """A checked number of bins."""
    try:
        number = operator.index(bins)
    except TypeError:
        raise refused(TypeError(f"the number of bins must be an integer, not {bins!r}")) from None
    if not 1 <= number <= _native.MAX_BINS:
        raise refused(
            ValueError(f"the number of bins must be from 1 to {_native.MAX_BINS}, not {number}")
        )
    return number


def _explicit(bins: Any) -> _native.Bins:
    if len(bins) < 2:
        raise refused(IndexError(f"bins must have at least two edges, not {len(bins)}"))
    count(len(bins) - 1)
    with converting:
        edges = np.asarray(arrays.to_numpy(bins) if tensors.is_tensor(bins) else bins, np.float64)
    if edges.ndim != 1:
        raise refused(ValueError(f"bin edges must be one-dimensional, not of shape {edges.shape}"))
    return _native.Bins.edges(edges.tobytes())


def coarsened(histogram: _native.Histogram, max_bins: Any) -> _native.Histogram:
    """The histogram with neighbouring buckets joined as `max_bins` asks."""
    if max_bins is None or max_bins >= _native.MAX_BINS:
        return histogram
    if max_bins <= 0:
        kind = ValueError if max_bins else ZeroDivisionError
        raise refused(kind(f"max_bins must be positive, not {max_bins}"))
    with converting:
        return histogram.coarsened(operator.index(max_bins))
