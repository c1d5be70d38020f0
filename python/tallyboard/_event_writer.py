"""The event files of one directory: what frameworks find at `file_writer.event_writer`."""

import atexit
import socket
import sys
import weakref
from typing import Any, Self

from tallyboard import _native, _trackers
from tallyboard._directory import Directory
from tallyboard._problems import warn

_batching: weakref.WeakSet[_native.EventLog] = weakref.WeakSet()


class EventWriter:
    """Holds a directory's native log. Its file is created on first use, also after `close`."""

    def __init__(self, directory: Directory, suffix: str, purge_step: object = None) -> None:
        self.directory = directory
        self.log = _native.EventLog(directory.local_path, socket.gethostname(), suffix, purge_step)
        self._active = False
        self._tapped = False

    def active_log(self) -> _native.EventLog:
        """The log, once the directory and the trackers know that it is about to be written to."""
        if not self._active:
            self._active = True
            self.directory.open()
            if self.directory.local_path is not None:
                _trackers.announce_to_wandb(self.directory.local_path)
        if "clearml" in sys.modules and not self._tapped and self.directory.local_path is not None:
            self._tapped = True
            self.log.set_tap(_trackers.ClearMLTap(self.directory.name))
        return self.log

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
        self._active = False
        self.log.close()

    def close(self) -> None:
        """Finishes the current file."""
        try:
            self.finish_file()
        finally:
            self.directory.close()


@atexit.register
def write_open_batches() -> None:
    """For the end of the process: a daemon thread never reaches the end of its block."""
    for log in list(_batching):
        try:
            log.flush()
        except OSError as error:
            warn(f"the events of an unfinished batch are lost: {error}")
