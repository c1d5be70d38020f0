"""The event files of one directory."""

import atexit
import os
import sys
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any, Protocol

from tallyboard import _native
from tallyboard._errors import refused, warn
from tallyboard._log.directory import Directory
from tallyboard._log.spooling.carrier import Carrier, finish_carrying

_used: "weakref.WeakSet[Log]" = weakref.WeakSet()


class Listeners(Protocol):
    """Whoever else in the process wants to know what is logged."""

    def announce(self, directory: str) -> None:
        """Says that a directory is about to get a new event file."""

    def tap(self, directory: str) -> tuple[Callable[[bytes], object] | None, list[Any]]:
        """What is to get each encoded event, and the guards under which that answer holds."""


class Log:
    """Holds a directory's native log. Its file is created on first use, also after `close`."""

    def __init__(
        self, directory: Directory, suffix: str, listeners: Listeners, purge_step: object = None
    ) -> None:
        self.directory = directory
        self.native = directory.new_log(suffix, purge_step)
        # The step and the time that stand in for those that a call leaves out.
        self.defaults: tuple[Any, Any] | None = None
        self._listeners = listeners
        self._announced = False

    def ready(self) -> _native.EventLog:
        """The native log, once the directory and the listeners know that events are coming."""
        if not self.native.is_ready():
            self._prepare()
        return self.native

    def _prepare(self) -> None:
        directory, carrier = self.directory, self.directory.carrier
        _used.add(self)
        tap, guards = self._listeners.tap(directory.name) if directory.is_written else (None, [])
        self.native.set_tap(tap)
        # First, so that a `close` on another thread has the last word.
        self.native.set_ready(guards)
        try:
            if carrier:
                self._engage(carrier)
        except BaseException:
            self.native.set_ready(None)
            raise
        if directory.is_written and not self._announced:
            self._announced = True
            self._listeners.announce(directory.local_path or directory.name)

    def _engage(self, carrier: Carrier) -> None:
        _watch_exit_of_worker(os.getpid())
        if self.native.is_spooled():
            carrier.open(id(self))
            return
        carrier.watch(id(self), self.native)
        if self.native.should_divert():
            try:
                carrier.open(id(self))
            except OSError as error:
                self.native.give_up_spool()
                warn(f"{self.directory.name} is slow, but is written directly: {error}")
            else:
                self.native.divert()

    def with_defaults(self, step: Any, time: Any) -> tuple[Any, Any]:
        """The step and the time, with the `defaults` in place of None."""
        default_step, default_time = self.defaults or (None, None)
        return default_step if step is None else step, default_time if time is None else time

    def add_message(self, event: Any) -> None:
        """Logs an Event of either library's protobuf classes, as it is."""
        self.native.check_moment(event.step, event.wall_time)
        for value in event.summary.value:
            # Such a record stops TensorBoard from loading any run.
            if len(value.histo.bucket_limit) != len(value.histo.bucket):
                raise refused(
                    ValueError(f"{value.tag!r}: bucket limits and counts differ in number")
                )
        self.ready().event(event.SerializeToString())

    def batch(self) -> _native.Batch:
        """Holds back the calling thread's events until the end of a `with` block."""
        return self.native.batch()

    def file_name(self) -> str | None:
        """A file for the caller to copy. Events go on being added to it until `close`."""
        native, carrier = self.ready(), self.directory.carrier
        if not (carrier and self.directory.local_path):
            return native.open(pin=True)
        carrier.keep_files_whole()
        path = native.open()
        if native.is_spooled():
            native.flush()
            carrier.close()  # This log is open, so that only waits.
            return max(self.files_so_far(), default=path)
        return path

    def files_so_far(self) -> list[str]:
        """The event files that this process has made in a directory that is not a URL."""
        with suppress(FileNotFoundError):
            if path := self.directory.local_path:
                own = filter(self.native.named_like_its_files, sorted(os.listdir(path)))
                return [os.path.join(path, name) for name in own if _native.seconds_of(name)]
        return []

    def write_pending(self) -> None:
        """`flush`, for a caller that flushes the directory itself."""
        if self.native.should_divert() and self._announced:
            self._prepare()
        self.native.flush()

    def flush(self) -> None:
        """Writes what a batch holds back, and waits for it to reach its destination."""
        try:
            self.write_pending()
        finally:
            self.directory.flush()

    def finish_file(self) -> None:
        """`close`, for a caller that closes the directory itself."""
        self.native.set_ready(None)
        self._announced = False
        try:
            self.native.close()
        finally:
            if self.directory.carrier:
                self.directory.carrier.release(id(self))

    def close(self) -> None:
        """Finishes the current file."""
        try:
            self.finish_file()
        finally:
            self.directory.close()


@atexit.register
def _finish_process() -> None:
    try:
        for log in list(_used):
            try:
                if log.directory.carrier:
                    log.finish_file()
                else:
                    log.native.flush()  # A daemon thread never reaches the end of its batch.
            except OSError as error:
                warn(f"the last events for {log.directory.name} are lost: {error}")
    finally:
        finish_carrying()


@cache
def _watch_exit_of_worker(pid: int) -> None:
    """A child of multiprocessing may end in `os._exit`, but runs that module's finalizers first."""
    if (util := sys.modules.get("multiprocessing.util")) and util.process.parent_process():
        # After those of its pools and queues, which may still deliver something to log.
        util.Finalize(None, _finish_process, exitpriority=-100)


def _prepare_again_in_child() -> None:
    """A child that logs needs a carrier's thread of its own, since it may outlive its parent."""
    for log in list(_used):
        if log.directory.carrier:
            log.native.set_ready(None)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_prepare_again_in_child)
