"""Judges what the optimizer did to the weights.

A wrong update is small beside the weight. Sketches are linear, so the update's own sketch is the
difference of those after and before the step.
"""

import math

import numpy as np

from tallyboard._analysis.diff import rounding
from tallyboard._analysis.diff.distances import LEAST_ERROR, Pair
from tallyboard._snapshot.fingerprints import Fingerprint
from tallyboard._snapshot.rows import GRADIENTS, WEIGHTS

Weights = dict[str, Fingerprint]

# Storing a weight rounds it, and so does its sketch, before and after the step and in both runs.
_ROUNDINGS = 4.0
_WITH_EQUAL_GRADIENTS = 1e-3
# Adam follows signs. An error e in the gradients changes a share e of them, or sqrt(e) in norm.
_SIGNS, _LEAST_WITH_NOISE = 5.0, 0.05
# If a gradient's error is below the first, its updates cannot differ in size by the second.
_CLEAR_GRADIENT, _SIZE_RATIO = 0.01, 3.0
_FEWEST_ELEMENTS = 16


class Updates:
    """Remembers the largest error of each gradient, since an optimizer's state does too."""

    def __init__(self) -> None:
        self._gradient_errors: dict[str, float] = {}

    def see_gradients(self, pairs: list[Pair]) -> None:
        """Takes a step's tensors."""
        for pair in pairs:
            if pair.key.kind == GRADIENTS:
                own = pair.error * pair.scale / pair.norm if pair.norm else 0.0
                name = pair.key.name
                self._gradient_errors[name] = max(self._gradient_errors.get(name, 0.0), own)

    def judge(self, pairs: list[Pair], before: tuple[Weights, Weights], is_noisy: bool) -> None:
        """Gives the weights their limits, and the errors of their updates where those are known.

        `is_noisy` says whether anything differed on the way to the optimizer.
        """
        moved = []
        for pair in pairs:
            if pair.key.kind == WEIGHTS:
                pair.limit = 2.0 if is_noisy else rounding.grown(_unit(pair))
                if 0 < pair.error < math.inf and (sizes := _measure_update(pair, before)):
                    moved.append((pair, sizes))
        allowed = _WITH_EQUAL_GRADIENTS
        if is_noisy:
            errors = rounding.typical(self._gradient_errors.values())
            allowed = _LEAST_WITH_NOISE + _SIGNS * math.sqrt(errors)
        # Noise can make up much of one tensor's update, such as a third of a fused attention bias.
        # So with noise, an update counts only if most are wrong, or if its very size is.
        unmoved = [0.0 for pair in pairs if pair.key.kind == WEIGHTS and not pair.error]
        beyond_storage = [pair.error - _stored(pair) for pair, _ in moved]
        is_widespread = rounding.typical(beyond_storage + unmoved[: len(moved) // 2]) > allowed
        for pair, sizes in moved:
            if is_widespread or not is_noisy:
                pair.limit = allowed + _stored(pair)
            elif self._has_wrong_size(pair, sizes):
                pair.limit = 1 - 1.5 / _SIZE_RATIO + _stored(pair)
            else:
                pair.limit = math.inf

    def _has_wrong_size(self, pair: Pair, sizes: tuple[float, float]) -> bool:
        is_clear = self._gradient_errors.get(pair.key.name, 1.0) < _CLEAR_GRADIENT
        is_large = pair.elements >= _FEWEST_ELEMENTS
        return is_clear and is_large and max(sizes) > _SIZE_RATIO * min(sizes)


def _measure_update(pair: Pair, before: tuple[Weights, Weights]) -> tuple[float, float] | None:
    """Turns the weight's error into that of its update, and returns the updates' sizes."""
    a, b = (weights.get(pair.key.name) for weights in before)
    if a is None or b is None:
        return None
    first, second = pair.a.sketch - a.sketch, pair.b.sketch - b.sketch
    size_a, size_b, distance = (float(np.linalg.norm(x)) for x in (first, second, first - second))
    if not 0 < max(size_a, size_b) < math.inf:
        return None
    pair.is_update, pair.scale = True, max(size_a, size_b)
    pair.error = max(distance / pair.scale, LEAST_ERROR)
    if not min(size_a, size_b):
        pair.remark = f"{'B' if size_a else 'A'} did not change it"
    elif max(size_a, size_b) > 1.5 * min(size_a, size_b):
        pair.remark = f"about {size_b / size_a:.2g} times as large in B"
    return size_a, size_b


def _unit(pair: Pair) -> float:
    return rounding.unit_of([pair.a.dtype, pair.b.dtype])


def _stored(pair: Pair) -> float:
    """The part of an update's error that rounding the weights explains."""
    return _ROUNDINGS * _unit(pair) * pair.norm / pair.scale
