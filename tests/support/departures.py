"""The departures in docs/reference/compatibility.md that generated calls meet."""

import math
from collections import UserString

import numpy as np
import pandas as pd
import torch

from support.originals import TORCH, X

PIXELS = ("img_tensor", "label_img", "vid_tensor")
OPTIONS = ("bins", "max_bins", "num_thresholds", "sample_rate", "rescale", "dataformats")


def parts(value):
    """The value and all that is nested in it."""
    yield value
    if isinstance(value, (list, tuple, dict)):
        for item in value.values() if isinstance(value, dict) else value:
            yield from parts(item)


def has(case, test):
    return any(map(test, parts(case.value)))


def has_dtype(case, *names):
    return has(case, lambda v: str(getattr(v, "dtype", "")).removeprefix("torch.") in names)


def floats(case):
    """The argument's numbers, if it is numbers."""
    try:
        value = case.value.data if isinstance(case.value, UserString) else case.value
        value = value.detach().to_dense() if torch.is_tensor(value) else value
        return (
            np.asarray(value.tolist() if hasattr(value, "tolist") else value).astype(complex).real
        )
    except (TypeError, ValueError, RuntimeError):
        return np.zeros(1)


def not_finite(case):
    return not np.isfinite(floats(case)).all()


def is_plain_option(case):
    if case.changed in ("bins", "dataformats") and type(case.value) is str:
        return True
    return type(case.value) in (int, float) and abs(case.value) < 2**31


# By the start of the departure's row. Each takes a flavour and a case.
WHERE_THE_ORIGINAL_LOGS = {
    "bfloat16 and float8": lambda f, c: has_dtype(c, "bfloat16"),
    "A masked array": lambda f, c: c.changed != "scalar_value" and has(c, np.ma.is_masked),
    "A histogram with some NaN or inf": lambda f, c: c.changed == "values" and not_finite(c),
    "Values beyond the default bins": lambda f, c: (
        c.changed == "values" and (abs(floats(c)) > 1e20).any()
    ),
    "A histogram with no finite value, or none within explicit bins": lambda f, c: (
        c.changed == "bins" and floats(c).size == 2 and floats(c).min() >= 1
    ),
    "Bin edges with NaN": lambda f, c: c.changed == "bins" and np.isnan(floats(c)).any(),
    "A histogram's `min`, `max` or inner limits beyond float32": lambda f, c: (
        c.changed == "bins" and (abs(floats(c)) > 1e38).any()
    ),
    "`walltime` of NaN or inf": lambda f, c: c.changed == "walltime" and not_finite(c),
    "A tag that is an array or a pandas object": lambda f, c: (
        c.changed == "tag" and hasattr(c.value, "shape") and not isinstance(c.value, str)
    ),
    "Pixels outside 0 to 1; NaN": lambda f, c: (
        c.changed in PIXELS and (not_finite(c) or (f is X and (abs(floats(c) - 0.5) > 0.5).any()))
    ),
    "Labels that do not match the boxes; a box with NaN": lambda f, c: (
        c.changed == "box_tensor" and not_finite(c)
    ),
    "An infinite PR weight": lambda f, c: c.changed == "weights" and np.isinf(floats(c)).any(),
    "`add_video`": lambda f, c: c.changed == "fps",
    "Stereo sound; NaN samples": lambda f, c: c.changed == "snd_tensor" and not_finite(c),
    "float16 or big-endian sound": lambda f, c: (
        c.changed == "snd_tensor" and has_dtype(c, "float16" if f is TORCH else ">f4")
    ),
    "`add_tensor` of uint8, float16 or bfloat16": lambda f, c: (
        c.changed == "tensor" and has_dtype(c, "uint8", "float16")
    ),
    "A mesh part with more than three axes": lambda f, c: (
        c.method == "add_mesh" and floats(c).ndim > 3
    ),
    "A DataFrame as bucket limits or counts": lambda f, c: (
        c.changed.startswith("bucket") and isinstance(c.value, pd.DataFrame)
    ),
    "An embedding of booleans, complex numbers or text": lambda f, c: (
        c.changed == "mat"
        and np.asarray(c.value.tolist() if torch.is_tensor(c.value) else c.value).dtype.kind
        in "bcSUM"
    ),
    "An embedding step that is a tensor, or has `%`, a backslash or a newline": lambda f, c: (
        (c.method, c.changed) == ("add_embedding", "global_step")
        and (torch.is_tensor(c.value) or bool({*"%\\\n"} & {*str(c.value)}))
    ),
    "An embedding label with a tab or newline, or a blank one": lambda f, c: (
        c.changed.startswith("metadata")
        and has(c, lambda v: not isinstance(v, list) and ("\n" in str(v) or not str(v).strip()))
    ),
    "A row of `metadata` that does not match the header": lambda f, c: (
        c.changed == "metadata"
        and c.arguments["metadata_header"] is not None
        and any(length(row) != 2 or isinstance(row, str) for row in c.value)
    ),
    "Tensor labels; a header of one column": lambda f, c: (
        c.changed.startswith("metadata")
        and (has(c, torch.is_tensor) or length(c.arguments["metadata_header"]) == 1)
    ),
    "A DataFrame as `metadata`; an array with a header": lambda f, c: (
        c.changed == "metadata"
        and hasattr(c.value, "shape")
        and (c.value.ndim > 1 or c.arguments["metadata_header"] is not None)
    ),
    "Hyperparameters such as": lambda f, c: (
        c.changed == "hparam_dict"
        and not all(isinstance(v, (int, float, str, type(None))) for v in c.value.values())
    ),
    "A hyperparameter that is inf or NaN": lambda f, c: (
        c.changed.startswith("hparam")
        and has(c, lambda v: isinstance(v, float) and not math.isfinite(v))
    ),
    "A metric whose tag tensorboardX cleans": lambda f, c: (
        f is X and c.changed == "metric_dict" and "p@1 é" in c.value
    ),
}
WHERE_BOTH_RAISE = {
    "An option of a type that makes no sense there": lambda f, c: (
        (c.changed in OPTIONS and not is_plain_option(c))
        or (c.changed == "weights" and has(c, lambda v: v is pd.NA or isinstance(v, UserString)))
    ),
}


def length(value):
    try:
        return len(value)
    except TypeError:
        return None


def departure(flavour, case, original_logs):
    """The documented departure that explains a difference, or None."""
    table = WHERE_THE_ORIGINAL_LOGS if original_logs else WHERE_BOTH_RAISE
    return next((row for row, applies in table.items() if applies(flavour, case)), None)
