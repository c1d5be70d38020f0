"""Finds, in the steps that the flight recorder has kept, the first layer that went wrong."""

import math
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

from tallyboard._snapshot.rows import ACTIVATIONS, GRADIENTS, Key, Size
from tallyboard._snapshot.snapshot import Snapshot

# How many times its usual value a number must be to count as wrong.
_FACTORS = {"largest": 5, "rms": 3, "gradient_norm": 10, "local_gradient_norm": 10}
# An output must also be this many times as high as it often gets. Some tokens give huge values.
_ABOVE_FREQUENT = 2
# A series is growing if it has risen by this factor in the older half of the steps.
_GROWING = 2
_OF_OUTPUTS = {"largest": "largest output magnitude", "rms": "output RMS"}
# A gradient below this share of the largest is taken for rounding noise, as a key's bias has.
_NOISE = 1e-4
# How many times the usual size a shared layer's later calls must have to count as abnormal.
_ABNORMAL_CALL = 3
_RATE_JUMP = 3
_VALUES_SHOWN = 5


class Series(NamedTuple):
    """One of the measures in `_FACTORS`, of one layer or parameter."""

    measure: str
    name: str


class Culprit(NamedTuple):
    """The series that went wrong first, and the step at which it did."""

    series: Series
    step: int

    @property
    def is_output(self) -> bool:
        """Whether it is a layer's output, and not a gradient."""
        return self.series.measure in _OF_OUTPUTS


Numbers = Mapping[Series, float]


