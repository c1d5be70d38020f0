"""The scalars and histograms that two runs have in common, point by point."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tallyboard._analysis.diff.histograms import histogram_error
from tallyboard._analysis.diff.steps import StepRange
from tallyboard._reading.files import Run
from tallyboard._reading.listener import Listener
from tallyboard._reading.table import objects, read_table

KINDS = "scalars", "histograms"


class Series(NamedTuple):
    """The points of one tag in one run, by step."""

    steps: NDArray[np.int64]
    times: NDArray[np.float64]
    values: NDArray[Any]


@dataclass
class Curve:
    """The points of one tag that both runs have."""

    run: str
    tag: str
    steps: NDArray[np.int64]
    times: NDArray[np.float64]
    errors: NDArray[np.float64]
    # The values in both runs. Histograms have none.
    values: tuple[NDArray[np.float64], NDArray[np.float64]] | None
    # The errors of a harmless run, with their steps.
    noise: "Curve | None" = None

    def through(self, step: int) -> "Curve":
        """Its points up to this step."""
        end = self.steps.searchsorted(step, "right")
        values = self.values and (self.values[0][:end], self.values[1][:end])
        columns = self.steps[:end], self.times[:end], self.errors[:end]
        return Curve(self.run, self.tag, *columns, values, self.noise)


@dataclass
class Unmatched:
    """What only one of the runs has."""

    tags: list[str] = field(default_factory=list)
    points: StepRange = field(default_factory=StepRange)

    def add_points(self, steps: NDArray[np.int64]) -> None:
        """Counts the points at these steps, which are sorted."""
        if len(steps):
            self.points.add(int(steps[0]), int(steps[-1]), len(steps))


def read_series(
    run: Run, kind: str, wanted: Callable[[str], bool], listener: Listener
) -> dict[str, Series]:
    """The run's points of one kind, by tag."""
    table = read_table([run], kind, wanted, False, listener)
    values = table.numbers if kind == "scalars" else objects(table.points)
    # numpy sorts 16-bit numbers in linear time.
    tags = table.tags.astype(np.min_scalar_type(len(table.names)))
    ends = np.cumsum(np.bincount(tags, minlength=len(table.names)))
    series = {}
    for tag, rows in zip(table.names, np.split(tags.argsort(kind="stable"), ends), strict=False):
        if len(rows):
            rows = rows[table.steps[rows].argsort(kind="stable")]
            series[tag] = Series(table.steps[rows], table.times[rows], values[rows])
    return series


def matched(
    run: str, a: dict[str, Series], b: dict[str, Series], only_a: Unmatched, only_b: Unmatched
) -> Iterator[Curve]:
    """A curve for each tag that has a step in both runs."""
    only_a.tags += [tag for tag in a if tag not in b]
    only_b.tags += [tag for tag in b if tag not in a]
    for tag in filter(b.__contains__, a):
        first, second = a[tag], b[tag]
        if not np.array_equal(first.steps, second.steps):
            in_b, in_a = _is_in(first.steps, second.steps), _is_in(second.steps, first.steps)
            only_a.add_points(first.steps[~in_b])
            only_b.add_points(second.steps[~in_a])
            first = Series(*(column[in_b] for column in first))  # type: ignore[arg-type]
            second = Series(*(column[in_a] for column in second))  # type: ignore[arg-type]
        if not len(first.steps):
            continue
        if first.values.dtype == object:
            errors = np.fromiter(map(histogram_error, first.values, second.values), float)
            yield Curve(run, tag, first.steps, first.times, errors, None)
        else:
            values = first.values, second.values
            yield Curve(run, tag, first.steps, first.times, _relative_errors(*values), values)


def _is_in(steps: NDArray[np.int64], others: NDArray[np.int64]) -> NDArray[np.bool_]:
    """A step may have several points. The n-th of them goes with the n-th in the other run."""
    repeat = np.arange(len(steps)) - steps.searchsorted(steps)
    return np.asarray(repeat < others.searchsorted(steps, "right") - others.searchsorted(steps))


def _relative_errors(a: NDArray[np.float64], b: NDArray[np.float64]) -> NDArray[np.float64]:
    with np.errstate(all="ignore"):
        errors: NDArray[np.float64] = np.abs(a - b) / np.maximum(np.abs(a), np.abs(b))
    errors[np.isnan(errors)] = np.inf
    errors[(a == b) | (np.isnan(a) & np.isnan(b))] = 0
    return errors
