"""`tallyboard diff`."""

import argparse
import json

from tallyboard._analysis.diff import text
from tallyboard._analysis.diff.compare import compare
from tallyboard._analysis.diff.plain import Diff
from tallyboard._analysis.diff.result import DIFFERENT
from tallyboard._cli import report
from tallyboard._cli.console import Console
from tallyboard._reading.listener import describe

HELP = "find where two runs first differ"
DESCRIPTION = (
    "Says whether two runs are identical, differ only by rounding, or are different, and where "
    "they first differ. With fingerprints it names the step and the layer. Without them it "
    "compares the scalars and histograms of any writer, but for timing and memory. The exit "
    "status is 0 for identical and rounding, 1 for different, and 2 if nothing can be compared."
)
EXAMPLES = [
    "tallyboard diff runs/before runs/after",
    "tallyboard diff runs/float32 runs/new-bfloat16 --noise runs/old-bfloat16",
    "tallyboard diff runs/a runs/b --tags 'train/*' --rtol 0.01",
]
_NOTHING_COMPARED = 2


def declare(parser: argparse.ArgumentParser) -> None:
    """Adds the arguments."""
    add = parser.add_argument
    add("a", metavar="A", help="the run that you trust: a log directory, an event file or a URL")
    add("b", metavar="B", help="the run to check")
    add("--exact", action="store_true", help="count any changed bit as different")
    add(
        "--noise",
        metavar="C",
        help="a third run that differs from A only by rounding, as the measure of rounding",
    )
    add(
        "--tags",
        action="append",
        metavar="GLOB",
        help="of the scalars and histograms, compare only the tags that match; may be repeated",
    )
    add(
        "--rtol",
        type=float,
        metavar="R",
        help="let scalars and histograms differ by the share R, such as 0.01, and by no more",
    )
    add("--json", action="store_true", help="print the result as JSON")
    add("--html", metavar="OUT.html", help="also draw the errors and both runs in one HTML file")


def execute(arguments: argparse.Namespace, console: Console) -> int:
    """Prints the verdict, and returns the exit status."""
    try:
        if arguments.html is not None:
            report.require_writable(arguments.html)
        comparison = compare(
            arguments.a,
            arguments.b,
            exact=arguments.exact,
            noise=arguments.noise,
            patterns=arguments.tags,
            rtol=arguments.rtol,
            progress=console,
        )
        if arguments.html is not None:
            report.write_comparison(arguments, comparison, console)
    except (OSError, ValueError, ImportError, MemoryError) as error:
        # Other commands fail with 1, which here means "different".
        console.tell(describe(error))
        return _NOTHING_COMPARED
    console.show([json.dumps(Diff(comparison))] if arguments.json else text.lines(comparison))
    return int(comparison.verdict == DIFFERENT)
