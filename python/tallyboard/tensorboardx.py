"""The writer with the signatures and naming of tensorboardX."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from types import MappingProxyType
from typing import Any, NoReturn, Self, cast

from tallyboard._compat import factories, install, record_writer
from tallyboard._compat import file_writer as file_writers
from tallyboard._compat.error_types import XCall
from tallyboard._compat.trackers import Trackers
from tallyboard._errors import converting, refused, warn
from tallyboard._facade import Facade, Flavour, default_log_dir
from tallyboard._input import arrays
from tallyboard._input.dynamo import untraced
from tallyboard._log.run import Settings
from tallyboard._startup._tallyboard_import_hook import TENSORBOARDX, TORCH
from tallyboard._summaries import audio, graph_files, hparams, image, mesh, pixels, scalar, video

__all__ = ["FileWriter", "GlobalSummaryWriter", "RecordWriter", "SummaryWriter", "TorchVis"]

_NO_COMET = MappingProxyType({"disabled": True})
_UNCLEAN = re.compile(r"[^\w./-]")
# A job that makes up tags for weeks must not grow its memory by remembering them.
_MOST_TAGS = 10_000


class _CleanedTags(dict[Any, Any]):
    """For each tag that a writer was given, the tag under which tensorboardX files it."""

    def __init__(self) -> None:
        self._first_given: dict[str | None, str | None] = {}

    def __missing__(self, tag: Any) -> Any:
        if len(self) >= _MOST_TAGS:
            self.clear()
            self._first_given.clear()
        cleaned = self[tag] = tag and _UNCLEAN.sub("_", tag).lstrip("/")
        if (first := self._first_given.setdefault(cleaned, tag)) != tag:
            warn(f"{tag!r}: this tag and {first!r} are both filed as {cleaned!r}, in one chart")
        return cleaned


def _to_float(value: Any) -> float:
    if isinstance(value, (str, bytes)):
        raise refused(TypeError(f"a scalar must be a number, not {type(value).__name__}"))
    return arrays.to_float(arrays.to_numpy(value) if isinstance(value, list) else value)


def _to_text(value: Any) -> str:
    text = "" if value is None else value.decode() if isinstance(value, bytes) else value
    if not isinstance(text, str):
        kind = type(value).__name__
        raise refused(TypeError(f"a display name or a description must be a str, not {kind}"))
    return text


@untraced
class FileWriter(file_writers.FileWriter):
    """Writes protobuf events to one directory. Messages may be tensorboard's or tensorboardX's."""

    _run_metadata_tag = "profiler"
    _trackers = Trackers(TENSORBOARDX, TORCH)

    def __init__(
        self,
        logdir: str | os.PathLike[str],
        max_queue: int = 10,
        flush_secs: float = 120,
        filename_suffix: str = "",
    ) -> None:
        settings = Settings(str(logdir), filename_suffix, flush_secs, True)
        if run := factories.open_run(settings, self._trackers):
            self.event_writer = file_writers.EventWriter(run.main)
            self.reopen()
        else:
            super().__init__(logdir, max_queue, flush_secs, filename_suffix)

    def add_openvino_graph(self, graph: Any, walltime: float | None = None) -> None:
        """Logs a GraphDef."""
        file_writers.FileWriter.add_onnx_graph(self, graph, walltime)

    @contextmanager
    def use_metadata(
        self, *, global_step: Any = None, walltime: float | None = None
    ) -> Iterator[Self]:
        """A `with` block in which this step and time stand in for those that a call leaves out."""
        if (log := self.event_writer.log).defaults is not None:
            raise AssertionError("use_metadata blocks cannot be nested")
        if global_step is None and walltime is None:
            raise AssertionError("use_metadata needs global_step or walltime")
        log.defaults = (global_step, walltime)
        try:
            yield self
        finally:
            log.defaults = None


class RecordWriter(record_writer.RecordWriter):
    """Writes checksummed records to a new file. A URL needs the `fsspec` package."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = path
        if (factory := factories.registered(path)) is not None:
            super().__init__(factory.open(str(path)))
        elif "://" in str(path):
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


