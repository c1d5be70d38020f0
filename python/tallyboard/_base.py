"""What torch's writer and tensorboardX's have in common.

`install()` copies these functions, and the two subclasses', onto the original classes. So none of
them may use `super()` or test the type of `self`, and all state is set on the instance.
Private names that a user's subclass might also choose, such as `_run`, start with `_tb`.
"""

from __future__ import annotations

import os
import socket
import time
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property
from typing import Any, NamedTuple, Self

from tallyboard import _native
from tallyboard._directory import open_directory
from tallyboard._file_writer import FileWriter
from tallyboard._problems import INPUT_ERRORS, NoDataError, naming, tagged
from tallyboard._run import Run
from tallyboard._summaries import embedding, graph, histogram, pr_curve, text
from tallyboard._summaries import figure as figures
from tallyboard._summaries import layout as layouts
from tallyboard._summaries.entry import Entry


class Settings(NamedTuple):
    """The attributes that decide where and how a writer's files are made."""

    log_dir: str
    suffix: str
    flush_secs: float
    write_to_disk: bool
    kind: type[FileWriter]


def default_log_dir(comment: str) -> str:
    """The directory of a writer that was given none."""
    started = time.strftime("%b%d_%H-%M-%S")
    return os.path.join("runs", f"{started}_{socket.gethostname()}{comment}")


def start(writer: BaseWriter, purge_step: int | None) -> None:
    """The end of a constructor: the directory and its first file exist afterwards."""
    writer.purge_step = purge_step
    writer.file_writer = writer.all_writers = None
    _new_run(writer, writer._tb_settings())
    writer._get_file_writer().reopen()


def _new_run(writer: BaseWriter, settings: Settings) -> None:
    directory = open_directory(
        settings.log_dir, flush_secs=settings.flush_secs, write_to_disk=settings.write_to_disk
    )
    writer._tb_run = Run(directory, settings.suffix, writer.purge_step, settings.kind)
    writer._tb_run_settings = settings


