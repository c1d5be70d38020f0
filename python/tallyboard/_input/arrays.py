"""Whatever users pass as values, in the forms that the native module reads."""

from __future__ import annotations

import math
import numbers
import sys
from collections import UserString
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any, TypeGuard

import numpy as np
from numpy.typing import NDArray

from tallyboard import _native
from tallyboard._errors import NoDataError, converting, mark_failed_conversion, refused
from tallyboard._input import tensors

# The most that is copied at a time: from a device, or from a dtype that must be converted.
PIECE_BYTES = 8 << 20
_NUMBERS = (int, float, np.floating, np.integer)


def is_masked_array(value: object) -> TypeGuard[np.ma.MaskedArray[Any, Any]]:
    """Whether `value` has a mask. Asks without loading `numpy.ma`, which takes 20 ms."""
    return isinstance(value, getattr(sys.modules.get("numpy.ma"), "MaskedArray", ()))


def borrow(values: object) -> _native.Array | None:
    """All of `values` without a copy, or None if they have to be read with `pieces`."""
    if type(values) is np.ndarray:
        return _borrow_array(values)
    if (plain := _native.Array.of_plain_tensor(values)) is not None:
        return plain
    if tensors.is_tensor(values):
        tensor = tensors.unwrapped(values)
        return tensors.borrow(tensor) if tensors.is_borrowable(tensor) else None
    return None


def prepared(values: Any) -> Any:
    """`values` as a tensor, an array or a list of those, which `pieces` can read repeatedly."""
    if tensors.is_tensor(values):
        return tensors.unwrapped(values)
    if is_masked_array(values):
        if values.size and not values.count():
            raise NoDataError("every value is masked")
        return values
    if _holds_arrays(values):
        # A masked row, with or without values, is no reason to leave the others out.
        return [item if is_masked_array(item) else prepared(item) for item in values]
    return _as_array(values)


