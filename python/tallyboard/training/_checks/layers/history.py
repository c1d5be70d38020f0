"""The highest level that each tensor has had, and whether it is now far above that."""

import math
from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from tallyboard._snapshot.rows import Key
from tallyboard.training._checks.layers import rules
from tallyboard.training._checks.layers.channels import ChannelHistory
from tallyboard.training._checks.layers.rules import ROW, RULES
from tallyboard.training._checks.layers.table import Flags, Indices, Numbers, Table

_FACTOR, _FACTOR_ALONE, _LASTING, _LIMIT = np.array(
    [[rule.factor, rule.factor_alone, rule.lasting, rule.limit] for rule in RULES]
).T[..., None]
_OUTLIER, _GROWTH, _SHRINKAGE = ROW[rules.OUTLIER], ROW[rules.GROWTH], ROW[rules.SHRINKAGE]
_OF_ZEROS = [ROW[rules.DEAD], ROW[rules.ZEROS]]
_OF_SIZE = [_OUTLIER, _GROWTH, ROW[rules.MAGNITUDE]]
_OF_FADING = [*_OF_ZEROS, _SHRINKAGE, ROW[rules.VANISHING]]
# A level that has just risen by this factor is still on its way, as early in training.
_UNSTEADY = 2
# Healthy outputs grow no faster than this power of the steps. An output that has outgrown that by
# `_SLOW_FACTOR` is alarming, although no one measurement was far above the last.
_POWER, _SLOW_FACTOR = 3, 100
# Huge values for rare tokens come and go with the batch. So a rise at only a few positions must
# last eight times as long, unless it is ten times as high.
_WEIGHT_IF_SPARSE, _FACTOR_IF_SPARSE = 1 / 8, 10 * _FACTOR_ALONE
# The highest severity of what is not an alarm.
_NEARLY = 0.95

# What is remembered of each rule and tensor, as the planes of one array.
_USUAL, _RECENT, _LAST_RISE, _STREAK, _IS_ALARM, _USUAL_STEP = range(6)


class Comparison(NamedTuple):
    """Each array but `channels` has a row for each rule and a column for each tensor."""

    values: Numbers
    levels: Numbers
    # NaN at a tensor's first measurement.
    usual: Numbers
    # From 0 to 1. Only an alarm has 1.
    severities: Numbers
    # The last step at which the level was usual.
    usual_steps: Numbers
    # For each output, the channel that has risen most.
    channels: Indices


class History:
    """A high level joins the history once it has proved harmless. That of an alarm never does."""

    def __init__(self, skipped: Collection[str]) -> None:
        self._is_on = np.array([[rule.name not in skipped] for rule in RULES])
        self._channels = ChannelHistory()
        self._places: dict[Key, int] = {}
        self._state: Numbers = np.empty((6, len(RULES), 0))
        # Each tensor's first RMS that was not zero, and the baseline for slow growth.
        self._sizes: Numbers = np.empty((2, 0))
        self._steps: tuple[int, int] | None = None

    def forget_fading(self) -> None:
        """For a model with new layers. One that starts at zero stops outputs and gradients."""
        self._state[:, _OF_FADING] = math.nan

    def compare(self, table: Table, follows_jump: Flags, is_calm: bool) -> Comparison:
        """Judges the table, and adds it to the history."""
        places = self._places_of(table.keys)
        state, (first_rms, trend) = self._state[..., places], self._sizes[:, places]
        first_rms = np.where(first_rms > 0, first_rms, table.rms)
        values, levels = table.values_and_levels(first_rms)
        levels[_OF_ZEROS] = np.where(first_rms > 0, levels[_OF_ZEROS], math.nan)
        usual = state[_USUAL].copy()
        levels[_OUTLIER], usual[_OUTLIER], channels = self._channels.compare(table)
        trend = np.fmin(usual[_GROWTH], trend) * self._allowed_growth(table.step)
        has_outgrown = (levels[_GROWTH] > _SLOW_FACTOR * trend) & (trend < usual[_GROWTH])
        usual[_GROWTH] = np.where(has_outgrown, trend, usual[_GROWTH])

        rises, was_high = levels / usual, state[_STREAK] > 0
        is_steady = (state[_LAST_RISE] < _UNSTEADY) | (is_calm & np.isnan(state[_LAST_RISE]))
        is_steady[_GROWTH] |= has_outgrown
        # Healthy growth slows down, so it explains no rise that is far steeper than the last.
        is_steady[_OF_SIZE] |= (rises >= _FACTOR_ALONE * state[_LAST_RISE])[_OF_SIZE]
        # Units may die soon after the start, and healthy training never leaves so few.
        is_steady[_OF_ZEROS] |= rises[_OF_ZEROS] > _FACTOR_ALONE[_OF_ZEROS] ** 2
        is_high = np.where(
            follows_jump | was_high, rises >= _FACTOR, is_steady & (rises >= _FACTOR_ALONE)
        )
        is_high &= (levels >= _LIMIT) & self._is_on
        streaks = np.where(is_high, np.fmax(state[_STREAK], 0) + _weights(table, is_high, rises), 0)
        is_alarm = is_high & (follows_jump | (streaks >= _LASTING) | (state[_IS_ALARM] > 0))

        is_measured = ~np.isnan(levels)
        is_usual = is_measured & ~is_high
        is_usual[_SHRINKAGE] &= ~is_high[_GROWTH]  # Weights that are mended have not shrunk.
        new = state.copy()
        new[_RECENT] = np.where(is_alarm, state[_USUAL], np.fmax(state[_RECENT], levels))
        new[_RECENT, _SHRINKAGE] = levels[_SHRINKAGE]  # Weights may well have been small once.
        new[_USUAL] = np.where(is_usual, new[_RECENT], state[_USUAL])
        new[_LAST_RISE] = np.where(is_usual, rises, state[_LAST_RISE])
        new[_USUAL_STEP] = np.where(is_usual, table.step, state[_USUAL_STEP])
        new[_STREAK], new[_IS_ALARM] = streaks, is_alarm
        self._state[..., places] = np.where(is_measured, new, state)
        self._sizes[:, places] = first_rms, trend
        self._channels.settle(is_usual[_OUTLIER], is_alarm[_OUTLIER])

        severities = np.log(rises) / np.log(_FACTOR_ALONE) * np.fmin(levels / _LIMIT, 1)
        severities = np.where(is_alarm, 1, np.fmax(severities, 0).clip(max=_NEARLY))
        severities[ROW[rules.NOT_FINITE]] = table.not_finite > 0
        severities *= self._is_on
        return Comparison(values, levels, usual, severities, state[_USUAL_STEP], channels)

    def _places_of(self, keys: list[Key]) -> Indices:
        known = self._places
        places = np.array([known.setdefault(key, len(known)) for key in keys], np.intp)
        if more := len(known) - self._state.shape[-1]:
            self._state, self._sizes = (
                np.append(each, np.full((*each.shape[:-1], more), math.nan), axis=-1)
                for each in (self._state, self._sizes)
            )
        return places

    def _allowed_growth(self, step: int) -> float:
        first, last = self._steps or (step, step)
        self._steps = min(first, step), step
        return ((step - first) / (last - first)) ** _POWER if first < last < step else math.inf


def _weights(table: Table, is_high: Flags, rises: Numbers) -> Numbers:
    """How much this measurement counts towards a rise that lasts."""
    weights = np.ones_like(rises)
    for row, column in np.argwhere(is_high & (rises < _FACTOR_IF_SPARSE)).tolist():
        if row in _OF_SIZE and table.is_sparse(column):
            weights[row, column] = _WEIGHT_IF_SPARSE
    return weights
