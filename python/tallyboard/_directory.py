"""Where a run's files go."""

from __future__ import annotations

import os
from pathlib import Path


class Directory:
    """A directory on a local or mounted file system.

    `name` is the directory as the user wrote it. `local_path` is where its event files are
    appended to, resolved once so that a later `chdir` has no effect; None writes nothing.
    """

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
        if self.local_path is None:
            return
        path = os.path.join(self.local_path, relative)
        os.makedirs(os.path.dirname(path), exist_ok=True)
        partial = os.path.join(os.path.dirname(path), f".partial-{os.urandom(8).hex()}")
        try:
            with open(partial, "xb") as file:
                file.write(contents)
            os.replace(partial, path)
        finally:
            if os.path.exists(partial):
                os.remove(partial)

    def open(self) -> None:
        """Called before a log here is first written to, and again after each `close`."""

    def flush(self) -> None:
        """Called after the logs in and below this directory were flushed. Local files are done."""

    def close(self) -> None:
        """Called after they were closed. They may be written to again."""


def open_directory(name: str, *, flush_secs: float, write_to_disk: bool = True) -> Directory:
    """The directory for a writer's `log_dir`."""
    return Directory(name, str(Path(name).absolute()) if write_to_disk else None)
