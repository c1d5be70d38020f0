"""The object that frameworks find at `writer.file_writer`, which takes protobuf messages."""

import os
from typing import Any, Self

from tallyboard._directory import open_directory
from tallyboard._event_writer import EventWriter


class FileWriter:
    """Writes protobuf events to one directory. Messages may be tensorboard's or tensorboardX's.

    The arguments are those of `SummaryWriter`.
    """

    _run_metadata_tag = "step1"
    # The step and the time of an open `use_metadata` block, which only tensorboardX's form has.
    _defaults: tuple[Any, Any] | None = None

    def __init__(
        self,
        log_dir: str | os.PathLike[str],
        max_queue: int = 10,
        flush_secs: float = 120,
        filename_suffix: str = "",
    ) -> None:
        directory = open_directory(str(log_dir), flush_secs=flush_secs)
        self.event_writer = EventWriter(directory, filename_suffix)
        self.reopen()

    @classmethod
    def _over(cls, event_writer: EventWriter) -> Self:
        self = cls.__new__(cls)
        self.event_writer = event_writer
        return self

    def _with_defaults(self, step: Any, walltime: Any) -> tuple[Any, Any]:
        default_step, default_time = self._defaults or (None, None)
        return (
            default_step if step is None else step,
            default_time if walltime is None else walltime,
        )

    def get_logdir(self) -> str:
        """The directory that is written to."""
        return self.event_writer.get_logdir()

    def add_event(self, event: Any, step: Any = None, walltime: float | None = None) -> None:
        """Sets the Event's time, and its step if one is given, and logs it."""
        step, walltime = self._with_defaults(step, walltime)
        whole_step, event.wall_time = self.event_writer.log.check_moment(step, walltime)
        if step is not None:
            event.step = whole_step
        self.event_writer.add_event(event)

    def add_summary(
        self, summary: Any, global_step: Any = None, walltime: float | None = None
    ) -> None:
        """Logs a Summary."""
        kind = getattr(getattr(summary, "DESCRIPTOR", None), "name", "Summary")
        if kind != "Summary" or not hasattr(summary, "SerializeToString"):
            raise TypeError(f"a Summary is expected, not {type(summary).__name__}")
        event = _event()
        event.summary.SetInParent()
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
        """Writes what a batch holds back; everything else is already with the OS."""
        self.event_writer.flush()

    def close(self) -> None:
        """Finishes the current file. A later event starts a new one."""
        self.event_writer.close()

    def reopen(self) -> None:
        """Starts a new file after `close`; does nothing before."""
        self.event_writer.active_log().open()


def _event(**fields: Any) -> Any:
    from tensorboard.compat.proto.event_pb2 import Event

    return Event(**fields)
