"""The storage that a training step logs to from anywhere."""

from __future__ import annotations

import operator
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from tallyboard import _arrays, _native, _reduce
from tallyboard._histogram import Histogram, histc
from tallyboard._problems import NoDataError, OnceWarner, naming
from tallyboard.training._records import Record, Writer

# About what a record, its numbers and the header of its name take as Python objects.
_RECORD_BYTES = 256

# Not per thread: backward hooks and DataParallel's replicas run on threads of their own.
_entered: list[EventStorage] = []


def get_event_storage() -> EventStorage:
    """The storage of the innermost `with EventStorage()` or `with Monitor()` in this process."""
    try:
        return _entered[-1]
    except IndexError:
        raise RuntimeError("there is no event storage outside `with EventStorage():`") from None


class EventStorage:
    """Collects the values of training steps and hands them to writers.

    A put reduces or copies its value at once. Leaving the `with` block writes what is pending
    and closes the writers.

    Args:
        start_iter: The step of the first values.
        writers: `TensorboardWriter`, `JsonWriter`, or any other `Writer`.
        max_pending_bytes: A put that takes what is pending beyond this calls `write`.
    """

    def __init__(
        self,
        start_iter: int = 0,
        writers: Iterable[Writer] = (),
        *,
        max_pending_bytes: int = 16 << 20,
    ) -> None:
        self.iter = start_iter
        self._writers = tuple(writers)
        for writer in self._writers:
            if not (hasattr(writer, "write") and hasattr(writer, "close")):
                raise TypeError(f"a writer has write() and close(), unlike {type(writer).__name__}")
        self._max_pending_bytes = operator.index(max_pending_bytes)
        self._pending: list[Record] = []
        self._pending_bytes = 0
        self._closed = False
        self._lock = threading.RLock()
        self._warner = OnceWarner()

    @property
    def iter(self) -> int:
        """The step that values are put at. May be assigned."""
        return self._iter

    @iter.setter
    def iter(self, step: int) -> None:
        self._iter = _native.EventLog.check_moment(operator.index(step), 0.0)[0]

    @property
    def pending(self) -> tuple[Record, ...]:
        """What has been put and not yet written or cleared."""
        return tuple(self._pending)

    def step(self) -> None:
        """Moves on to the next step."""
        self.iter += 1

    def put_scalar(self, name: str, value: Any) -> None:
        """Puts a number, or an array or tensor with one element."""
        self._convert_and_put({name: value}, _arrays.to_float)

    def put_scalars(self, /, **values: Any) -> None:
        """`put_scalar` for each keyword. If one value is bad, none is put."""
        self._convert_and_put(values, _arrays.to_float)

    def put_histogram(self, name: str, tensor: Any, bins: int = 1000) -> None:
        """Puts `tallyboard.histc(tensor, bins)`, or a `Histogram` as it is."""
        self._convert_and_put({name: tensor}, lambda values: _histogram(values, bins))

    def put_image(self, name: str, image: Any) -> None:
        """Puts a copy of an image of shape (C, H, W) or (H, W): uint8, or floats from 0 to 1."""
        self._convert_and_put({name: image}, _image)

    def clear_images(self) -> None:
        """Discards the pending images."""
        self._discard(np.ndarray)

    def clear_histograms(self) -> None:
        """Discards the pending histograms."""
        self._discard(Histogram)

    def write(self) -> None:
        """Gives what is pending to every writer, once. If one raises, the others still get it."""
        with self._lock, ExitStack() as calls:
            records, self._pending, self._pending_bytes = tuple(self._pending), [], 0
            if not records:
                return
            if not self._writers:
                message = "values were dropped, since there are no writers"
                self._warner.warn(type(self).__name__, "no writers", message)
            for writer in reversed(self._writers):
                calls.callback(writer.write, records)

    def close(self) -> None:
        """Writes what is pending and closes the writers. Nothing can be put afterwards."""
        with self._lock, ExitStack() as calls:
            if self._closed:
                return
            self._closed = True
            for writer in reversed(self._writers):
                calls.callback(writer.close)
            self.write()

    def __enter__(self) -> Self:
        _entered.append(self)
        return self

    def __exit__(self, exc_type: object, exc_val: object, exc_tb: object) -> None:
        _entered.remove(self)
        self.close()

    def _convert_and_put(self, values: Mapping[str, Any], convert: Callable[[Any], Any]) -> None:
        converted = {}
        for name, value in values.items():
            with naming(name):
                try:
                    converted[_native.EventLog.check_tag(name)] = convert(value)
                except NoDataError as error:
                    self._warner.warn_of_no_data(name, error)
        self._put(converted)

    def _put(self, values: Mapping[str, float | Histogram | NDArray[Any]]) -> None:
        """Puts values that are already converted, under names that are known to be valid."""
        with self._lock:
            if self._closed:
                raise RuntimeError(f"{list(values)} cannot be put: the EventStorage is closed")
            step, now = self._iter, time.time()
            records = [Record(name, value, step, now) for name, value in values.items()]
            self._pending += records
            self._pending_bytes += sum(map(_size, records))
            if self._pending_bytes > self._max_pending_bytes:
                self.write()

    def _move_to(self, step: int) -> None:
        """Sets the step, also of what is pending: a Monitor learns a step only at its end."""
        with self._lock:
            self.iter = step
            self._pending = [record._replace(step=step) for record in self._pending]

    def _discard(self, kind: type) -> None:
        with self._lock:
            self._pending = [r for r in self._pending if not isinstance(r.value, kind)]
            self._pending_bytes = sum(map(_size, self._pending))


def _size(record: Record) -> int:
    size, value = _RECORD_BYTES + len(record.name), record.value
    if isinstance(value, float):
        return size
    return size + (2 * len(value._core.counts) if isinstance(value, Histogram) else value.nbytes)


def _histogram(values: Any, bins: int) -> Histogram:
    histogram = values if isinstance(values, Histogram) else histc(values, bins)
    _reduce.require_values(histogram._core)
    return histogram


def _image(values: Any) -> NDArray[Any]:
    image = _arrays.to_numpy(values)
    if image.dtype.kind not in "buif":
        raise TypeError(f"an image holds real numbers, not {image.dtype}")
    copy = np.array(image[None] if image.ndim == 2 else image)
    if copy.ndim != 3 or len(copy) not in (1, 3, 4) or not copy.size:
        raise ValueError(f"an image is (H, W) or (C, H, W) with C of 1, 3 or 4, not {image.shape}")
    copy.flags.writeable = False  # Every writer gets this one array.
    return copy
