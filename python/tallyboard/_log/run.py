"""The directories that one SummaryWriter writes to."""

import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple, Self

from tallyboard._errors import OnceWarner, converting
from tallyboard._log import names
from tallyboard._log.directory import Directory, open_directory
from tallyboard._log.log import Listeners, Log

# Of the state in pickles. Users store them, so every later release must go on reading each version.
STATE_VERSION = 2


class Settings(NamedTuple):
    """Where and how a run's files are made."""

    log_dir: str
    suffix: str
    flush_secs: float
    write_to_disk: bool


class Run:
    """One log for the run's directory and one for each directory below it that is written to.

    Logs outlive `close`, so each directory is purged once, and forked children follow the reopened
    file. Nothing here takes a lock: a signal handler or a fork could meet it held.
    """

    def __init__(
        self,
        settings: Settings,
        listeners: Listeners,
        purge_step: object = None,
        directory: Directory | None = None,
    ) -> None:
        self.settings = settings
        self.directory = directory or open_directory(
            settings.log_dir, flush_secs=settings.flush_secs, write_to_disk=settings.write_to_disk
        )
        self.warner = OnceWarner()
        self._listeners, self._purge_step = listeners, purge_step
        self.main = Log(self.directory, settings.suffix, listeners, purge_step)
        self._logs = {".": self.main}

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy is a plain dict, from which `restored` makes a run in the same directory."""
        place = {"log_dir": self.settings.log_dir, "path": self.directory.local_path}
        return dict, ({"version": STATE_VERSION, **place, "suffix": self.settings.suffix},)

    @classmethod
    def restored(cls, state: Mapping[str, Any], settings: Settings, listeners: Listeners) -> Self:
        """Touches no file, and never purges: that would erase what was logged since."""
        if state["version"] > STATE_VERSION:
            raise ValueError("this writer was pickled by a later release of tallyboard")
        settings = settings._replace(log_dir=state["log_dir"], suffix=state["suffix"])
        name, _, seconds, writes = settings
        directory = open_directory(
            name, flush_secs=seconds, write_to_disk=writes, path=state["path"], check=False
        )
        return cls(settings, listeners, None, directory)

    def below(self, relative: str) -> Log:
        """The log of a subdirectory whose name comes from a tag."""
        log = self._logs.get(relative) or self._logs.get(key := names.confined(relative))
        # Making a log touches no file, so the loser of a race leaves no trace.
        return log or self._logs.setdefault(key, self._new_log(key, self._purge_step))

    @contextmanager
    def visiting(self, name: str | os.PathLike[str]) -> Iterator[Log]:
        """The log of a sub-run that is written to once. It is neither purged nor kept."""
        with converting:
            path = os.fspath(name).replace(os.path.sep, "/")
        key = names.confined(self._relative(path))
        # A second file beside a live one would cut the first off, for two of the readers.
        if (log := self._logs.get(key)) is not None:
            yield log
            return
        log = self._new_log(key, None)
        try:
            yield log
        finally:
            log.finish_file()

    def _new_log(self, relative: str, purge_step: object) -> Log:
        directory = self.directory.child(relative)
        return Log(directory, self.settings.suffix, self._listeners, purge_step)

    def _relative(self, name: str) -> str:
        """Scripts name the run itself by its absolute path, or as `../<run>`."""
        path = self.directory.local_path
        if path is None or not (os.path.isabs(name) or ".." in name):
            return name
        root, target = Path(path).resolve(), Path(path, name).resolve()
        return target.relative_to(root).as_posix() if target.is_relative_to(root) else name

    def flush(self) -> None:
        """Flushes every log, then the directory."""
        for log in self._logs.copy().values():
            log.write_pending()
        self.directory.flush()

    def close(self) -> None:
        """Closes every log and then the directory, even if one of them fails."""
        with ExitStack() as closing:
            closing.callback(self.directory.close)
            for log in self._logs.copy().values():
                closing.callback(log.finish_file)
