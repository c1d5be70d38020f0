"""Where a spool's files belong if it is sent late, when a later writer may have resumed the run.

Readers take files in name order, and a later file hides what it repeats of an earlier one. So the
late files must sort after those that were begun before the spool, and before all others.
"""

import os
import posixpath
import re
import struct
from collections.abc import Iterable
from contextlib import suppress

from tallyboard import _native
from tallyboard._log.spooling.destination import Destination

PROJECTOR_INDEX = "projector_config.pbtxt"
# One entry of that file, as every writer lays it out, and the entry's name.
_EMBEDDING = re.compile(rb'^embeddings \{\n *tensor_name: ("[^\n]*")\n.*?^\}\n', re.M | re.S)
# An event starts with its wall time: field 1 of the message, a double.
_WALL_TIME_FIELD = b"\x09"
HEAD_BYTES = _native.RECORD_HEADER_BYTES + len(_WALL_TIME_FIELD) + struct.calcsize("<d")


def start_time(head: bytes) -> float | None:
    """When a file was begun, from its first `HEAD_BYTES`. None if they do not tell."""
    event = head[_native.RECORD_HEADER_BYTES :]
    if len(head) != HEAD_BYTES or not event.startswith(_WALL_TIME_FIELD):
        return None
    return float(struct.unpack("<d", event.removeprefix(_WALL_TIME_FIELD))[0])


def event_files(listing: Iterable[str]) -> list[str]:
    """The names of the event files in a listing, in the order of reading."""
    return sorted(filter(_native.seconds_of, listing))


def first_begun_after(
    destination: Destination, directory: str, names: list[str], moment: float
) -> int:
    """The index of the first of these event files that was begun after `moment`."""
    for index, name in enumerate(names):
        # The time in a name is in whole seconds and may be ahead of the clock, but never behind.
        if (begun := float(_seconds(name))) >= int(moment):
            with suppress(OSError):  # Some keys may list but not read.
                head = destination.head(posixpath.join(directory, name), HEAD_BYTES)
                begun = start_time(head) or begun
            if begun > moment:
                return index
    return len(names)


def stem_at(names: list[str], index: int, source: str, begun: float) -> tuple[str, str]:
    """The stem and the suffix for copies of the spool's file `source`, to sort at `index`."""
    last = names[index - 1] if index else ""
    stem, suffix = _native.stem_for_copies(source, last, os.urandom(4).hex())
    if index == len(names) or _seconds(stem) < _seconds(names[index]):
        return stem, suffix
    if last:
        # No second is free between the two. A longer name sorts directly after the one it extends.
        return f"{last}.{begun:017.6f}", suffix
    return stem.replace(f"{_seconds(stem):010}", f"{_seconds(names[index]) - 1:010}", 1), suffix


def joined_indexes(stored: bytes | None, late: bytes) -> bytes:
    """The projector's index with the entries of both, so that a later writer's stay listed."""
    entries = {match[1]: match[0] for match in _EMBEDDING.finditer(stored or b"")}
    for match in _EMBEDDING.finditer(late):
        entries.pop(match[1], None)
    return late + b"".join(entries.values())


def _seconds(name: str) -> int:
    return _native.seconds_of(name) or 0
