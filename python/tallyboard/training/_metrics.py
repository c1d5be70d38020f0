"""The numbers and histograms that a training loop reports."""

from collections.abc import Mapping
from typing import Any, TypeAlias

from tallyboard import _native
from tallyboard._errors import OnceWarner, attempt, refused
from tallyboard._histogram.value import Histogram
from tallyboard._input import arrays
from tallyboard.training._unobserved import unobserved

Values: TypeAlias = dict[str, float | Histogram]


def check(metrics: object) -> None:
    """Raises unless `metrics` is a mapping."""
    if not hasattr(metrics, "items"):
        raise TypeError(f"metrics must map names to numbers, not be a {type(metrics).__name__}")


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


def values(metrics: Mapping[str, Any], warner: OnceWarner, prefix: str = "") -> Values:
    """The metrics as floats and histograms. Any others are skipped, with one warning a name."""
    found = {}
    for name, given in flattened(metrics).items():
        value = unobserved(attempt, name, _value, name, given)
        if isinstance(value, Exception):
            warner.warn(name, "skipped", f"this metric is skipped: {value}")
        else:
            found[prefix + _native.EventLog.check_tag(name)] = value
    return found


def _value(name: object, value: object) -> float | Histogram:
    _native.EventLog.check_tag(name)
    if value is None or isinstance(value, (str, bytes)):
        raise refused(TypeError(f"a number is expected, not {type(value).__name__}"))
    return value if isinstance(value, Histogram) else arrays.to_float(value)


class MetricFilter:
    """Lets each metric through once in each interval.

    Logging on due steps alone would lose a metric that comes only on other steps.
    """

    def __init__(self, enabled: bool) -> None:
        self._enabled = enabled
        self._reported: set[str] = set()

    def are_routine(self, metrics: Mapping[str, Any]) -> bool:
        """Whether a step that is not due can ignore these metrics. Runs at every step."""
        reported = self._reported
        if not self._enabled or reported.issuperset(metrics.keys()):
            return True
        return reported.issuperset(_given(flattened(metrics)))

    def take(self, flat: Mapping[str, Any], due: bool) -> set[str]:
        """The names of the metrics that are to be logged now."""
        if due:
            self._reported.clear()
        news = _given(flat) - self._reported if self._enabled else set()
        self._reported |= news
        return news


def _given(flat: Mapping[str, Any]) -> set[str]:
    """A metric that is None at most steps must not use up its turn at one of them."""
    return {name for name, value in flat.items() if value is not None}
