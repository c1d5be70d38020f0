"""Reads files a window at a time, so that memory stays small and Ctrl-C is noticed."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing
from typing import TypeAlias

from tallyboard import _native
from tallyboard._reading.files import EventFile, Read, Run
from tallyboard._reading.formats import refuse_other_formats
from tallyboard._reading.listener import Listener, Silent

Sink: TypeAlias = _native.Columns | _native.Overview | _native.Audit | _native.Rewrite

_MOST_WARNINGS_A_FILE = 10
# Among several files, the first window of each only tells when it begins. Files that are read side
# by side share the usual window, and each gets at least this much.
_SMALL_WINDOW = 1 << 14


class Feed:
    """Gives a sink the records of a run's files: by wall time, or else file after file."""

    def __init__(self, by_time: bool = True) -> None:
        self.merge = _native.Merge(by_time)
        self._reached: dict[int, int] = defaultdict(int)

    def windows(self, files: list[EventFile], sink: Sink, listener: Listener) -> Iterator[None]:
        """Pauses after each window. A later call goes on with files that have grown or are new."""
        self.merge.extend([(ascii(file.name), file.size) for file in files])
        places: dict[int, int] = defaultdict(int)
        unlisted: dict[int, int] = defaultdict(int)
        with closing(_OpenFile(listener)) as opened:
            while True:
                wanted, damage = self.merge.run(sink)
                for number, offset, size, cause in damage:
                    places[number] += 1
                    if places[number] > _MOST_WARNINGS_A_FILE:
                        unlisted[number] += size
                    else:
                        where = f"skipped {size} bytes at offset {offset}"
                        listener.skipped(f"{files[number].shown}: {where}, where {cause}")
                yield
                if wanted is None:
                    break
                self._supply(files, wanted, opened, listener)
        for number, size in unlisted.items():
            more = places[number] - _MOST_WARNINGS_A_FILE
            listener.skipped(
                f"{files[number].shown}: skipped {size} more bytes in {more} more places"
            )

    def read(self, files: list[EventFile], sink: Sink, listener: Listener) -> None:
        """`windows`, without pauses."""
        for _ in self.windows(files, sink, listener):
            pass

    def _supply(
        self,
        files: list[EventFile],
        wanted: tuple[int, int, int, int],
        opened: "_OpenFile",
        listener: Listener,
    ) -> None:
        number, offset, least, other_windows = wanted
        file, small = files[number], min(_SMALL_WINDOW, files[number].window)
        is_peek = len(files) > 1 and not self._reached[number]
        share = 0 if is_peek else file.window // (1 + other_windows)
        asked = max(min(max(share, small, least), file.size - offset), 0)
        window = opened.read(file, offset, asked)
        end = offset + len(window)
        # A short window means that the file has shrunk, or cannot be read.
        self.merge.supply(window, file.size if len(window) == asked else end)
        listener.advance(max(end - self._reached[number], 0))
        self._reached[number] = max(end, self._reached[number])


class _OpenFile:
    """Keeps only the last file open, since a run can have more than a process may open."""

    def __init__(self, listener: Listener) -> None:
        self._listener, self._closing = listener, ExitStack()
        self._last: tuple[EventFile, Read] | None = None

    def read(self, file: EventFile, offset: int, size: int) -> bytes:
        try:
            if self._last is None or self._last[0] is not file:
                self.close()
                self._last = file, self._closing.enter_context(file.opened())
            window = self._last[1](offset, size)
            if not offset:
                refuse_other_formats(file.shown, window)
            return window
        except OSError as error:
            if error.strerror and not error.filename:
                error.filename = file.shown
            self._listener.failed(error)
            return b""

    def close(self) -> None:
        self._last = None
        self._closing.close()


def survey(run: Run, sink: _native.Overview | _native.Audit, listener: Listener) -> Feed:
    """Feeds a run to a sink that keeps no points. If it has restarts, that takes two passes."""
    (feed := Feed()).read(run.files, sink, listener)
    while sink.end_pass():
        Feed().read(run.files, sink, Silent())
    return feed


def size_of(runs: Iterable[Run]) -> int:
    """The bytes in all their files."""
    return sum(file.size for run in runs for file in run.files)
