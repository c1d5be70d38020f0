"""A baseline for each channel, since a checkpoint's outliers would hide a new one."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tallyboard._snapshot.rows import Key
from tallyboard.training._checks.layers.table import Flags, Indices, Numbers, Table


@dataclass(slots=True)
class _Baseline:
    """Peaks are in units of `scale`, the highest that the layer's typical high channel has been."""

    scale: float
    usual: NDArray[np.float32]
    # The highest peaks since `usual` was last raised.
    recent: NDArray[np.float32]


class ChannelHistory:
    """`compare` and `settle` are called in turn."""

    def __init__(self) -> None:
        self._baselines: dict[Key, _Baseline] = {}
        self._compared: list[tuple[int, _Baseline, float]] = []

    def compare(self, table: Table) -> tuple[Numbers, Numbers, Indices]:
        """For each output, the channel that has risen most: its level, its usual one, its index."""
        levels, usual = np.full((2, len(table.keys)), math.nan)
        indices, self._compared = np.zeros(len(table.keys), np.intp), []
        for column in np.flatnonzero(table.outlier_ratio > 0).tolist():
            key, channels = table.keys[column], table.rows[column].channels
            assert channels is not None
            peaks = np.frombuffer(channels.peaks, np.float32)
            scale = float(peaks[channels.outlier_channel]) / (
                ratio := float(table.outlier_ratio[column])
            )
            if not 0 < scale < math.inf:  # A float64 may not fit.
                continue
            known = self._baselines.get(key)
            if known is None or len(known.usual) != len(peaks):
                peaks = np.maximum(peaks / scale, 1)
                self._baselines[key] = _Baseline(scale, peaks, peaks.copy())
                levels[column], indices[column] = ratio, channels.outlier_channel
                continue
            peaks = peaks / (scale := max(scale, known.scale))
            indices[column] = index = (peaks / known.usual).argmax()
            levels[column], usual[column] = peaks[index], known.usual[index]
            np.maximum(known.recent, peaks, out=known.recent)
            self._compared.append((column, known, scale))
        return levels, usual, indices

    def settle(self, is_usual: Flags, is_alarm: Flags) -> None:
        """Makes the recent peaks usual where all is well, and forgets those of an alarm."""
        for column, known, scale in self._compared:
            if is_usual[column]:
                known.scale, known.usual[:] = scale, known.recent
            elif is_alarm[column]:
                known.recent[:] = known.usual
