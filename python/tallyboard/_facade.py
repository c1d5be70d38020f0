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
from collections import UserString
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, Self

from tallyboard import _native
from tallyboard._compat import install
from tallyboard._compat.file_writer import FileWriter, view, warn_of_tilde
from tallyboard._input import trees
from tallyboard._input.dynamo import untraced
from tallyboard._log.log import Listeners, Log
from tallyboard._log.run import Run, Settings
from tallyboard._summaries import audio, embedding, graph, histogram, image, pixels, pr_curve, text
from tallyboard._summaries import figure as figures
from tallyboard._summaries import layout as layouts
from tallyboard._summaries.call import Call

# The sequences that the rules for bins take as they are.
_KNOWN_BINS = (list, tuple, range, str, bytes, UserString)


class Flavour(NamedTuple):
    """How the two originals differ in the methods that have the same signature in both."""

    file_writer: type[FileWriter]
    call: type[Call]
    # Opens a run whose directory has a writer factory. For any other directory, returns None.
    open_special_run: Callable[[Settings, Listeners, Any], Run | None]
    narrowing: pixels.Narrowing
    audio_levels: Callable[[Any], Any]
    write_mesh: Callable[..., None]


def default_log_dir(comment: str) -> str:
    """The directory of a writer that was given none."""
    started = time.strftime("%b%d_%H-%M-%S")
    return os.path.join("runs", f"{started}_{socket.gethostname()}{comment}")


