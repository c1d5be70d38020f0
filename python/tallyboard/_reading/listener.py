"""Tells the user of all that a reading leaves out."""

import heapq
from collections import Counter
from collections.abc import Iterable

from tallyboard._errors import warn
from tallyboard._reading.names import printable

_MOST_NAMES = 3


class Listener:
    """Hears of progress, and of all that is left out. This one issues warnings."""

    def expect(self, size: int, doing: str = "reading") -> None:
        """So many bytes are about to be read, or so much other work is about to be done."""

    def advance(self, size: int) -> None:
        """So many more have been read."""

    def skipped(self, message: str) -> None:
        """Something is damaged, and was left out."""
        warn(printable(message))

    def failed(self, error: OSError) -> None:
        """A file or directory could not be read."""
        self.skipped(f"{describe(error)}; it was left out")

    def superseded(self, points: str) -> None:
        """These points, as `Superseded` describes them, were left out."""
        warn(printable(f"left out {points}; superseded=True keeps them"))


class Silent(Listener):
    """For bytes that are read once more, so that nothing is said twice."""

    def skipped(self, message: str) -> None:
        """Says nothing."""


class Superseded:
    """Counts the points that restarts superseded, for one message about all runs."""

    def __init__(self) -> None:
        self._counts: Counter[tuple[str, str]] = Counter()

    def add(self, run: str, tag: str, count: int) -> None:
        """So many more of this tag."""
        if count:
            self._counts[run, tag] += count

    def add_run(
        self, run: str, left_out: Iterable[tuple[str, int, int, str]], listener: Listener
    ) -> None:
        """Takes what a sink left out of a run, and tells `listener` of the unusable values."""
        for tag, superseded, unusable, reason in left_out:
            self.add(run, tag, superseded)
            if unusable:
                values = counted(unusable, "value")
                listener.skipped(f"run {run!r}, tag {tag!r}: skipped {values}, because {reason}")

    def __bool__(self) -> bool:
        return bool(self._counts)

    def __str__(self) -> str:
        """The total, and the tags that lose the most."""
        most = heapq.nlargest(_MOST_NAMES, self._counts.items(), lambda item: item[1])
        names = [f"{count:,} of {tag!r} in run {run!r}" for (run, tag), count in most]
        points = counted(self._counts.total(), "point")
        return f"{points} that a restart superseded ({some(names, len(self._counts))})"


def describe(error: Exception) -> str:
    """An error in one line, without an error number."""
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    if isinstance(error, MemoryError):
        return f"out of memory ({str(error) or 'MemoryError'})"
    return str(error) or type(error).__name__


def counted(count: int, noun: str) -> str:
    """Such as "1 run" or "2,000 runs"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def some(names: Iterable[str], total: int) -> str:
    """The first few of `total` names, and how many more there are."""
    first = [name for _, name in zip(range(_MOST_NAMES), names, strict=False)]
    return ", ".join(first) + f" and {total - len(first):,} more" * (total > len(first))
