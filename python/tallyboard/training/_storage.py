"""The storage that a training step logs to from anywhere."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from tallyboard import _native
from tallyboard._errors import Subject, refused
from tallyboard._histogram.value import Histogram, core_of, histc, require_values
from tallyboard._input import arrays
from tallyboard._input.dynamo import untraced
from tallyboard.training._pending import USUAL_MOST_BYTES, Pending
from tallyboard.training._probes.unobserved import unobserved
from tallyboard.training._records import Record, Writer

# Not per thread: backward hooks and DataParallel's replicas run on threads of their own.
_entered: list[EventStorage] = []


def get_event_storage() -> EventStorage:
    """The storage of the innermost `with EventStorage()` or `with Monitor()` in this process."""
    try:
        return _entered[-1]
    except IndexError:
        raise RuntimeError("there is no event storage outside `with EventStorage():`") from None


@untraced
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
        max_pending_bytes: int = USUAL_MOST_BYTES,
    ) -> None:
        self._pending = Pending(writers, operator.index(max_pending_bytes))
        self.iter = start_iter

    @property
    def iter(self) -> int:
        """The step that values are put at. May be assigned."""
        return self._pending.step

    @iter.setter
    def iter(self, step: int) -> None:
        self._pending.step = _native.EventLog.check_moment(operator.index(step), 0.0)[0]

    @property
    def pending(self) -> tuple[Record, ...]:
        """What has been put and not yet written or cleared."""
        return tuple(self._pending.records)

    def step(self) -> None:
        """Moves on to the next step."""
        self.iter += 1

    def put_scalar(self, name: str, value: Any) -> None:
        """Puts a number, or an array or tensor with one element."""
        self._convert_and_put({name: value}, arrays.to_float)

    def put_scalars(self, /, **values: Any) -> None:
        """`put_scalar` for each keyword. If one value is bad, none is put."""
        self._convert_and_put(values, arrays.to_float)

    def put_histogram(self, name: str, tensor: Any, bins: int = 1000) -> None:
        """Puts `tallyboard.histc(tensor, bins)`, or a `Histogram` as it is."""
        self._convert_and_put({name: tensor}, lambda values: _histogram(values, bins))

    def put_image(self, name: str, image: Any) -> None:
        """Puts a copy of an image of shape (C, H, W) or (H, W): uint8, or floats from 0 to 1."""
        self._convert_and_put({name: image}, _image)

    def clear_images(self) -> None:
        """Discards the pending images."""
        self._pending.discard(np.ndarray)

    def clear_histograms(self) -> None:
        """Discards the pending histograms."""
        self._pending.discard(Histogram)

    def write(self) -> None:
        """Gives what is pending to every writer, once. If one raises, the others still get it."""
        self._pending.write()

    def close(self) -> None:
        """Writes what is pending and closes the writers. Nothing can be put afterwards."""
        self._pending.close()

    def __enter__(self) -> Self:
        _entered.append(self)
        return self

    def __exit__(self, exc_type: object, exc_val: object, exc_tb: object) -> None:
        _entered.remove(self)
        self.close()

    def _convert_and_put(self, values: Mapping[str, Any], convert: Callable[[Any], Any]) -> None:
        converted = {}
        for name, value in values.items():
            with Subject(name, self._pending.warner):
                converted[_native.EventLog.check_tag(name)] = unobserved(convert, value)
        self._pending.put(converted)


def storage_of(pending: Pending) -> EventStorage:
    """A storage that puts its values among a Monitor's own."""
    storage = EventStorage.__new__(EventStorage)
    storage._pending = pending
    return storage


def _histogram(values: Any, bins: int) -> Histogram:
    histogram = values if isinstance(values, Histogram) else histc(values, bins)
    require_values(core_of(histogram))
    return histogram


def _image(values: Any) -> NDArray[Any]:
    image = arrays.to_numpy(values)
    if image.dtype.kind not in "buif":
        raise refused(TypeError(f"an image holds real numbers, not {image.dtype}"))
    copy = np.array(image[None] if image.ndim == 2 else image)
    if copy.ndim != 3 or len(copy) not in (1, 3, 4) or not copy.size:
        raise refused(
            ValueError(f"an image is (H, W) or (C, H, W) with C of 1, 3 or 4, not {image.shape}")
        )
    copy.flags.writeable = False  # Every writer gets this one array.
    return copy
