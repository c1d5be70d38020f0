"""The overview's measures: zeros, what narrow formats would lose, and the peaks of channels.

The core takes them in its one read of a tensor on the host. This module takes them of all others.
It starts the work and returns a function that completes a row, so nothing waits for a device.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tallyboard import _native
from tallyboard._errors import attempt
from tallyboard._histogram.readings import Reading
from tallyboard._input import arrays, devices, tensors
from tallyboard._snapshot.rows import Channels, Key, Precision, Row

if TYPE_CHECKING:
    from torch import Tensor

# All but NaN; zeros; what float16 rounds to zero; and what it does not round to infinity.
_FIXED_LIMITS = math.inf, 0.0, 2.0**-25, math.nextafter(65520, 0)
# For e4m3 and e5m2: the largest value over the largest that rounds to zero.
_FLOAT8_SPANS = 448 * 2.0**10, 57344 * 2.0**17
# With fewer, a channel is often zero or large by chance.
_LEAST_CHANNELS, _LEAST_VALUES_A_CHANNEL = 8, 16
# A float32 counts this many exactly.
_PIECE_ELEMENTS = 1 << 22

Started: TypeAlias = dict[Key, Callable[[Row], None]]
# The statistics that the pass for the histograms has already given.
Known: TypeAlias = Mapping[Key, _native.Statistics]
_Later: TypeAlias = Callable[[], list[float]]


def is_float(values: Any) -> bool:
    """Whether a tensor or an array has floats, and so gets these measures."""
    return values.is_floating_point() if tensors.is_tensor(values) else "float" in values.dtype.name


def channel_count(tensor: Tensor, axis: int) -> int:
    """How many channels a dense tensor has. Zero if they are too few or too short to judge."""
    if len(shape := tensor.shape) < 2 or tensor.itemsize == 1:
        return 0
    count = shape[axis]
    return count if _LEAST_CHANNELS <= count <= math.prod(shape) // _LEAST_VALUES_A_CHANNEL else 0


def from_counts(
    size: float, zeros: float, tiny: float, fitting: float, e4m3: float, e5m2: float
) -> Precision | None:
    """The arguments count the magnitudes up to each of the fixed limits and those of float8."""
    if not size:
        return None
    if size == zeros:
        return Precision(1.0, ())
    others = size - zeros
    lost = tiny - zeros, size - fitting, e4m3 - zeros, e5m2 - zeros
    return Precision(zeros / size, tuple([each / others for each in lost]))


def from_peaks(
    count: int, alive: float, peak: float, typical: float, index: float, peaks: bytes
) -> Channels:
    """The arguments are the number of channels, and what `_peaks` gives."""
    ratio = peak / typical if typical and math.isfinite(peak) else None
    return Channels(1 - alive / count, ratio, int(index), peaks)


def start(values: Mapping[Key, Any], known: Known, channel_axis: int | None = None) -> Started:
    """Starts on each of the values that is made of floats and can be read."""
    started = {
        key: attempt(key.tag, _start, each, known.get(key), channel_axis)
        for key, each in values.items()
    }
    return {key: complete for key, complete in started.items() if callable(complete)}


def of_shards(
    shards: Mapping[Key, Any], known: Known, add_up: Callable[[NDArray[np.float64]], None]
) -> Started:
    """The measures of whole tensors, from this rank's shards and the statistics of the whole.

    All ranks pass the same keys. Replicas are counted too, but every element has equally many,
    so the shares are exact.
    """
    keys, counts = sorted(shards), {}
    for index, key in enumerate(keys):
        part = attempt(key.tag, _floats, shards[key])
        if key in known and not isinstance(part, Exception | None):
            counts[index] = _on_device_if_it_fits(_counts, part, known[key])
    table = np.zeros((len(keys), len(_FIXED_LIMITS) + len(_FLOAT8_SPANS)))
    for index, later in counts.items():
        table[index] = later()
    add_up(table)
    return {key: partial(_complete, row.tolist) for key, row in zip(keys, table, strict=True)}


def _start(
    values: Any, stats: _native.Statistics | None, axis: int | None
) -> Callable[[Row], None] | None:
    if (floats := _floats(values)) is None:
        return None
    counts = _on_device_if_it_fits(_counts, floats, stats)
    if axis is None or not (_is_dense(floats) and (count := channel_count(floats, axis))):
        return partial(_complete, counts)
    peaks = _on_device_if_it_fits(_peaks, floats, axis)
    return partial(_complete, counts, peaks=peaks, channels=count)


def _complete(counts: _Later, row: Row, peaks: _Later | None = None, channels: int = 0) -> None:
    row.precision = from_counts(*counts())
    if peaks is not None:
        alive, peak, typical, index, *each = peaks()
        with np.errstate(over="ignore", under="ignore"):
            narrow = np.array(each, np.float32).tobytes()
        row.channels = from_peaks(channels, alive, peak, typical, index, narrow)


def _on_device_if_it_fits(measure: Callable[..., list[Any]], values: Any, detail: Any) -> _Later:
    if _is_on_device(values):
        torch = sys.modules["torch"]
        try:
            parts = [each.double().view(-1) for each in measure(values, detail)]
            return Reading(torch.cat(parts)).values
        except torch.OutOfMemoryError:  # The host needs none of the device's memory.
            values = tensors.on_host(values)
    parts = [each.double() if tensors.is_tensor(each) else each for each in measure(values, detail)]
    return np.hstack(parts, dtype=np.float64).tolist


def _floats(values: Any) -> Any:
    """The values, prepared, if they are floats and there are any."""
    if values is None or not is_float(values := arrays.prepared(values)):
        return None
    if not tensors.is_tensor(values):
        return values if values.size else None
    if not values.numel():
        return None
    return values if _is_dense(values) and devices.has_float64(values.device) else values.cpu()


def _is_dense(tensor: Tensor) -> bool:
    return tensor.layout is sys.modules["torch"].strided and not tensor.is_nested


def _is_on_device(values: Any) -> bool:
    return tensors.is_tensor(values) and not values.is_cpu


def _counts(values: Any, stats: _native.Statistics | None) -> list[Any]:
    """How many magnitudes are at most each of the fixed limits, and each of those of float8."""
    count = _counts_on_device if _is_on_device(values) else _counts_on_host
    largest = None if stats is None else max(stats.max, -stats.min, 0.0)
    return [sum(rest, first) for first, *rest in zip(*count(values, largest), strict=True)]


def _counts_on_host(values: Any, largest: float | None) -> Iterator[list[Any]]:
    if largest is None:
        parts = map(_native.statistics_of, arrays.pieces(values))
        largest = max(max(part.max, -part.min, 0.0) for part in parts)
    limits = [*_FIXED_LIMITS, *(largest / span for span in _FLOAT8_SPANS)]
    return (_native.count_up_to(piece, limits) for piece in arrays.pieces(values))


def _counts_on_device(tensor: Tensor, largest: float | None) -> Iterator[list[Any]]:
    torch = sys.modules["torch"]
    if largest is None:
        peaks = [piece.nan_to_num_(0, 0).amax() for piece in _magnitudes(tensor)]
        peak = torch.stack(peaks).amax().double()
    else:
        peak = tensor.new_full((), largest, dtype=torch.float64)
    # Given a number as the divisor, a GPU would multiply by its rounded reciprocal.
    scaled = [peak / peak.new_full((), span) for span in _FLOAT8_SPANS]
    limits = torch.stack([*(peak.new_full((), limit) for limit in _FIXED_LIMITS), *scaled])
    if tensor.dtype is not torch.float64:
        nearest = limits.float()
        limits = nearest.where(nearest <= limits, nearest.nextafter(nearest.new_zeros(())))
    for piece in _magnitudes(tensor):
        flags = torch.empty_like(piece)  # A sum of booleans would copy them to int64.
        yield [torch.le(piece, limit, out=flags).sum().double() for limit in limits]


def _magnitudes(tensor: Tensor) -> Iterator[Tensor]:
    torch = sys.modules["torch"]
    kind = torch.float64 if tensor.dtype is torch.float64 else torch.float32
    return (piece.to(kind, copy=True).abs_() for piece in arrays.split(tensor, _PIECE_ELEMENTS))


def _peaks(tensor: Tensor, axis: int) -> list[Any]:
    """How many channels are not all zero; the highest peak, a typical high one, its index; all."""
    others = [each for each in range(tensor.ndim) if each != axis % tensor.ndim]
    peaks = tensor.amax(others).maximum(tensor.amin(others).neg_())
    highest, indices = peaks.topk(1 + max(len(peaks) // 10, 1))
    return [peaks.count_nonzero(), highest[0], highest[-1], indices[0], peaks]
