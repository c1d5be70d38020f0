"""The histogram as a value, and the two functions that make one."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tallyboard import _native
from tallyboard._errors import refused, warn
from tallyboard._histogram import bins as rules
from tallyboard._histogram import device, display
from tallyboard._histogram.reducer import Outcome
from tallyboard._input import arrays
from tallyboard._input.dynamo import untraced

# The statistics, in the order in which pickles store them.
STATISTICS = ("min", "max", "num", "sum", "sum_squares", "nan_count", "inf_count")


@untraced
class Histogram:
    """Exact bucket counts with the statistics of the same values. Immutable.

    Made by `histogram` and `histc`. Histograms with the same edges add with `+`. A histogram can
    be pickled, and passed to `add_histogram` in place of values. A notebook shows it as a picture.
    The statistics cover the finite values.
    """

    __module__ = "tallyboard"  # Pickles name the public path.
    __slots__ = ("_core", "_trimmed")
    __array_ufunc__ = None

    _core: _native.Histogram
    _trimmed: bool

    def __init__(self) -> None:
        raise TypeError("a Histogram is made by tallyboard.histogram() or tallyboard.histc()")

    @property
    def min(self) -> float:
        """The smallest finite value; NaN if there is none."""
        return self._core.stats.min if self.num else math.nan

    @property
    def max(self) -> float:
        """The largest finite value; NaN if there is none."""
        return self._core.stats.max if self.num else math.nan

    @property
    def num(self) -> int:
        """How many values are finite, whether or not a bucket took them."""
        return self._core.stats.num

    @property
    def sum(self) -> float:
        """The sum of the finite values, in float64."""
        return self._core.stats.sum

    @property
    def sum_squares(self) -> float:
        """The sum of their squares, in float64."""
        return self._core.stats.sum_squares

    @property
    def mean(self) -> float:
        """The mean of the finite values; NaN if there is none."""
        return min(max(self.sum / self.num, self.min), self.max) if self.num else math.nan

    @property
    def std(self) -> float:
        """The standard deviation of the finite values, as `numpy.std`; NaN if there is none.

        It comes from the two sums, so its error can reach about 1e-7 times the size of the mean.
        """
        if self.min == self.max:
            return 0.0
        variance = self.sum_squares / self.num - self.mean * self.mean if self.num else math.nan
        return math.sqrt(max(variance, 0))

    @property
    def nan_count(self) -> int:
        """How many values are NaN."""
        return self._core.stats.nan_count

    @property
    def inf_count(self) -> int:
        """How many values are infinite."""
        return self._core.stats.inf_count

    @property
    def bucket_limits(self) -> list[float]:
        """The right edge of each bucket in `bucket_counts`."""
        limits = self._core.trimmed()[0] if self._trimmed else self._core.edges[8:]
        return list(memoryview(limits).cast("d"))

    @property
    def bucket_counts(self) -> list[int]:
        """The counts. `histc` gives every bin. `histogram` gives what a record holds: one empty
        bucket, and then the buckets from the first in use to the last."""
        counts = self._core.trimmed()[1] if self._trimmed else self._core.counts
        return memoryview(counts).cast("q").tolist()

    @property
    def edges(self) -> NDArray[np.float64]:
        """The edges of `counts`, as for `plt.stairs(h.counts, h.edges)`. The array is a copy.

        An infinite edge is replaced by the nearest finite edge or value, so that it can be drawn.
        """
        used = self._used()
        edges = np.frombuffer(self._core.edges)[used.start : used.stop + 1]
        finite = np.concatenate([edges[np.isfinite(edges)], [self.min, self.max]])
        return edges.clip(np.fmin.reduce(finite), np.fmax.reduce(finite))

    @property
    def counts(self) -> NDArray[np.int64]:
        """The counts, as a new array with one element fewer than `edges`.

        `histc` gives every bin. `histogram` gives the buckets from the first in use to the last.
        """
        return np.frombuffer(self._core.counts, np.int64)[self._used()].copy()

    def quantile(self, q: Any) -> Any:
        """Estimates the value below which a share `q` of the values lies. `q` may be an array.

        The result is in the same bucket as `numpy.quantile(values, q, method="inverted_cdf")`, so
        the error is at most that bucket's width. With the default bins, that is 10% of the value,
        for sizes from 1e-12 to 1e20. Values outside the bins are ignored; with none inside, the
        result is NaN.
        """
        shares = np.asarray(q, np.float64)
        if not ((shares >= 0) & (shares <= 1)).all():
            raise ValueError(f"q must be from 0 to 1, not {q}")
        edges, counts = self._within_values()
        if not counts.any():
            return (shares * math.nan)[()]
        through = np.cumsum(counts)
        rank = shares * through[-1]
        bucket = np.searchsorted(through, rank)
        above = (through[bucket] - rank) / counts[bucket]
        left, right = edges[bucket], edges[bucket + 1]
        return np.clip(left * above + right * (1 - above), left, right)

    def _used(self, always_trim: bool = False) -> slice:
        counts = np.frombuffer(self._core.counts, np.int64)
        if (self._trimmed or always_trim) and len(used := np.flatnonzero(counts)):
            return slice(used[0], used[-1] + 1)
        return slice(0, len(counts))

    def _within_values(self) -> tuple[NDArray[np.float64], NDArray[np.int64]]:
        """The edges and the counts of the buckets in use, cut to the range of the values."""
        used = self._used(always_trim=True)
        counts = np.frombuffer(self._core.counts, np.int64)[used]
        edges = np.frombuffer(self._core.edges)[used.start : used.stop + 1].clip(self.min, self.max)
        if counts.sum() == self.num:  # The outermost default buckets hold values beyond them.
            edges[0], edges[-1] = self.min, self.max
        return edges, counts

    def _repr_svg_(self) -> str:
        caption = f"{self.num:,} values, mean {self.mean:.4g}, std {self.std:.4g}"
        if others := self.nan_count + self.inf_count:
            caption += f"; {others:,} not finite"
        return display.svg(*self._within_values(), caption)

    def __add__(self, other: Histogram) -> Histogram:
        """The histogram of both inputs together. ValueError unless the edges are equal."""
        if not isinstance(other, Histogram):
            return NotImplemented
        return wrap(self._core.merged(other._core), trimmed=self._trimmed and other._trimmed)

    def __radd__(self, other: int) -> Histogram:
        """Lets the built-in `sum`, which starts from 0, add histograms."""
        return self if isinstance(other, int) and other == 0 else NotImplemented

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Histogram):
            return NotImplemented
        return self.__getstate__() == other.__getstate__()

    def __hash__(self) -> int:
        return hash(self._core.counts)

    def __repr__(self) -> str:
        return (
            f"Histogram(num={self.num}, min={self.min:g}, max={self.max:g}, "
            f"nan_count={self.nan_count}, inf_count={self.inf_count})"
        )

    # Users store this state, so later releases must go on reading it.
    def __getstate__(self) -> dict[str, Any]:
        return {
            "edges": np.frombuffer(self._core.edges, np.float64).astype("<f8").tobytes(),
            "counts": np.frombuffer(self._core.counts, np.int64).astype("<i8").tobytes(),
            "stats": tuple(getattr(self._core.stats, name) for name in STATISTICS),
            "trimmed": self._trimmed,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        edges = np.frombuffer(state["edges"], "<f8").astype(np.float64).tobytes()
        counts = np.frombuffer(state["counts"], "<i8").astype(np.int64).tobytes()
        self._core = _native.Histogram(edges, counts, _native.Statistics(*state["stats"]))
        self._trimmed = state["trimmed"]


@untraced
def histogram(
    values: Any, bins: Any = "tensorflow", *, max_bins: int | None = None, on_device: bool = False
) -> Histogram:
    """The histogram that `add_histogram` would write for `values`.

    `bins` is "tensorflow" for TensorBoard's default edges, a number of equal bins over the range
    of the values, the name of one of numpy's rules, or a sequence of edges. With `max_bins`, each
    `buckets // max_bins` neighbouring buckets are joined.

    With `on_device`, a tensor is counted where it lives, and only counts and sums are copied
    to the host. numpy's rules are not available then.
    """
    outcome = device.histogram(values, rules.rule(bins), on_device)
    core = rules.coarsened(require_values(outcome), max_bins)
    _warn_if_complex(values)
    return wrap(core)


@untraced
def histc(values: Any, bins: int = 100, min: float = 0, max: float = 0) -> Histogram:
    """`bins` equal bins from `min` to `max`, with the counts of `torch.histc`, but exact.

    If `min` equals `max`, the range is that of the finite values. Types narrower than float32
    are binned as float32, and wider integers as float64.
    """
    core = device.histogram(values, _native.Bins.histc(rules.count(bins), min, max))
    _warn_if_complex(values)
    return wrap(core, trimmed=False)


def _warn_if_complex(values: object) -> None:
    if arrays.is_complex(values):
        warn("the histogram is of the real parts; the imaginary parts were left out")


def wrap(core: _native.Histogram, *, trimmed: bool = True) -> Histogram:
    """The public value of a native histogram. With `trimmed`, it lists only the buckets in use."""
    value = Histogram.__new__(Histogram)
    value._core, value._trimmed = core, trimmed
    return value


def core_of(value: Histogram) -> _native.Histogram:
    """The inverse of `wrap`."""
    return value._core


def require_values(outcome: Outcome) -> _native.Histogram:
    """The histogram in a reducer's result. Raises if the input was refused or had no element."""
    if isinstance(outcome, Exception):
        raise outcome
    if not ((stats := outcome.stats).num or stats.not_finite):
        raise refused(ValueError("the input has no element"))
    return outcome
