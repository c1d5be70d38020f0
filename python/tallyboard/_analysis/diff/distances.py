"""How far apart the tensors of one step are in two runs."""

import math
import statistics
from collections import Counter
from dataclasses import dataclass

import numpy as np

from tallyboard._snapshot.fingerprints import STARTING_WEIGHTS, Fingerprint
from tallyboard._snapshot.rows import ACTIVATION_GRADIENTS, GRADIENTS, WEIGHTS, Key

Tensors = dict[Key, Fingerprint]

# The dtype of the zeros that stand for a gradient which one run did not compute.
NO_GRADIENT = "none"
# Sketches are summed in float32, and may be equal although the tensors are not.
LEAST_ERROR = 1e-8
# A gradient is measured against at least this share of the step's typical gradient.
_OF_THE_TYPICAL = 0.1


@dataclass(slots=True)
class Pair:
    """One tensor in both runs. `error` is the distance over `scale`."""

    key: Key
    a: Fingerprint
    b: Fingerprint
    scale: float
    error: float = 0.0
    limit: float = 0.0
    remark: str = ""
    # Whether `error` is that of the optimizer's change to a weight.
    is_update: bool = False

    @property
    def norm(self) -> float:
        """The larger of the two."""
        return max(self.a.norm, self.b.norm)

    @property
    def elements(self) -> int:
        """How many values the tensor has."""
        return math.prod(self.a.shape)

    @property
    def rms(self) -> float:
        """The size of a typical value."""
        return self.norm / math.sqrt(self.elements or 1)

    @property
    def factor(self) -> float:
        """B's norm over A's."""
        return self.b.norm / self.a.norm if self.a.norm else math.inf

    def error_apart_from(self, factor: float) -> float:
        """The error that is left if A is multiplied by `factor`."""
        if not math.isfinite(self.error + factor) or not self.scale:
            return self.error
        return float(np.linalg.norm(factor * self.a.sketch - self.b.sketch)) / self.scale


def pairs_of(a: Tensors, b: Tensors) -> list[Pair]:
    """The tensors that both have, in the order of `a`, with their errors."""
    pairs = [Pair(key, a[key], b[key], 0.0) for key in common_keys(a, b)]
    for pair in pairs:
        pair.scale = pair.norm
    if all(pair.a.is_identical_to(pair.b) for pair in pairs):
        return pairs
    for kind in STARTING_WEIGHTS, GRADIENTS, WEIGHTS:
        _scale_by_layer([pair for pair in pairs if pair.key.kind == kind])
    for kind in ACTIVATION_GRADIENTS, GRADIENTS:
        _scale_by_typical([pair for pair in pairs if pair.key.kind == kind])
    for pair in pairs:
        pair.error, pair.remark = _error_of(pair)
    return pairs


def common_keys(a: Tensors, b: Tensors) -> list[Key]:
    """A layer that runs more often in one run is left out, since its calls cannot be matched."""
    if a.keys() == b.keys():
        return list(a)
    calls_a, calls_b = (Counter(key[:2] for key in tensors) for tensors in (a, b))
    return [key for key in a if key in b and calls_a[key[:2]] == calls_b[key[:2]]]


def scaled(fingerprint: Fingerprint, factor: float) -> Fingerprint:
    """The fingerprint of a multiple of the tensor, but for the checksum."""
    return fingerprint._replace(sketch=fingerprint.sketch * factor, norm=fingerprint.norm * factor)


def _scale_by_layer(pairs: list[Pair]) -> None:
    """Measures a bias against its layer's weight.

    A bias before a normalization or a softmax has no effect. Its gradient is only rounding noise,
    and Adam turns that into a full update. Against its own size, it differs wholly in any two runs.
    """
    mains: dict[str, Pair] = {}
    for pair in sorted(pairs, key=lambda pair: (pair.elements, pair.key.name.endswith("weight"))):
        mains[pair.key.layer] = pair
    for pair in pairs:
        pair.scale = max(pair.scale, mains[pair.key.layer].rms * math.sqrt(pair.elements))


def _scale_by_typical(pairs: list[Pair]) -> None:
    """The same for gradients that are noise and have no weight beside them."""
    typical = statistics.median([pair.rms for pair in pairs if pair.rms] or [0])
    for pair in pairs:
        pair.scale = max(pair.scale, _OF_THE_TYPICAL * typical * math.sqrt(pair.elements))


def _error_of(pair: Pair) -> tuple[float, str]:
    a, b = pair.a, pair.b
    if a.is_identical_to(b):
        return 0.0, ""
    if NO_GRADIENT in (a.dtype, b.dtype):
        return math.inf, f"{'A' if a.dtype == NO_GRADIENT else 'B'} has no gradient for it"
    if a.shape != b.shape:
        return math.inf, f"shape {list(a.shape)} in A, {list(b.shape)} in B"
    if a.not_finite != b.not_finite:
        return math.inf, f"NaN or infinite values: {a.not_finite:,} in A, {b.not_finite:,} in B"
    error = a.distance_to(b) / pair.scale if pair.scale else 0.0
    if not math.isfinite(error + pair.scale):
        return LEAST_ERROR, "too large to measure"
    remark = "" if a.dtype == b.dtype else f"{a.dtype} in A, {b.dtype} in B"
    return max(error, LEAST_ERROR), remark
