"""The points of one kind, from all runs."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tallyboard import _native
from tallyboard._reading.feeding import Feed, size_of
from tallyboard._reading.files import Run
from tallyboard._reading.listener import Listener, Superseded


@dataclass
class Table:
    """Rows run by run, and within a run in the order of logging, by wall time across files."""

    runs: list[str]
    rows_in_run: list[int]
    names: list[str]
    tags: NDArray[np.uint32]  # Indices into `names`.
    steps: NDArray[np.int64]
    times: NDArray[np.float64]
    numbers: NDArray[np.float64]
    points: list[Any]  # In place of `numbers`, for the other kinds.

    def columns(self, values: NDArray[Any]) -> dict[str, NDArray[Any]]:
        """The public form. Rows share the strings of their run and tag."""
        if len(self.tags):
            # For objects, this takes half the time of `repeat`.
            each = zip(objects(self.runs)[:, None], self.rows_in_run, strict=True)
            runs = np.concatenate([np.broadcast_to(name, rows) for name, rows in each])
            tags = objects(self.names)[self.tags]
        else:  # With no strings to look at, polars and pyarrow need the type.
            runs, tags = np.empty(0, str), np.empty(0, str)
        return {
            "run": runs,
            "tag": tags,
            "step": self.steps,
            "wall_time": self.times,
            "value": values,
        }


def objects(items: list[Any]) -> NDArray[Any]:
    """A flat array of the items, even if they are sequences."""
    return np.fromiter(items, object, len(items))


def read_table(
    runs: list[Run], kind: str, wanted: Callable[[str], bool], superseded: bool, listener: Listener
) -> Table:
    """Reads the points of `kind`, which is the name of a TensorBoard plugin."""
    sink, rows_in_run = _native.Columns(kind, wanted, bool(superseded)), []
    left_out = Superseded()
    listener.expect(size_of(runs))
    for run in runs:
        Feed().read(run.files, sink, listener)
        rows, values = sink.end_run()
        rows_in_run.append(rows)
        left_out.add_run(run.name, values, listener)
    if left_out:
        listener.superseded(str(left_out))
    names, tags, steps, times, numbers, points = sink.take_rows()
    return Table(
        [run.name for run in runs],
        rows_in_run,
        names,
        np.frombuffer(tags, np.uint32),
        np.frombuffer(steps, np.int64),
        np.frombuffer(times),
        np.frombuffer(numbers),
        points,
    )
