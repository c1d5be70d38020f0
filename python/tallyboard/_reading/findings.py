"""The findings that Monitors have stored."""

from collections import Counter
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tallyboard._reading.files import Run
from tallyboard._reading.listener import Listener, counted
from tallyboard._reading.table import objects, read_table
from tallyboard._snapshot import stored, stored_findings
from tallyboard._snapshot.finding import Finding


@dataclass
class StoredFindings:
    """What a run's records of findings say. Another writer's run has no `records`."""

    run: str
    findings: list[Finding] = field(default_factory=list)
    checked: set[str] = field(default_factory=set)
    skipped: set[str] = field(default_factory=set)
    records: int = 0
    # How many records could not be read, by cause.
    unreadable: Counter[str] = field(default_factory=Counter)

    def add(self, record: bytes) -> None:
        """Takes the run's next record."""
        self.records += 1
        try:
            entry = stored_findings.decode(record)
        except stored.UnreadableError as error:
            self.unreadable[str(error)] += 1
        else:
            self.findings += entry.findings
            self.checked.update(entry.checked)
            self.skipped.update(entry.skipped)


def read_findings(runs: list[Run], superseded: bool, listener: Listener) -> list[StoredFindings]:
    """One result for each run. Records that cannot be read are counted in a message."""
    table = read_table(runs, stored.PLUGIN, stored_findings.TAG.__eq__, superseded, listener)
    records, results = iter(table.points), []
    for run, count in zip(table.runs, table.rows_in_run, strict=True):
        results.append(result := StoredFindings(run))
        for record in islice(records, count):
            result.add(record)
        for cause, lost in result.unreadable.items():
            listener.skipped(f"run {run!r}: skipped {counted(lost, 'record')} of findings {cause}")
    return results


def finding_columns(results: list[StoredFindings]) -> dict[str, NDArray[Any]]:
    """The public form."""
    rows = [(result.run, *finding) for result in results for finding in result.findings]
    columns: dict[str, NDArray[Any]] = {}
    for index, name in enumerate(("run", *Finding._fields)):
        values = [row[index] for row in rows]
        if name == "step":
            columns[name] = np.array(values, np.int64)
        else:  # With no strings to look at, polars and pyarrow need the type.
            columns[name] = objects(values) if values else np.empty(0, str)
    return columns