class Recording:
    """What the recorder's snapshots say about trouble at `step`."""

    def __init__(self, snapshots: Sequence[Snapshot], step: int) -> None:
        self._step = step
        first_calls = [dict(_largest_of_first_calls(each)) for each in snapshots]
        older = _older_values(first_calls, math.isfinite)
        usual = {series: statistics.median_low(values) for series, values in older.items()}
        # Both are by step. Outputs come in the order of computation, and gradients in the model's.
        self.numbers = {each.step: dict(_numbers(each, usual)) for each in snapshots}
        self.learning_rates = {each.step: each.learning_rates for each in snapshots}
        self.culprit = self._find_culprit()

    @property
    def has_nan(self) -> bool:
        """Whether any of the numbers is NaN or infinite."""
        return not all(math.isfinite(x) for each in self.numbers.values() for x in each.values())

    def explanation(self) -> str:
        """A sentence or two for the warning."""
        if self.culprit is None:
            text = "No watched output or gradient changed much, so look at the data and the loss."
            return text + self._rate_jump(self._step)
        series, began = self.culprit
        last = min(self._step, began + _VALUES_SHOWN // 2)
        known = [step for step, each in self.numbers.items() if step <= last and series in each]
        shown = known[-_VALUES_SHOWN:]
        values = ", ".join(f"{self.numbers[step][series]:.3g}" for step in shown)
        measure = _OF_OUTPUTS.get(series.measure, series.measure.replace("_", " "))
        return (
            f"The first layer to go wrong was {series.name!r}, at step {began}: its {measure} in "
            f"steps {shown[0]} to {shown[-1]} was {values}.{self._rate_jump(began)}"
        )

    def with_culprit(self, subject: str) -> str:
        """A finding's subject, and the layer or parameter that went wrong first."""
        return subject if self.culprit is None else f"{subject}, {self.culprit.series.name}"

    def severities(self) -> dict[int, dict[str, float]]:
        """Each output's severity at each step. From 1 on, it counts as wrong."""
        usual = _usual(list(self.numbers.values()))
        return {
            step: {
                series.name: _severity(series, value, usual)
                for series, value in numbers.items()
                if series.measure == "largest"
            }
            for step, numbers in self.numbers.items()
        }

    def _find_culprit(self) -> Culprit | None:
        """Finds the step where the trouble began, and that step's first abnormal layer."""
        steps = [each for each in self.numbers if each <= self._step]
        usual, found = _usual([self.numbers[each] for each in steps]), None
        for step in reversed(steps):
            if (series := _first_wrong(self.numbers[step], usual)) is not None:
                found = Culprit(series, step)
            elif found or step != steps[-1]:  # A loss may be reported a step after its cause.
                break
        return found

    def _rate_jump(self, last: int) -> str:
        steps = [each for each in self.learning_rates if each <= last][-_VALUES_SHOWN:]
        for before, after in pairwise(steps):
            for group, rate in self.learning_rates[after].items():
                if (old := self.learning_rates[before].get(group)) and rate > _RATE_JUMP * old:
                    return f" The learning rate rose from {old:.3g} to {rate:.3g} at step {after}."
        return ""


def _sizes(snapshot: Snapshot) -> list[tuple[Key, Size]]:
    return [(key, row.size) for key, row in snapshot.in_model_order() if row.size is not None]


def _largest_of_first_calls(snapshot: Snapshot) -> Iterator[tuple[Series, float]]:
    for key, size in _sizes(snapshot):
        if key.kind == ACTIVATIONS and key.call == 1:
            yield Series("largest", key.name), size.largest


def _numbers(snapshot: Snapshot, usual: Numbers) -> Iterator[tuple[Series, float]]:
    sizes = _sizes(snapshot)
    for name, size in _over_all_calls(sizes, usual).items():
        yield Series("largest", name), size.largest
        # On a device the squares are summed in float32, where they can overflow by themselves.
        if math.isfinite(size.norm) or not math.isfinite(size.largest):
            yield Series("rms", name), size.norm / math.sqrt(size.elements)
    for key, size in sizes:
        if key.kind != ACTIVATIONS:
            measure = "gradient_norm" if key.kind == GRADIENTS else "local_gradient_norm"
            yield Series(measure, key.name), size.norm


def _over_all_calls(sizes: list[tuple[Key, Size]], usual: Numbers) -> dict[str, Size]:
    """One size for each layer.

    A shared layer may run both before and after the fault. If only its later calls are abnormal,
    it is ranked after the layers in between.
    """
    joined: dict[str, Size] = {}
    for (kind, name, _), size in sizes:
        if kind != ACTIVATIONS:
            continue
        if (first := joined.get(name)) is not None:
            limit = _ABNORMAL_CALL * usual.get(Series("largest", name), first.largest)
            if first.largest <= limit and not size.largest <= limit:
                del joined[name]
            size = first.joined(size)
        joined[name] = size
    return joined


def _older_values(
    steps: Sequence[Numbers], keep: Callable[[float], bool]
) -> dict[Series, list[float]]:
    """The values of each series that are kept, in the older half of the steps."""
    values: dict[Series, list[float]] = {}
    for numbers in steps[: len(steps) // 2]:
        for series, value in numbers.items():
            if keep(value):
                values.setdefault(series, []).append(value)
    return values


def _usual_value(series: Series, values: list[float]) -> float:
    median = statistics.median_low(values)
    if series.measure not in _OF_OUTPUTS or len(values) < 2:
        return median
    frequent = sorted(values)[-1 - max(len(values) // 10, 1)]
    return max(median, _ABOVE_FREQUENT * frequent / _FACTORS[series.measure])


def _usual(steps: Sequence[Numbers]) -> Numbers:
    """Each series' usual value. It is infinite for an output that is infinite on purpose."""
    older = _older_values(steps, lambda value: not math.isnan(value))
    usual = {series: _usual_value(series, values) for series, values in older.items()}
    usual |= _of_growing(older, usual)
    gradients = {series: usual[series] for series in usual if series.measure not in _OF_OUTPUTS}
    noise = _NOISE * max(filter(math.isfinite, gradients.values()), default=0)
    return usual | {series: max(norm, noise) for series, norm in gradients.items() if norm}


def _of_growing(older: Mapping[Series, list[float]], usual: Numbers) -> dict[Series, float]:
    """What was growing already, as an adapter that starts at zero, may reach a typical size."""
    typical = {
        measure: statistics.median_low(x for each, x in usual.items() if each.measure == measure)
        for measure in {series.measure for series in usual}
    }
    return {
        series: max(usual[series], typical[series.measure])
        for series, values in older.items()
        if values[0] == min(values) and values[-1] > _GROWING * values[0]
    }


def _severity(series: Series, value: float, usual: Numbers) -> float:
    if value <= (normal := usual.get(series, 0.0)):
        return 0.0
    if not math.isfinite(value):
        return math.inf
    return math.log(value / normal, _FACTORS[series.measure]) if normal else 0.0


def _first_wrong(numbers: Numbers, usual: Numbers) -> Series | None:
    severities = {series: _severity(series, value, usual) for series, value in numbers.items()}
    wrong = [series for series, severity in severities.items() if severity >= 1]
    outputs = [series for series in wrong if series.measure in _OF_OUTPUTS]
    # Gradients are made from the last layer to the first, so among equals the last is the source.
    return outputs[0] if outputs else max(reversed(wrong), key=severities.__getitem__, default=None)
