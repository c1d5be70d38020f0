"""`tallyboard export`."""

import argparse
import os

from tallyboard._cli import export_extras, export_formats, export_shapes
from tallyboard._cli.console import LOCATION, Console, declare_selection, require_runs
from tallyboard._cli.output import opened_output
from tallyboard._log.urls import local_path_of
from tallyboard._native import EVENT_FILE_MARK
from tallyboard._reading.files import Run
from tallyboard._reading.hparams import read_hparams
from tallyboard._reading.listener import Listener, counted
from tallyboard._reading.names import Selection
from tallyboard._reading.table import Table, read_table

HELP = "write logged numbers as CSV, JSON Lines or Parquet"
DESCRIPTION = (
    "Writes the scalars of a log as CSV, JSON Lines or Parquet. "
    "There is a row for each point, with its run, tag, step, wall time and value."
)
EXAMPLES = [
    "tallyboard export runs curves.csv",
    "tallyboard export runs - --wide --tags 'val/*'",
]
_BY_EXTENSION = {".csv": "csv", ".jsonl": "jsonl", ".ndjson": "jsonl", ".parquet": "parquet"}


def declare(parser: argparse.ArgumentParser) -> None:
    """Adds the arguments."""
    add = parser.add_argument
    add("directory", metavar="DIR", help=LOCATION)
    add("out", metavar="OUT", help="a .csv, .jsonl or .parquet file to write, or - for stdout")
    add("--format", choices=export_formats.WRITERS, help="by default OUT's ending; csv for -")
    add("--wide", action="store_true", help="a row for each run and step, a column for each tag")
    add("--hparams", action="store_true", help="add a column for each hyperparameter")
    add("--histograms", action="store_true", help="histograms' statistics in place of scalars")
    declare_selection(parser, "runs", "tags")
    add("--superseded", action="store_true", help="keep the superseded points")


def execute(arguments: argparse.Namespace, console: Console) -> int:
    """Writes the file, and returns the exit status."""
    name = _format_of(arguments.out, arguments.format)
    if name == "parquet":
        export_formats.require_pyarrow()
    runs = require_runs([arguments.directory], arguments.runs, console)
    if os.path.realpath(arguments.out) == os.path.realpath(arguments.directory):
        raise ValueError(f"{arguments.out} is the log itself")
    replaces = arguments.out != "-" and os.path.isfile(local_path_of(arguments.out) or "")
    with opened_output(arguments.out) as out:
        if name == "parquet" and out.isatty():
            raise ValueError("Parquet is binary, so it is not written to a terminal")
        table = _read_points(runs, arguments, console)
        hparams = _read_hparams(table, arguments, console) if arguments.hparams else {}
        if console.has_failed and replaces:
            raise OSError(f"{arguments.out} was not replaced, because it would be incomplete")
        console.expect(0 if out.isatty() else len(table.steps), "writing")
        shape = export_shapes.wide if arguments.wide else export_shapes.long
        export_formats.WRITERS[name](shape(table, hparams, console.advance), out)
    console.mention_copies(runs)
    if arguments.wide and (hidden := export_shapes.hidden_by_wide(table)):
        points = f"{counted(hidden, 'point')} whose tag has a later one at the same step"
        console.tell(f"warning: left out {points}; without --wide, each has a row")
    return 0


def _read_points(runs: list[Run], arguments: argparse.Namespace, console: Console) -> Table:
    wanted = Selection(arguments.tags, "tags")
    kind = "histogram" if arguments.histograms else "scalar"
    table = read_table(runs, f"{kind}s", wanted, arguments.superseded, console)
    console.warn_of_unmatched(wanted, f"{kind}'s tag")
    return export_extras.statistics_as_scalars(table) if arguments.histograms else table


def _read_hparams(
    table: Table, arguments: argparse.Namespace, console: Console
) -> export_shapes.Hparams:
    runs, listener = Selection(arguments.runs, "runs"), _HparamsListener(console)
    found = read_hparams(
        arguments.directory, runs, lambda _: True, listener, superseded=False, inherit=True
    )
    if not found.names:
        console.tell("warning: no run has hyperparameters")
    return export_extras.hparams_by_run(found, table.runs)


class _HparamsListener(Listener):
    """A run has one value in each column, so `--superseded` cannot keep the others."""

    def __init__(self, console: Console) -> None:
        self._console = console

    def skipped(self, message: str) -> None:
        self._console.skipped(message)

    def failed(self, error: OSError) -> None:
        self._console.failed(error)

    def superseded(self, points: str) -> None:
        remedy = "`reader.hparams` with superseded=True keeps them"
        self._console.tell(f"warning: the hyperparameters' columns lack {points}; {remedy}")


def _format_of(out: str, given: str | None) -> str:
    if EVENT_FILE_MARK in os.path.basename(out):
        raise argparse.ArgumentError(None, f"OUT must not have {EVENT_FILE_MARK!r} in its name")
    name = given or ("csv" if out == "-" else _BY_EXTENSION.get(os.path.splitext(out)[1].lower()))
    if name is None:
        raise argparse.ArgumentError(None, "end OUT in .csv, .jsonl or .parquet, or give --format")
    return name
