"""The long and the wide table of `tallyboard export`, in batches of bounded size."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tallyboard._reading.table import Table, objects

_CELLS_A_BATCH = 1 << 18
# Each batch costs some time for each column, and is a row group in Parquet.
_FEWEST_ROWS = 1024

# For each hyperparameter, its value in each run of the table. None means that a run has none.
Hparams: TypeAlias = dict[str, NDArray[Any]]


class Column(NamedTuple):
    """A part of a column. Unless it is of numbers only, `values` is an array of objects."""

    values: NDArray[Any]
    # If some rows have no value: the rows that do, in ascending order.
    rows: NDArray[np.intp] | None = None


class Batch(NamedTuple):
    """Some rows. It has only the columns with a value in them, by their numbers and in order."""

    size: int
    columns: dict[int, Column]


class Sheet(NamedTuple):
    """A table's headings, the type of each column, and its rows."""

    types: dict[str, type]
    batches: Iterator[Batch]


def long(table: Table, hparams: Hparams, advance: Callable[[int], None]) -> Sheet:
    """A row for each point."""
    types = {"run": str, "tag": str, "step": int, "wall_time": float, "value": float}
    runs, names, run_ends = objects(table.runs), objects(table.names), np.cumsum(table.rows_in_run)
    rows = _rows_a_batch(len(types) + len(hparams))

    def batches() -> Iterator[Batch]:
        for start in range(0, len(table.steps), rows):
            part = slice(start, start + rows)
            size = len(table.steps[part])
            run_of = np.searchsorted(run_ends, np.arange(start, start + size), "right")
            dense = runs[run_of], names[table.tags[part]], table.steps[part], table.times[part]
            columns = dict(enumerate(map(Column, (*dense, table.numbers[part]))))
            yield Batch(size, columns | _hparam_columns(hparams, run_of, len(types)))
            advance(size)

    return Sheet(types | _hparam_types(hparams, types), batches())


def wide(table: Table, hparams: Hparams, advance: Callable[[int], None]) -> Sheet:
    """A row for each run and step. Of a tag's points at one step, the last logged is taken."""
    tags = sorted({table.names[used] for used in np.unique(table.tags)})
    types: dict[str, type] = {"run": str, "step": int, "wall_time": float}
    places = {tag: place for place, tag in enumerate(tags, len(types))}
    types |= dict.fromkeys(_headings(tags, types), float)
    column_of = np.array([places.get(name, 0) for name in table.names], np.intp)
    run_of = np.arange(len(table.runs)).repeat(table.rows_in_run)
    order = np.lexsort((table.steps, run_of))
    bounds = np.append(np.flatnonzero(_starts(table.steps[order], run_of)), len(order))
    runs, rows = objects(table.runs), _rows_a_batch(len(types) + len(hparams))

    def batches() -> Iterator[Batch]:
        for first in range(0, len(bounds) - 1, rows):
            edges = bounds[first : first + rows + 1]
            points, lasts = order[edges[0] : edges[-1]], order[edges[1:] - 1]
            dense = runs[run_of[lasts]], table.steps[lasts], table.times[lasts]
            columns = dict(enumerate(map(Column, dense)))
            row_of = np.arange(len(lasts)).repeat(np.diff(edges))
            columns |= _sparse(column_of[table.tags[points]], row_of, table.numbers[points])
            yield Batch(len(lasts), columns | _hparam_columns(hparams, run_of[lasts], len(types)))
            advance(len(points))

    return Sheet(types | _hparam_types(hparams, types), batches())


def hidden_by_wide(table: Table) -> int:
    """How many points `wide` leaves out, because their tag has a later one at the same step."""
    order = np.lexsort((table.steps, table.tags))  # Each run has its own numbers for its tags.
    return len(order) - int(_starts(table.steps[order], table.tags[order]).sum())


def _rows_a_batch(columns: int) -> int:
    return max(_CELLS_A_BATCH // columns, _FEWEST_ROWS)


def _starts(*keys: NDArray[Any]) -> NDArray[np.bool_]:
    """Where any key differs from its value in the row before."""
    starts = np.ones(len(keys[0]), bool)
    starts[1:] = np.logical_or.reduce([key[1:] != key[:-1] for key in keys])
    return starts


def _sparse(
    column_of: NDArray[np.intp], row_of: NDArray[np.intp], values: NDArray[Any]
) -> dict[int, Column]:
    """The columns of some cells, which come row by row. The last value for a cell wins."""
    order = np.argsort(column_of, kind="stable")
    order = order[np.roll(_starts(column_of[order], row_of[order]), -1)]
    parts = np.split(order, np.flatnonzero(_starts(column_of[order]))[1:])
    return {int(column_of[part[0]]): Column(values[part], row_of[part]) for part in parts}


def _hparam_columns(hparams: Hparams, run_of: NDArray[np.intp], first: int) -> dict[int, Column]:
    columns = {}
    for number, by_run in enumerate(hparams.values(), first):
        values = by_run[run_of]
        if len(rows := np.flatnonzero(np.not_equal(values, np.array(None)))):
            columns[number] = Column(values[rows], rows)
    return columns


def _hparam_types(hparams: Hparams, taken: dict[str, type]) -> dict[str, type]:
    types = (type(next(v for v in values if v is not None)) for values in hparams.values())
    return dict(zip(_headings(list(hparams), taken), types, strict=True))


def _headings(names: list[str], taken: Iterable[str]) -> Iterator[str]:
    """A name that an earlier column has gets underscores at its end."""
    earlier = set(taken)
    in_use = earlier.union(names)
    for name in names:
        if name in earlier:
            while name in in_use:
                name += "_"
            in_use.add(name)
        yield name
