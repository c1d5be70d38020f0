"""Precision-recall curves."""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from tallyboard._errors import converting, refused
from tallyboard._input import arrays
from tallyboard._summaries import tensor
from tallyboard._summaries.call import Call, plugin_metadata

_MOST_THRESHOLDS = 127
# Stands in for a count of zero in a denominator.
_TINY = 1e-7


def write(call: Call, labels: Any, predictions: Any, num_thresholds: int, weights: Any) -> None:
    """Logs the curve of predictions from 0 to 1 against labels of 0 or 1."""
    with converting:
        count = operator.index(min(num_thresholds, _MOST_THRESHOLDS))
    if count < 1:
        raise refused(ValueError(f"num_thresholds must be positive, not {num_thresholds}"))
    with converting:
        truth, scores = arrays.to_numpy(labels).astype(np.float64), arrays.to_numpy(predictions)
        if weights is not None:
            weights = arrays.to_numpy(weights)
            weights = weights.astype(np.float64) if weights.dtype.char in "Og" else weights
        shares = [share if weights is None else share * weights for share in (truth, 1 - truth)]
    if shares[0].shape != scores.shape:
        raise refused(ValueError(f"labels of shape {shares[0].shape} do not match {scores.shape}"))
    if scores.dtype.kind in "SU":
        raise refused(TypeError("predictions must be numbers, not text"))
    with converting, np.errstate(over="ignore", invalid="ignore"):
        passed = np.floor(scores * (count - 1))
    counted = (passed >= 0) & (passed < count)
    if left_out := counted.size - np.count_nonzero(counted):
        advice = "if they are logits, pass their sigmoid"
        call.warn("out of range", f"{left_out} predictions outside [0, 1] were left out; {advice}")
    if truth.size and not 0 <= truth.min() <= truth.max() <= 1:
        found = f"from {truth.min():g} to {truth.max():g}"
        call.warn("labels", f"labels must be 0 or 1; with labels {found}, the curve is wrong")
    highest = passed[counted].astype(np.intp)
    with converting:
        true, false = (np.bincount(highest, s[counted], count)[::-1].cumsum()[::-1] for s in shares)
    missed = true[0] - true
    precision = true / np.maximum(true + false, _TINY)
    recall = true / np.maximum(true + missed, _TINY)
    write_raw(call, [true, false, false[0] - false, missed, precision, recall], count)


def write_raw(call: Call, rows: Sequence[Any], num_thresholds: int) -> None:
    """Logs true and false positives, true and false negatives, precision and recall."""
    from tensorboard.plugins.pr_curve.plugin_data_pb2 import PrCurvePluginData

    with converting:
        table = np.stack([arrays.to_numpy(r if hasattr(r, "shape") else list(r)) for r in rows])
    if table.ndim != 2:
        raise refused(
            ValueError(f"each of the six rows must be flat, not of shape {table.shape[1:]}")
        )
    with converting:
        content = PrCurvePluginData(num_thresholds=min(num_thresholds, _MOST_THRESHOLDS))
    metadata = plugin_metadata("pr_curves", content)
    call.write_values({"tensor": tensor.fields(table, "float32"), "metadata": metadata})
