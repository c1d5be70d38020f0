"""The event files of one directory: what frameworks find at `file_writer.event_writer`."""

import atexit
import os
import socket
import sys
import weakref
from contextlib import suppress
from functools import cache
from typing import Any, Self

from tallyboard import _native, _trackers
from tallyboard._directory import Directory
from tallyboard._problems import warn
from tallyboard._remote.uploader import finish_uploads

_batching: weakref.WeakSet[_native.EventLog] = weakref.WeakSet()
_uploading: "weakref.WeakSet[EventWriter]" = weakref.WeakSet()


class EventWriter:
    """Holds a directory's native log. Its file is created on first use, also after `close`."""

    def __init__(self, directory: Directory, suffix: str, purge_step: object = None) -> None:
        self.directory = directory
        self.log = _native.EventLog(directory.local_path, socket.gethostname(), suffix, purge_step)
        self.active = False
        self._announced = False
        self._tapped = False

    def active_log(self) -> _native.EventLog:
        """The log, once the directory and the trackers know that it is about to be written to."""
        if not self.active:
            self._activate()
        if "clearml" in sys.modules and not self._tapped and self.directory.local_path is not None:
            self._tapped = True
            self.log.set_tap(_trackers.ClearMLTap(self.directory.name))
        return self.log

    def _activate(self) -> None:
        directory = self.directory
        if directory.is_remote:
            _uploading.add(self)
            _watch_exit_of_worker(os.getpid())
        # First, so that a `close` on another thread has the last word.
        self.active = True
        try:
            directory.open()
        except BaseException:
            self.active = False
            raise
        if directory.local_path is not None and not self._announced:
            self._announced = True
            # A spool is gone after `close`, which may be before wandb has read it.
            followed = directory.name if directory.is_remote else directory.local_path
            _trackers.announce_to_wandb(followed)

    @property
    def _file_name(self) -> str | None:
        """The current file, under the name that frameworks use to upload it."""
        return self.active_log().open()

    @property
    def _ev_writer(self) -> Self:
        """tensorboardX keeps `_file_name` one level further down."""
        return self

    def get_logdir(self) -> str:
        """The directory, as the user wrote it."""
        return self.directory.name

    def add_event(self, event: Any) -> None:
        """Logs an Event of either library's protobuf classes, as it is."""
        if getattr(getattr(event, "DESCRIPTOR", None), "name", None) != "Event":
            raise TypeError(f"an Event is expected, not {type(event).__name__}")
        self.log.check_moment(event.step, event.wall_time)
        for value in event.summary.value:
            # Such a record stops TensorBoard from loading any run.
            if len(value.histo.bucket_limit) != len(value.histo.bucket):
                raise ValueError(f"{value.tag!r}: bucket limits and counts differ in number")
        self.active_log().event(event.SerializeToString())

    def batch(self) -> _native.Batch:
        """Holds back the calling thread's events until the end of a `with` block."""
        _batching.add(self.log)
        return self.log.batch()

    def flush(self) -> None:
        """Writes what a batch holds back."""
        try:
            self.log.flush()
        finally:
            self.directory.flush()

    def finish_file(self) -> None:
        """`close`, for a caller that closes the directory itself."""
        self.active = self._announced = False
        try:
            self.log.close()
        finally:
            self.directory.release()

    def close(self) -> None:
        """Finishes the current file."""
        try:
            self.finish_file()
        finally:
            self.directory.close()


def write_open_batches() -> None:
    """For the end of the process: a daemon thread never reaches the end of its block."""
    for log in list(_batching):
        try:
            log.flush()
        except OSError as error:
            warn(f"the events of an unfinished batch are lost: {error}")


@atexit.register
def _finish_process() -> None:
    try:
        write_open_batches()
    finally:
        for writer in list(_uploading):
            # Only a batch can make this fail, and those have had their warning.
            with suppress(OSError):
                writer.finish_file()
        finish_uploads()


@cache
def _watch_exit_of_worker(pid: int) -> None:
    """A child of multiprocessing may end in `os._exit`, but runs that module's finalizers first."""
    if (util := sys.modules.get("multiprocessing.util")) and util.process.parent_process():
        # After those of its pools and queues, which may still deliver something to log.
        util.Finalize(None, _finish_process, exitpriority=-100)


def _deactivate_in_child() -> None:
    """A child that logs starts uploads of its own, since it may outlive its parent."""
    for writer in list(_uploading):
        writer.active = False


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_deactivate_in_child)
