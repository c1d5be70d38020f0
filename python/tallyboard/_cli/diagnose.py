"""`tallyboard diagnose`."""

import argparse
import json
import shutil
import sys
import textwrap
from collections.abc import Iterable

from tallyboard._cli.console import LOCATION, Console, declare_selection, require_runs
from tallyboard._reading.listener import counted
from tallyboard._reading.names import escaped, printable
from tallyboard._snapshot.finding import WARNING, Finding
from tallyboard.training._checks.logs import Diagnosis, diagnose

HELP = "say what went wrong in training, and what could not be checked"
DESCRIPTION = (
    "Prints the findings of each run. In a log that no Monitor wrote, it looks for spikes and NaN "
    "in the scalars. It also lists the checks that a run went without. "
    "The exit status is 1 if there is a warning."
)
EXAMPLES = ["tallyboard diagnose runs", "tallyboard diagnose runs --json"]
_WIDEST = 100


def declare(parser: argparse.ArgumentParser) -> None:
    """Adds the arguments."""
    add = parser.add_argument
    add("path", metavar="PATH", help=LOCATION)
    declare_selection(parser, "runs")
    add("--json", action="store_true", help="print a list with an object for each finding")
    add("--superseded", action="store_true", help="also look at the superseded points")


def execute(arguments: argparse.Namespace, console: Console) -> int:
    """Prints the findings, and returns the exit status."""
    runs = require_runs([arguments.path], arguments.runs, console)
    diagnoses = diagnose(runs, console, arguments.superseded)
    if arguments.json:
        objects = [{"run": d.run, **each._asdict()} for d in diagnoses for each in d.findings]
        console.show(json.dumps(objects, indent=2).splitlines())
        for diagnosis in diagnoses:
            for gap in _gaps(diagnosis):
                console.tell(f"run {diagnosis.run!r}: {gap}")
    else:
        console.show(_text(diagnoses))
    return int(any(map(_warnings, diagnoses)))


def _text(diagnoses: list[Diagnosis]) -> list[str]:
    """The runs with warnings come first. In a sweep, most runs have the same gaps."""
    found, first_with = [], dict[tuple[str, ...], str]()
    for diagnosis in sorted(diagnoses, key=lambda each: not _warnings(each)):
        gaps = _gaps(diagnosis)
        first = first_with.setdefault(tuple(gaps), diagnosis.run)
        if gaps and first != diagnosis.run:
            gaps = [f"not checked: the same as in {first}"]
        found += ["", *_of_run(diagnosis, gaps)]
    if len(diagnoses) > 1 and (warned := sum(bool(_warnings(each)) for each in diagnoses)):
        found += ["", f"Runs with a warning: {warned:,} of {len(diagnoses):,}, listed first"]
    return found[1:]


def _warnings(diagnosis: Diagnosis) -> int:
    return sum(finding.level == WARNING for finding in diagnosis.findings)


def _of_run(diagnosis: Diagnosis, gaps: list[str]) -> list[str]:
    run, findings, checked, _ = diagnosis
    warnings = _warnings(diagnosis)
    counts = f"{counted(warnings, 'warning')} and {counted(len(findings) - warnings, 'note')}"
    heading = f"{escaped(run)}: {counts} from {counted(len(checked), 'check')}"
    unchecked = [line for gap in gaps for line in _wrapped(gap, "  ")]
    return [heading, *finding_lines(findings), *unchecked]


def finding_lines(findings: Iterable[Finding]) -> list[str]:
    """A heading and a paragraph for each finding, the warnings first."""
    found = []
    for check, level, subject, step, message in sorted(findings, key=lambda f: f.level != WARNING):
        found += _wrapped(f"{level} at step {step} [{check}] {subject}", "  ")
        found += _wrapped(message.removeprefix(f"{check} at step {step}: "), "    ")
    return found


def _gaps(diagnosis: Diagnosis) -> list[str]:
    return [
        f"not checked ({why}): {', '.join(names)}" for why, names in diagnosis.unchecked.items()
    ]


def _wrapped(text: str, indent: str) -> list[str]:
    """Only a terminal gets broken lines, so that `grep` finds whole messages."""
    if not sys.stdout.isatty():
        return [indent + printable(text)]
    return textwrap.wrap(
        printable(text),
        min(shutil.get_terminal_size().columns, _WIDEST),
        initial_indent=indent,
        subsequent_indent="    ",
        break_long_words=False,
        break_on_hyphens=False,
    )
