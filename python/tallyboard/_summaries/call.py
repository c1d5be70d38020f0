"""What every payload needs to know about the `add_*` call that it belongs to."""

from typing import Any

import numpy as np

from tallyboard._errors import Subject, converting, mark_failed_conversion
from tallyboard._log.log import Log
from tallyboard._log.run import Run


class Call(Subject):
    """The `with` block of one call: its checked tag, step and time, and where its records go."""

    def __init__(self, run: Run, log: Log, tag: object, step: object, time: object) -> None:
        super().__init__(tag, run.warner)
        self.run, self.log = run, log
        with self:
            try:
                self.step, self.time = log.native.check_moment(step, time)
            except Exception as error:
                mark_failed_conversion(error)
                raise
            self.tag = log.native.check_tag(tag)
        if step is not None and type(step) is not int and _has_fraction(step):
            self.warn("step", f"steps are whole numbers, so {step} was logged as {self.step}")

    def write_image(self, file: bytes, shape: list[int]) -> None:
        """Logs a PNG or GIF of this height, width and number of channels."""
        self.log.ready().image(self.tag, file, shape, self.step, self.time)

    def write_values(self, *values: dict[str, Any]) -> None:
        """Logs one Summary. Each value is the fields of a `Summary.Value`, under the call's tag."""
        tagged = [{"tag": self.tag, **value} for value in values]
        self.log.add_message(summary_event(tagged, self.step, self.time))


def _has_fraction(step: Any) -> bool:
    return not isinstance(step, np.integer) and hasattr(step, "__float__") and float(step) % 1 != 0


def summary_event(values: list[dict[str, Any]], step: int, time: float) -> Any:
    """The Event with these fields of `Summary.Value`."""
    from tensorboard.compat.proto.event_pb2 import Event

    with converting:
        return Event(summary={"value": values}, step=step, wall_time=time)


def plugin_metadata(name: str, content: Any = None) -> dict[str, Any]:
    """The fields of the metadata that assigns a value to the dashboard `name`."""
    encoded = b"" if content is None else content.SerializeToString()
    return {"plugin_data": {"plugin_name": name, "content": encoded}}
