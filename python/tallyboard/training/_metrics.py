"""The numbers that a training loop reports."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from tallyboard import _arrays, _native
from tallyboard._problems import INPUT_ERRORS, OnceWarner

_FLOATS = (float, np.floating)


def numbers(metrics: Mapping[str, Any], warner: OnceWarner, prefix: str = "") -> dict[str, float]:
    """The metrics that are numbers, as floats. The rest are skipped, with one warning a name."""
    found = {}
    for name, value in metrics.items():
        try:
            if value is None or isinstance(value, (str, bytes)):
                raise TypeError(f"a number is expected, not {type(value).__name__}")
            found[prefix + _native.EventLog.check_tag(name)] = _arrays.to_float(value)
        except INPUT_ERRORS as error:
            warner.warn(name, "skipped", f"this metric is skipped: {error}")
    return found


def any_not_finite(metrics: Mapping[str, Any]) -> bool:
    """Whether a metric is NaN or infinite, among those that can be read without waiting."""
    for value in metrics.values():
        if isinstance(value, _FLOATS):
            if not math.isfinite(value):
                return True
        elif getattr(value, "is_cpu", False) and not hasattr(value, "placements"):
            try:
                if not math.isfinite(value.item()):
                    return True
            except INPUT_ERRORS:
                continue  # Not a number, which `numbers` will say at a due step.
    return False


class Unreported:
    """Lets each metric through once in each interval, so that one never seen on a due step, or
    only in a step's second report, is not lost."""

    def __init__(self, enabled: bool) -> None:
        self._enabled = enabled
        self._reported: set[str] = set()

    def none_in(self, metrics: Mapping[str, Any]) -> bool:
        """Whether `take` would return nothing on an ordinary step."""
        return not self._enabled or self._reported.issuperset(metrics)

    def take(self, metrics: Mapping[str, Any], due: bool, diverging: bool) -> list[str]:
        """The names to log now. The curve should show where a metric diverged."""
        if not self._enabled:
            return []
        if due:
            self._reported.clear()
        names = [
            name
            for name, value in metrics.items()
            if name not in self._reported or (diverging and any_not_finite({name: value}))
        ]
        self._reported.update(names)
        return names


class Evaluation:
    """The weighted mean of each metric over a series of validation batches."""

    def __init__(self, step: int) -> None:
        self.step = step
        self._sums: dict[str, tuple[float, int]] = {}

    def add(self, values: Mapping[str, float], weight: int) -> None:
        """Takes in one batch."""
        if not weight:
            return
        for name, value in values.items():
            total, weights = self._sums.get(name, (0.0, 0))
            self._sums[name] = total + value * weight, weights + weight

    def means(self) -> dict[str, float]:
        """Each metric's mean over the batches that had it."""
        return {name: total / weights for name, (total, weights) in self._sums.items()}
