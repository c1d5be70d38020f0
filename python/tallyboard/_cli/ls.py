"""`tallyboard ls`."""

import argparse
import os
import shutil
import sys
import time
from contextlib import suppress

from tallyboard import _native
from tallyboard._cli import ls_table
from tallyboard._cli.console import LOCATION, Console, declare_selection, in_bytes, require_runs
from tallyboard._reading.feeding import Feed, size_of, survey
from tallyboard._reading.files import EventFile, Run
from tallyboard._reading.listener import Listener, Superseded, counted, describe
from tallyboard._reading.names import Selection, escaped
from tallyboard._reading.sifting import selected_runs

HELP = "list what a log holds, with last values and small curves"
DESCRIPTION = (
    "Lists the runs and tags of a log, with each tag's last value and a small curve. "
    "The figures cover all that the files hold, superseded points included."
)
EXAMPLES = ["tallyboard ls runs", "tallyboard ls runs --tags '*loss*' --follow"]
_SECONDS_BETWEEN_LOOKS = 2.0
_CLEAR_SCREEN = "\x1b[H\x1b[J"


def declare(parser: argparse.ArgumentParser) -> None:
    """Adds the arguments."""
    parser.add_argument("directory", metavar="DIR", help=LOCATION)
    declare_selection(parser, "runs", "tags")
    parser.add_argument("-f", "--follow", action="store_true", help="redraw the list until Ctrl-C")


def execute(arguments: argparse.Namespace, console: Console) -> int:
    """Prints the list, and returns the exit status."""
    tags = Selection(arguments.tags, "tags")
    if arguments.follow:
        with suppress(KeyboardInterrupt):
            _follow(arguments.directory, Selection(arguments.runs, "runs"), tags, console)
        return 0
    runs = require_runs([arguments.directory], arguments.runs, console)
    console.expect(size_of(runs))
    superseded = Superseded()
    for run in runs:
        survey(run, overview := _native.Overview(), console)
        console.show([""] * (run is not runs[0]) + _lines(run, overview, tags))
        superseded.add_run(run.name, [tag for tag in overview.left_out() if tags(tag[0])], console)
    console.warn_of_unmatched(tags)
    console.mention_copies(runs)
    if superseded:
        console.tell(f"the figures include {superseded}; `export --superseded` keeps them too")
    return 0


def _lines(run: Run, overview: _native.Overview, tags: Selection) -> list[str]:
    lines = [ls_table.Line(*line) for line in overview.lines() if tags(line[0])]
    files = f"{counted(len(run.files), 'file')}, {in_bytes(size_of([run]))}"
    fits = sys.stdout.isatty() or "COLUMNS" in os.environ
    width = shutil.get_terminal_size().columns if fits else sys.maxsize
    table = ls_table.rows(lines, width, sys.stdout.encoding or "ascii")
    return [f"{escaped(run.name)}  ({files})", *table]


class _Watched:
    """A run, read up to the sizes that its files had last time."""

    def __init__(self) -> None:
        self.overview, self._feed = _native.Overview(), Feed()
        self._files: list[EventFile] = []

    def catch_up(self, run: Run, listener: Listener) -> None:
        files = {file.path: file for file in run.files}
        if any(old.path not in files or files[old.path].size < old.size for old in self._files):
            self.overview, self._feed, self._files = _native.Overview(), Feed(), []
        # The feed knows files by their numbers, so new ones go to the end.
        known = [files.pop(old.path) for old in self._files]
        self._files = [*known, *files.values()]
        self._feed.read(self._files, self.overview, listener)


class _Notes(Listener):
    """Keeps each warning for the top of the screen, which is redrawn."""

    def __init__(self, console: Console) -> None:
        self.lasting: dict[str, None] = {}
        self.passing: list[str] = []
        self._console = console

    def advance(self, size: int) -> None:
        self._console.advance(size)

    def skipped(self, message: str) -> None:
        self.lasting[f"warning: {message}"] = None

    def failed(self, error: OSError) -> None:
        self.passing.append(f"warning: {describe(error)}")


def _follow(location: str, wanted: Selection, tags: Selection, console: Console) -> None:
    notes = _Notes(console)
    runs = selected_runs(location, wanted, notes)
    console.expect(size_of(runs))
    watched: dict[tuple[str, ...], _Watched] = {}
    shown = None
    while True:
        watched = {run.parts: watched.get(run.parts) or _Watched() for run in runs}
        lines = []
        for run in runs:
            watched[run.parts].catch_up(run, notes)
            lines += [*_lines(run, watched[run.parts].overview, tags), ""]
        console.expect(0)
        lines = [*notes.lasting, *notes.passing, *(lines or ["waiting for event files"])]
        if sys.stdout.isatty():
            lines = _on_one_screen(lines)
        if lines != shown:
            sys.stdout.write(_CLEAR_SCREEN * sys.stdout.isatty())
            console.show(shown := lines)
        time.sleep(_SECONDS_BETWEEN_LOOKS)
        notes.passing.clear()
        try:
            runs = selected_runs(location, wanted, notes)
        except OSError as error:  # A store or a mount may be back at the next look.
            notes.failed(error)


def _on_one_screen(lines: list[str]) -> list[str]:
    room = max(shutil.get_terminal_size().lines - 2, 1)
    if len(lines) <= room + 1:
        return lines
    return [*lines[:room], f"{counted(len(lines) - room, 'more line')}: use --runs or --tags"]
