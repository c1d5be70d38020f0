"""The two writers that come with the storage."""

import json
import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tallyboard import _native
from tallyboard._errors import named
from tallyboard._histogram.value import STATISTICS, Histogram, core_of
from tallyboard._log.log import Log
from tallyboard._log.urls import local_path_of
from tallyboard.training._records import Record
from tallyboard.writer import SummaryWriter


class TensorboardWriter:
    """Writes records to event files. The arguments are those of `tallyboard.SummaryWriter`."""

    __module__ = "tallyboard.training"  # Pickles name the public path.

    def __init__(
        self, log_dir: str | os.PathLike[str], flush_secs: float = 120, **kwargs: Any
    ) -> None:
        self._writer = SummaryWriter(log_dir, flush_secs=flush_secs, **kwargs)

    def write(self, records: Sequence[Record]) -> None:
        """Logs the records. In a local directory, TensorBoard can read them when this returns."""
        write_records(self._writer, records)

    def close(self) -> None:
        """Finishes the event file. A later `write` starts a new one."""
        self._writer.close()


def write_records(writer: SummaryWriter, records: Sequence[Record]) -> None:
    """Logs the records in one batch."""
    with writer.batch():
        # A due step has hundreds of records, and most need none of the writer's checks.
        log = writer._tb_call(None, None, None).log
        for name, value, step, wall_time in records:
            if isinstance(value, float):
                if not log.native.plain_scalar(name, value, step, wall_time):
                    writer.add_scalar(name, value, step, wall_time)
            elif not isinstance(value, Histogram):
                writer.add_image(name, value, step, wall_time)
            elif not _wrote_plain_histogram(log, name, core_of(value), step, wall_time):
                writer.add_histogram(name, value, step, walltime=wall_time)


def _wrote_plain_histogram(
    log: Log, name: str, core: _native.Histogram, step: int, wall_time: float
) -> bool:
    """Writes a histogram, unless it needs a warning."""
    if core.stats.not_finite:
        return False
    try:
        return log.ready().histogram(name, core, step, wall_time)
    except Exception as error:
        named(name, error)
        raise


class JsonWriter:
    """Appends one JSON object for each record to a local file, with the fields of `Record`.

    JSON has no NaN or infinity, so they become the strings "NaN", "Infinity" and "-Infinity",
    which `float` reads back. A histogram's value has its attributes, an image's only its shape.
    """

    __module__ = "tallyboard.training"

    def __init__(self, path: str | os.PathLike[str]) -> None:
        local = local_path_of(str(path))
        if local is None:
            raise ValueError("JsonWriter appends to a local file, not to a URL")
        self._path = Path(local).absolute()
        self.write(())  # So that a bad path fails now.

    def write(self, records: Sequence[Record]) -> None:
        """Appends the records, which are with the OS when this returns."""
        objects = ({**record._asdict(), "value": _plain(record.value)} for record in records)
        lines = "".join(json.dumps(fields, allow_nan=False) + "\n" for fields in objects)
        self._path.parent.mkdir(parents=True, exist_ok=True)
        with open(self._path, "a+b") as file:
            if file.tell():
                file.seek(-1, os.SEEK_END)
                # A line that a crash or a full disk cut short must not spoil the next.
                lines = lines if file.read(1) == b"\n" else "\n" + lines
            file.write(lines.encode())

    def close(self) -> None:
        """Does nothing, since the file is open only during a `write`."""


def _plain(value: Any) -> Any:
    if isinstance(value, (int, float)):
        return value if math.isfinite(value) else json.dumps(value)
    if isinstance(value, Histogram):
        return {
            **{name: _plain(getattr(value, name)) for name in STATISTICS},
            "bucket_limits": list(map(_plain, value.bucket_limits)),
            "bucket_counts": value.bucket_counts,
        }
    return {"shape": value.shape}
