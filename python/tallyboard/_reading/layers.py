"""The rows of a Monitor's stored snapshots, from all runs."""

from collections import Counter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tallyboard._reading.listener import Listener, counted
from tallyboard._reading.table import Table, objects
from tallyboard._snapshot import stored


def layer_columns(records: Table, listener: Listener) -> dict[str, NDArray[Any]]:
    """Decodes the records. Those that cannot be read are counted in one message for each run."""
    decoded, runs, steps = [], [], []
    unreadable: Counter[tuple[str, str]] = Counter()
    run_of = objects(records.runs).repeat(records.rows_in_run)
    for run, step, record in zip(run_of, records.steps, records.points, strict=True):
        try:
            decoded.append(stored.decode(record))
        except stored.UnreadableError as error:
            unreadable[run, str(error)] += 1
        else:
            runs.append(run)
            steps.append(step)
    for (run, cause), count in unreadable.items():
        listener.skipped(f"run {run!r}: skipped {counted(count, 'snapshot')} {cause}")
    lengths = [len(table.kinds) for table in decoded]
    shared: dict[str, str] = {}  # Each record has its own copy of every name.

    def texts(values: list[str]) -> NDArray[Any]:
        # With no strings to look at, polars and pyarrow need the type.
        return objects([*map(shared.setdefault, values, values)]) if values else np.empty(0, str)

    columns = {
        "run": texts(runs).repeat(lengths),
        "step": np.array(steps, np.int64).repeat(lengths),
        "kind": texts([kind for table in decoded for kind in table.kinds]),
        "name": texts([name for table in decoded for name in table.names]),
        "call": np.concatenate([np.empty(0, np.int64), *(table.calls for table in decoded)]),
    }
    for measure in stored.MEASURES:
        parts = (table.column(measure) for table in decoded)
        columns[measure] = np.concatenate([np.empty(0), *parts])
    return columns
