"""The writer with the signatures and naming of `torch.utils.tensorboard`."""

from __future__ import annotations

import os
from collections.abc import Mapping
from sys import modules
from typing import Any

from tallyboard import _arrays, _base, _native
from tallyboard._file_writer import FileWriter
from tallyboard._problems import INPUT_ERRORS, naming, tagged
from tallyboard._record_writer import RecordWriter
from tallyboard._summaries import (
    audio,
    graph_files,
    histogram,
    hparams,
    image,
    mesh,
    pixels,
    scalar,
    video,
)
from tallyboard._summaries import tensor as tensors

__all__ = ["FileWriter", "RecordWriter", "SummaryWriter"]


class SummaryWriter(_base.BaseWriter):
    """Writes TensorBoard event files. When an `add_*` call returns, its record is with the OS.

    Args:
        log_dir: Where to write, a path or a URL; by default `runs/<date>_<host><comment>`.
        comment: The end of the default directory's name; ignored with `log_dir`.
        purge_step: For a resumed run: readers drop earlier events from this step on.
        max_queue: Accepted and unused, since there is no queue.
        flush_secs: How often a remote directory is uploaded to; unused for local ones.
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
        self.log_dir = logdir or log_dir or _base.default_log_dir(comment)
        self.max_queue = max_queue
        self.flush_secs = flush_secs
        self.filename_suffix = filename_suffix
        self._write_to_disk = write_to_disk
        _base.start(self, purge_step)
        self.purge_step = None  # As in torch, which clears it once it is written.

    def _tb_settings(self) -> _base.Settings:
        files = (str(self.log_dir), self.filename_suffix)
        return _base.Settings(*files, self.flush_secs, self._write_to_disk, FileWriter)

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
                scalar_value = scalar.number(tag, scalar_value, self._tb_run.warner)
                if scalar_value is None:
                    return
            # Two Python calls would be a fifth of a batched scalar's time, so they are skipped.
            events = (self.file_writer or self._get_file_writer()).event_writer
            log = events.log if events.active and "clearml" not in modules else events.active_log()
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
            values = scalar.series(tag_scalar_dict)
        self._get_file_writer()
        points = []
        for key, value in values:
            with naming(label := f"{main_tag}/{key}"):
                series = self._tb_run.below(prefix + key)
                points.append((series, scalar.number(label, value, self._tb_run.warner)))
        self._add_points(main_tag, points, step, moment)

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
                log, self._tb_run.warner, tag, values, bins, max_bins, global_step, walltime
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

        None, as for a missing gradient, is left out. If one entry is bad, none is written.
        """
        events, bins = self._get_file_writer().event_writer, self._resolve_bins(bins)
        histogram.write_all(
            events, self._tb_run.warner, dict(mapping), bins, max_bins, global_step, walltime
        )

    def add_image(
        self,
        tag: str,
        img_tensor: Any,
        global_step: Any = None,
        walltime: float | None = None,
        dataformats: str = "CHW",
    ) -> None:
        """Logs an image of uint8, or of other numbers from 0 to 1, with 1 to 4 channels.

        `dataformats` names the axes: any order of HW, HWC or NHWC.
        """
        with self._tb_entry(tag, global_step, walltime) as entry:
            image.write(entry, img_tensor, dataformats, pixels.as_float32)

    def add_images(
        self,
        tag: str,
        img_tensor: Any,
        global_step: Any = None,
        walltime: float | None = None,
        dataformats: str = "NCHW",
    ) -> None:
        """Logs a batch or a list of images as one, eight to a row."""
        with self._tb_entry(tag, global_step, walltime) as entry:
            dataformats = image.batch_formats(img_tensor, dataformats)
            image.write(entry, img_tensor, dataformats, pixels.as_float32)

    def add_image_with_boxes(
        self,
        tag: str,
        img_tensor: Any,
        box_tensor: Any,
        global_step: Any = None,
        walltime: float | None = None,
        rescale: float = 1,
        dataformats: str = "CHW",
        labels: Any = None,
    ) -> None:
        """Logs an image with boxes: rows of left, top, right and bottom, in pixels."""
        with self._tb_entry(tag, global_step, walltime) as entry:
            image.write_with_boxes(
                entry, img_tensor, dataformats, pixels.as_float32, box_tensor, labels, rescale
            )

    def add_video(
        self,
        tag: str,
        vid_tensor: Any,
        global_step: Any = None,
        fps: float = 4,
        walltime: float | None = None,
    ) -> None:
        """Logs clips of shape (N, T, C, H, W), side by side in one GIF."""
        with self._tb_entry(tag, global_step, walltime) as entry:
            if len(shape := _arrays.shaped(vid_tensor).shape) != 5:
                raise ValueError(f"a video has shape (N, T, C, H, W), not {tuple(shape)}")
            video.write(entry, vid_tensor, "NTCHW", pixels.as_float32, fps)

    def add_audio(
        self,
        tag: str,
        snd_tensor: Any,
        global_step: Any = None,
        sample_rate: int = 44100,
        walltime: float | None = None,
    ) -> None:
        """Logs samples from -1 to 1: mono, or stereo of shape (L, 2) or (2, L)."""
        with self._tb_entry(tag, global_step, walltime) as entry:
            audio.write(entry, snd_tensor, sample_rate, audio.truncated)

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
        with self._tb_entry(tag, global_step, walltime) as entry:
            mesh.write_named(entry, vertices, faces, colors, config_dict)

    def add_tensor(
        self, tag: str, tensor: Any, global_step: Any = None, walltime: float | None = None
    ) -> None:
        """Logs a whole tensor in its own dtype."""
        with self._tb_entry(tag, global_step, walltime) as entry:
            tensors.write(entry, tensor)

    def add_hparams(
        self,
        hparam_dict: dict[str, Any],
        metric_dict: dict[str, Any],
        hparam_domain_discrete: dict[str, list[Any]] | None = None,
        run_name: str | None = None,
        global_step: Any = None,
    ) -> None:
        """Logs hyperparameters and their metrics in a sub-run; `run_name="."` is this run."""
        hparams.check_dicts(hparam_dict, metric_dict)
        domains = hparam_domain_discrete or {}
        records = hparams.records(hparam_dict, metric_dict, domains, hparams.plain_without_bool)
        self._get_file_writer()
        hparams.write(self._tb_run, run_name, records, global_step, metric_dict, global_step)

    def add_onnx_graph(self, prototxt: Any) -> None:
        """Logs the graph of an ONNX file. Needs the `onnx` package."""
        self._get_file_writer().add_onnx_graph(graph_files.from_onnx(prototxt))
