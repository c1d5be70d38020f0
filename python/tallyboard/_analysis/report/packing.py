"""Arrays as text for the page. `assets/packed.js` is the inverse."""

import base64
import zlib
from typing import Any, TypedDict

import numpy as np
from numpy.typing import NDArray


class Packed(TypedDict):
    """`data` is base64 of a zlib stream: the first byte of every number, then the second, ..."""

    type: str
    differences: bool
    data: str


def packed(values: NDArray[Any]) -> Packed:
    """Bytes as they are, and other numbers as float32 if that loses nothing."""
    if values.dtype == np.uint8:
        return _packed(values, "u1", differences=False)
    with np.errstate(over="ignore", invalid="ignore"):
        narrow = values.astype("<f4")
        if np.array_equal(narrow, values, equal_nan=True):
            return _packed(narrow, "f4", differences=False)
    return _packed(values.astype("<f8"), "f8", differences=False)


def packed_rising(values: NDArray[Any]) -> Packed:
    """For steps and times. Differences of the floats' bits are mostly equal, and always exact."""
    bits = values.astype("<f8").view("<u8")
    return _packed(np.diff(bits, prepend=np.uint64(0)), "f8", differences=True)


def rounded(values: NDArray[np.float64], bits: int) -> NDArray[np.float64]:
    """The values with only so many leading bits, which makes them pack smaller."""
    fractions, exponents = np.frexp(values)
    with np.errstate(over="ignore"):
        result = np.ldexp(np.round(fractions * 2**bits) / 2**bits, exponents)
    return np.where(np.isfinite(result), result, values)


def _packed(values: NDArray[Any], type: str, differences: bool) -> Packed:
    planes = np.ascontiguousarray(values).view(np.uint8).reshape(-1, values.itemsize).T
    data = base64.b64encode(zlib.compress(planes.tobytes(), 3)).decode()
    return {"type": type, "differences": differences, "data": data}
