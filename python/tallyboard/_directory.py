"""Where a run's files go."""

from __future__ import annotations

import os
import posixpath
import weakref
from pathlib import Path
from typing import Any

from tallyboard._remote.spool import write_whole
from tallyboard._remote.uploader import Uploader
from tallyboard._remote.urls import local_path_of


class Directory:
    """A directory on a local or mounted file system.

    `name` is the directory as the user wrote it. `local_path` is where its event files are
    appended to, resolved once so that a later `chdir` has no effect; None writes nothing.
    """

    is_remote = False

    def __init__(self, name: str, local_path: str | None) -> None:
        self.name = name
        self.local_path = local_path

    def child(self, relative: str) -> Directory:
        """The directory at `relative`, which need not exist yet."""
        local_path = self.local_path and os.path.join(self.local_path, relative)
        return Directory(f"{self.name}/{relative}", local_path)

    def read_file(self, relative: str) -> bytes | None:
        """The contents of a file that is not an event file, or None if there is none."""
        if self.local_path is None:
            return None
        try:
            with open(os.path.join(self.local_path, relative), "rb") as file:
                return file.read()
        except FileNotFoundError:
            return None

    def write_file(self, relative: str, contents: bytes) -> None:
        """Creates or replaces a file that is not an event file. A crash leaves the old or new."""
        if self.local_path is not None:
            write_whole(Path(self.local_path, relative), contents)

    def open(self) -> None:
        """Called before a log here is first written to, and again after each `close`."""

    def release(self) -> None:
        """Called after a log here was closed, whether or not `close` follows."""

    def flush(self) -> None:
        """Called after the logs in and below this directory were flushed. Local files are done."""

    def close(self) -> None:
        """Called after they were closed. They may be written to again."""


class RemoteDirectory(Directory):
    """A directory at a URL. Its `local_path` is in a spool, which an uploader empties."""

    is_remote = True

    def __init__(self, uploader: Uploader, top: RemoteDirectory | None = None, below: str = ""):
        name = f"{uploader.url.rstrip('/')}/{below}" if below else uploader.url
        super().__init__(name, str(uploader.spool.events / below))
        self._uploader = uploader
        self._below = below
        # Directories further down keep the top one, and so the uploads, alive.
        self._top = top
        if top is None:
            weakref.finalize(self, uploader.abandon).atexit = False

    def child(self, relative: str) -> Directory:
        """The directory at `relative`, which shares this one's spool."""
        return RemoteDirectory(self._uploader, self._top or self, self._name_of(relative))

    def read_file(self, relative: str) -> bytes | None:
        """Asks the store, unless the newest version is still in the spool."""
        return self._uploader.read_file(self._name_of(relative))

    def write_file(self, relative: str, contents: bytes) -> None:
        """Spools the file. Files are uploaded in the order of their writing."""
        self._uploader.write_file(self._name_of(relative), contents)

    def open(self) -> None:
        """Creates the spool and starts the uploads."""
        self._uploader.open(id(self))

    def release(self) -> None:
        """The spool stays until all of its logs are released."""
        self._uploader.release(id(self))

    def flush(self) -> None:
        """Asks for an upload, and does not wait for it."""
        self._uploader.flush()

    def close(self) -> None:
        """Waits for the upload. OSError says where the data is if it fails."""
        self._uploader.close()

    def _name_of(self, relative: str) -> str:
        return posixpath.normpath(f"/{self._below}/{relative}").lstrip("/")

    def __reduce__(self) -> tuple[Any, ...]:
        return _with_own_spool, (self._uploader.url, self._uploader.flush_secs, self._below)


def _with_own_spool(url: str, flush_secs: float, below: str) -> Directory:
    top = RemoteDirectory(Uploader(url, flush_secs))
    return top.child(below) if below else top


def open_directory(name: str, *, flush_secs: float, write_to_disk: bool = True) -> Directory:
    """The directory for a writer's `log_dir`, which is a path or a URL."""
    if not write_to_disk:
        return Directory(name, None)
    path = local_path_of(name)
    if path is not None:
        return Directory(name, str(Path(path).absolute()))
    uploader = Uploader(name, flush_secs)
    uploader.check()
    return RemoteDirectory(uploader)
