"""The checks of the overview: what is looked at in each layer, and when it is alarming."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from operator import attrgetter, itemgetter
from typing import NamedTuple

from tallyboard._snapshot.rows import (
    ACTIVATION_GRADIENTS,
    ACTIVATIONS,
    FORMAT_LOSSES,
    GRADIENTS,
    WEIGHTS,
    Key,
    rms,
)
from tallyboard._snapshot.snapshot import Snapshot

_SHARE = "{:.0%}"


@dataclass(frozen=True, eq=False, slots=True)
class LayerCheck:
    """A value's severity is 0 at `usual` and 1 at `limit`."""

    name: str
    title: str
    usual: float
    limit: float
    pattern: str = "{:.3g}"
    # Whether the fault passes on to later layers, so that the first one to show it is its source.
    spreads: bool = True

    def severity(self, value: float) -> float:
        """Shares are on a linear scale, and all else on a logarithmic one."""
        if self.pattern == _SHARE:
            return (value - self.usual) / (self.limit - self.usual)
        return math.log(max(value, 1e-300) / self.usual, self.limit / self.usual)


NOT_FINITE = LayerCheck("not_finite", "NaN or infinite values", 0.5, 1, "{:,.0f}")
UPDATE = LayerCheck("update_ratio", "update ratio", 0.01, 0.1, spreads=False)
OUTLIER = LayerCheck("outlier_channel", "outlier channel", 2, 20, "{:.3g}x")
DEAD = LayerCheck("dead_units", "dead units", 0.25, 0.8, _SHARE)
GROWTH = LayerCheck("growth", "growth since the start", 2, 100, "{:.3g}x")
MAGNITUDE = LayerCheck("largest_magnitude", "largest magnitude", 30, 10_000)
ZEROS = LayerCheck("zeros", "zeros", 0.6, 0.98, _SHARE)
VANISHING = LayerCheck("vanishing_gradient", "vanishing gradient", 1e-3, 1e-6, spreads=False)
# Causes come before their effects: large updates make outputs grow, dead units stop gradients.
CHECKS = NOT_FINITE, UPDATE, OUTLIER, DEAD, GROWTH, MAGNITUDE, ZEROS, VANISHING
# An output or a matrix that starts near zero, as in LoRA, is healthy while it changes by many times
# its size. So the alarms measure growth and updates against an RMS of at least this.
_LEAST_SIZES = {ACTIVATIONS: 0.1, WEIGHTS: 0.02}
# A bias's gradient below this share of its layer's weight gradient is only rounding noise.
_NOISE = 1e-4


class Score(NamedTuple):
    """The value of a check for one tensor. From a severity of 1 on, it is an alarm."""

    check: LayerCheck
    key: Key
    value: float
    severity: float
    channel: int | None = None

    @property
    def amount(self) -> str:
        """The value in words."""
        channel = "" if self.channel is None else f" in channel {self.channel}"
        return self.check.pattern.format(self.value) + channel


class LayerChecks:
    """Scores the rows of each snapshot. It remembers how each tensor started."""

    def __init__(self) -> None:
        self._first_sizes: dict[Key, float] = {}
        self._seen: set[Key] = set()
        # Outputs and gradients that are zero or tiny only because a layer has started at zero.
        self._warming_up: set[Key] = set()

    def ranked(self, snapshot: Snapshot) -> list[list[Score]]:
        """The scores of each check, with the likeliest culprit first, and so too the checks."""
        if not self._seen.issuperset(snapshot.rows):
            self._warming_up |= set(_zero_by_design(snapshot)) - self._seen
            self._seen.update(snapshot.rows)
        scores: dict[LayerCheck, list[Score]] = {check: [] for check in CHECKS}
        for score in (*self._of_values(snapshot), *self._of_gradients(snapshot)):
            scores[score.check].append(score)
        scores[UPDATE] += _of_updates(snapshot)
        for check, each in scores.items():
            source = next((score for score in each if score.severity >= 1 and check.spreads), None)
            each.sort(key=attrgetter("severity"), reverse=True)
            if source is not None:
                each.sort(key=lambda score: score is not source)
        # The sort is stable, so the alarming checks keep the order of cause and effect.
        return sorted(filter(None, scores.values()), key=lambda each: -min(each[0].severity, 1))

    def _of_values(self, snapshot: Snapshot) -> Iterator[Score]:
        has_outputs = any(key.kind == ACTIVATIONS for key in snapshot.rows)
        for key, row, stats in snapshot.statistics():
            # The gradients of activations carry the loss scale, and overflow at times by design.
            if key.kind == ACTIVATION_GRADIENTS:
                continue
            if stats.not_finite:
                yield _score(NOT_FINITE, key, stats.not_finite)
            if not stats.num:
                continue
            yield _score(MAGNITUDE, key, max(stats.max, -stats.min))
            is_output, size = key.kind == ACTIVATIONS, rms(stats)
            if size and (is_output if has_outputs else key.kind == WEIGHTS and row.is_matrix):
                first = self._first_sizes.setdefault(key, size)
                yield _score(GROWTH, key, size / first, first / _LEAST_SIZES[key.kind])
            if is_output and row.precision is not None:
                if size:
                    self._warming_up.discard(key)
                weight = float(key not in self._warming_up)
                yield _score(ZEROS, key, row.precision.zero_share, weight)
                if row.channels is not None:
                    dead_share, ratio, channel = row.channels
                    yield _score(DEAD, key, dead_share, weight)
                    if ratio is not None:
                        yield Score(OUTLIER, key, ratio, OUTLIER.severity(ratio), channel)

    def _of_gradients(self, snapshot: Snapshot) -> Iterator[Score]:
        """A bias may have no gradient by its nature, so only matrices are compared."""
        sizes = {
            key: rms(stats)
            for key, row, stats in snapshot.statistics()
            if key.kind == GRADIENTS and row.is_matrix and stats.num
        }
        largest = max(sizes.values(), default=0)
        for key, size in sizes.items():
            score = _score(VANISHING, key, size / largest if largest else 0.0)
            if score.severity < 1:
                self._warming_up.discard(key)
            yield score._replace(severity=0.0) if key in self._warming_up else score


