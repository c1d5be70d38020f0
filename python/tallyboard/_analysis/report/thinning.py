"""Thins long curves so that no spike and no NaN vanishes."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray


class Thinned(NamedTuple):
    """The points that stay of several curves."""

    indices: NDArray[np.intp]
    lengths: NDArray[np.intp]
    # The mean of the finite values around each point. Smoothing the extremes would be biased.
    means: NDArray[np.float64]


def fair_share(lengths: NDArray[Any], budget: int) -> int:
    """The highest limit on each length that keeps their sum within `budget`."""
    rising = np.sort(lengths)
    shorter = np.cumsum(rising) - rising
    limits = (budget - shorter) // np.arange(len(rising), 0, -1)
    return int(limits.max(initial=0)) if rising.sum() > budget else int(rising.max(initial=0))


def thin(values: NDArray[np.float64], lengths: NDArray[np.intp], most: int) -> Thinned:
    """Takes curves end to end. Each that has over `most` points is cut into `most // 2` stretches.

    A stretch keeps its lowest and its highest finite point, and its first NaN, inf and -inf.
    A curve also keeps its first and its last point.
    """
    ends = np.cumsum(lengths)
    counts = np.where(lengths > most, most // 2, lengths)
    curve = np.arange(len(lengths)).repeat(counts)
    first_stretch = np.cumsum(counts) - counts
    within = np.arange(len(curve)) - first_stretch[curve]
    starts = (ends - lengths)[curve] + within * lengths[curve] // counts[curve]
    sizes = np.diff(starts, append=len(values))
    stretch = np.arange(len(starts)).repeat(sizes)

    is_finite = np.isfinite(values)
    finite = np.where(is_finite, values, np.nan)
    is_kept = np.zeros(len(values), bool)
    is_kept[ends - lengths] = is_kept[ends - 1] = True
    extremes = [extreme.reduceat(finite, starts)[stretch] for extreme in (np.fmin, np.fmax)]
    for is_match in (np.isnan(values), *(values == x for x in (*extremes, np.inf, -np.inf))):
        matches = np.flatnonzero(is_match)
        is_kept[matches[np.diff(stretch[matches], prepend=-1) > 0]] = True
    indices = np.flatnonzero(is_kept)
    kept = np.diff(np.searchsorted(indices, ends), prepend=0)

    with np.errstate(all="ignore"):
        finite_counts = np.add.reduceat(is_finite, starts, dtype=np.intp)
        shares = np.where(is_finite, values / finite_counts[stretch], 0)
        means = np.where(finite_counts, np.add.reduceat(shares, starts), np.nan)
        centres = starts + (sizes - 1) / 2
        own = centres[first_stretch].repeat(kept), centres[first_stretch + counts - 1].repeat(kept)
        between = np.interp(indices.clip(*own), centres, means)
    return Thinned(indices, kept, np.where(np.isfinite(between), between, means[stretch[indices]]))
