"""`tallyboard check`."""

import argparse
import shutil
import textwrap
from collections import defaultdict

from tallyboard import _native
from tallyboard._cli.check_advice import ADVICE, KEEPING_SUPERSEDED, REWRITE
from tallyboard._cli.console import LOCATION, Console, declare_selection, in_bytes, require_runs
from tallyboard._reading.feeding import size_of, survey
from tallyboard._reading.files import Run
from tallyboard._reading.formats import NotAnEventFileError
from tallyboard._reading.listener import Listener, Superseded, counted, describe, some

HELP = "find damaged files, and whatever makes TensorBoard hide data"
DESCRIPTION = (
    "Finds damaged event files, and whatever makes TensorBoard hide data, and gives a remedy "
    "for each problem. The exit status is 1 if some data is unreadable."
)
EXAMPLES = ["tallyboard check runs", "tallyboard check runs --runs 'sweep/*'"]
_MOST_PLACES = 10


def declare(parser: argparse.ArgumentParser) -> None:
    """Adds the arguments."""
    parser.add_argument("directory", metavar="DIR", help=LOCATION)
    declare_selection(parser, "runs")


def execute(arguments: argparse.Namespace, console: Console) -> int:
    """Prints the findings, and returns the exit status."""
    runs = require_runs([arguments.directory], arguments.runs, console)
    findings = _Findings(console)
    console.expect(size_of(runs))
    experiments = {}
    for run in runs:
        if (columns := _check_run(run, findings)) is not None:
            experiments[run.name] = columns
    all_columns = sorted(set().union(*experiments.values()))
    for name, columns in experiments.items():
        if lacking := len(all_columns) - len(columns):
            missing = (repr(column) for column in all_columns if column not in columns)
            findings.add("Experiments", f"run {name!r} lacks {some(missing, lacking)}")
    console.show(findings.lines())
    totals = {level: findings.count(level) for level in ("error", "warning", "note")}
    totals["error"] += console.has_failed
    files = counted(sum(len(run.files) for run in runs), "file")
    outcome = ", ".join(counted(n, level) for level, n in totals.items() if n) or "no problems"
    console.show([f"{counted(len(runs), 'run')}, {files}, {in_bytes(size_of(runs))}: {outcome}"])
    return int(totals["error"] > 0)


class _Findings(Listener):
    """The first few places of each problem, and how many there are."""

    def __init__(self, console: Console) -> None:
        self.left_out = Superseded()
        # Whether a plain `rewrite` would lose most of some tag's points.
        self.is_rewrite_lossy = False
        self._console = console
        self._places: dict[str, list[str]] = defaultdict(list)
        self._counts: dict[str, int] = defaultdict(int)

    def add(self, problem: str, place: str) -> None:
        self._counts[problem] += 1
        if self._counts[problem] <= _MOST_PLACES or ADVICE[problem].level == "error":
            self._places[problem].append(place)

    def advance(self, size: int) -> None:
        self._console.advance(size)

    def skipped(self, message: str) -> None:
        self.add("Damage", message)

    def failed(self, error: OSError) -> None:
        is_foreign = isinstance(error, NotAnEventFileError)
        self.add("OtherFormat" if is_foreign else "Inaccessible", describe(error))

    def count(self, level: str) -> int:
        return sum(n for problem, n in self._counts.items() if ADVICE[problem].level == level)

    def lines(self) -> list[str]:
        width, lines = max(min(shutil.get_terminal_size().columns, 100), 20), []
        for problem, advice in ADVICE.items():
            if places := self._places.get(problem):
                more = self._counts[problem] - len(places)
                lines += textwrap.wrap(f"{advice.level}: {advice.effect}", width)
                lines += [f"  {place}" for place in places] + [f"  and {more:,} more"] * (more > 0)
                remedy = f"Remedy: {self._remedy(problem)}"
                lines += [*textwrap.wrap(remedy, width, break_on_hyphens=False), ""]
        if self.left_out:
            text = f"The reader leaves out {self.left_out}; `export --superseded` keeps them."
            lines += [*textwrap.wrap(text, width, break_on_hyphens=False), ""]
        return lines

    def _remedy(self, problem: str) -> str:
        if not self.is_rewrite_lossy:
            return ADVICE[problem].remedy
        remedy = KEEPING_SUPERSEDED.get(problem, ADVICE[problem].remedy)
        return remedy.replace(REWRITE, f"{REWRITE} --superseded")


def _check_run(run: Run, findings: _Findings) -> set[str] | None:
    """Adds the run's findings, and returns the columns of its experiment record."""
    feed = survey(run, audit := _native.Audit(), findings)
    _check_files(run, audit, feed.merge.torn_tails(), findings)
    _check_order(run, audit, findings)
    findings.left_out.add_run(run.name, audit.left_out(), findings)
    findings.is_rewrite_lossy |= audit.would_lose_most()
    tags = defaultdict(list)
    for problem, tag, count in audit.problems():
        tags[problem].append(repr(tag) if count == 1 else f"{tag!r} ({count:,} values)")
    for problem, described in tags.items():
        findings.add(problem, f"run {run.name!r}: {some(described, len(described))}")
    columns = audit.experiment_columns()
    return None if columns is None else set(columns)


def _check_files(run: Run, audit: _native.Audit, tails: list[int], findings: _Findings) -> None:
    for copy, original in run.copies:
        findings.add("Copy", f"all of {copy.shown} is in {original.name}")
    for file, torn in zip(run.files, tails, strict=True):
        if torn:
            findings.add("TornTail", f"{file.shown}: {torn} bytes at offset {file.size - torn}")
    for file, (records, has_version, nan, infinite) in zip(run.files, audit.files(), strict=False):
        if records and not has_version:
            findings.add("NoVersion", file.shown)
        for problem, count in ("NanTime", nan), ("InfTime", infinite):
            if count:
                findings.add(problem, f"{file.shown}: {counted(count, 'event')}")


def _check_order(run: Run, audit: _native.Audit, findings: _Findings) -> None:
    """TensorBoard reads the files one after another, by their whole names."""
    earlier, logged_until = None, 0.0
    for number, start, end in sorted(audit.spans(), key=lambda span: (span[1], span[0])):
        file = run.files[number]
        if earlier and earlier is not file:
            if start < logged_until:
                findings.add("Overlapping", f"{earlier.shown} grew after {file.name} began")
            elif earlier.name > file.name:
                findings.add("Misordered", f"{file.shown} is read before {earlier.name}")
        if earlier is None or end >= logged_until:
            earlier, logged_until = file, end
