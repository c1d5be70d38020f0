"""The names of the metrics that a loop reports, and when each is logged."""

import re
from collections.abc import Mapping
from typing import Any, TypeAlias

from tallyboard._histogram.value import Histogram

Metrics: TypeAlias = dict[str, float | Histogram]

_LOSS = re.compile("loss(?!.?(scal|weight|coef))", re.IGNORECASE)
_GRADIENT_NORM = re.compile("grad.*norm|norm.*grad|(?<![a-z])g_?norm|total.?norm", re.IGNORECASE)


def is_loss(name: object) -> bool:
    """Whether a metric's name says that it is a loss."""
    return _LOSS.search(str(name)) is not None


def is_gradient_norm(name: object) -> bool:
    """Whether a metric's name says that it is the norm of gradients."""
    return _GRADIENT_NORM.search(str(name)) is not None and not is_loss(name)


def flattened(mapping: Mapping[Any, Any], prefix: str = "") -> dict[Any, Any]:
    """The values of nested mappings, under their names joined with `/`."""
    flat = {}
    for key, value in mapping.items():
        name = f"{prefix}{key}" if prefix else key
        if isinstance(value, Mapping):
            flat.update(flattened(value, f"{name}/"))
        else:
            flat[name] = value
    return flat


class MetricFilter:
    """Lets each metric through once in each interval.

    Logging on due steps alone would lose a metric that comes only on other steps.
    """

    def __init__(self, enabled: bool) -> None:
        self._enabled = enabled
        self._logged: set[str] = set()

    def has_nothing_new(self, metrics: Mapping[str, Any]) -> bool:
        """Whether a step that is not due can ignore these metrics. Runs at every step."""
        logged = self._logged
        if not self._enabled or logged.issuperset(metrics.keys()):
            return True
        return logged.issuperset(_given(flattened(metrics)))

    def take(self, flat: Mapping[str, Any], is_due: bool) -> set[str]:
        """The names of the metrics that are to be logged now."""
        if is_due:
            self._logged.clear()
        new = _given(flat) - self._logged if self._enabled else set()
        self._logged |= new
        return new


def _given(flat: Mapping[str, Any]) -> set[str]:
    """A metric that is None at most steps must not use up its turn at one of them."""
    return {name for name, value in flat.items() if value is not None}
