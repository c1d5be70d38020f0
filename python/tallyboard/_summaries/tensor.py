"""Whole tensors."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from tallyboard import _native
from tallyboard._errors import converting, refused
from tallyboard._input import arrays
from tallyboard._summaries.call import Call, plugin_metadata

# For each dtype: its name in a TensorProto, and the field that readers look in.
_STORAGE = {
    "bool": ("DT_BOOL", "bool_val"),
    "uint8": ("DT_UINT8", "int_val"),
    "int8": ("DT_INT8", "int_val"),
    "int16": ("DT_INT16", "int_val"),
    "int32": ("DT_INT32", "int_val"),
    "int64": ("DT_INT64", "int64_val"),
    "bfloat16": ("DT_BFLOAT16", "half_val"),
    "float16": ("DT_HALF", "half_val"),
    "float32": ("DT_FLOAT", "float_val"),
    "float64": ("DT_DOUBLE", "double_val"),
    "complex64": ("DT_COMPLEX64", "scomplex_val"),
    "complex128": ("DT_COMPLEX128", "dcomplex_val"),
}


def write(call: Call, values: Any) -> None:
    """Logs a tensor or an array in its own dtype."""
    with converting:
        dtype = str(values.dtype).removeprefix("torch.")
    if dtype not in _STORAGE:
        raise refused(ValueError(f"the dtype must be one of {', '.join(_STORAGE)}, not {dtype}"))
    array = arrays.to_bounded_numpy(values, _native.MAX_RECORD_BYTES // values.dtype.itemsize)
    call.write_values({"tensor": fields(array, dtype), "metadata": plugin_metadata("tensor")})


def fields(array: NDArray[Any], dtype: str) -> dict[str, Any]:
    """The fields of a TensorProto that stores `array` as `dtype`."""
    name, field = _STORAGE[dtype]
    flat = array.ravel()
    if dtype == "bfloat16":  # It arrives widened to float32.
        flat = flat.view(np.uint32) >> 16
    elif dtype == "float16":
        flat = flat.view(np.uint16)
    elif dtype.startswith("complex"):
        flat = flat.view(flat.real.dtype)
    shape = {"dim": [{"size": size} for size in array.shape]}
    return {"dtype": name, "tensor_shape": shape, field: flat.tolist()}
