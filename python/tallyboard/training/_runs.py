"""A Monitor's runs: which rank writes where, and when a file is handed over."""

import os
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tallyboard.training._records import Record
from tallyboard.training._writers import TensorboardWriter


def rank() -> int:
    """This process's global rank, also before its process group exists."""
    dist = sys.modules.get("torch.distributed")
    if dist is not None and dist.is_available() and dist.is_initialized():
        return int(dist.get_rank())
    given = os.environ.get("RANK", "")
    return int(given) if given.isdecimal() else 0


class RunWriter:
    """A `TensorboardWriter` that leaves no file until it has a record, and reports its files.

    With no directory it discards the records, as the ranks that do not write should.
    """

    def __init__(
        self,
        directory: str | None,
        on_file_finished: Callable[[str], object] | None,
        options: Mapping[str, Any],
    ) -> None:
        if directory is not None and "://" not in directory:
            directory = os.path.abspath(directory)  # Before the process can change directory.
        self._directory = directory
        self._on_file_finished = on_file_finished
        self._options = options
        self._writer: TensorboardWriter | None = None

    def write(self, records: Sequence[Record]) -> None:
        """Logs the records."""
        if self._directory is None:
            return
        if self._writer is None:
            self._writer = TensorboardWriter(self._directory, **self._options)
        self._writer.write(records)

    def hand_over(self) -> None:
        """Finishes the current file if there is a callback to take it."""
        if self._on_file_finished is not None:
            self.close()

    def close(self) -> None:
        """Finishes the current file, if any, and passes it to the callback."""
        if self._writer is None:
            return
        try:
            path = self._writer._open_file()
        finally:
            self._writer.close()
        if path is not None and self._on_file_finished is not None:
            self._on_file_finished(path)
