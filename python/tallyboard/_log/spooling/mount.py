"""A directory on a mount as the destination of a spool."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from tallyboard._errors import warn_from_thread
from tallyboard._log.placement import Placement
from tallyboard._log.spooling.destination import CannotContinue, Destination
from tallyboard._log.whole_files import read_whole, write_whole

# How a mount says that it cannot continue a file, or that it lacks fsync.
_UNSUPPORTED = {
    errno.EPERM,
    errno.EOPNOTSUPP,
    errno.ESPIPE,
    errno.EINVAL,
    errno.EBADF,
    errno.ENOSYS,
}
# Google Cloud Storage takes one write a second to an object.
BUCKET_REWRITE_SECONDS = 1.0


class Mount(Destination):
    """Opens, appends to and closes a file each time, because closing is what publishes it."""

    appends = True

    def __init__(self, path: str, placement: Placement) -> None:
        self.address = self.shown = os.path.normpath(path)
        self._root, self._placement = Path(path), placement
        self.resends, self.is_prompt = placement.is_bucket, not placement.is_bucket
        self.rewrite_seconds = BUCKET_REWRITE_SECONDS if placement.is_bucket else 0.0

    def check(self) -> None:
        """Creates the directory."""
        with self._on_the_mount("") as path:
            path.mkdir(parents=True, exist_ok=True)
            if not os.access(path, os.W_OK):
                raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), self.shown)

    def sizes(self, directory: str) -> dict[str, int]:
        """The names alone: each size would take a request."""
        with self._on_the_mount(directory) as path, suppress(FileNotFoundError):
            return dict.fromkeys(os.listdir(path), 0)
        return {}

    def head(self, name: str, size: int) -> bytes:
        """Reads the start of the file."""
        with self._on_the_mount(name) as path, path.open("rb") as file:
            return file.read(size)

    def get(self, name: str) -> bytes | None:
        """Reads the file."""
        with self._on_the_mount(name) as path:
            return read_whole(path)

    def put(self, name: str, contents: bytes) -> None:
        """Writes the file."""
        with self._on_the_mount(name) as path:
            write_whole(path, contents)

    def extend(self, name: str, start: int, contents: bytes, *, exists: bool) -> None:
        """Appends what the file lacks. After a failure or a kill, it may have some already."""
        with self._on_the_mount(name) as path:
            self._extend(path, start, contents, exists)

    @contextmanager
    def _on_the_mount(self, name: str) -> Iterator[Path]:
        """The path of a name. Whatever the block did counts only if the mount outlasted it."""
        self._placement.check_mounted()
        try:
            yield self._root / name
        finally:
            self._placement.check_mounted()

    def _extend(self, path: Path, start: int, contents: bytes, exists: bool) -> None:
        if not exists:
            path.parent.mkdir(parents=True, exist_ok=True)
            exists = path.exists()
        try:
            self._append(path, start, contents, 0 if exists else os.O_CREAT | os.O_EXCL)
        except OSError as error:
            if exists and isinstance(error, FileNotFoundError):
                warn_from_thread(f"{path} was deleted; logging goes on in a new file")
                raise CannotContinue(0) from error
            if exists and error.errno in _UNSUPPORTED:
                # From now on each write makes a file, so writes have to be rare.
                self.continues = self.is_prompt = False
                raise CannotContinue(max(path.stat().st_size - start, 0)) from error
            raise OSError(error.errno, error.strerror, str(path)) from error

    def _append(self, path: Path, start: int, contents: bytes, creation: int) -> None:
        flags = os.O_WRONLY | os.O_APPEND | creation | getattr(os, "O_BINARY", 0)
        descriptor = os.open(path, flags, 0o666)
        try:
            kept = 0 if creation else os.fstat(descriptor).st_size - start
            if not 0 <= kept <= len(contents):  # Someone else has replaced the file.
                raise CannotContinue(0)
            while kept < len(contents):
                kept += os.write(descriptor, memoryview(contents)[kept:])
            try:
                os.fsync(descriptor)  # The spool is about to give up its copy.
            except OSError as error:
                if error.errno not in _UNSUPPORTED:
                    raise
        finally:
            os.close(descriptor)
