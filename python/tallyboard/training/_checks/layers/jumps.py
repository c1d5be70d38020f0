"""Finds weights that have changed by far more than training can explain."""

import math

import numpy as np

from tallyboard._snapshot.rows import Key
from tallyboard.training._checks.layers.table import LEAST_WEIGHTS, Numbers, Table

# A jump is this many times as far as the fastest weights would have gone in the same steps.
_MARGIN = 10
# It is also at least this share of the tensor's RMS.
_LEAST_JUMP = 0.1
# The least change a step that is allowed for, if no update that was seen can tell.
_UNKNOWN_PACE = 1e-3
# If more than this share of the layers seem to jump, that is training or a checkpoint.
_MOST_LAYERS = 0.25


class Jumps:
    """Compares the weights' statistics with those of the last measurement."""

    def __init__(self) -> None:
        self._step = 0
        self._places: dict[Key, int] = {}
        self._statistics: Numbers = np.empty((4, 0))
        # How far each tensor's statistics moved in a step, and the largest RMS of an update.
        self._paces: Numbers = np.empty(0)
        self._update_pace = math.nan
        # Whether the optimizer has changed little since the last measurement, as in a fine-tune.
        self.is_calm = False

    def follow(self, table: Table) -> list[Key]:
        """The weights that have jumped since the last call."""
        if not len(columns := np.flatnonzero(table.is_weight & np.isfinite(table.rms))):
            return []
        keys, steps = [table.keys[column] for column in columns], max(table.step - self._step, 1)
        now = np.array([table.min, table.max, table.mean, table.rms])[:, columns]
        places = [self._places.get(key, -1) for key in keys]
        before = np.append(self._statistics, np.full((4, 1), math.nan), axis=1)[:, places]
        changes, own_paces = abs(now - before).max(axis=0), np.append(self._paces, math.nan)[places]
        update_pace = float(np.fmax.reduce((table.update_ratio * table.rms)[columns]))
        if math.isnan(pace := float(np.fmax(update_pace, self._update_pace))):
            # The first steps may each move a tensor by its whole size.
            own_paces = np.where(np.isnan(own_paces), abs(before).max(axis=0), own_paces)
            pace = float(np.fmax.reduce(own_paces, initial=_UNKNOWN_PACE))
        elif self._update_pace == 0:  # A warm-up has begun, and its peak may not have been seen.
            pace = max(pace, _UNKNOWN_PACE)
        reach = steps * np.fmax(own_paces, pace)
        least = np.fmax(_MARGIN * reach, _LEAST_JUMP * np.fmax(before[3], LEAST_WEIGHTS))
        jumped = [keys[index] for index in np.flatnonzero(changes > least)]
        self.is_calm = pace * steps < _LEAST_JUMP * LEAST_WEIGHTS
        self._step, self._places = table.step, {key: index for index, key in enumerate(keys)}
        self._statistics, self._paces, self._update_pace = now, changes / steps, update_pace
        if len(layers := {key.layer for key in jumped}) <= 1:
            return jumped
        return jumped if len(layers) <= _MOST_LAYERS * len({key.layer for key in keys}) else []
