"""The directories that one SummaryWriter writes to."""

import os
import posixpath
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from tallyboard._directory import Directory
from tallyboard._event_writer import EventWriter
from tallyboard._file_writer import FileWriter
from tallyboard._problems import OnceWarner


class Run:
    """One log for the run's directory and one for each directory below it that is written to.

    Logs outlive `close`, so each directory is purged once, and forked children follow the reopened
    file. Nothing here takes a lock: a signal handler or a fork could meet it held.
    """

    def __init__(
        self,
        directory: Directory,
        suffix: str,
        purge_step: object,
        kind: type[FileWriter] = FileWriter,
    ) -> None:
        self.directory = directory
        self.warner = OnceWarner()
        # What this run has listed for the projector, by name.
        self.embeddings: dict[str, dict[str, Any]] = {}
        self._kind = kind
        self._suffix = suffix
        self._purge_step = purge_step
        self.main = kind._over(EventWriter(directory, suffix, purge_step))
        self._writers = {".": self.main}

    def below(self, relative: str) -> FileWriter:
        """The writer of a subdirectory whose name comes from a tag."""
        writer = self._writers.get(relative)
        if writer is not None:
            return writer
        key = _confined(relative)
        if key not in self._writers:
            # Making a log touches no file, so the loser of a race leaves no trace.
            events = EventWriter(self.directory.child(key), self._suffix, self._purge_step)
            self._writers.setdefault(key, self._kind._over(events))
        return self._writers[key]

    @contextmanager
    def visiting(self, name: str | os.PathLike[str]) -> Iterator[FileWriter]:
        """The writer of a sub-run that is written to once. It is neither purged nor kept."""
        key = _confined(self._relative(os.fspath(name)))
        # A second file beside a live one would cut the first off, for two of the readers.
        if (writer := self._writers.get(key)) is not None:
            yield writer
            return
        events = EventWriter(self.directory.child(key), self._suffix)
        try:
            yield self._kind._over(events)
        finally:
            events.finish_file()

    def _relative(self, name: str) -> str:
        """Scripts name the run itself by its absolute path, or as `../<run>`."""
        local_path = self.directory.local_path
        if local_path is None or not (os.path.isabs(name) or ".." in name):
            return name
        root, target = Path(local_path).resolve(), Path(local_path, name).resolve()
        return target.relative_to(root).as_posix() if target.is_relative_to(root) else name

    def flush(self) -> None:
        """Flushes every log, then the directory."""
        for writer in self._writers.copy().values():
            writer.event_writer.log.flush()
        self.directory.flush()

    def close(self) -> None:
        """Closes every log and then the directory, even if one of them fails."""
        with ExitStack() as closing:
            closing.callback(self.directory.close)
            for writer in self._writers.copy().values():
                closing.callback(writer.event_writer.finish_file)

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy that purged again would erase what the original has logged since.
        return Run, (self.directory, self._suffix, None, self._kind)


def _confined(relative: str) -> str:
    """A path that stays below the run: a tag is text, and must not lead out of it."""
    if "\0" in relative:
        raise ValueError(f"{relative!r} cannot be a directory's name")
    parts = ["%2e%2e" if part == ".." else part for part in relative.split("/") if part]
    # Two of the readers open even a directory as an event file if it has this in its name.
    return posixpath.normpath("/".join(parts)).replace("tfevents", "%74fevents")
