"""`tallyboard report`."""

import argparse
import os

from tallyboard._analysis.diff.result import Comparison
from tallyboard._analysis.report import page
from tallyboard._analysis.report.contents import Choices, gather
from tallyboard._analysis.report.omissions import Omissions, Uncounted
from tallyboard._cli.console import LOCATION, Console, declare_selection, in_bytes
from tallyboard._cli.output import opened_output
from tallyboard._log.urls import without_password
from tallyboard._native import EVENT_FILE_MARK
from tallyboard._reading.feeding import size_of
from tallyboard._reading.files import Run
from tallyboard._reading.names import Selection, escaped
from tallyboard._reading.sifting import selected_runs
from tallyboard.training._checks.logs import diagnose

HELP = "write one HTML file with the findings, curves and layers of a log"
DESCRIPTION = (
    "Writes one HTML file that shows a log with no server and no network. It opens on the "
    "warnings and the loss. Runs that differ only in their random seed are drawn as a mean with a "
    "band. Needs plotly: pip install 'tallyboard[report]'."
)
EXAMPLES = [
    "tallyboard report runs report.html",
    "tallyboard report runs sweep.html --group-by optimizer --tags '*loss*'",
]


def declare(parser: argparse.ArgumentParser) -> None:
    """Adds the arguments."""
    add = parser.add_argument
    add("directory", metavar="PATH", help=LOCATION)
    add("out", metavar="OUT.html", help="the file to create or replace")
    declare_selection(parser, "runs", "tags")
    grouping = "average the runs with the same value of this hyperparameter; may be repeated"
    add("--group-by", action="append", default=[], metavar="HPARAM", help=grouping)
    add("--superseded", action="store_true", help="keep the superseded points")


def execute(arguments: argparse.Namespace, console: Console) -> int:
    """Writes the file, and returns the exit status."""
    require_writable(arguments.out)
    omissions, runs = Omissions(console), _RunsAndTheirParts(arguments.runs, "runs")
    found = selected_runs(
        arguments.directory, runs, omissions, may_be_empty=False, with_parents=True
    )
    if not (chosen := [run for run in found if run.is_in(runs)]):
        raise ValueError(f"no run matches {' or '.join(map(repr, runs.unmatched))}")
    console.warn_of_unmatched(runs, "run")
    console.mention_copies(chosen)
    _mention_patterns("runs", arguments.runs, omissions)
    _mention_patterns("tags", arguments.tags, omissions)
    tags = Selection(arguments.tags, "tags")
    choices = Choices(tags, arguments.group_by, arguments.superseded)
    _write(arguments.out, title_of(arguments.directory), found, chosen, choices, omissions)
    console.warn_of_unmatched(tags)
    console.tell(f"wrote {arguments.out} ({in_bytes(os.path.getsize(arguments.out))})")
    return 0


def write_comparison(
    arguments: argparse.Namespace, comparison: Comparison, console: Console
) -> None:
    """For `tallyboard diff --html`: the comparison, and below it a report of both runs."""
    omissions, found = Omissions(console), []
    names = f"A: {title_of(arguments.a)}", f"B: {title_of(arguments.b)}"
    for name, location in zip(names, (arguments.a, arguments.b), strict=True):
        runs = selected_runs(location, Selection(None, "runs"), omissions)
        found += [Run((name, *run.parts), run.files) for run in runs]
    _mention_patterns("tags", arguments.tags, omissions)
    choices = Choices(Selection(arguments.tags, "tags"), None, False, comparison)
    _write(arguments.html, " against ".join(names), found, found, choices, omissions)


def _write(
    out: str,
    title: str,
    found: list[Run],
    chosen: list[Run],
    choices: Choices,
    omissions: Omissions,
) -> None:
    with opened_output(out) as file:
        omissions.begin("checking", 2 * size_of(chosen))
        diagnoses = diagnose(chosen, omissions, choices.superseded, Uncounted(omissions))
        file.write(page.page(gather(title, found, chosen, diagnoses, choices, omissions)))


def _mention_patterns(option: str, patterns: list[str] | None, omissions: Omissions) -> None:
    if patterns:
        omissions.add(f"Only the {option} that match {' or '.join(map(repr, patterns))} are shown.")


def require_writable(out: str) -> None:
    """Refuses early what would fail after all the reading, or replace something else."""
    name = os.path.basename(out)
    if not name.lower().endswith((".html", ".htm")):
        raise argparse.ArgumentError(None, f"the report's name must end in .html, unlike {out!r}")
    if EVENT_FILE_MARK in name:
        raise argparse.ArgumentError(None, f"the report's name must not have {EVENT_FILE_MARK!r}")
    page.plotly_path()


def title_of(location: str) -> str:
    """The name of a log's directory. The page is for others too, so it lacks the whole path."""
    if "://" in location:
        return escaped(without_password(location).partition("?")[0].rstrip("/").split("/")[-1])
    path = os.path.abspath(location)
    return escaped(os.path.basename(os.path.dirname(path) if os.path.isfile(path) else path))


class _RunsAndTheirParts(Selection):
    """A pattern also selects the directories below a match, such as `x/train` for `x`."""

    def __call__(self, name: str, prefix: str = "") -> bool:
        parts, matches = name.split("/"), super().__call__
        return sum(matches("/".join(parts[: n + 1]), prefix) for n in range(len(parts))) > 0
