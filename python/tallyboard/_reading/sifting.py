"""The runs that are to be read, without the sidecars and copies among their files."""

import itertools
import os

from tallyboard import _native
from tallyboard._log.urls import without_password
from tallyboard._reading.feeding import Feed
from tallyboard._reading.files import EventFile, Location, Run, find_runs
from tallyboard._reading.formats import NotAnEventFileError
from tallyboard._reading.listener import Listener
from tallyboard._reading.names import Selection

# More than the first record of any writer takes.
_HEADER_SIZE = 128
# So many bytes at a file's start or end tell it from nearly all others.
_SAMPLE_SIZE = 512
# What Windows, Hadoop, DVC, editors and tools for downloads and backups leave beside a file.
_SIDECAR_ENDINGS = (
    *("Zone.Identifier", "com.dropbox.attrs", "@SynoEAStream", ".crc", ".dvc", ".swp", ".lock"),
    *(".md5", ".sha1", ".sha256", ".sha512", ".metadata", ".meta", ".json", ".xml", ".aria2"),
)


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
    found = find_runs(location, listener.failed)
    chosen = [run for run in found if run.is_in(wanted)]
    if with_parents:
        paths = {run.parts[:depth] for run in chosen for depth in range(len(run.parts) + 1)}
        chosen = [run for run in found if run.parts in paths]
    runs, faults = [run for run in map(sifted, chosen) if run.files], _Faults()
    if any(_has_record(file, faults) for run in runs for file in run.files):
        return runs
    shown = without_password(os.fsdecode(location))
    if isinstance(faults.error, NotAnEventFileError):
        raise faults.error
    if faults.damage:
        raise NotAnEventFileError(f"there is no valid record in {shown} ({faults.damage})")
    if not may_be_empty and (chosen or not found):
        lacking = "valid record" if runs else "event file"
        raise faults.error or FileNotFoundError(f"there is no {lacking} in {shown}")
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
    # Nearly every file starts with a short header, and then one small read tells.
    head, merge = _head_of(file, _HEADER_SIZE), _native.Merge(True)
    merge.extend([("", len(head))])
    if head:
        merge.supply(head, len(head))
        merge.run(_native.Overview())
    feed = Feed()
    windows = feed.windows([file], _native.Overview(), faults)
    return merge.has_records or any(feed.merge.has_records for _ in windows)


def sifted(run: Run) -> Run:
    """The run without sidecars and copies."""
    files = [file for file in run.files if not _is_sidecar(file)]
    originals = _find_copies(files) if len(files) > 1 else {}
    copies = [(files[copy], files[original]) for copy, original in originals.items()]
    files = [file for number, file in enumerate(files) if number not in originals]
    return Run(run.parts, files, [*run.copies, *copies], run.links)


def _is_sidecar(file: EventFile) -> bool:
    """The name alone cannot tell, because a writer's `filename_suffix` can be anything."""
    is_named_so = file.name.startswith("._") or file.name.endswith(_SIDECAR_ENDINGS)
    return is_named_so and _native.declared_size(_head_of(file, _HEADER_SIZE)) is None


def _head_of(file: EventFile, size: int) -> bytes:
    """Nothing if the file cannot be read. That is reported when its records are wanted."""
    try:
        with file.opened() as read:
            return read(0, min(size, file.size)) if file.size else b""
    except OSError:
        return b""


def _find_copies(files: list[EventFile]) -> dict[int, int]:
    """Maps each file that is all or the start of another to that other, by their numbers."""
    heads = [_head_of(file, _SAMPLE_SIZE) for file in files]
    # In this order, the files that start like a file come right after it.
    order = sorted(range(len(files)), key=lambda n: (heads[n], files[n].size, -n))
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
    last = max(copy.size - _SAMPLE_SIZE, 0)
    try:
        with copy.opened() as read_copy, original.opened() as read_original:
            for offset in itertools.chain([last], range(0, last, copy.window)):
                size = min(copy.window if offset < last else _SAMPLE_SIZE, copy.size - offset)
                if read_copy(offset, size) != read_original(offset, size):
                    return False
    except OSError:
        return False
    return True
