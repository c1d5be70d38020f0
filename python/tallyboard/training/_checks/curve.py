"""The recent range of a metric, and the rule for a value that is far outside it."""

import sys

# The range is that of this many values, and is worked out again after each `_STRIDE` of them.
_WINDOW, _STRIDE = 128, 32
_FEW = 16
# How many times the spread of the recent values a spike lies beyond them.
_SPREADS = 3
# The least spread, as a share of the median. It keeps a steady curve from being too sensitive.
_LEAST_SPREAD = 0.03
COOL_DOWN = 100


class Curve:
    """The recent range of one metric.

    `is_usual` runs at every step, so it only compares and appends. For the values that it
    rejects, `is_spike` applies the cool-down.
    """

    __slots__ = (
        "_count",
        "_healed_at",
        "_high",
        "_low",
        "_new",
        "_peaks",
        "_quiet_until",
        "_room",
        "_window",
    )

    def __init__(self) -> None:
        # Finite, so that an infinity is never usual.
        self._low, self._high = -sys.float_info.max, sys.float_info.max
        self._window: list[float] = []
        self._new: list[float] = []
        self._room, self._count, self._healed_at = 4, 0, 0
        self._quiet_until, self._peaks = 0, (0.0, 0.0)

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
        self._peaks = min(lowest, value), max(highest, value)
        self._new.append(value)  # If the curve stays here, the range follows it.
        if len(self._new) == self._room:
            self._renew()
        return not lowest <= value <= highest

    def is_new_fault(self) -> bool:
        """Takes a NaN or an infinity. It is new if `COOL_DOWN` finite values came before it."""
        count, healed_at = self._count + len(self._new), self._healed_at
        self._healed_at = count + COOL_DOWN
        return count >= healed_at

    @property
    def typical(self) -> float | None:
        """The median of the recent values, once there are enough to have a range."""
        return sorted(self._window)[len(self._window) // 2] if self._window else None

    def _renew(self) -> None:
        self._count += len(self._new)
        self._window, self._new = (self._window + self._new)[-_WINDOW:], []
        self._room = min(self._count, _STRIDE)
        values = sorted(self._window)
        tenth = len(values) // 10
        # A few values say little about the noise, so at first a spike must be several times them.
        least = _LEAST_SPREAD if len(values) >= _FEW else 1
        spread = max(values[-1 - tenth] - values[tenth], least * abs(values[len(values) // 2]))
        if not spread and len(values) < _FEW:
            return
        # The two extremes are left out, so that one spike does not hide the next.
        self._low = max(values[1] - _SPREADS * spread, -sys.float_info.max)
        self._high = min(values[-2] + _SPREADS * spread, sys.float_info.max)
