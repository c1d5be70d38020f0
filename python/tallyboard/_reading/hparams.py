"""The hyperparameters of runs, as a table with a row for each."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np

from tallyboard._reading.files import Location
from tallyboard._reading.listener import Listener, Superseded
from tallyboard._reading.names import Selection
from tallyboard._reading.sifting import selected_runs
from tallyboard._reading.table import Table, read_table

# The row of the record that has a hyperparameter, its name, and its value.
_Entry: TypeAlias = tuple[int, str, Any]


def read_hparams(
    location: Location,
    runs: Selection,
    wanted: Callable[[str], bool],
    listener: Listener,
    *,
    superseded: bool,
    inherit: bool,
) -> Table:
    """With `inherit`, a run also gets the names that it lacks from the runs above it."""
    found = selected_runs(location, runs, listener, with_parents=inherit)
    records = read_table(found, "hparams", lambda _: True, superseded, listener)
    own, left_out, first = {}, Superseded(), 0
    for run, count in zip(found, records.rows_in_run, strict=True):
        entries = [
            (row, name, records.points[row][name])
            for row in range(first, first + count)
            for name in sorted(filter(wanted, records.points[row]))
        ]
        own[run.parts] = entries if superseded else _latest(run.name, entries, left_out)
        first += count
    if left_out:
        listener.superseded(str(left_out))
    listed = [run for run in found if run.is_in(runs)]
    by_run = [_inherited(run.parts, own) if inherit else own[run.parts] for run in listed]
    entries = [entry for of_run in by_run for entry in of_run]
    rows = [row for row, _, _ in entries]
    return replace(
        records,
        runs=[run.name for run in listed],
        rows_in_run=list(map(len, by_run)),
        names=[name for _, name, _ in entries],
        tags=np.arange(len(rows), dtype=np.uint32),
        steps=records.steps[rows],
        times=records.times[rows],
        points=[value for _, _, value in entries],
    )


def _latest(run: str, entries: list[_Entry], left_out: Superseded) -> list[_Entry]:
    latest = {entry[1]: entry for entry in entries}
    for _, name, value in entries:
        # A value that is only logged again is not lost. As text, NaN equals itself.
        last = latest[name][2]
        left_out.add(run, name, value != last and repr(value) != repr(last))
    return list(latest.values())


def _inherited(parts: tuple[str, ...], own: dict[tuple[str, ...], list[_Entry]]) -> list[_Entry]:
    entries: list[_Entry] = []
    for depth in range(len(parts) + 1):
        nearer = own.get(parts[:depth], [])
        names = {name for _, name, _ in nearer}
        entries = [entry for entry in entries if entry[1] not in names] + nearer
    return entries
