"""Which records of a spool's directory go into which file at the destination.

Only the newest file ever changes, and it only grows. In a store it is replaced by a longer copy:
readers request byte ranges, so that looks to them like a file that grew. Files are never merged,
since a live reader would see their events twice or lose its place. Where growing sends the whole
file again, the newest grows while that is cheap, and is then left alone.
"""

from __future__ import annotations

import json
import posixpath
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path

from tallyboard import _native
from tallyboard._log.spooling import late
from tallyboard._log.spooling.destination import CannotContinue, Destination
from tallyboard._log.spooling.spool import Spool
from tallyboard._log.whole_files import write_whole

# All writes to a file together send at most this many times its size...
TRAFFIC_FACTOR = 4
# ...and this much for each of them, which takes about as long as an empty request.
UPLOAD_ALLOWANCE = 64 << 10
# What one write sends is held in memory. Only a single record makes it larger than this.
LARGEST_OBJECT = 8 << 20
# A larger object grows no further, so that the spool need not keep a copy of it.
LARGEST_RETAINED = 1 << 20

# A file's path within the spool, and the start and end of a run of whole records in it.
Part = tuple[str, int, int]


@dataclass
class Ledger:
    """A directory's progress. It is saved before each write, so a retry sends the same bytes."""

    offsets: dict[str, int] = field(default_factory=dict)
    # The rest describes the newest file at the destination.
    stem: str = ""
    number: int = 0
    suffix: str = ""
    # Its bytes from `base` on, of which the first `sent` are known to have arrived.
    parts: list[Part] = field(default_factory=list)
    base: int = 0
    sent: int = 0
    # How much it may yet cost in bytes that are sent again.
    credit: int = 0
    confirmed: bool = True

    @property
    def name(self) -> str:
        """The newest file's name."""
        return _native.numbered_name(self.stem, self.number, self.suffix)

    @property
    def size(self) -> int:
        """The newest file's size; zero if it cannot grow as it is."""
        return self.base + _size(self.parts)


