"""How many equal bins each of numpy's named rules asks for.

Widths are computed in numpy's order of operations, so that they round alike.
"""

import math
import sys
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tallyboard._histogram import spread
from tallyboard._input import arrays

# The rules whose number of bins to the range follows from the number of values alone.
_BY_SIZE: dict[str, Callable[[int], float]] = {
    "sqrt": np.sqrt,
    "sturges": lambda size: np.log2(size) + 1.0,
    "rice": lambda size: 2.0 * size ** (1.0 / 3),
}
NAMES = (*_BY_SIZE, "auto", "doane", "fd", "scott", "stone")

# Bounds on the relative rounding errors of our sums of powers, and of numpy's mean.
_SUM_ERROR = 1e-11
_MEAN_ERROR = 64 * sys.float_info.epsilon


def bin_count(name: str, values: Any, whole: spread.Extent) -> int:
    """The number of bins for `prepared` values, of which some are finite."""
    span = whole.high - whole.low
    if not span:
        return 1
    if name in _BY_SIZE:
        return _covering(span, span / _BY_SIZE[name](whole.size))
    if name == "fd":
        return _covering(span, _fd_width(values, whole))
    if name == "auto" and math.isfinite(span):
        return _covering(span, _auto_width(_fd_width(values, whole), span, whole.size))
    # Outside this range, cubes overflow or vanish.
    if name in ("scott", "doane") and 1e-80 < span < 1e80:
        counts = _counts_by_moments(name, values, whole)
        if len(counts) == 1:
            return counts.pop()
    return len(np.histogram_bin_edges(_finite(values), name)) - 1


def _covering(span: float, width: float) -> int:
    return math.ceil(span / width) if width else 1


def _fd_width(values: Any, whole: spread.Extent) -> float:
    lower, upper = spread.quartiles(values, whole)
    return float(2.0 * (upper - lower) * whole.size ** (-1.0 / 3.0))


def _auto_width(fd_width: float, span: float, size: int) -> float:
    if _auto_is_limited():
        fd_width = max(fd_width, span / _BY_SIZE["sqrt"](size) / 2)
    elif not fd_width:
        fd_width = math.inf
    return min(fd_width, span / _BY_SIZE["sturges"](size))


@cache
def _auto_is_limited() -> bool:
    """Whether this numpy keeps "auto" to twice the bins of "sqrt", as its later versions do."""
    return len(np.histogram_bin_edges([0.0] * 63 + [1.0], "auto")) - 1 == 16


def _counts_by_moments(name: str, values: Any, whole: spread.Extent) -> set[int]:
    """The fewest and the most bins that numpy may choose, since it adds in another order."""
    size, span, mean = whole.size, whole.high - whole.low, whole.total / whole.size
    if name == "scott" and 2 * mean**2 < whole.squares / size:
        # Little cancels in this difference, which saves a pass.
        variance, third = whole.squares / size - mean**2, math.nan
    else:
        variance, third = spread.central_moments(values, whole)
    if variance <= 0 or size <= 2:
        return set()
    sigma = math.sqrt(variance)
    error = _SUM_ERROR + _MEAN_ERROR * abs(mean) / sigma
    if error > 0.01:
        return set()
    if name == "scott":
        width = (24.0 * math.pi**0.5 / size) ** (1.0 / 3.0) * sigma
        return {_covering(span, width * (1 + sign * error)) for sign in (-1, 1)}
    usual_skew = math.sqrt(6.0 * (size - 2) / ((size + 1.0) * (size + 3)))
    skew, skew_error = abs(third) / sigma**3, 4 * error * (1 + span / sigma)
    skews = {sign: max(skew + sign * skew_error, 0.0) for sign in (-1, 1)}
    return {
        math.ceil(1.0 + math.log2(size) + math.log2(1.0 + bound / usual_skew) + sign * _SUM_ERROR)
        for sign, bound in skews.items()
    }


def _finite(values: Any) -> NDArray[np.float64]:
    """A float64 copy of the finite ones among `prepared` values."""
    if isinstance(values, list):
        return np.concatenate([_finite(item) for item in values])
    if arrays.is_masked_array(values):
        values = values.compressed()
    flat = arrays.to_numpy(values).real.astype(np.float64).ravel(order="K")
    finite = np.isfinite(flat)
    return flat if finite.all() else flat[finite]
