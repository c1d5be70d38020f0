"""The histogram as a value, and the two functions that make one."""

from __future__ import annotations

import math
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from tallyboard import _bins, _native, _on_device, _reduce


class Histogram:
    """Exact bucket counts with the statistics of the same values. Immutable.

    Made by `histogram` and `histc`. Two over the same edges add with `+`; one pickles, and
    `add_histogram` takes it in place of values. The statistics cover the finite values.
    """

    __module__ = "tallyboard"  # Pickles name the public path.
    __slots__ = ("_core", "_trimmed")
    __array_ufunc__ = None

    _core: _native.Histogram
    _trimmed: bool

    def __init__(self) -> None:
        raise TypeError("a Histogram is made by tallyboard.histogram() or tallyboard.histc()")

    @classmethod
    def _of(cls, core: _native.Histogram, *, trimmed: bool = True) -> Self:
        self = cls.__new__(cls)
        self._core, self._trimmed = core, trimmed
        return self

    @property
    def min(self) -> float:
        """The smallest finite value; NaN if there is none."""
        return self._core.stats[0] if self.num else math.nan

    @property
    def max(self) -> float:
        """The largest finite value; NaN if there is none."""
        return self._core.stats[1] if self.num else math.nan

    @property
    def num(self) -> int:
        """How many values are finite, whether or not a bucket took them."""
        return self._core.stats[2]

    @property
    def sum(self) -> float:
        """The sum of the finite values, in float64."""
        return self._core.stats[3]

    @property
    def sum_squares(self) -> float:
        """The sum of their squares, in float64."""
        return self._core.stats[4]

    @property
    def nan_count(self) -> int:
        """How many values are NaN."""
        return self._core.stats[5]

    @property
    def inf_count(self) -> int:
        """How many values are infinite."""
        return self._core.stats[6]

    @property
    def bucket_limits(self) -> list[float]:
        """The right edge of each bucket in `bucket_counts`."""
        edges = self._edges()
        limits: list[float] = (edges[self._used()] if self._trimmed else edges[1:]).tolist()
        return limits

    @property
    def bucket_counts(self) -> list[int]:
        """The counts: from `histc`, all of them; from `histogram`, as in the record, which has
        one empty bucket and then those from the first in use to the last."""
        counts = self._counts()
        if self._trimmed:
            counts = np.append(0, counts)[self._used()]
        listed: list[int] = counts.tolist()
        return listed

    def _edges(self) -> NDArray[np.float64]:
        return np.frombuffer(self._core.edges, np.float64)

    def _counts(self) -> NDArray[np.int64]:
        return np.frombuffer(self._core.counts, np.int64)

    def _used(self) -> slice:
        """The edges from the first bucket in use to the last."""
        used = np.flatnonzero(self._counts())
        return slice(used[0], used[-1] + 2) if used.size else slice(0)

    def __add__(self, other: Histogram) -> Histogram:
        """The histogram of both inputs together. ValueError unless the edges are equal."""
        if not isinstance(other, Histogram):
            return NotImplemented
        return self._of(self._core.merged(other._core), trimmed=self._trimmed and other._trimmed)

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
            "edges": self._edges().astype("<f8").tobytes(),
            "counts": self._counts().astype("<i8").tobytes(),
            "stats": self._core.stats,
            "trimmed": self._trimmed,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        edges = np.frombuffer(state["edges"], "<f8").astype(np.float64).tobytes()
        counts = np.frombuffer(state["counts"], "<i8").astype(np.int64).tobytes()
        self._core = _native.Histogram(edges, counts, state["stats"])
        self._trimmed = state["trimmed"]


def histogram(
    values: Any, bins: Any = "tensorflow", *, max_bins: int | None = None, on_device: bool = False
) -> Histogram:
    """The histogram that `add_histogram` would write for `values`.

    `bins` is "tensorflow" for TensorBoard's default edges, a number of equal bins over the range
    of the values, the name of one of numpy's rules, or a sequence of edges. With `max_bins`, each
    `buckets // max_bins` neighbouring buckets are joined.

    With `on_device`, torch reduces a tensor where it lives, and only counts and sums are copied
    to the host. numpy's rules are not available then.
    """
    reduce = _on_device.histogram if on_device else _reduce.histogram
    core = _reduce.require_values(reduce(values, _bins.rule(bins)))
    return Histogram._of(_bins.coarsened(core, max_bins))


def histc(values: Any, bins: int = 100, min: float = 0, max: float = 0) -> Histogram:
    """`bins` equal bins from `min` to `max`, with the counts of `torch.histc`, but exact.

    If `min` equals `max`, the range is that of the finite values. Types narrower than float32
    are binned as float32, and wider integers as float64.
    """
    rule = _native.Bins.histc(_bins.count(bins), min, max)
    return Histogram._of(_reduce.histogram(values, rule), trimmed=False)