class Series:
    """The files that one directory of a spool becomes. Callers hold the spool's send lock."""

    def __init__(
        self, spool: Spool, destination: Destination, directory: str, is_live: Callable[[], bool]
    ) -> None:
        self._spool, self._destination, self._directory = spool, destination, directory
        self._is_live = is_live
        self._ledger = Ledger()
        self._listed = self._paused = False
        self._carried_sizes: dict[str, int] = {}
        self._last_write = ("", 0.0)

    def pause(self) -> None:
        """Notes that the writer was closed. A mount's file is then complete, as a direct one is."""
        self._listed, self._paused, self._carried_sizes = False, self._destination.appends, {}

    def is_carried(self, sizes: dict[str, int]) -> bool:
        """Whether the destination has every whole record within these sizes of the event files."""
        self._load()
        return self._ledger.confirmed and not self._new_parts(sizes)

    def damaged_bytes(self, sizes: dict[str, int]) -> int:
        """After `is_carried`: the bytes left behind, other than a record that a kill cut short."""
        damaged = 0
        for name, size in sizes.items():
            start = self._ledger.offsets.get(name, 0)
            path = self._within_spool(self._spool.events / self._directory / name)
            header = self._read((path, start, start + _native.RECORD_HEADER_BYTES))
            if len(header) == _native.RECORD_HEADER_BYTES and not _native.declared_size(header):
                damaged += size - start
        return damaged

    def carry(self, sizes: dict[str, int], on_progress: Callable[[], None]) -> None:
        """Sends the records within these sizes, and deletes the files that are done with."""
        if sizes == self._carried_sizes:
            return
        self._load()
        ledger, sizes = self._ledger, dict(sizes)
        if not (self._is_live() or ledger.confirmed or ledger.number or ledger.base or ledger.sent):
            self._rename_if_overtaken()
        while not ledger.confirmed or (parts := self._new_parts(sizes)):
            if ledger.confirmed:
                self._place(parts)
                ledger.offsets.update((posixpath.basename(path), end) for path, _, end in parts)
                ledger.confirmed = False
                self._save()
            self._send()
            self._save()
            self._discard(sizes)
            on_progress()
        self._discard(sizes)
        self._carried_sizes = sizes

    def _send(self) -> None:
        ledger, destination = self._ledger, self._destination
        name, contents = self._remote(ledger.name), b"".join(map(self._read, ledger.parts))
        if name == self._last_write[0]:
            time.sleep(max(self._last_write[1] + destination.rewrite_seconds - time.monotonic(), 0))
        try:
            destination.extend(name, ledger.base, contents, exists=bool(ledger.base or ledger.sent))
        except CannotContinue as refusal:
            kept = ledger.sent if refusal.kept is None else refusal.kept
            self._move_to_next_file(_native.whole_prefix(contents[:kept]))
            return
        finally:
            self._last_write = name, time.monotonic()
        ledger.confirmed, ledger.sent = True, len(contents)
        if destination.appends or len(contents) > LARGEST_RETAINED:
            ledger.base, ledger.parts, ledger.sent = (
                ledger.size if destination.appends else 0,
                [],
                0,
            )

    def _move_to_next_file(self, arrived: int) -> None:
        """Starts a file with the parts that the newest one lacks."""
        ledger, rest = self._ledger, []
        for path, start, end in ledger.parts:
            if start + arrived < end:
                rest.append((path, start + arrived, end))
            arrived = max(arrived - (end - start), 0)
        ledger.parts, ledger.base, ledger.sent, ledger.confirmed = [], 0, 0, not rest
        if rest:
            self._start_file(rest[0], self._listing())
            ledger.parts += rest

    def _discard(self, sizes: dict[str, int]) -> None:
        ledger = self._ledger
        needed = {posixpath.basename(path) for path, _, _ in ledger.parts}
        for name in sizes.keys() & ledger.offsets.keys() - needed:
            if self._spool.discard(self._directory, name, ledger.offsets[name]):
                del sizes[name], ledger.offsets[name]
        if not ledger.parts:
            self._fetched_path().unlink(missing_ok=True)

    def _place(self, parts: list[Part]) -> None:
        """Adds records to the newest file, or starts the next with them."""
        ledger, new = self._ledger, _size(parts)
        listing = {} if self._listed and self._can_grow(ledger.size, new) else self._listing()
        last = max(late.event_files(listing), default="")
        stored = listing.get(last, 0) if last == ledger.name and not ledger.size else 0
        if stored <= LARGEST_RETAINED and self._can_grow(stored, new):
            self._fetch_newest()
        if not (last <= ledger.name and self._can_grow(ledger.size, new)):
            self._start_file(parts[0], listing)
        ledger.credit += _earned(new) - ledger.size
        for path, start, end in parts:
            if ledger.parts and ledger.parts[-1][::2] == (path, start):
                start = ledger.parts.pop()[1]
            ledger.parts.append((path, start, end))

    def _listing(self) -> dict[str, int]:
        # A killed run goes on in its own files, before those of the run that resumed it.
        looks = self._is_live() or not self._ledger.stem
        listing = self._destination.sizes(self._directory) if looks else {}
        self._listed = True
        return listing

    def _rename_if_overtaken(self) -> None:
        """For a first file that got its name, but was not sent before its writer ended."""
        ledger = self._ledger
        names = late.event_files(self._destination.sizes(self._directory))
        # The name was given a later second than all files that were there at the time.
        seconds = _native.seconds_of(ledger.name) or 0
        index = sum((_native.seconds_of(name) or 0) < seconds for name in names)
        if ledger.name not in names and index < len(names) and names[index] < ledger.name:
            self._name_series(ledger.parts[0][0], names, index)
            self._save()

    def _name_series(self, path: str, names: list[str], index: int) -> None:
        """Names the files from now on after the spool's file, to sort at `index` among `names`."""
        ledger, source = self._ledger, posixpath.basename(path)
        ledger.stem, ledger.suffix = late.stem_at(names, index, source, self._start_time(path))
        ledger.number = 0

    def _start_time(self, path: str) -> float:
        head = self._read((path, 0, late.HEAD_BYTES))
        return late.start_time(head) or (self._spool.path / path).stat().st_mtime

    def _can_grow(self, old: int, new: int) -> bool:
        destination = self._destination
        if not (old and destination.continues) or self._paused:
            return False
        is_cheap = old + new <= LARGEST_OBJECT and old <= self._ledger.credit + _earned(new)
        return is_cheap or not destination.resends

    def _fetch_newest(self) -> None:
        """After `close` the spool is gone, and the store has the only copy to go on from."""
        with suppress(OSError):  # The next file will do.
            if contents := self._destination.get(self._remote(self._ledger.name)):
                write_whole(copy := self._fetched_path(), contents)
                self._ledger.parts = [(self._within_spool(copy), 0, len(contents))]
                self._ledger.sent = len(contents)

    def _start_file(self, first: Part, listing: dict[str, int]) -> None:
        ledger, (path, start, _) = self._ledger, first
        names = late.event_files(listing)
        ledger.number += 1
        if not (ledger.stem or self._is_live()):
            begun = self._start_time(path)
            index = late.first_begun_after(self._destination, self._directory, names, begun)
            self._name_series(path, names, index)
        elif not ledger.stem or ledger.name <= max(names, default=""):
            self._name_series(path, names, len(names))
        # Readers expect the version event at the start of each file.
        ledger.parts = [(path, 0, self._end_of_records(path, 0, start, 0))] if start else []
        ledger.base = ledger.sent = ledger.credit = 0
        self._paused = False

    def _new_parts(self, sizes: dict[str, int]) -> list[Part]:
        """The next unplaced records: as many as fit in one write, and at least one."""
        parts: list[Part] = []
        for name, size in sizes.items():
            start, room = self._ledger.offsets.get(name, 0), LARGEST_OBJECT - _size(parts)
            if start >= size:
                continue
            path = self._within_spool(self._spool.events / self._directory / name)
            end = self._end_of_records(path, start, size, room)
            if parts and end - start > room:
                break
            if end > start:
                parts.append((path, start, end))
                if self._end_of_records(path, end, size, 0) > end:
                    break
        return parts

    def _end_of_records(self, path: str, start: int, size: int, room: int) -> int:
        """The end of the whole records from `start`: the first, and more while they fit `room`."""
        data = self._read((path, start, min(size, start + max(room, _native.RECORD_HEADER_BYTES))))
        first = _native.declared_size(data) or 0
        return start + max(first if start + first <= size else 0, _native.whole_prefix(data))

    def _read(self, part: Part) -> bytes:
        path, start, end = part
        with (self._spool.path / path).open("rb") as file:
            file.seek(start)
            return file.read(end - start)

    def _load(self) -> None:
        try:
            ledger = Ledger(**json.loads(self._spool.ledger_path(self._directory).read_bytes()))
            ledger.parts = [(path, start, end) for path, start, end in ledger.parts]
        except FileNotFoundError:
            ledger = Ledger({}, self._ledger.stem, self._ledger.number, self._ledger.suffix)
        if not all((self._spool.path / path).exists() for path, _, _ in ledger.parts):
            ledger.parts, ledger.base, ledger.credit, ledger.confirmed = [], 0, 0, True
        self._ledger = ledger

    def _save(self) -> None:
        encoded = json.dumps(asdict(self._ledger)).encode()
        write_whole(self._spool.ledger_path(self._directory), encoded)

    def _fetched_path(self) -> Path:
        return self._spool.ledger_path(self._directory).with_suffix(".fetched")

    def _remote(self, name: str) -> str:
        return posixpath.join(self._directory, name)

    def _within_spool(self, path: Path) -> str:
        return path.relative_to(self._spool.path).as_posix()


def _size(parts: Iterable[Part]) -> int:
    return sum(end - start for _, start, end in parts)


def _earned(new: int) -> int:
    return (TRAFFIC_FACTOR - 1) * new + UPLOAD_ALLOWANCE