def format_losses(snapshot: Snapshot) -> dict[str, list[tuple[float, Key]]]:
    """For each of `FORMAT_LOSSES`, the share of each tensor that would be lost, largest first."""
    noise = _rounding_noise(snapshot)
    shares = {
        key: row.precision.losses
        for key, row in snapshot.in_model_order()
        if row.precision is not None and row.precision.losses and key not in noise
    }
    return {
        name: sorted(
            [(each[i], key) for key, each in shares.items()], key=itemgetter(0), reverse=True
        )
        for i, name in enumerate(FORMAT_LOSSES if shares else ())
    }


def _score(check: LayerCheck, key: Key, value: float, weight: float = 1) -> Score:
    """A `weight` below 1 lowers the severity, as if the value were that much smaller."""
    return Score(check, key, value, check.severity(value * weight if weight < 1 else value))


def _of_updates(snapshot: Snapshot) -> Iterator[Score]:
    for key, row in snapshot.of_kind(WEIGHTS):
        if row.is_matrix and row.update_ratio is not None and math.isfinite(row.update_ratio):
            weight = 1 if row.stats is None else rms(row.stats) / _LEAST_SIZES[WEIGHTS]
            yield _score(UPDATE, key, row.update_ratio, weight)


def _zero_by_design(snapshot: Snapshot) -> Iterator[Key]:
    """The tensors that are all zero because a layer's weights are, as those of a new adapter.

    That layer puts out zeros, and so do the layers that only pass them on. The layers before it
    get no gradient through it.
    """
    # A first update from zero is as large as its result.
    ratios = [row.update_ratio or 0 for row in snapshot.rows.values() if row.is_matrix]
    has_zero_layer = any(math.isclose(ratio, 1, rel_tol=1e-6) for ratio in ratios)
    follows_zero_layer, gradients, learning = False, [], set()
    for key, row, stats in snapshot.statistics():
        is_zero = stats.min == stats.max == 0 and not stats.not_finite
        if key.kind == ACTIVATIONS:
            follows_zero_layer = is_zero and (row.is_trained or follows_zero_layer)
            has_zero_layer |= follows_zero_layer
            if follows_zero_layer:
                yield key
        elif key.kind == GRADIENTS and is_zero:
            gradients.append(key)
        elif key.kind == GRADIENTS and row.is_matrix:
            learning.add(key.layer)
        elif key.kind == WEIGHTS and is_zero:
            has_zero_layer |= row.is_matrix
    # One module may hold both matrices of an adapter.
    yield from (key for key in gradients if has_zero_layer or key.layer in learning)


def _rounding_noise(snapshot: Snapshot) -> set[Key]:
    """The gradients that are zero but for rounding, as that of a bias before a batch norm."""
    gradients = [(k, r, rms(stats)) for k, r, stats in snapshot.statistics() if k.kind == GRADIENTS]
    matrices = {key.layer: size for key, row, size in gradients if row.is_matrix}
    # A layer whose matrix is frozen is held against the whole model.
    largest = max((size for _, _, size in gradients), default=0)
    frozen = {key.layer for key, row in snapshot.of_kind(WEIGHTS) if row.is_matrix}
    matrices = dict.fromkeys(frozen, largest) | matrices
    return {
        key
        for key, row, size in gradients
        if not row.is_matrix and size < _NOISE * matrices.get(key.layer, 0)
    }
