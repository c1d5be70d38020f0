"""The recent range of a metric, and the rule for a value that is far outside it."""

import math
import sys

# The range is that of this many values, and is worked out again after each `_STRIDE` of them.
_WINDOW, _STRIDE = 128, 32
FIRST_RANGE, _FEW = 4, 16
# How many times the spread of the recent values a spike lies beyond them.
_SPREADS = 3
# The least spread, as a share of the median. It keeps a steady curve from being too sensitive.
_LEAST_SPREAD = 0.03
COOL_DOWN = 100
# A spike in a loss is worth a word if it rises by this share of the usual value.
WORRYING_RISE = 0.5
# It is grave if, on a logarithmic scale, it rises this many times as far as any recent value.
_GRAVE_POWER = 3
# For a curve that is short or not positive, a factor takes the place of that power.
_GRAVE_FACTOR = 10
# A loss that has all but vanished may rise many times over, and still be small beside its start.
_SHARE_OF_START = 0.05
# Below this share of its start, a classifier is so sure of itself that one wrong example can lift
# a small batch's loss to a few times the start.
_CONFIDENT, _WRONG_EXAMPLE = 0.02, 3


class Curve:
    """The recent range of one metric.

    `is_usual` runs at every step, so it only compares and appends. For the values that it
    rejects, `is_spike` applies the cool-down.
    """

    __slots__ = (
        "_calm_spread",
        "_count",
        "_grave_above",
        "_healed_at",
        "_high",
        "_low",
        "_new",
        "_peaks",
        "_quiet_until",
        "_room",
        "_start",
        "_widest",
        "_window",
        "typical",
    )

    def __init__(self) -> None:
        # Finite, so that an infinity is never usual.
        self._low, self._high = -sys.float_info.max, sys.float_info.max
        self._window: list[float] = []
        self._new: list[float] = []
        self._room, self._count, self._healed_at = FIRST_RANGE, 0, 0
        self._quiet_until, self._peaks = 0, (0.0, 0.0)
        # The median of the recent values, once there are enough to have a range; and the first.
        self.typical: float | None = None
        self._start: float | None = None
        # The level above which the current spike is grave.
        self._grave_above = math.inf
        # Outside spikes: all ranges so far together, and the last spread.
        self._widest: tuple[float, float] | None = None
        self._calm_spread = 0.0

    def after_roll_back(self) -> "Curve":
        """A curve that goes on from a checkpoint, and so may begin wherever this one has been."""
        curve = Curve()
        if self._widest is not None:
            curve._low, curve._high = curve._widest = self._widest
            curve.typical, curve._start = self.typical, self._start
            curve._room, curve._calm_spread = 1, self._calm_spread
        return curve

    def is_usual(self, value: float) -> bool:
        """Whether the value is finite and near the recent ones. If so, it becomes one of them."""
        if not self._low <= value <= self._high:
            return False
        (new := self._new).append(value)
        if len(new) == self._room:
            self._renew()
        return True

    def is_spike(self, value: float) -> bool:
        """Whether a finite value that is not usual is worth logging.

        In the cool-down after a spike only a new extreme is, so that the peak is not missed.
        """
        count, (lowest, highest) = self._count + len(self._new), self._peaks
        if count >= self._quiet_until:
            self._quiet_until, lowest, highest = count + COOL_DOWN, self._low, self._high
            self._grave_above = self._grave_level()
        elif self._quiet_until < COOL_DOWN + _FEW:  # That level came from too few values.
            self._grave_above = self._grave_level()
        self._peaks = min(lowest, value), max(highest, value)
        self._new.append(value)  # If the curve stays here, the range follows it.
        if len(self._new) == self._room:
            self._renew()
        return not lowest <= value <= highest

    def is_grave(self, value: float, lasts: bool = False) -> bool:
        """Whether a value of the current spike is too high for a hard batch."""
        start, typical = self._start or 0, self.typical or 0
        may_be_one_example = 0 < typical < _CONFIDENT * start and value < _WRONG_EXAMPLE * start
        return value > self._grave_above and (lasts or not may_be_one_example)

    def is_new_fault(self) -> bool:
        """Takes a NaN or an infinity. It is new if `COOL_DOWN` finite values came before it."""
        count, healed_at = self._count + len(self._new), self._healed_at
        self._healed_at = count + COOL_DOWN
        return count >= healed_at

    def _grave_level(self) -> float:
        """A loss with a long tail, as that of small batches late in training, may rise far."""
        values = self._window + self._new or [self._high]
        recent = sorted(values[-_STRIDE:])
        typical, highest = recent[len(recent) // 2], recent[-1]
        if not typical:  # A loss that is mostly zero has no scale.
            return math.inf
        if recent[0] > 0:
            level = typical * min(highest / typical, 1e9) ** _GRAVE_POWER
        else:
            level = typical + _GRAVE_FACTOR * (max(values) - min(values) or abs(typical))
        share = WORRYING_RISE if len(recent) >= _FEW else _GRAVE_FACTOR
        least_rise = max(share * abs(typical), _SHARE_OF_START * abs(self._start or 0))
        return max(level, typical + least_rise)

    def _renew(self) -> None:
        self._count += len(self._new)
        self._window, self._new = (self._window + self._new)[-_WINDOW:], []
        self._room = min(self._count, _STRIDE)
        values = sorted(self._window)
        tenth, self.typical = len(values) // 10, values[len(values) // 2]
        self._start = self.typical if self._start is None else self._start
        # A few values say little about the noise, so at first a spike must be several times them.
        least = _LEAST_SPREAD if len(values) >= _FEW else 1
        spread = max(values[-1 - tenth] - values[tenth], least * abs(self.typical))
        if len(values) < FIRST_RANGE:  # Only after a roll-back.
            spread, values = max(spread, self._calm_spread), [values[0], *values, values[-1]]
        if not spread and len(values) < _FEW:
            return
        # The two extremes are left out, so that one spike does not hide the next.
        self._low = max(values[1] - _SPREADS * spread, -sys.float_info.max)
        self._high = min(values[-2] + _SPREADS * spread, sys.float_info.max)
        if self._count >= self._quiet_until:
            low, high = self._widest or (self._low, self._high)
            self._widest, self._calm_spread = (min(low, self._low), max(high, self._high)), spread
