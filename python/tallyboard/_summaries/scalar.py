"""Scalars: alone, or several to a chart."""

from collections.abc import Callable, Mapping
from typing import Any

from tallyboard._errors import refused
from tallyboard._log.log import Log
from tallyboard._summaries.call import Call

DOUBLE_IS_HIDDEN = (
    "TensorBoard's default reader does not show scalars with double_precision=True; "
    "leave that option out, or start TensorBoard with --load_fast=false"
)


def write_series(
    call: Call, name: str, prefix: str, mapping: Mapping[str, Any], to_float: Callable[[Any], float]
) -> list[tuple[str, Log, float]]:
    """Logs each value in the directory `prefix` + its key. If one is bad, none is logged.

    Returns the key, the log and the number of each point. `name` is for messages.
    """
    if not hasattr(mapping, "items"):
        raise refused(
            AttributeError(f"a dict of scalars is expected, not {type(mapping).__name__}")
        )
    points = []
    for key, value in mapping.items():
        if not isinstance(key, str):
            raise refused(TypeError(f"a key names a directory, so it must be a str, not {key!r}"))
        with call.part(f"{name}/{key}"):
            points.append((key, call.run.below(prefix + key), to_float(value)))
    for _, log, number in points:
        log.ready().scalar(call.tag, number, call.step, call.time)
    return points
