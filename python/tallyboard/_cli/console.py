"""What the reading commands share: options, progress, and messages that are safe to show."""

import argparse
import sys
import time
from collections.abc import Iterable
from typing import Self

from tallyboard._reading.files import Run
from tallyboard._reading.listener import Listener, counted, some
from tallyboard._reading.names import Selection, printable
from tallyboard._reading.sifting import selected_runs

LOCATION = "a log directory, an event file, or a URL such as s3://bucket/runs"
# Seconds between reports of progress. A terminal's line is overwritten, and a log's is not.
_ON_A_TERMINAL, _IN_A_LOG = 0.25, 10.0


class Console(Listener):
    """Shows progress and warnings on stderr, and keeps them apart from the output."""

    def __init__(self, program: str) -> None:
        self.has_failed = False
        self._program = program
        self._warned: set[str] = set()
        self._overwrites = sys.stderr.isatty()
        self._pause = _ON_A_TERMINAL if self._overwrites else _IN_A_LOG
        self._due = time.monotonic() + self._pause
        self._doing, self._total, self._done, self._shown = "", 0, 0, 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._clear()

    def expect(self, size: int, doing: str = "reading") -> None:
        """Starts a piece of work."""
        self._doing, self._total, self._done = doing, size, 0

    def advance(self, size: int) -> None:
        """Shows how far the work is, if that is due."""
        self._done += size
        if self._total and (now := time.monotonic()) >= self._due:
            self._due = now + self._pause
            text = f"{self._doing}: {min(100 * self._done // self._total, 100):3}%"
            if self._overwrites:
                print(f"\r{text}", end="", file=sys.stderr, flush=True)
                self._shown = max(self._shown, len(text))
            else:
                self.tell(text)

    def skipped(self, message: str) -> None:
        """Warns, unless a second reading of a file has found the same again."""
        if message not in self._warned:
            self._warned.add(message)
            self.tell(f"warning: {message}")

    def failed(self, error: OSError) -> None:
        """Warns, and makes the command fail when it has done the rest."""
        self.has_failed = True
        super().failed(error)

    def superseded(self, points: str) -> None:
        """Warns."""
        self.tell(f"warning: left out {points}; --superseded keeps them")

    def mention_copies(self, runs: list[Run]) -> None:
        """Says which files were not read because others have all of their records."""
        if copies := [copy.shown for run in runs for copy, _ in run.copies]:
            files, names = counted(len(copies), "file"), some(copies, len(copies))
            self.tell(f"passed over {files} whose records are all in another file: {names}")

    def tell(self, message: str) -> None:
        """Writes a line to stderr."""
        self._clear()
        print(f"{self._program}: {printable(message)}", file=sys.stderr)

    def show(self, lines: Iterable[str]) -> None:
        """Writes lines to stdout."""
        self._clear()
        sys.stdout.writelines(f"{printable(line)}\n" for line in lines)
        sys.stdout.flush()

    def warn_of_unmatched(self, selection: Selection, what: str = "tag") -> None:
        """A pattern that matches nothing is probably mistyped."""
        for pattern in selection.unmatched:
            self.tell(f"warning: no {what} matches {pattern!r}")

    def _clear(self) -> None:
        if self._shown:
            print(f"\r{' ' * self._shown}\r", end="", file=sys.stderr, flush=True)
            self._shown = 0


def declare_selection(parser: argparse.ArgumentParser, *options: str) -> None:
    """Adds `--runs`, `--tags` or both."""
    for option in options:
        text = f"only the {option} that match; may be repeated"
        parser.add_argument(f"--{option}", action="append", metavar="GLOB", help=text)


def require_runs(locations: list[str], patterns: list[str] | None, console: Console) -> list[Run]:
    """The selected runs of all locations. A location with no valid record is an error."""
    runs, wanted = [], Selection(patterns, "runs")
    for location in locations:
        runs += selected_runs(location, wanted, console, may_be_empty=False)
    if not runs:
        raise ValueError(f"no run matches {' or '.join(map(repr, wanted.unmatched))}")
    console.warn_of_unmatched(wanted, "run")
    return runs


def in_bytes(size: float) -> str:
    """Such as "12.3 MB"."""
    for unit in ("B", "kB", "MB", "GB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:.3g} TB"
