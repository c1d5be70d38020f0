"""The writer with the signatures and naming of tensorboardX."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache
from types import MappingProxyType
from typing import Any, NoReturn, Self, cast

from tallyboard import _arrays, _base, _file_writer, _native, _record_writer
from tallyboard._problems import INPUT_ERRORS, naming, tagged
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

__all__ = ["FileWriter", "GlobalSummaryWriter", "RecordWriter", "SummaryWriter", "TorchVis"]

_NO_COMET = MappingProxyType({"disabled": True})
_UNCLEAN = re.compile(r"[^\w./-]")
# Scalars that tensorboardX takes differently from torch.
_SEQUENCES = (str, bytes, list)


@lru_cache(maxsize=8192)
def _clean(tag: Any) -> Any:
    """The tag under which tensorboardX files scalars, histograms, images and videos."""
    if not (tag is None or isinstance(tag, str)):
        raise TypeError(f"a tag must be a str, not {type(tag).__name__}")
    return tag and _UNCLEAN.sub("_", tag).lstrip("/")


def _with_clean_tags(mapping: Mapping[str, Any]) -> dict[str, Any]:
    return {_clean(tag): value for tag, value in mapping.items()}


def _as_scalar(value: Any) -> Any:
    if isinstance(value, (str, bytes)):
        raise TypeError(f"a scalar must be a number, not {type(value).__name__}")
    return _arrays.to_numpy(value) if isinstance(value, list) else value


class FileWriter(_file_writer.FileWriter):
    """Writes protobuf events to one directory. Messages may be tensorboard's or tensorboardX's."""

    _run_metadata_tag = "profiler"

    def __init__(
        self,
        logdir: str | os.PathLike[str],
        max_queue: int = 10,
        flush_secs: float = 120,
        filename_suffix: str = "",
    ) -> None:
        super().__init__(logdir, max_queue, flush_secs, filename_suffix)

    def add_openvino_graph(self, graph: Any, walltime: float | None = None) -> None:
        """Logs a GraphDef."""
        _file_writer.FileWriter.add_onnx_graph(self, graph, walltime)

    @contextmanager
    def use_metadata(
        self, *, global_step: Any = None, walltime: float | None = None
    ) -> Iterator[Self]:
        """A `with` block in which this step and time stand in for those that a call leaves out."""
        if self._defaults is not None:
            raise AssertionError("use_metadata blocks cannot be nested")
        if global_step is None and walltime is None:
            raise AssertionError("use_metadata needs global_step or walltime")
        self._defaults = (global_step, walltime)
        try:
            yield self
        finally:
            self._defaults = None


class RecordWriter(_record_writer.RecordWriter):
    """Writes checksummed records to a new file. A URL needs the `fsspec` package."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = path
        if "://" in str(path):
            from fsspec.core import url_to_fs

            file_system, location = url_to_fs(path)
            super().__init__(file_system.open(location, "wb"))
        else:
            super().__init__(open(path, "wb"))  # noqa: SIM115 (`close` closes it)


class GlobalSummaryWriter:
    """Not provided: creating one raises `NotImplementedError`."""

    def __init__(self, *args: object, **kwargs: object) -> None:
        self.getSummaryWriter()

    @staticmethod
    def getSummaryWriter() -> NoReturn:
        """Raises `NotImplementedError`."""
        raise NotImplementedError(
            "tallyboard has no GlobalSummaryWriter: use a SummaryWriter, which threads and forked "
            "processes can share, and pass it the step"
        )


class TorchVis:
    """Not provided: creating one raises `NotImplementedError`."""

    def __init__(self, *args: object, **kwargs: object) -> None:
        raise NotImplementedError("tallyboard has no TorchVis or Visdom: use a SummaryWriter")


