"""Which tags each directory has, so that later passes read only the files that they need."""

from collections import defaultdict
from dataclasses import dataclass

from tallyboard import _native
from tallyboard._analysis.report.omissions import Omissions
from tallyboard._reading.feeding import Feed, size_of
from tallyboard._reading.files import Run


@dataclass
class Directory:
    """What the reader calls a run. A run of the report can have several, such as `x/train`."""

    source: Run
    # For each kind of summary, how many values each tag has.
    counts: dict[str, dict[str, int]]

    def tags(self, kind: str) -> dict[str, int]:
        """How many values each tag of one kind has."""
        return self.counts.get(kind, {})


def take_inventory(sources: list[Run], omissions: Omissions) -> list[Directory]:
    """Reads every file once, and keeps no values."""
    omissions.begin("listing tags", size_of(sources))
    directories = []
    for source in sources:
        Feed().read(source.files, overview := _native.Overview(), omissions)
        counts: dict[str, dict[str, int]] = defaultdict(dict)
        for tag, kind, count, *_ in overview.lines():
            counts[kind][tag] = count
        directories.append(Directory(source, dict(counts)))
    return directories
