"""The writer with the signatures and naming of `torch.utils.tensorboard`."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

from tallyboard._compat import install
from tallyboard._compat.error_types import TorchCall
from tallyboard._compat.file_writer import FileWriter
from tallyboard._compat.record_writer import RecordWriter
from tallyboard._errors import converting, refused
from tallyboard._facade import Facade, Flavour, default_log_dir
from tallyboard._input import arrays
from tallyboard._input.dynamo import untraced
from tallyboard._log.run import Settings
from tallyboard._startup._tallyboard_import_hook import TORCH
from tallyboard._summaries import audio, graph_files, hparams, image, mesh, pixels, scalar, video
from tallyboard._summaries import tensor as tensors

__all__ = ["FileWriter", "RecordWriter", "SummaryWriter"]


@untraced
class SummaryWriter(Facade):
    """Writes TensorBoard event files. When an `add_*` call returns, its record is with the OS.

    Args:
        log_dir: Where to write, a path or a URL; by default `runs/<date>_<host><comment>`.
        comment: The end of the default directory's name; ignored with `log_dir`.
        purge_step: For a resumed run: readers drop earlier events from this step on.
        max_queue: Accepted and unused, since there is no queue.
        flush_secs: How often a mount or a URL is published to; unused on a local disk.
        filename_suffix: The end of each event file's name.
        logdir: tensorboardX's name for `log_dir`.
        write_to_disk: If false, arguments are checked and nothing is written.
        on_device: As for `tallyboard.histogram`, in `add_histogram` and `add_histograms`.
    """

    _tb_flavour = Flavour(
        FileWriter, TorchCall, lambda *_: None, pixels.as_float32, audio.truncated, mesh.write_named
    )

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
        on_device: bool = False,
    ) -> None:
        self.log_dir = logdir or log_dir or default_log_dir(comment)
        self.max_queue = max_queue
        self.flush_secs = flush_secs
        self.filename_suffix = filename_suffix
        self._write_to_disk = write_to_disk
        self._tb_on_device = bool(on_device)
        self._tb_start(purge_step)
        self.purge_step = None  # As in torch, which clears it once it is written.

    def _tb_settings(self) -> Settings:
        files = (str(self.log_dir), self.filename_suffix)
        return Settings(*files, self.flush_secs, self._write_to_disk)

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

        `new_style` stores it as a tensor. With `double_precision` too, that tensor is float64,
        which TensorBoard shows only with `--load_fast=false`.
        """
        if (
            (file_writer := self.file_writer) is not None
            and not new_style
            and file_writer.event_writer.plain_scalar(tag, scalar_value, global_step, walltime)
        ):
            return
        with self._tb_call(tag, global_step, walltime) as call:
            number, native = arrays.to_float(scalar_value), call.log.ready()
            if new_style:
                native.tensor_scalar(tag, number, bool(double_precision), call.step, call.time)
                if double_precision:
                    call.warn("double", scalar.DOUBLE_IS_HIDDEN)
            else:
                native.scalar(tag, number, call.step, call.time)

    def add_scalars(
        self,
        main_tag: str,
        tag_scalar_dict: Mapping[str, Any],
        global_step: Any = None,
        walltime: float | None = None,
    ) -> None:
        """Logs several curves of one chart, each in a subdirectory `<main_tag>_<key>`."""
        with self._tb_call(main_tag, global_step, walltime) as call:
            prefix = call.tag.replace("/", "_") + "_"
            points = scalar.write_series(call, call.tag, prefix, tag_scalar_dict, arrays.to_float)
            self._tb_list(points)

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
        with self._tb_call(tag, global_step, walltime) as call:
            image.write_with_boxes(
                call, img_tensor, dataformats, pixels.as_float32, box_tensor, labels, rescale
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
        with self._tb_call(tag, global_step, walltime) as call:
            if len(shape := arrays.shaped(vid_tensor).shape) != 5:
                raise refused(ValueError(f"a video has shape (N, T, C, H, W), not {tuple(shape)}"))
            video.write(call, vid_tensor, "NTCHW", pixels.as_float32, fps)

    def add_tensor(
        self, tag: str, tensor: Any, global_step: Any = None, walltime: float | None = None
    ) -> None:
        """Logs a whole tensor in its own dtype."""
        with self._tb_call(tag, global_step, walltime) as call:
            tensors.write(call, tensor)

    def add_hparams(
        self,
        hparam_dict: Mapping[str, Any],
        metric_dict: Mapping[str, Any],
        hparam_domain_discrete: Mapping[str, list[Any]] | None = None,
        run_name: str | None = None,
        global_step: Any = None,
        *,
        write_experiment: bool = True,
    ) -> None:
        """Logs hyperparameters and their metrics in a sub-run; `run_name="."` is this run.

        TensorBoard takes its table's columns from one run's experiment record. If all runs pass
        `write_experiment=False`, there is no such record, and it lists the columns of every run.
        """
        with self._tb_call(None, global_step, None) as call:
            hparams.check_mappings(hparam_dict, metric_dict)
            with converting:
                domains = hparam_domain_discrete or {}
            to_plain = hparams.plain_without_bool
            records = hparams.records(call, hparam_dict, metric_dict, domains, to_plain)
            records = records if write_experiment else records[1:]
            hparams.write(call, run_name, records, call.step, metric_dict.items())
            hparams.warn_of_none(call, hparam_dict)

    def add_onnx_graph(self, prototxt: Any) -> None:
        """Logs the graph of an ONNX file. Needs the `onnx` package."""
        with self._tb_call(None, None, None):
            self._get_file_writer().add_onnx_graph(graph_files.from_onnx(prototxt))


install.FACADES[TORCH] = SummaryWriter