def pieces(values: Any) -> Iterator[_native.Array]:
    """The real parts of `prepared` values. What has to be copied comes in bounded pieces."""
    if isinstance(values, list):
        for item in values:
            yield from pieces(item)
    elif tensors.is_tensor(values):
        for part in tensors.dense_parts(values):
            most = math.inf if tensors.is_borrowable(part) else PIECE_BYTES // part.element_size()
            for piece in split(part, most):
                yield tensors.borrow(tensors.on_host(piece))
    elif is_masked_array(values):
        for piece in split(values, PIECE_BYTES // 8):
            yield from pieces(np.asarray(piece.compressed()))
    elif (whole := _borrow_array(values.real)) is not None:
        yield whole
    else:
        for piece in split(values.real, PIECE_BYTES // 8):
            with converting:
                floats = piece.astype(np.float64)
            yield from pieces(floats)


def split(array: Any, most: float) -> Iterator[Any]:
    """Views of an array or a tensor that cover it, each of at most `most` elements."""
    size = math.prod(array.shape)
    if size <= most:
        yield array
    elif (row := size // len(array)) > most:
        for index in range(len(array)):
            yield from split(array[index], most)
    else:
        rows = int(most // row)
        for start in range(0, len(array), rows):
            yield array[start : start + rows]


def is_complex(values: Any) -> bool:
    """Whether the values have an imaginary part, which `pieces` leaves out."""
    dtype = getattr(values, "dtype", None)
    if isinstance(dtype, np.dtype):
        return dtype.kind == "c"
    if dtype is not None or not _is_sequence(values):
        return isinstance(values, complex) or getattr(dtype, "is_complex", False)
    if _holds_arrays(values):
        return any(map(is_complex, values))
    return any(issubclass(kind, (complex, np.complexfloating)) for kind in set(map(type, values)))


def to_numpy(values: Any) -> NDArray[Any]:
    """The whole of `values` as an array of one of numpy's own dtypes, shared if possible."""
    if tensors.is_tensor(values):
        return tensors.to_numpy(values)
    if _holds_arrays(values):
        with converting:
            return np.array([to_numpy(item) for item in values])
    array = _as_array(values)
    return array.astype(np.float32) if _is_extension(array.dtype) else array


def shaped(values: Any) -> Any:
    """`values` with a shape, so that their size can be checked before they are copied."""
    return values if getattr(values, "shape", None) else to_numpy(values)


def to_bounded_numpy(values: object, most: int) -> NDArray[Any]:
    """`to_numpy`, for at most `most` elements."""
    array = shaped(values)
    if (size := math.prod(array.shape)) > most:
        raise refused(ValueError(f"{size} values are over the limit of {most}"))
    return to_numpy(array)


def to_text(value: object) -> str:
    """`str`, but a tensor reads as its values."""
    if not tensors.is_tensor(value):
        return str(value)
    array = to_numpy(value)
    return str(array if array.ndim else array[()])


def to_float(value: Any) -> float:
    """The number in a scalar, or in an array, tensor or list with one element."""
    if isinstance(value, _NUMBERS):
        try:
            return float(value)
        except OverflowError as error:
            mark_failed_conversion(error)
            raise
    if isinstance(value, list):
        if len(value) != 1:
            raise refused(
                NotImplementedError(f"a scalar is expected, not a list of {len(value)} values")
            )
        if not isinstance(value[0], (str, bytes)):
            return to_float(value[0])
        try:
            return float(value[0])
        except ValueError:
            raise refused(NotImplementedError("a scalar is expected, not a list of text")) from None
    if is_masked_array(value) and value.size == 1 and np.ma.is_masked(value):
        return math.nan
    if not hasattr(value, "dtype") and _is_sequence(value):
        raise refused(NotImplementedError(f"a scalar is expected, not a {type(value).__name__}"))
    is_tensor = tensors.is_tensor(value)
    value = tensors.unwrapped(value) if is_tensor else to_numpy(value)
    if math.prod(value.shape) != 1:
        raise refused(AssertionError(f"a scalar has one element, not shape {tuple(value.shape)}"))
    try:
        return float((tensors.dense(value) if is_tensor else value).item())
    except Exception as error:
        mark_failed_conversion(error)
        raise


def _is_sequence(values: object) -> bool:
    return isinstance(values, Sequence) and not isinstance(values, (str, bytes, UserString))


def _holds_arrays(values: Any) -> bool:
    """Whether this is a sequence with more than numbers in it, to be converted item by item."""
    if isinstance(values, (np.ndarray, memoryview)) or not _is_sequence(values):
        return False
    # By type, so that a long list of numbers costs one pass in C.
    kinds = set(map(type, values))
    return any(not issubclass(kind, (numbers.Number, np.generic, str)) for kind in kinds)


def _as_array(values: Any) -> NDArray[Any]:
    try:
        if hasattr(values, "__array__") or isinstance(values, (Sequence, numbers.Number)):
            return np.asarray(str(values) if isinstance(values, UserString) else values)
        if hasattr(type(values), "__array_interface__"):  # A PIL image.
            return np.asarray(values)
        for method in ("asnumpy", "numpy"):  # MXNet and Paddle.
            if hasattr(values, method):
                return np.asarray(getattr(values, method)())
    except Exception as error:
        mark_failed_conversion(error)
        raise
    raise refused(
        NotImplementedError(
            f"a tensor, an array, a list or a number is expected, not {type(values).__name__}"
        )
    )


def _is_extension(dtype: np.dtype[Any]) -> bool:
    """Whether the dtype is one of those that JAX adds: bfloat16, float8, int4 and so on."""
    return dtype.type.__module__.startswith("ml_dtypes")


def _borrow_array(array: NDArray[Any]) -> _native.Array | None:
    reading = _reading(array.dtype)
    if reading is None:
        return None
    element, view_as, swapped = reading
    if not array.ndim:
        array = array.reshape(1)
    return _native.Array.of_buffer(array.view(view_as) if view_as else array, element, swapped)


@cache
def _reading(dtype: np.dtype[Any]) -> tuple[str | bytes, str | None, bool] | None:
    """The native element type, the dtype to export the buffer as, and whether to swap bytes."""
    view_as = f"u{dtype.itemsize}" if _is_extension(dtype) else None
    if dtype.name in tensors.NATIVE_DTYPES:
        return dtype.name, view_as, not dtype.isnative
    if view_as == "u1":
        values = np.arange(256, dtype=np.uint8).view(dtype).astype(np.float32)
        return values.tobytes(), view_as, False
    return None