class SummaryWriter(_base.BaseWriter):
    """`tallyboard.SummaryWriter` with tensorboardX's arguments, tags and directories.

    In the tags of scalars, histograms, images and videos, all but letters, digits and `_-./`
    becomes `_`. `comet_config` must leave Comet disabled.
    """

    def __init__(
        self,
        logdir: str | os.PathLike[str] | None = None,
        comment: str = "",
        purge_step: int | None = None,
        max_queue: int = 10,
        flush_secs: float = 120,
        filename_suffix: str = "",
        write_to_disk: bool = True,
        log_dir: str | os.PathLike[str] | None = None,
        comet_config: Mapping[str, Any] | None = _NO_COMET,
        **kwargs: Any,
    ) -> None:
        if kwargs and write_to_disk:
            raise TypeError(f"SummaryWriter got unexpected arguments: {', '.join(kwargs)}")
        if comet_config and not comet_config.get("disabled"):
            raise NotImplementedError(
                "tallyboard does not forward to Comet: leave comet_config out, or use tensorboardX"
            )
        self.logdir = logdir or log_dir or _base.default_log_dir(comment)
        self.kwargs = kwargs
        self.scalar_dict: dict[str, list[list[Any]]] = {}
        self._max_queue = max_queue
        self._flush_secs = flush_secs
        self._filename_suffix = filename_suffix
        self._write_to_disk = write_to_disk
        _base.start(self, purge_step)

    def _tb_settings(self) -> _base.Settings:
        files = (str(self.logdir), self._filename_suffix)
        return _base.Settings(*files, self._flush_secs, self._write_to_disk, FileWriter)

    def add_scalar(
        self,
        tag: str,
        scalar_value: Any,
        global_step: Any = None,
        walltime: float | None = None,
        display_name: str | None = "",
        summary_description: str | None = "",
    ) -> None:
        """Logs a number, or an array, tensor or list with one element, as float32."""
        try:
            if type(scalar_value) is not float:
                if isinstance(scalar_value, _SEQUENCES):
                    scalar_value = _as_scalar(scalar_value)
                scalar_value = scalar.number(tag, scalar_value, self._tb_run.warner)
                if scalar_value is None:
                    return
            file_writer = self._get_file_writer()
            if file_writer._defaults:
                global_step, walltime = file_writer._with_defaults(global_step, walltime)
            log = file_writer.event_writer.active_log()
            if display_name == summary_description == "":
                log.scalar(_clean(tag), scalar_value, global_step, walltime)
            else:
                words = (display_name or "", summary_description or "")
                log.described_scalar(_clean(tag), scalar_value, *words, global_step, walltime)
        except INPUT_ERRORS as error:
            raise tagged(tag, error) from None

    def add_scalars(
        self,
        main_tag: str,
        tag_scalar_dict: Mapping[str, Any],
        global_step: Any = None,
        walltime: float | None = None,
    ) -> None:
        """Logs several curves of one chart, each in a subdirectory `<main_tag>/<key>`.

        The points also stay in `scalar_dict` until `export_scalars_to_json`.
        """
        with naming(main_tag):
            step, moment = _native.EventLog.check_moment(global_step, walltime)
            tag, values = _clean(main_tag), scalar.series(tag_scalar_dict)
        logdir = self._get_file_writer().get_logdir()
        points = []
        for key, value in values:
            with naming(label := f"{main_tag}/{key}"):
                series = self._tb_run.below(main_tag + "/" + key)
                points.append(
                    (series, scalar.number(label, _as_scalar(value), self._tb_run.warner))
                )
        self._add_points(tag, points, step, moment)
        for key, (_, number) in zip(tag_scalar_dict, points, strict=True):
            if number is not None:
                kept = self.scalar_dict.setdefault(os.path.join(logdir, main_tag, key), [])
                kept.append([moment, None if global_step is None else step, number])

    def export_scalars_to_json(self, path: str | os.PathLike[str]) -> None:
        """Saves the points of `add_scalars` as `{directory: [[time, step, value], ...]}`.

        They are then forgotten.
        """
        with open(path, "w") as file:
            json.dump(self.scalar_dict, file)
        self.scalar_dict = {}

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
            file_writer = self._get_file_writer()
            if file_writer._defaults:
                global_step, walltime = file_writer._with_defaults(global_step, walltime)
            log, bins = file_writer.event_writer.active_log(), self._resolve_bins(bins)
            histogram.write(
                log, self._tb_run.warner, _clean(tag), values, bins, max_bins, global_step, walltime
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
        file_writer, bins = self._get_file_writer(), self._resolve_bins(bins)
        cleaned = _with_clean_tags(mapping)
        moment = file_writer._with_defaults(global_step, walltime)
        histogram.write_all(
            file_writer.event_writer, self._tb_run.warner, cleaned, bins, max_bins, *moment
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
        with self._tb_entry(_clean(tag), global_step, walltime) as entry:
            image.write(entry, img_tensor, dataformats, pixels.scaled_in_own_dtype)

    def add_images(
        self,
        tag: str,
        img_tensor: Any,
        global_step: Any = None,
        walltime: float | None = None,
        dataformats: str = "NCHW",
    ) -> None:
        """Logs a batch or a list of images as one, eight to a row."""
        with self._tb_entry(_clean(tag), global_step, walltime) as entry:
            dataformats = image.batch_formats(img_tensor, dataformats)
            image.write(entry, img_tensor, dataformats, pixels.scaled_in_own_dtype)

    def add_image_with_boxes(
        self,
        tag: str,
        img_tensor: Any,
        box_tensor: Any,
        global_step: Any = None,
        walltime: float | None = None,
        dataformats: str = "CHW",
        labels: Any = None,
        *,
        rescale: float = 1,
    ) -> None:
        """Logs an image with boxes: rows of left, top, right and bottom, in pixels."""
        with self._tb_entry(tag, global_step, walltime) as entry:
            narrowing = pixels.scaled_in_own_dtype
            image.write_with_boxes(
                entry, img_tensor, dataformats, narrowing, box_tensor, labels, rescale
            )

    def add_video(
        self,
        tag: str,
        vid_tensor: Any,
        global_step: Any = None,
        fps: float = 4,
        walltime: float | None = None,
        dataformats: str = "NTCHW",
    ) -> None:
        """Logs a batch of clips, side by side in one GIF. `dataformats` is an order of NTCHW."""
        with self._tb_entry(_clean(tag), global_step, walltime) as entry:
            video.write(entry, vid_tensor, dataformats, pixels.scaled_in_own_dtype, fps)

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
            audio.write(entry, snd_tensor, sample_rate, audio.floored)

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
            mesh.write_numbered(entry, vertices, faces, colors, config_dict)

    def add_hparams(
        self,
        hparam_dict: dict[str, Any],
        metric_dict: dict[str, Any],
        name: str | None = None,
        global_step: Any = None,
    ) -> None:
        """Logs hyperparameters and their metrics in a sub-run; `name="."` is this run."""
        hparams.check_dicts(hparam_dict, metric_dict)
        metrics = _with_clean_tags(metric_dict)
        records = hparams.records(hparam_dict, metrics, {}, hparams.plain)
        self._get_file_writer()
        hparams.write(self._tb_run, name, records, 0, metrics, global_step)

    def add_onnx_graph(self, onnx_model_file: Any) -> None:
        """Logs the graph of an ONNX file. Needs the `onnx` package."""
        self._get_file_writer().add_onnx_graph(graph_files.from_onnx(onnx_model_file))

    def add_openvino_graph(self, xmlname: Any) -> None:
        """Logs the graph of an OpenVINO XML file."""
        file_writer = cast(FileWriter, self._get_file_writer())
        file_writer.add_openvino_graph(graph_files.from_openvino(xmlname))

    @contextmanager
    def use_metadata(
        self, *, global_step: Any = None, walltime: float | None = None
    ) -> Iterator[Self]:
        """A `with` block in which this step and time stand in for those that a call leaves out.

        As in tensorboardX, it does not reach `add_scalars`, `add_hparams` or `add_embedding`.
        """
        file_writer = cast(FileWriter, self._get_file_writer())
        with file_writer.use_metadata(global_step=global_step, walltime=walltime):
            yield self
