"""Checks every metric at every step, for spikes and for values that are not finite."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from tallyboard.training._checks.curve import COOL_DOWN, Curve
from tallyboard.training._checks.divergence import Divergence
from tallyboard.training._loop.metrics import is_loss
from tallyboard.training._loop.rates import Origin

# A job that makes up names for weeks must not grow its memory by remembering them.
_MOST_CURVES = 10_000
# In a cool-down, a spike counts as a new one if it is this many times as large as the last.
_ESCALATION = 10


class Outlier(NamedTuple):
    """A metric that has spiked or is not finite. `typical` is None if it has no range yet."""

    name: Any
    value: float
    typical: float | None
    origin: Origin
    is_grave: bool


class Spikes:
    """Collects the outliers. Without `finds_spikes`, only values that are not finite count."""

    def __init__(self, finds_spikes: bool, divergence: Divergence) -> None:
        self._finds_spikes, self._divergence = finds_spikes, divergence
        # For each metric, what says whether a value is usual. Such a value needs no `check`.
        self.quick_tests: dict[Any, Callable[[float], bool]] = {}
        self.outliers: list[Outlier] = []
        # The spike that the next warning is about.
        self.newest: Outlier | None = None
        self._curves: dict[Any, Curve] = {}
        self.restart()

    def restart(self) -> None:
        """Forgets the recent values, for training that has gone back to a checkpoint."""
        self._curves = {name: curve.after_roll_back() for name, curve in self._curves.items()}
        self.quick_tests.clear()
        self._quiet_until, self._last_size = 0, 0.0

    def check(self, name: Any, value: float, origin: Any) -> None:
        """Takes one value. `origin` has the fields of an `Origin`."""
        if name not in self.quick_tests and len(self.quick_tests) < _MOST_CURVES:
            self.quick_tests[name] = math.isfinite
            if self._finds_spikes:
                self.quick_tests[name] = self._curves.setdefault(name, Curve()).is_usual
        curve = self._curves.get(name)
        if not (math.isfinite(value) if curve is None else curve.is_usual(value)):
            self._note(name, value, curve, Origin(*origin))

    def starts_new_spike(self, outlier: Outlier, reports: int) -> bool:
        """Applies the cool-down that all metrics share, since they often spike together."""
        if (typical := outlier.typical) is None:
            return False
        is_finite = math.isfinite(outlier.value)
        size = abs(outlier.value - typical) / (abs(typical) or 1) if is_finite else math.inf
        if reports < self._quiet_until and size <= _ESCALATION * self._last_size:
            return False
        self._quiet_until, self._last_size = reports + COOL_DOWN, size
        if is_finite and (self.newest is None or is_loss(outlier.name)):
            self.newest = outlier
        return True

    def _note(self, name: Any, value: float, curve: Curve | None, origin: Origin) -> None:
        typical = curve.typical if curve else None
        if curve and math.isfinite(value):
            is_new = curve.is_spike(value)
        else:
            if curve and curve.is_new_fault():
                self._divergence.reported.discard(name)
            is_new = name not in self._divergence.reported
        if is_new:
            is_grave = curve is not None and curve.is_grave(value)
            self.outliers.append(Outlier(name, value, typical, origin, is_grave))