class BaseWriter:
    """The methods whose signatures and records are the same in both originals."""

    purge_step: int | None
    file_writer: FileWriter | None
    all_writers: dict[str, FileWriter] | None
    _tb_run: Run
    _tb_run_settings: Settings

    @abstractmethod
    def _tb_settings(self) -> Settings:
        """Read from the attributes, which the two originals name differently."""

    @cached_property
    def default_bins(self) -> list[float]:
        """The edges that `bins="tensorflow"` stands for. May be assigned or changed."""
        return _native.Bins.default_edges()

    def _get_file_writer(self) -> FileWriter:
        file_writer = self.file_writer
        if file_writer is None or self.all_writers is None:
            # A directory that was assigned since takes effect now, as in the originals.
            if (settings := self._tb_settings()) != self._tb_run_settings:
                self._tb_run.close()
                _new_run(self, settings)
            file_writer = self.file_writer = self._tb_run.main
            self.all_writers = {file_writer.get_logdir(): file_writer}
        return file_writer

    def _resolve_bins(self, bins: Any) -> Any:
        if isinstance(bins, str) and bins == "tensorflow":
            # Until someone has looked at `default_bins`, it cannot have been changed.
            return self.__dict__.get("default_bins", bins)
        return bins

    @contextmanager
    def _tb_entry(self, tag: object, step: Any, walltime: Any) -> Iterator[Entry]:
        """Checks a call's tag, step and time, and names the tag in the problems of the block."""
        file_writer, warner = self._get_file_writer(), self._tb_run.warner
        try:
            moment = _native.EventLog.check_moment(*file_writer._with_defaults(step, walltime))
            yield Entry(file_writer, warner, _native.EventLog.check_tag(tag), *moment)
        except NoDataError as error:
            warner.warn_of_no_data(tag, error)
        except INPUT_ERRORS as error:
            raise tagged(tag, error) from None

    def _add_points(
        self, tag: object, points: list[tuple[FileWriter, float | None]], step: int, moment: float
    ) -> None:
        """The end of `add_scalars`, once every point has been checked."""
        for series, number in points:
            if number is not None:
                series.event_writer.active_log().scalar(tag, number, step, moment)
                if (all_writers := self.all_writers) is not None:
                    all_writers[series.get_logdir()] = series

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
        with self._tb_entry(tag, global_step, walltime) as entry:
            log = entry.file_writer.event_writer.active_log()
            stats = (min, max, num, sum, sum_squares)
            histogram.write_raw(
                log, tag, stats, bucket_limits, bucket_counts, entry.step, entry.time
            )

    def add_text(
        self, tag: str, text_string: str, global_step: Any = None, walltime: float | None = None
    ) -> None:
        """Logs text, which TensorBoard shows as Markdown."""
        with naming(tag):
            file_writer = self._get_file_writer()
            step, moment = file_writer._with_defaults(global_step, walltime)
            text.write(file_writer.event_writer.active_log(), tag, text_string, step, moment)

    @abstractmethod
    def add_image(
        self,
        tag: str,
        img_tensor: Any,
        global_step: Any = None,
        walltime: float | None = None,
        dataformats: str = "CHW",
    ) -> None:
        """Logs an image. The originals differ in its tag and its rounding."""

    def add_figure(
        self,
        tag: str,
        figure: Any,
        global_step: Any = None,
        close: bool = True,
        walltime: float | None = None,
    ) -> None:
        """Logs a matplotlib figure, or a list of equally large ones, through `add_image`."""
        with naming(tag):
            image, dataformats = figures.render(figure, close)
        self.add_image(tag, image, global_step, walltime, dataformats=dataformats)

    def add_graph(
        self,
        model: Any,
        input_to_model: Any = None,
        verbose: bool = False,
        use_strict_trace: bool = True,
    ) -> None:
        """Logs the graph of a torch model, which is run once, in eval mode, on the input."""
        self._get_file_writer().add_graph(
            graph.trace(model, input_to_model, verbose, use_strict_trace)
        )

    def add_embedding(
        self,
        mat: Any,
        metadata: Any = None,
        label_img: Any = None,
        global_step: Any = None,
        tag: str = "default",
        metadata_header: Any = None,
    ) -> None:
        """Logs (N, D) points for the projector, with N labels and an (N, C, H, W) batch of images.

        With `metadata_header`, each label is a row of as many columns.
        """
        step = 0 if global_step is None else global_step
        with self._tb_entry(tag, step, None) as entry:
            embedding.write(entry, self._tb_run, mat, metadata, metadata_header, label_img)

    def add_pr_curve(
        self,
        tag: str,
        labels: Any,
        predictions: Any,
        global_step: Any = None,
        num_thresholds: int = 127,
        weights: Any = None,
        walltime: float | None = None,
    ) -> None:
        """Logs the precision-recall curve of predictions from 0 to 1, at up to 127 thresholds."""
        with self._tb_entry(tag, global_step, walltime) as entry:
            pr_curve.write(entry, labels, predictions, num_thresholds, weights)

    def add_pr_curve_raw(
        self,
        tag: str,
        true_positive_counts: Any,
        false_positive_counts: Any,
        true_negative_counts: Any,
        false_negative_counts: Any,
        precision: Any,
        recall: Any,
        global_step: Any = None,
        num_thresholds: int = 127,
        weights: Any = None,
        walltime: float | None = None,
    ) -> None:
        """Logs a precision-recall curve that is already computed. `weights` is unused."""
        positives = (true_positive_counts, false_positive_counts)
        negatives = (true_negative_counts, false_negative_counts)
        with self._tb_entry(tag, global_step, walltime) as entry:
            pr_curve.write_raw(entry, [*positives, *negatives, precision, recall], num_thresholds)

    def add_custom_scalars(self, layout: Mapping[str, Mapping[str, Sequence[Any]]]) -> None:
        """Sets the Custom Scalars tab to `{category: {title: ["Multiline" or "Margin", tags]}}`."""
        with self._tb_entry(layouts.TAG, None, None) as entry:
            layouts.write(entry, layout)

    def add_custom_scalars_multilinechart(
        self, tags: Sequence[str], category: str = "default", title: str = "untitled"
    ) -> None:
        """Sets the Custom Scalars tab to one chart of these tags."""
        # Not through `self`: in the originals, an override does not see this call.
        BaseWriter.add_custom_scalars(self, {category: {title: ["Multiline", tags]}})

    def add_custom_scalars_marginchart(
        self, tags: Sequence[str], category: str = "default", title: str = "untitled"
    ) -> None:
        """Sets the Custom Scalars tab to one chart of a value with its lower and upper bound."""
        BaseWriter.add_custom_scalars(self, {category: {title: ["Margin", tags]}})

    def batch(self) -> AbstractContextManager[None]:
        """A `with` block whose events are written together at its end, however it ends.

        Only the calling thread's events are held back, and at most 256 KiB of them.
        """
        return self._get_file_writer().event_writer.batch()

    def flush(self) -> None:
        """Writes what a batch holds back and, with a URL, asks for an upload. Does not wait."""
        self._tb_run.flush()

    def close(self) -> None:
        """Finishes the files. Logging afterwards opens new ones.

        With a URL, waits for the upload, and raises OSError if that fails.
        """
        self.file_writer = self.all_writers = None
        self._tb_run.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, exc_type: object, exc_val: object, exc_tb: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        """A pickled or deep-copied writer opens a file of its own on first use."""
        return {**self.__dict__, "file_writer": None, "all_writers": None}

    def __copy__(self) -> Self:
        """A shallow copy writes to the same files."""
        twin = object.__new__(type(self))
        twin.__dict__.update(self.__dict__)
        return twin