@untraced
class Facade:
    """The methods whose signatures are the same in both originals."""

    _tb_flavour: ClassVar[Flavour]
    # In tensorboardX's flavour, maps each tag to the tag that is written.
    _tb_cleaned: Any = None
    # The default is for pickles from before there was such an argument.
    _tb_on_device = False
    purge_step: int | None
    file_writer: FileWriter | None
    all_writers: dict[str, FileWriter] | None
    # An unpickled writer holds the run's stored state here until its first use.
    _tb_run: Run | dict[str, Any]

    @abstractmethod
    def _tb_settings(self) -> Settings:
        """The settings in the writer's attributes, which the two originals name differently."""

    def _tb_clean(self, tag: Any) -> Any:
        """The tag under which a histogram or an image is filed."""
        return tag

    def _tb_start(self, purge_step: int | None) -> None:
        """Creates the directory and its first file. Each constructor ends with this."""
        self.purge_step = purge_step
        self.file_writer = self.all_writers = None
        self._tb_run = self._tb_new_run(self._tb_settings(), purge_step)
        self._get_file_writer().reopen()

    def _tb_new_run(self, settings: Settings, purge_step: int | None) -> Run:
        if settings.write_to_disk:
            warn_of_tilde(settings.log_dir)
        arguments = settings, self._tb_flavour.file_writer._trackers, purge_step
        return self._tb_flavour.open_special_run(*arguments) or Run(*arguments)

    def _tb_engine(self) -> Run:
        if isinstance(state := self._tb_run, dict):
            settings, listeners = self._tb_settings(), self._tb_flavour.file_writer._trackers
            special = self._tb_flavour.open_special_run(settings, listeners, None)
            state = self._tb_run = special or Run.restored(state, settings, listeners)
        return state

    def _get_file_writer(self) -> FileWriter:
        file_writer = self.file_writer
        if file_writer is None or self.all_writers is None:
            # As in the originals, an assignment to the directory takes effect after `close`.
            if (settings := self._tb_settings()) != (run := self._tb_engine()).settings:
                run.close()
                run = self._tb_run = self._tb_new_run(settings, self.purge_step)
            file_writer = self.file_writer = view(self._tb_flavour.file_writer, run.main)
            self.all_writers = {file_writer.get_logdir(): file_writer}
        return file_writer

    def _tb_call(self, tag: object, step: Any, walltime: Any, defaults: bool = True) -> Call:
        """Begins an `add_*` call. With `defaults`, the step and time of `use_metadata` apply."""
        log = self._get_file_writer().event_writer.log
        if defaults and log.defaults:
            step, walltime = log.with_defaults(step, walltime)
        return self._tb_flavour.call(self._tb_engine(), log, tag, step, walltime)

    def _tb_list(self, points: Iterable[tuple[str, Log, float]]) -> None:
        """Lists the series of `add_scalars` in `all_writers`."""
        for _, log, _ in points:
            if (listed := self.all_writers) is not None and log.directory.name not in listed:
                listed[log.directory.name] = view(self._tb_flavour.file_writer, log)

    def _tb_bins(self, bins: Any) -> Any:
        if isinstance(bins, str) and bins == "tensorflow":
            # `default_bins` is only in the instance once it was read or assigned.
            return self.__dict__.get("default_bins", bins)
        is_other_sequence = isinstance(bins, Sequence) and not isinstance(bins, _KNOWN_BINS)
        return list(bins) if is_other_sequence else bins

    @cached_property
    def default_bins(self) -> list[float]:
        """The edges that `bins="tensorflow"` stands for. May be assigned or changed."""
        return _native.Bins.default_edges()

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
        if (cleaned := self._tb_cleaned) is not None:  # `_tb_clean`, without the cost of a call.
            tag = cleaned[tag] if type(tag) is str else self._tb_clean(tag)
        is_default = type(bins) is str and bins == "tensorflow"
        if (
            self.file_writer
            and is_default
            and max_bins is None
            and "default_bins" not in self.__dict__
        ):
            log = self.file_writer.event_writer.log
            if not log.defaults and log.native.plain_histogram(tag, values, global_step, walltime):
                return
        with self._tb_call(tag, global_step, walltime) as call:
            histogram.write(call, values, self._tb_bins(bins), max_bins, self._tb_on_device)

    def add_histograms(
        self,
        mapping: Any,
        global_step: Any = None,
        bins: Any = "tensorflow",
        walltime: float | None = None,
        max_bins: int | None = None,
        *,
        prefix: str | None = None,
    ) -> None:
        """Logs a histogram for each array of a whole model, faster than a loop would.

        `mapping` maps tags to values, or is pairs of them, as `named_parameters()` gives. It may
        also be a pytree: nested dicts, lists, tuples and dataclasses. A tag is then `prefix` and
        the keys that lead to the array, joined with `/`. In a mapping with no nesting and no
        `prefix`, a list of arrays is one histogram, as in `add_histogram`.

        None, as for a missing gradient, is left out. If one entry is bad, none is written.
        """
        with self._tb_call(None, global_step, walltime) as call:
            leaves = trees.tagged(mapping, prefix)
            options = self._tb_bins(bins), max_bins, self._tb_on_device
            histogram.write_all(call, leaves, self._tb_clean, *options)

    def add_image(
        self,
        tag: str,
        img_tensor: Any,
        global_step: Any = None,
        walltime: float | None = None,
        dataformats: str = "CHW",
    ) -> None:
        """Logs an image of uint8, or of other numbers from 0 to 1, with 1 to 4 channels.

        `dataformats` names the axes: any order of HW, HWC or NHWC. A PIL image needs none.
        """
        with self._tb_call(self._tb_clean(tag), global_step, walltime) as call:
            image.write(call, img_tensor, dataformats, self._tb_flavour.narrowing)

    def add_images(
        self,
        tag: str,
        img_tensor: Any,
        global_step: Any = None,
        walltime: float | None = None,
        dataformats: str = "NCHW",
    ) -> None:
        """Logs a batch or a list of images as one, eight to a row."""
        with self._tb_call(self._tb_clean(tag), global_step, walltime) as call:
            axes = image.batch_formats(img_tensor, dataformats)
            image.write(call, img_tensor, axes, self._tb_flavour.narrowing)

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
        with self._tb_call(tag, global_step, walltime) as call:
            stats = (min, max, num, sum, sum_squares)
            histogram.write_raw(call, stats, bucket_limits, bucket_counts)

    def add_text(
        self, tag: str, text_string: str, global_step: Any = None, walltime: float | None = None
    ) -> None:
        """Logs text, which TensorBoard shows as Markdown."""
        with self._tb_call(tag, global_step, walltime) as call:
            text.write(call, text_string)

    def add_audio(
        self,
        tag: str,
        snd_tensor: Any,
        global_step: Any = None,
        sample_rate: int = 44100,
        walltime: float | None = None,
    ) -> None:
        """Logs samples from -1 to 1: mono, or stereo of shape (L, 2) or (2, L)."""
        with self._tb_call(tag, global_step, walltime) as call:
            audio.write(call, snd_tensor, sample_rate, self._tb_flavour.audio_levels)

    def add_mesh(
        self,
        tag: str,
        vertices: Any,
        colors: Any = None,
        faces: Any = None,
        config_dict: Any = None,
        global_step: Any = None,
        walltime: float | None = None,
    ) -> None:
        """Logs a point cloud or, with `faces`, a mesh. Each part has shape (B, N, 3)."""
        with self._tb_call(tag, global_step, walltime) as call:
            self._tb_flavour.write_mesh(call, vertices, faces, colors, config_dict)

    def add_figure(
        self,
        tag: str,
        figure: Any,
        global_step: Any = None,
        close: bool = True,
        walltime: float | None = None,
    ) -> None:
        """Logs a matplotlib figure, or a list of equally large ones, through `add_image`.

        An Axes, or an array of them, stands for its whole figure.
        """
        with self._tb_call(self._tb_clean(tag), global_step, walltime):
            picture, dataformats = figures.render(figure, close)
        self.add_image(tag, picture, global_step, walltime, dataformats=dataformats)

    def add_graph(
        self,
        model: Any,
        input_to_model: Any = None,
        verbose: bool = False,
        use_strict_trace: bool = True,
    ) -> None:
        """Logs the graph of a torch model, which is run in eval mode on the input.

        The input is one argument, a tuple of arguments, or a mapping of keyword arguments. A
        model from `torch.export` needs none. With `use_strict_trace`, a dict as output is an error.
        """
        with self._tb_call(None, None, None):
            traced = graph.trace(model, input_to_model, verbose, use_strict_trace)
            self._get_file_writer().add_graph(traced)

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

        With `metadata_header`, each label is a row of as many columns. A DataFrame gives both.
        The step only names a folder, so it may also be a fraction or text.
        """
        tag = str(tag) if isinstance(tag, UserString) else tag
        with self._tb_call(tag, None, None, defaults=False) as call:
            embedding.write(call, mat, metadata, metadata_header, label_img, global_step)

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
        with self._tb_call(tag, global_step, walltime) as call:
            pr_curve.write(call, labels, predictions, num_thresholds, weights)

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
        with self._tb_call(tag, global_step, walltime) as call:
            pr_curve.write_raw(call, [*positives, *negatives, precision, recall], num_thresholds)

    def add_custom_scalars(self, layout: Mapping[str, Mapping[str, Sequence[Any]]]) -> None:
        """Sets the Custom Scalars tab to `{category: {title: ["Multiline" or "Margin", tags]}}`."""
        with self._tb_call(layouts.TAG, None, None) as call:
            layouts.write(call, layout)

    def add_custom_scalars_multilinechart(
        self, tags: Sequence[str], category: str = "default", title: str = "untitled"
    ) -> None:
        """Sets the Custom Scalars tab to one chart of these tags."""
        # Not through `self`: in the originals, an override does not see this call.
        Facade.add_custom_scalars(self, {category: {title: ["Multiline", tags]}})

    def add_custom_scalars_marginchart(
        self, tags: Sequence[str], category: str = "default", title: str = "untitled"
    ) -> None:
        """Sets the Custom Scalars tab to one chart of a value with its lower and upper bound."""
        Facade.add_custom_scalars(self, {category: {title: ["Margin", tags]}})

    def batch(self) -> AbstractContextManager[None]:
        """A `with` block whose events are written together at its end, however it ends.

        Only the calling thread's events are held back, and at most 256 KiB of them.
        """
        return self._get_file_writer().event_writer.log.batch()

    def flush(self) -> None:
        """Writes what a batch holds back. On a mount or a URL, waits for the events to get there.

        That wait is bounded, and is skipped when flushes have taken 3% of the writer's time.
        """
        self._tb_engine().flush()

    def close(self) -> None:
        """Finishes the files. Logging afterwards opens new ones.

        On a mount or a URL, waits for the events to get there, and raises OSError if they do not.
        """
        self.file_writer = self.all_writers = None
        self._tb_engine().close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, exc_type: object, exc_val: object, exc_tb: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        """A pickled or deep-copied writer opens a file of its own on first use."""
        state = {**self.__dict__, "file_writer": None, "all_writers": None}
        state.pop("_tb_cleaned", None)  # A cache, of a private class.
        return state

    @classmethod
    def __revive__(cls, original: type) -> Any:
        """Pickles of writers that were made under `install()` name this method, so it must stay."""
        return install.revive(original)

    def __copy__(self) -> Self:
        """A shallow copy writes to the same files."""
        twin = object.__new__(type(self))
        twin.__dict__.update(self.__dict__)
        return twin
