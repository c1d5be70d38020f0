"""The event files of one directory."""

import atexit
import socket
import weakref

from tallyboard import _native
from tallyboard._directory import Directory
from tallyboard._problems import warn

_batching: weakref.WeakSet[_native.EventLog] = weakref.WeakSet()


class EventWriter:
    """Holds a directory's native log. Its file is created on first use, also after `close`."""

    def __init__(self, directory: Directory, suffix: str, purge_step: object = None) -> None:
        self.directory = directory
        self.log = _native.EventLog(directory.local_path, socket.gethostname(), suffix, purge_step)

    def get_logdir(self) -> str:
        """The directory, as the user wrote it."""
        return self.directory.name

    def batch(self) -> _native.Batch:
        """Holds back the calling thread's events until the end of a `with` block."""
        _batching.add(self.log)
        return self.log.batch()

    def flush(self) -> None:
        """Writes what a batch holds back."""
        self.log.flush()

    def close(self) -> None:
        """Finishes the current file."""
        self.log.close()


@atexit.register
def _write_open_batches() -> None:
    """A daemon thread or a suspended generator never reaches the end of its block."""
    for log in list(_batching):
        try:
            log.flush()
        except OSError as error:
            warn(f"the events of an unfinished batch are lost: {error}")
