"""Tells a run's event files from what else has "tfevents" in its name."""

import itertools
import os
import re
from collections.abc import Callable
from dataclasses import replace

from tallyboard import _native
from tallyboard._log.urls import without_password
from tallyboard._reading.feeding import Feed
from tallyboard._reading.files import EventFile, Location, Run, find_runs
from tallyboard._reading.listener import Listener
from tallyboard._reading.names import Selection

# One block of a tar archive.
_HEAD_SIZE = 512
# What macOS, Windows, Hadoop, DVC, editors and download tools leave beside a file.
_SIDECAR = re.compile(
    r"^\._|[:\uf03a](Zone\.Identifier|com\.dropbox\.\w+)$|@Syno\w+$"
    r"|\.(crc|dvc|md5|sha\d+|sha\d+sum|lock|metadata|meta|json|xml|swp|aria2)$",
    re.IGNORECASE,
)
# How other formats start, and what to do about them.
_FORMATS = {
    rb"\x1f\x8b\x08": "compressed with gzip; unpack it with `gunzip`",
    rb"BZh[1-9]": "compressed with bzip2; unpack it with `bunzip2`",
    rb"\xfd7zXZ\0": "compressed with xz; unpack it with `unxz`",
    rb"\x28\xb5\x2f\xfd": "compressed with zstd; unpack it with `unzstd`",
    rb"\x04\x22\x4d\x18": "compressed with lz4; unpack it with `unlz4`",
    rb"PK(\x03\x04|\x05\x06)": "a zip archive; unpack it with `unzip`",
    rb"7z\xbc\xaf\x27\x1c": "a 7z archive; unpack it with `7z x`",
    rb"Rar!\x1a\x07": "a RAR archive; unpack it with `unrar x`",
    rb".{257}ustar": "a tar archive; unpack it with `tar -xf`",
    rb"version https://git-lfs": "a Git LFS pointer; get the file itself with `git lfs pull`",
    rb"/annex/objects/": "a git-annex pointer; get the file itself with `git annex get`",
    rb"\s*<(?i:!doctype html|html)": "a web page; download the raw file in its place",
}


class NotAnEventFileError(OSError):
    """A file or a whole source has something other than events."""


def selected_runs(
    location: Location,
    wanted: Selection,
    listener: Listener,
    *,
    may_be_empty: bool = True,
    with_parents: bool = False,
) -> list[Run]:
    """The wanted runs at `location`, sifted, and with `with_parents` also the runs above them.

    It is an error if they have no valid record. With `may_be_empty`, that is only so if they have
    something else, since a log that has just begun has no record either.
    """
    shown, foreign = without_password(os.fsdecode(location)), list[OSError]()
    found = find_runs(location, listener.failed)
    chosen = [run for run in found if run.is_in(wanted)]
    if with_parents:
        paths = {run.parts[:depth] for run in chosen for depth in range(len(run.parts) + 1)}
        chosen = [run for run in found if run.parts in paths]
    runs = [run for run in (sifted(run, foreign.append) for run in chosen) if run.files]
    faults = _Faults()
    if not any(_has_record(file, faults) for run in runs for file in run.files):
        if foreign:
            raise foreign[0]
        if faults.damage:
            raise NotAnEventFileError(f"there is no valid record in {shown} ({faults.damage})")
        if not may_be_empty and (chosen or not found):
            lacking = "valid record" if runs else "event file"
            raise faults.error or FileNotFoundError(f"there is no {lacking} in {shown}")
    for error in foreign:
        listener.failed(error)
    return runs


class _Faults(Listener):
    """Keeps the first damage and the first error."""

    damage = ""
    error: OSError | None = None

    def skipped(self, message: str) -> None:
        self.damage = self.damage or message

    def failed(self, error: OSError) -> None:
        self.error = self.error or error


def _has_record(file: EventFile, faults: _Faults) -> bool:
    feed = Feed()
    return any(feed.merge.has_records for _ in feed.windows([file], _native.Overview(), faults))


def sifted(run: Run, failed: Callable[[OSError], None]) -> Run:
    """The run without sidecars and copies. Each file of another format goes to `failed`."""
    heads = {}
    for number, file in enumerate(run.files):
        head = _head_of(file)
        if _native.declared_size(head) is None:
            if _SIDECAR.search(file.name):
                continue
            if advice := next((a for s, a in _FORMATS.items() if re.match(s, head, re.S)), None):
                failed(NotAnEventFileError(f"{file.shown} is not an event file: it is {advice}"))
                continue
        heads[number] = head
    originals = _find_copies(run.files, heads)
    copies = [(run.files[copy], run.files[original]) for copy, original in originals.items()]
    files = [run.files[number] for number in heads if number not in originals]
    return replace(run, files=files, copies=[*run.copies, *copies])


def _head_of(file: EventFile) -> bytes:
    """Nothing if the file cannot be read. That is reported when its records are wanted."""
    try:
        with file.opened() as read:
            return read(0, min(_HEAD_SIZE, file.size)) if file.size else b""
    except OSError:
        return b""


def _find_copies(files: list[EventFile], heads: dict[int, bytes]) -> dict[int, int]:
    """Maps each file that is all or the start of another to that other, by their numbers."""
    # In this order, the files that start like a file come right after it.
    order = sorted(heads, key=lambda number: (heads[number], files[number].size, -number))
    originals = {}
    for place, number in enumerate(order):
        if _native.declared_size(heads[number]) is None:
            continue
        for other in (order[later] for later in range(place + 1, len(order))):
            if not heads[other].startswith(heads[number]):
                break
            if _is_start_of(files[number], files[other]):
                originals[number] = other
                break
    return originals


def _is_start_of(copy: EventFile, original: EventFile) -> bool:
    # The end comes first, because it tells at once of two files that only start alike.
    last = max(copy.size - _HEAD_SIZE, 0)
    try:
        with copy.opened() as read_copy, original.opened() as read_original:
            for offset in itertools.chain([last], range(0, last, copy.window)):
                size = min(copy.window if offset < last else _HEAD_SIZE, copy.size - offset)
                if read_copy(offset, size) != read_original(offset, size):
                    return False
    except OSError:
        return False
    return True