@untraced
class SummaryWriter(Facade):
    """`tallyboard.SummaryWriter` with tensorboardX's arguments, tags and directories.

    In the tags of scalars, histograms, images and videos, every character but letters, digits and
    `_-./` becomes `_`. `comet_config` must leave Comet disabled.
    """

    _tb_flavour = Flavour(
        FileWriter,
        XCall,
        factories.open_run,
        pixels.scaled_in_own_dtype,
        audio.floored,
        mesh.write_numbered,
    )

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
        *,
        on_device: bool = False,
        **kwargs: Any,
    ) -> None:
        if kwargs and write_to_disk:
            raise TypeError(f"SummaryWriter got unexpected arguments: {', '.join(kwargs)}")
        if comet_config and not comet_config.get("disabled"):
            raise NotImplementedError(
                "tallyboard does not forward to Comet: leave comet_config out, or use tensorboardX"
            )
        self.logdir = logdir or log_dir or default_log_dir(comment)
        self.kwargs = kwargs
        self.scalar_dict: dict[str, list[list[Any]]] = {}
        self._max_queue = max_queue
        self._flush_secs = flush_secs
        self._filename_suffix = filename_suffix
        self._write_to_disk = write_to_disk
        self._tb_on_device = bool(on_device)
        self._tb_start(purge_step)

    def _tb_settings(self) -> Settings:
        files = (str(self.logdir), self._filename_suffix)
        return Settings(*files, self._flush_secs, self._write_to_disk)

    @cached_property
    def _tb_cleaned(self) -> _CleanedTags:
        return _CleanedTags()

    def _tb_clean(self, tag: Any) -> Any:
        if not (tag is None or isinstance(tag, str)):
            raise refused(TypeError(f"a tag must be a str, not {type(tag).__name__}"))
        return self._tb_cleaned[tag]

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
        plain = display_name == "" and summary_description == ""
        if plain and self.file_writer and type(tag) is str:
            log = self.file_writer.event_writer.log
            if log.defaults:
                global_step, walltime = log.with_defaults(global_step, walltime)
            if log.native.plain_scalar(self._tb_cleaned[tag], scalar_value, global_step, walltime):
                return
        with self._tb_call(self._tb_clean(tag), global_step, walltime) as call:
            number, native = _to_float(scalar_value), call.log.ready()
            if plain:
                native.scalar(call.tag, number, call.step, call.time)
            else:
                words = _to_text(display_name), _to_text(summary_description)
                native.described_scalar(call.tag, number, *words, call.step, call.time)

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
        with self._tb_call(self._tb_clean(main_tag), global_step, walltime, defaults=False) as call:
            with converting:
                prefix = main_tag + "/"
            points = scalar.write_series(call, main_tag, prefix, tag_scalar_dict, _to_float)
            self._tb_list(points)
            for key, _, number in points:
                name = os.path.join(call.log.directory.name, main_tag, key)
                step = None if global_step is None else call.step
                self.scalar_dict.setdefault(name, []).append([call.time, step, number])

    def export_scalars_to_json(self, path: str | os.PathLike[str]) -> None:
        """Saves the points of `add_scalars` as `{directory: [[time, step, value], ...]}`.

        They are then forgotten.
        """
        with open(path, "w") as file:
            json.dump(self.scalar_dict, file)
        self.scalar_dict = {}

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
        with self._tb_call(tag, global_step, walltime) as call:
            narrowing = pixels.scaled_in_own_dtype
            image.write_with_boxes(
                call, img_tensor, dataformats, narrowing, box_tensor, labels, rescale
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
        with self._tb_call(self._tb_clean(tag), global_step, walltime) as call:
            video.write(call, vid_tensor, dataformats, pixels.scaled_in_own_dtype, fps)

    def add_hparams(
        self,
        hparam_dict: Mapping[str, Any],
        metric_dict: Mapping[str, Any],
        name: str | None = None,
        global_step: Any = None,
        *,
        write_experiment: bool = True,
    ) -> None:
        """Logs hyperparameters and their metrics in a sub-run; `name="."` is this run.

        TensorBoard takes its table's columns from one run's experiment record. If all runs pass
        `write_experiment=False`, there is no such record, and it lists the columns of every run.
        """
        with self._tb_call(None, global_step, None, defaults=False) as call:
            hparams.check_mappings(hparam_dict, metric_dict)
            metrics = [(self._tb_clean(tag), value) for tag, value in metric_dict.items()]
            records = hparams.records(call, hparam_dict, dict(metrics), {}, hparams.plain)
            hparams.write(call, name, records if write_experiment else records[1:], 0, metrics)
            hparams.warn_of_none(call, hparam_dict)

    def add_onnx_graph(self, onnx_model_file: Any) -> None:
        """Logs the graph of an ONNX file. Needs the `onnx` package."""
        with self._tb_call(None, None, None):
            self._get_file_writer().add_onnx_graph(graph_files.from_onnx(onnx_model_file))

    def add_openvino_graph(self, xmlname: Any) -> None:
        """Logs the graph of an OpenVINO XML file."""
        with self._tb_call(None, None, None):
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


install.FACADES[TENSORBOARDX] = SummaryWriter
