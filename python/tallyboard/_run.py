"""The directories that one SummaryWriter writes to."""

import posixpath
from contextlib import ExitStack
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

    def __init__(self, directory: Directory, suffix: str, purge_step: object) -> None:
        self.directory = directory
        self.warner = OnceWarner()
        self._suffix = suffix
        self._purge_step = purge_step
        self.main = FileWriter._over(EventWriter(directory, suffix, purge_step))
        self._writers = {".": self.main}

    def below(self, relative: str) -> FileWriter:
        """The writer of a subdirectory whose name comes from a tag."""
        writer = self._writers.get(relative)
        if writer is not None:
            return writer
        if "\0" in relative:
            raise ValueError(f"{relative!r} cannot be a directory's name")
        # A tag is text: it must not lead out of the run.
        parts = ["%2e%2e" if part == ".." else part for part in relative.split("/") if part]
        key = posixpath.normpath("/".join(parts))
        if key not in self._writers:
            # Making a log touches no file, so the loser of a race leaves no trace.
            events = EventWriter(self.directory.child(key), self._suffix, self._purge_step)
            self._writers.setdefault(key, FileWriter._over(events))
        return self._writers[key]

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
        return Run, (self.directory, self._suffix, None)
