"""A snapshot's tensors as columns of numbers, so that all are judged at once."""

import math
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from tallyboard._snapshot.rows import ACTIVATION_GRADIENTS, ACTIVATIONS, GRADIENTS, WEIGHTS, Row
from tallyboard._snapshot.snapshot import Snapshot
from tallyboard.training._checks.layers import rules

Numbers: TypeAlias = NDArray[np.float64]
Flags: TypeAlias = NDArray[np.bool_]
Indices: TypeAlias = NDArray[np.intp]

# An output or a matrix that starts near zero, as in LoRA, is healthy while it changes by many times
# its size. So its RMS counts as at least this.
_LEAST_OUTPUT, LEAST_WEIGHTS = 0.2, 0.02
# Weights that are smaller than this count as gone.
_NO_WEIGHTS = 1e-3
# The least share of channels, and of values, that is counted as alive.
_LEAST_CHANNELS, _LEAST_VALUES = 0.002, 1e-4
# A channel that is high throughout has the energy of many copies of its peak: at least five, and
# a hundredth of its length. A very short channel needs only an eighth of its length.
_FEW_PEAKS, _SHARE_IF_LONG, _SHARE_IF_SHORT = 5, 1 / 100, 1 / 8
_NO_STATISTICS = (math.nan,) * 6


class Table:
    """Each array has an entry for each of `keys`. It is NaN where a measure was not taken."""

    def __init__(self, snapshot: Snapshot) -> None:
        # The gradients of activations carry the loss scale, and overflow at times by design.
        found = {key: row for key, row in snapshot.rows.items() if key[0] != ACTIVATION_GRADIENTS}
        self.step, self.keys, self.rows = snapshot.step, list(found), list(found.values())
        kinds = np.array([key[0] for key in self.keys], object)
        self.is_output, self.is_gradient, self.is_weight = (
            kinds == kind for kind in (ACTIVATIONS, GRADIENTS, WEIGHTS)
        )
        columns = np.array([*map(_numbers, self.rows)], np.float64).reshape(-1, 11).T
        self.not_finite, count, self.min, self.max, total, squares = columns[:6]
        self.zero_share, self.dead_share, self.outlier_ratio, self.update_ratio = columns[6:10]
        self.is_matrix: Flags = columns[10] > 0
        columns[1:9, count == 0] = math.nan
        self.mean, self.rms = total / count, np.sqrt(squares / count)
        self.largest = np.maximum(self.max, -self.min)

    def values_and_levels(self, first_rms: Numbers) -> tuple[Numbers, Numbers]:
        """Each has a row for each rule. A value is what users see, and a level what is judged."""
        rms, is_output, is_kernel = self.rms, self.is_output, self.is_weight & self.is_matrix
        updates = _only(is_kernel & np.isfinite(self.update_ratio), self.update_ratio)
        sizes, kernels = _only(is_output | is_kernel, rms), _only(is_kernel, rms)
        zeros, not_finite = _only(is_output, self.zero_share), self.not_finite
        # A bias may have no gradient by its nature, so only matrices are compared.
        gradients = _only(self.is_gradient & self.is_matrix, rms)
        gradients /= np.fmax.reduce(gradients, initial=0) or 1
        pairs = {
            rules.NOT_FINITE: (_only(not_finite > 0, not_finite), np.full_like(rms, math.nan)),
            rules.UPDATE: (updates, np.maximum(updates * np.fmin(rms / LEAST_WEIGHTS, 1), 1e-9)),
            rules.OUTLIER: (self.outlier_ratio, self.outlier_ratio),
            rules.DEAD: (self.dead_share, 1 / np.maximum(1 - self.dead_share, _LEAST_CHANNELS)),
            rules.GROWTH: (
                _only(sizes > 0, sizes) / first_rms,
                np.maximum(sizes, np.where(is_output, _LEAST_OUTPUT, LEAST_WEIGHTS)),
            ),
            rules.MAGNITUDE: (self.largest, np.maximum(self.largest, 1)),
            rules.ZEROS: (zeros, 1 / np.maximum(1 - zeros, _LEAST_VALUES)),
            rules.SHRINKAGE: (kernels, 1 / np.maximum(kernels, _NO_WEIGHTS)),
            # A gradient that is exactly zero belongs to a layer that was not used, as an expert.
            rules.VANISHING: (gradients, 1 / _only(gradients > 0, gradients)),
        }
        both = np.array([pairs[rule] for rule in rules.RULES])
        return both[:, 0], both[:, 1]

    def is_sparse(self, column: int) -> bool:
        """Whether a few positions make up an output, as certain tokens do in a transformer."""
        row, peaks = self.rows[column], self.largest[column, None]
        if row.stats is None or not self.is_output[column]:
            return False
        if row.channels is not None:
            peaks = np.frombuffer(row.channels.peaks, np.float32).astype(np.float64)
        length = row.stats.num / len(peaks)
        few = min(max(_FEW_PEAKS, _SHARE_IF_LONG * length), _SHARE_IF_SHORT * length)
        return bool(row.stats.sum_squares < few * np.square(peaks).sum())


def _numbers(row: Row) -> tuple[float | None, ...]:
    """numpy makes NaN of None."""
    stats, precision, channels = row.stats, row.precision, row.channels
    return (
        *(
            _NO_STATISTICS
            if stats is None
            else (stats.not_finite, stats.num, stats.min, stats.max, stats.sum, stats.sum_squares)
        ),
        math.nan if precision is None else precision.zero_share,
        math.nan if channels is None else channels.dead_share,
        math.nan if channels is None else channels.outlier_ratio,
        math.nan if row.update_ratio is None else row.update_ratio,
        row.is_matrix,
    )


def _only(wanted: Flags, values: Numbers) -> Numbers:
    return np.where(wanted, values, math.nan)
