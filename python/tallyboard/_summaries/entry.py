"""What every payload needs to know about the call that it belongs to."""

from dataclasses import dataclass
from typing import Any

from tallyboard._file_writer import FileWriter
from tallyboard._problems import OnceWarner


@dataclass
class Entry:
    """A checked tag, step and time, and where their record goes."""

    file_writer: FileWriter
    warner: OnceWarner
    tag: str
    step: int
    time: float

    def warn(self, cause: str, message: str) -> None:
        """Warns, unless this tag has had a warning for `cause`."""
        self.warner.warn(self.tag, cause, message)

    def write_image(self, file: bytes, shape: list[int]) -> None:
        """Logs a PNG or GIF of this height, width and number of channels."""
        log = self.file_writer.event_writer.active_log()
        log.image(self.tag, file, shape, self.step, self.time)

    def write_values(self, *values: dict[str, Any]) -> None:
        """Logs one Summary. Each value is the fields of a `Summary.Value`, under the call's tag."""
        from tensorboard.compat.proto.summary_pb2 import Summary

        summary = Summary(value=[{"tag": self.tag, **value} for value in values])
        self.file_writer.add_summary(summary, self.step, self.time)


def plugin_metadata(name: str, content: Any = None) -> dict[str, Any]:
    """The fields of the metadata that hands a value, with a message, to one of the dashboards."""
    encoded = b"" if content is None else content.SerializeToString()
    return {"plugin_data": {"plugin_name": name, "content": encoded}}
