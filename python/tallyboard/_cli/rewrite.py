"""`tallyboard rewrite`."""

import argparse
import os
import re
import shutil
from collections import Counter, defaultdict
from pathlib import Path

from tallyboard import _native
from tallyboard._cli.console import LOCATION, Console, declare_selection, in_bytes, require_runs
from tallyboard._log.urls import local_path_of
from tallyboard._reading.feeding import Feed, size_of
from tallyboard._reading.files import Run, in_order
from tallyboard._reading.listener import Listener, Superseded, counted
from tallyboard._reading.names import Selection
from tallyboard._reading.sifting import sifted

HELP = "make a repaired, smaller or renamed copy of logs, or join them"
DESCRIPTION = (
    "Copies logs without damage and superseded points, and can drop, rename or thin out tags. "
    "Each run becomes one event file. Runs of the same name in several sources are "
    "joined by wall time. Patterns match the tags' old names. Sources are never changed."
)
EXAMPLES = [
    "tallyboard rewrite runs clean",
    "tallyboard rewrite runs small --drop 'grads/*' --thin 'samples/*' 10",
    "tallyboard rewrite runs/first runs/resumed joined  # One run of two.",
]
# The Monitor's own records are not curves, so a pattern must spell this out to reach them.
_OWN_TAGS = "_tallyboard/"


def declare(parser: argparse.ArgumentParser) -> None:
    """Adds the arguments."""
    add = parser.add_argument
    add("sources", nargs="+", metavar="SRC", help=LOCATION)
    add("destination", metavar="DEST", help="a local directory that does not exist yet")
    declare_selection(parser, "runs", "tags")
    add("--drop", action="append", default=[], metavar="GLOB", help="leave out these tags")
    for name, metavar, text in [
        ("--rename", ("OLD", "NEW"), "rename the tag OLD to NEW; 'a/*' 'b/*' renames a prefix"),
        ("--thin", ("GLOB", "N"), "keep every Nth point of these tags, and the last"),
    ]:
        add(name, action="append", default=[], nargs=2, metavar=metavar, help=text)
    add("--superseded", action="store_true", help="keep the superseded points")


def execute(arguments: argparse.Namespace, console: Console) -> int:
    """Writes the copy, and returns the exit status. After an error, nothing is left of it."""
    edits = _Edits(arguments)
    destination = _checked_destination(arguments.destination, arguments.sources)
    runs = _merged(require_runs(arguments.sources, arguments.runs, console))
    if console.has_failed:
        raise OSError("nothing was written, because the copy would be incomplete")
    targets = [_directory_for(run, destination) for run in runs]
    console.expect(2 * size_of(runs), "rewriting")
    totals: Counter[str] = Counter()
    superseded = Superseded()
    destination.mkdir(parents=True)
    try:
        for run, target in zip(runs, targets, strict=True):
            sink = _native.Rewrite(edits, arguments.superseded)
            size = _copy(run, target, sink, console, by_time=not arguments.superseded)
            kept, dropped, left_out = sink.outcome()
            superseded.add_run(run.name, left_out, console)
            totals.update(bytes=size, kept=kept, dropped=dropped)
            totals.update(superseded=sum(count for _, count, _, _ in left_out))
    except BaseException:
        shutil.rmtree(destination, ignore_errors=True)
        raise
    for selection in edits.selections:
        console.warn_of_unmatched(selection)
    console.mention_copies(runs)
    if superseded:
        console.superseded(str(superseded))
    sizes = f"{in_bytes(size_of(runs))} became {in_bytes(totals.pop('bytes'))}"
    values = ", ".join(f"{count:,} {fate}" for fate, count in totals.items())
    console.show([f"{destination}: {counted(len(runs), 'run')}, {sizes}; values: {values}"])
    return 0


