"""Where a Monitor writes: to which directory, and when a file is handed over."""

import math
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from tallyboard._log.directory import Directory, open_directory
from tallyboard._log.urls import local_path_of
from tallyboard._summaries.call import plugin_metadata
from tallyboard.training._records import Record
from tallyboard.training._writers import write_records
from tallyboard.writer import SummaryWriter


def root(log_dir: str | os.PathLike[str], hands_over_files: bool) -> str:
    """The directory above the runs: a URL, or a path that a later `chdir` does not move."""
    if not isinstance(log_dir, (str, os.PathLike)):
        raise TypeError(f"log_dir must be a path or a URL, not {type(log_dir).__name__}")
    path = local_path_of(str(log_dir))
    if path is not None:
        return str(Path(path).absolute())
    if hands_over_files:  # A URL's local files are temporary, and are deleted once uploaded.
        raise ValueError("on_file_finished needs a local log_dir; a URL is uploaded anyway")
    return str(log_dir).removesuffix("/")


def held_open(directory: str, options: Mapping[str, Any]) -> Directory:
    """Checks a store or a slow mount now.

    While the result is held, the runs below it need no check of their own. So a run that begins
    during an outage neither waits nor fails.
    """
    writes = options.get("write_to_disk", True)
    return open_directory(directory, flush_secs=math.inf, write_to_disk=writes)


class RunFiles:
    """A `TensorboardWriter` that leaves no file until it has a record, and reports its files.

    With no directory it discards the records, as the ranks that do not write should.
    """

    def __init__(
        self,
        directory: str | None,
        on_file_finished: Callable[[str], object] | None,
        options: Mapping[str, Any],
    ) -> None:
        self._directory, self.writes = directory, directory is not None
        self._on_file_finished = on_file_finished
        self._options = options
        self._writer: SummaryWriter | None = None
        # The files that the callback has had, and those of an earlier writer.
        self._handed_over: set[str] = set()

    @property
    def has_begun(self) -> bool:
        """Whether the run's writer has been made."""
        return self._writer is not None

    def writer(self) -> SummaryWriter:
        """The run's writer, which is made on first use."""
        if self._writer is None:
            if self._on_file_finished is not None and self._directory is not None:
                self._handed_over = set(map(str, Path(self._directory).glob("*")))
            silence = {"write_to_disk": False} if self._directory is None else {}
            self._writer = SummaryWriter(self._directory, **{**self._options, **silence})
        return self._writer

    def write(self, records: Sequence[Record]) -> None:
        """Logs the records."""
        if self._directory is not None:
            write_records(self.writer(), records)

    def add_text(self, tag: str, text: str, step: int) -> None:
        """Logs a text. A `Record` cannot hold one, so other writers never see it."""
        if self._directory is not None:
            self.writer().add_text(tag, text, step)

    def add_bytes(self, tag: str, plugin: str, content: bytes, step: int) -> None:
        """Logs a record that no dashboard of TensorBoard shows. Other writers never see it."""
        if self._directory is not None:
            metadata = {**plugin_metadata(plugin), "data_class": "DATA_CLASS_TENSOR"}
            tensor = {"dtype": "DT_STRING", "tensor_shape": {}, "string_val": [content]}
            with self.writer()._tb_call(tag, step, None) as call:
                call.write_values({"metadata": metadata, "tensor": tensor})

    def flush(self) -> None:
        """Flushes the writer, if it has been made."""
        if self._writer is not None:
            self._writer.flush()

    def hand_over(self) -> None:
        """Finishes the current file if there is a callback to take it."""
        if self._on_file_finished is not None:
            self.close()

    def close(self) -> None:
        """Finishes the current files, if any, and passes them to the callback."""
        if self._writer is None:
            return
        file_writer = self._writer.file_writer
        self._writer.close()
        # There may be several, as when a slow mount has moved the log to the spool.
        if file_writer and self._on_file_finished is not None:
            for path in file_writer.event_writer.log.files_so_far():
                if path not in self._handed_over:
                    self._handed_over.add(path)
                    self._on_file_finished(path)
