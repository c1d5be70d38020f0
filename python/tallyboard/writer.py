"""The writer with the signatures and naming of `torch.utils.tensorboard`."""

from __future__ import annotations

import os
import socket
import time
from collections.abc import Mapping
from contextlib import AbstractContextManager
from functools import cached_property
from typing import Any, Self

from tallyboard import _native
from tallyboard._directory import open_directory
from tallyboard._file_writer import FileWriter
from tallyboard._problems import INPUT_ERRORS, naming, tagged
from tallyboard._run import Run
from tallyboard._summaries import histogram, scalar, text

__all__ = ["FileWriter", "SummaryWriter"]


class SummaryWriter:
    """Writes TensorBoard event files. When an `add_*` call returns, its record is with the OS.

    Args:
        log_dir: Where to write; by default `runs/<date>_<host><comment>`.
        comment: The end of the default directory's name; ignored with `log_dir`.
        purge_step: For a resumed run: readers drop earlier events from this step on.
        max_queue: Accepted and unused, since there is no queue.
        flush_secs: Accepted and unused for local directories.
        filename_suffix: The end of each event file's name.
        logdir: tensorboardX's name for `log_dir`.
        write_to_disk: If false, arguments are checked and nothing is written.
    """

    def __init__(
        self,
        log_dir: str | os.PathLike[str] | None = None,
        comment: str = "",
        purge_step: int | None = None,
        max_queue: int = 10,
        flush_secs: float = 120,
        filename_suffix: str = "",
        *,
        logdir: str | os.PathLike[str] | None = None,
        write_to_disk: bool = True,
    ) -> None:
        started = time.strftime("%b%d_%H-%M-%S")
        self.log_dir = (
            logdir or log_dir or os.path.join("runs", f"{started}_{socket.gethostname()}{comment}")
        )
        self.max_queue = max_queue
        self.flush_secs = flush_secs
        self.filename_suffix = filename_suffix
        directory = open_directory(
            str(self.log_dir), flush_secs=flush_secs, write_to_disk=write_to_disk
        )
        self._run = Run(directory, filename_suffix, purge_step)
        self.purge_step: int | None = None  # As in torch, which clears it once it is written.
        self.file_writer: FileWriter | None = None
        self.all_writers: dict[str, FileWriter] | None = None
        self._get_file_writer().event_writer.active_log().open()

    @cached_property
    def default_bins(self) -> list[float]:
        """The edges that `bins="tensorflow"` stands for. May be assigned or changed."""
        return _native.Bins.default_edges()

    def _get_file_writer(self) -> FileWriter:
        file_writer = self.file_writer
        if file_writer is None or self.all_writers is None:
            file_writer = self.file_writer = self._run.main
            self.all_writers = {file_writer.get_logdir(): file_writer}
        return file_writer

    def _resolve_bins(self, bins: Any) -> Any:
        if isinstance(bins, str) and bins == "tensorflow":
            # Until someone has looked at `default_bins`, it cannot have been changed.
            return self.__dict__.get("default_bins", bins)
        return bins

    def get_logdir(self) -> str | os.PathLike[str]:
        """The log directory, as it was given."""
        return self.log_dir

    def add_scalar(
        self,
        tag: str,
        scalar_value: Any,
        global_step: Any = None,
        walltime: float | None = None,
        new_style: bool = False,
        double_precision: bool = False,
    ) -> None:
        """Logs a number, or an array or tensor with one element, as float32.

        `new_style` stores it as a tensor, in float64 with `double_precision`.
        """
        try:
            if type(scalar_value) is not float:
                scalar_value = scalar.number(tag, scalar_value, self._run.warner)
                if scalar_value is None:
                    return
            log = self._get_file_writer().event_writer.active_log()
            if new_style:
                log.tensor_scalar(tag, scalar_value, bool(double_precision), global_step, walltime)
            else:
                log.scalar(tag, scalar_value, global_step, walltime)
        except INPUT_ERRORS as error:
            raise tagged(tag, error) from None

    def add_scalars(
        self,
        main_tag: str,
        tag_scalar_dict: Mapping[str, Any],
        global_step: Any = None,
        walltime: float | None = None,
    ) -> None:
        """Logs several curves of one chart, each in a subdirectory `<main_tag>_<key>`."""
        with naming(main_tag):
            step, moment = _native.EventLog.check_moment(global_step, walltime)
            prefix = _native.EventLog.check_tag(main_tag).replace("/", "_") + "_"
        points = []
        for key, value in tag_scalar_dict.items():
            with naming(label := f"{main_tag}/{key}"):
                series = self._run.below(prefix + key)
                points.append((series, scalar.number(label, value, self._run.warner)))
        self._get_file_writer()
        for series, number in points:
            if number is not None:
                series.event_writer.active_log().scalar(main_tag, number, step, moment)
                if (all_writers := self.all_writers) is not None:
                    all_writers[series.get_logdir()] = series

    def add_histogram(
        self,
        tag: str,
        values: Any,
        global_step: Any = None,
        bins: Any = "tensorflow",
        walltime: float | None = None,
        max_bins: int | None = None,
    ) -> None:
        """Logs the histogram of a tensor, array or list, or a `Histogram` as it is.

        `bins` and `max_bins` are those of `tallyboard.histogram`. NaN and infinite values are
        left out, with a warning.
        """
        try:
            log, bins = self._get_file_writer().event_writer.active_log(), self._resolve_bins(bins)
            histogram.write(
                log, self._run.warner, tag, values, bins, max_bins, global_step, walltime
            )
        except INPUT_ERRORS as error:
            raise tagged(tag, error) from None

    def add_histograms(
        self,
        mapping: Mapping[str, Any],
        global_step: Any = None,
        bins: Any = "tensorflow",
        walltime: float | None = None,
        max_bins: int | None = None,
    ) -> None:
        """`add_histogram` for each tag of `mapping`, such as a whole model, and faster.

        If one entry is bad, none is written.
        """
        events, bins = self._get_file_writer().event_writer, self._resolve_bins(bins)
        histogram.write_all(
            events, self._run.warner, dict(mapping), bins, max_bins, global_step, walltime
        )

    def add_histogram_raw(
        self,
        tag: str,
        min: Any,
        max: Any,
        num: Any,
        sum: Any,
        sum_squares: Any,
        bucket_limits: Any,
        bucket_counts: Any,
        global_step: Any = None,
        walltime: float | None = None,
    ) -> None:
        """Logs a histogram that is already reduced, as given. Limits are right edges."""
        with naming(tag):
            log, stats = (
                self._get_file_writer().event_writer.active_log(),
                (min, max, num, sum, sum_squares),
            )
            histogram.write_raw(
                log, tag, stats, bucket_limits, bucket_counts, global_step, walltime
            )

    def add_text(
        self, tag: str, text_string: str, global_step: Any = None, walltime: float | None = None
    ) -> None:
        """Logs text, which TensorBoard shows as Markdown."""
        with naming(tag):
            log = self._get_file_writer().event_writer.active_log()
            text.write(log, tag, text_string, global_step, walltime)

    def batch(self) -> AbstractContextManager[None]:
        """A `with` block whose events are written together at its end, however it ends.

        Only the calling thread's events are held back, and at most 256 KiB of them.
        """
        return self._get_file_writer().event_writer.batch()

    def flush(self) -> None:
        """Writes what a batch holds back; everything else is already with the OS."""
        self._run.flush()

    def close(self) -> None:
        """Finishes the files. Logging afterwards opens new ones."""
        self.file_writer = self.all_writers = None
        self._run.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, exc_type: object, exc_val: object, exc_tb: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        """A pickled or deep-copied writer opens a file of its own on first use."""
        return {**self.__dict__, "file_writer": None, "all_writers": None}