class _Edits:
    """Gives a tag's new name and how sparse it becomes, or None if it is dropped."""

    def __init__(self, arguments: argparse.Namespace) -> None:
        self._kept = Selection(arguments.tags, "tags")
        self._dropped = Selection(arguments.drop, "drop")
        self._strides = [(Selection(glob, "thin"), _stride(n)) for glob, n in arguments.thin]
        self._renames = [_Rename(old, new) for old, new in arguments.rename]
        thinned = [selection for selection, _ in self._strides]
        self.selections = [self._kept, self._dropped, *thinned, *self._renames]

    def __call__(self, tag: str) -> tuple[str, int] | None:
        prefix = _OWN_TAGS if tag.startswith(_OWN_TAGS) else ""
        strides = [stride for selected, stride in self._strides if selected(tag, prefix)]
        names = [rename.apply(tag) for rename in self._renames if rename(tag, prefix)]
        if self._dropped(tag, prefix) | (not (self._kept(tag) or prefix)):
            return None
        return [*names, tag][0], [*strides, 1][0]


class _Rename(Selection):
    def __init__(self, old: str, new: str) -> None:
        super().__init__(old, "rename")
        if old.endswith("*") != new.endswith("*"):
            raise argparse.ArgumentError(None, "--rename needs a final * in both names or in none")
        self._old, self._new = old, new

    def __call__(self, name: str, prefix: str = "") -> bool:
        if not self._old.startswith(prefix):
            return False
        found = name.startswith(self._old[:-1]) if self._old.endswith("*") else name == self._old
        if found:
            self.unmatched.clear()
        return found

    def apply(self, tag: str) -> str:
        return self._new.removesuffix("*") + tag.removeprefix(self._old.removesuffix("*"))


def _stride(text: str) -> int:
    if not (text.isdecimal() and 0 < int(text) < 1 << 63):
        raise argparse.ArgumentError(None, f"--thin needs a positive whole number, not {text!r}")
    return int(text)


def _checked_destination(name: str, sources: list[str]) -> Path:
    if (path := local_path_of(name)) is None:
        raise ValueError("DEST must be a local directory")
    if os.path.lexists(path):
        raise FileExistsError(f"{path} exists already; name a new directory")
    real = Path(os.path.realpath(path))
    for source in filter(None, map(local_path_of, sources)):
        if real.is_relative_to(os.path.realpath(source)):
            raise ValueError(f"{path} is inside the source {source}; name a directory beside it")
    return Path(path)


def _merged(runs: list[Run]) -> list[Run]:
    """One run of those with the same name. One source may hold an older copy of another."""
    alike: dict[tuple[str, ...], list[Run]] = defaultdict(list)
    for run in runs:
        alike[run.parts].append(run)
    merged = []
    for parts, group in alike.items():
        files = in_order([file for run in group for file in run.files])
        run = Run(parts, files, [copy for run in group for copy in run.copies])
        merged.append(sifted(run) if len(group) > 1 else run)
    return merged


def _directory_for(run: Run, destination: Path) -> Path:
    """An object's key or an archive's entry can be anything, such as "..". Tags are never paths."""
    if any(part in ("", "..") or Path(part).name != part for part in run.parts):
        raise ValueError(f"the run {run.name!r} cannot be a directory below {destination}")
    return destination.joinpath(*run.parts)


class _Pass(Listener):
    """A file that cannot be read ends the copy. Only the first pass tells of damage."""

    def __init__(self, console: Console, warns: bool) -> None:
        self._console, self._warns = console, warns

    def advance(self, size: int) -> None:
        self._console.advance(size)

    def skipped(self, message: str) -> None:
        if self._warns:
            self._console.skipped(message)

    def failed(self, error: OSError) -> None:
        raise error


def _copy(run: Run, directory: Path, sink: _native.Rewrite, console: Console, by_time: bool) -> int:
    """Returns the size of the copy."""
    Feed(by_time).read(run.files, sink, _Pass(console, warns=True))
    directory.mkdir(parents=True, exist_ok=True)
    # No reader takes it for an event file until it is complete.
    with (partial := directory / ".tallyboard-partial").open("xb") as out:
        while sink.end_pass():
            for _ in Feed(by_time).windows(run.files, sink, _Pass(console, warns=False)):
                out.write(sink.take_output())
        out.flush()
        os.fsync(out.fileno())  # The next thing that people do is delete the source.
        size = out.tell()
    # With the first file's time, so that the files of a resumed run sort after it.
    seconds = re.search(r"tfevents\.([0-9]{10})", run.files[0].name)
    partial.rename(
        directory / f"events.out.tfevents.{seconds[1] if seconds else '0' * 10}.rewritten"
    )
    return size
