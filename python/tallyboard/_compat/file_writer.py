"""The objects that frameworks find at `writer.file_writer`. They only forward to a `Log`."""

import os
from pathlib import Path
from typing import Any, Self, TypeVar

from tallyboard._compat.trackers import Trackers
from tallyboard._errors import refused, warn
from tallyboard._input.dynamo import untraced
from tallyboard._log.directory import open_directory
from tallyboard._log.log import Log
from tallyboard._startup._tallyboard_import_hook import TENSORBOARDX, TORCH


class EventWriter:
    """A `Log` with the method names of the originals' `EventFileWriter`."""

    def __init__(self, log: Log) -> None:
        self.log, self.flush, self.close = log, log.flush, log.close
        # Each further object on the way to it would cost `add_scalar` a miss in the cache.
        self.plain_scalar = log.native.plain_scalar

    @property
    def _file_name(self) -> str | None:
        """The current file, under the name that frameworks use to upload it."""
        return self.log.file_name()

    @property
    def _ev_writer(self) -> Self:
        """tensorboardX keeps `_file_name` one level further down."""
        return self

    def get_logdir(self) -> str:
        """The directory, as the user wrote it."""
        return self.log.directory.name

    def add_event(self, event: Any) -> None:
        """Logs an Event of either library's protobuf classes, as it is."""
        if getattr(getattr(event, "DESCRIPTOR", None), "name", None) != "Event":
            raise refused(TypeError(f"an Event is expected, not {type(event).__name__}"))
        self.log.add_message(event)


@untraced
class FileWriter:
    """Writes protobuf events to one directory. Messages may be tensorboard's or tensorboardX's.

    The arguments are those of `SummaryWriter`.
    """

    _run_metadata_tag = "step1"
    _trackers = Trackers(TORCH, TENSORBOARDX)

    def __init__(
        self,
        log_dir: str | os.PathLike[str],
        max_queue: int = 10,
        flush_secs: float = 120,
        filename_suffix: str = "",
    ) -> None:
        warn_of_tilde(str(log_dir))
        directory = open_directory(str(log_dir), flush_secs=flush_secs)
        self.event_writer = EventWriter(Log(directory, filename_suffix, self._trackers))
        self.reopen()

    def get_logdir(self) -> str:
        """The directory that is written to."""
        return self.event_writer.get_logdir()

    def add_event(self, event: Any, step: Any = None, walltime: float | None = None) -> None:
        """Sets the Event's time, and its step if one is given, and logs it."""
        step, walltime = (log := self.event_writer.log).with_defaults(step, walltime)
        whole_step, event.wall_time = log.native.check_moment(step, walltime)
        if step is not None:
            event.step = whole_step
        self.event_writer.add_event(event)

    def add_summary(
        self, summary: Any, global_step: Any = None, walltime: float | None = None
    ) -> None:
        """Logs a Summary."""
        kind = getattr(getattr(summary, "DESCRIPTOR", None), "name", "Summary")
        if kind != "Summary" or not hasattr(summary, "SerializeToString"):
            raise refused(TypeError(f"a Summary is expected, not {type(summary).__name__}"))
        event = _event(summary={})
        event.summary.MergeFromString(summary.SerializeToString())
        self.add_event(event, global_step, walltime)

    def add_graph(self, graph_profile: Any, walltime: float | None = None) -> None:
        """Logs a pair of GraphDef and RunMetadata."""
        graph, metadata = (message.SerializeToString() for message in graph_profile[:2])
        self.add_event(_event(graph_def=graph), None, walltime)
        tagged = {"tag": self._run_metadata_tag, "run_metadata": metadata}
        self.add_event(_event(tagged_run_metadata=tagged), None, walltime)

    def add_onnx_graph(self, graph: Any, walltime: float | None = None) -> None:
        """Logs a GraphDef."""
        self.add_event(_event(graph_def=graph.SerializeToString()), None, walltime)

    def flush(self) -> None:
        """As `SummaryWriter.flush`."""
        self.event_writer.flush()

    def close(self) -> None:
        """Finishes the current file. A later event starts a new one."""
        self.event_writer.close()

    def reopen(self) -> None:
        """Starts a new file after `close`; does nothing before."""
        self.event_writer.log.ready().open()


_Kind = TypeVar("_Kind", bound=FileWriter)


def view(kind: type[_Kind], log: Log) -> _Kind:
    """A FileWriter of a log that exists already."""
    file_writer = kind.__new__(kind)
    file_writer.event_writer = EventWriter(log)
    return file_writer


def warn_of_tilde(log_dir: str) -> None:
    """As in the originals, `~` is an ordinary name, which is rarely what was meant."""
    if os.path.expanduser(log_dir) != log_dir:
        warn(
            f"the log directory {log_dir!r} is {os.path.abspath(log_dir)!r}, in a directory named "
            f"{Path(log_dir).parts[0]!r}; for the home directory, pass it through "
            "os.path.expanduser"
        )


def _event(**fields: Any) -> Any:
    from tensorboard.compat.proto.event_pb2 import Event

    return Event(**fields)
