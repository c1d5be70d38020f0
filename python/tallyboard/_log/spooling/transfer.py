"""One pass over a spool: everything in it that its destination does not have yet."""

from __future__ import annotations

import posixpath
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial

from tallyboard._errors import warn_from_thread
from tallyboard._log.spooling import late
from tallyboard._log.spooling.destination import Destination
from tallyboard._log.spooling.series import Series
from tallyboard._log.spooling.spool import Spool, read_entry

# How long another process of the family may keep a pass waiting.
_TURN_SECONDS = 300


class Transfer:
    """Moves a spool's contents to a destination. `on_progress` is called after each write.

    A spool is `live` while its writer may log to it. Any other is sent late.
    """

    def __init__(
        self, spool: Spool, destination: Destination, on_progress: Callable[[], None], *, live: bool
    ) -> None:
        self._spool = spool
        self._destination = destination
        self._on_progress = on_progress
        self.live = live
        self._series: dict[str, Series] = {}
        # Directories, and None for the outbox, whose last write failed.
        self._troubled: list[str | None] = []

    def carry(self) -> None:
        """Carries what is in the spool now, and stops at the first failure."""
        with self._turn() as exists:
            if not exists:
                return
            jobs: dict[str | None, Callable[[], None]] = {
                directory: partial(self._carry_events, directory, sizes)
                for directory, sizes in self._spool.event_files().items()
            }
            jobs[None] = self._carry_outbox
            # A name that the destination refuses for good must not hold up the rest.
            troubled = self._troubled
            for key in [key for key in jobs if key not in troubled] + troubled.copy():
                if key in troubled:
                    troubled.remove(key)
                try:
                    if key in jobs:
                        jobs[key]()
                except Exception:
                    troubled.append(key)
                    raise

    def pause(self) -> None:
        """Others may write to the log directory from now on, so the next pass looks first."""
        for series in self._series.values():
            series.pause()

    def forget(self) -> None:
        """Another writer may carry this spool on, so only its ledgers count from now on."""
        self._series.clear()
        self.live = False

    def remove_spool(self, in_use: Callable[[], bool] = lambda: False) -> None:
        """Removes the spool if all of it is carried and nobody is logging to it."""
        with self._turn() as exists:
            if not exists or not (lock := self._spool.open_lock()).acquire():
                return
            try:
                files = self._spool.event_files()
                done = all(self._series_of(name).is_carried(files[name]) for name in files)
                if done and not in_use():
                    for directory, sizes in files.items():
                        self._warn_of_damage(directory, sizes)
                    self._spool.remove(files)
            finally:
                lock.release()

    def _warn_of_damage(self, directory: str, sizes: dict[str, int]) -> None:
        if not self.live and (count := self._series_of(directory).damaged_bytes(sizes)):
            warn_from_thread(
                f"{count} bytes of events for {posixpath.join(self._destination.shown, directory)} "
                f"are lost: the spool {self._spool.path} was damaged, as by a power loss"
            )

    def _carry_events(self, directory: str, sizes: dict[str, int]) -> None:
        self._series_of(directory).carry(sizes, self._on_progress)

    def _carry_outbox(self) -> None:
        # In order, so that an index never arrives before the files that it lists.
        entries = self._spool.outbox()
        newest = {entry.suffix: entry for entry in entries}
        for entry in entries:
            if entry == newest[entry.suffix]:
                name, contents = read_entry(entry)
                if not self.live and name == late.PROJECTOR_INDEX:
                    with suppress(PermissionError):  # Some keys may not read.
                        contents = late.joined_indexes(self._destination.get(name), contents)
                self._destination.put(name, contents)
                self._on_progress()
            entry.unlink()

    def _series_of(self, directory: str) -> Series:
        if directory not in self._series:
            series = Series(self._spool, self._destination, directory, lambda: self.live)
            self._series[directory] = series
        return self._series[directory]

    @contextmanager
    def _turn(self) -> Iterator[bool]:
        """Holds the send lock, and tells whether there is a spool at all."""
        lock, exists = self._spool.send_lock(), True
        try:
            if not lock.acquire(seconds=_TURN_SECONDS):
                raise TimeoutError("another process is stuck carrying this spool")
        except (FileNotFoundError, NotADirectoryError):
            exists = False
        try:
            yield exists
        finally:
            lock.release()


def recover(
    destination: Destination,
    own: Spool | None = None,
    on_progress: Callable[[], None] = lambda: None,
    *,
    only_older: bool = False,
) -> None:
    """Finishes the spools that other writers have left for this destination."""
    own = own or Spool(destination.address)
    for spool in own.siblings():
        if spool.path == own.path and only_older:
            return
        if spool.path == own.path or not spool.is_abandoned():
            continue
        transfer = Transfer(spool, destination, on_progress, live=False)
        try:
            transfer.carry()
            transfer.remove_spool()
        except Exception as error:
            # In an outage this raises, and all is tried again, so that old events go first.
            destination.sizes("")
            warn_from_thread(f"the spool {spool.path} of an earlier writer was not sent: {error}")
