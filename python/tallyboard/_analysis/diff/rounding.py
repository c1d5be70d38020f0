"""The largest error of each tensor that rounding would explain.

No fixed tolerance works, since harmless errors grow from layer to layer and from step to step.
What marks a bug is a jump: an error far above all that went into the tensor.
"""

import math
import statistics
from collections.abc import Iterable
from dataclasses import dataclass

from tallyboard._analysis.diff.distances import LEAST_ERROR, Pair
from tallyboard._snapshot.fingerprints import INPUTS, STARTING_WEIGHTS
from tallyboard._snapshot.rows import ACTIVATION_GRADIENTS, ACTIVATIONS, GRADIENTS, Key

# The error that one operation in each format makes. Sketches resolve no less than float32's.
FLOAT32 = 3e-7
UNITS = {"float16": 3e-4, "bfloat16": 2.5e-3, "tf32": 3e-4, "float8": 4e-2}

# How many times one layer may enlarge an error. Errors of float32 get more room, since they depend
# on how a kernel orders its sums, and there the room costs little.
_JUMP, _FINE_JUMP, _FINE_ERROR = 8.0, 70.0, 1e-5
# Layers without fingerprints, as in a compiled model, may enlarge float32's error to this.
_AFTER_UNSEEN_LAYERS = 3e-5
# In any format, each of them may add this share of one operation's error.
_OF_AN_UNSEEN_LAYER = 0.5
# An error e in the forward pass switches a share e of the ReLUs and maxima, and each switch changes
# a gradient wholly. That makes an error of about sqrt(e), and more where one switch weighs much.
_FEW_SWITCHES, _MANY_SWITCHES, _ONE_SWITCH = 20.0, 4.0, 0.1
# Switches do not rescale a gradient. So if B's is a multiple of A's, but for a share of the error,
# it may have only so many times the error of the forward pass, or of the gradients before it.
_APART_FROM_A_FACTOR, _FACTOR_FROM_FORWARD, _FACTOR_FROM_BACKWARD = 0.3, 100.0, 4.0
# A switch changes the total norm a little, and clipping passes that on to every gradient.
_FACTOR_FROM_CLIPPING = 0.02
# Fewer values than this can agree, or be multiples, by chance.
_MANY_ELEMENTS = 64
# A weight's gradient is a sum over the whole batch, whose terms mostly cancel.
_OF_A_LONG_SUM = 1e-5
_OVER_NOISE = 4.0
# Where steps have made rounding errors this many times larger, the loss curves sharply. A gradient
# may then point anywhere, which gives an error of up to 2, and more in an estimate.
_CHAOTIC, _ANY_DIRECTION = 1e4, 4.0
# Two unrelated tensors have an error of 1.4, so a limit of this size hides nearly any bug.
USELESS_LIMIT = 0.7


def unit_of(dtypes: Iterable[str]) -> float:
    """The error of one operation in the coarsest of some formats."""
    return max((UNITS.get(dtype.partition("_")[0], FLOAT32) for dtype in dtypes), default=FLOAT32)


def grown(error: float) -> float:
    """The most that one layer may make of an error."""
    return _JUMP * error + _FINE_JUMP * min(error, _FINE_ERROR)


@dataclass
class Inherited:
    """The largest errors that earlier steps have left."""

    weights: float = 0.0
    activations: float = 0.0
    # The sum of the errors of all earlier forward passes.
    exposure: float = 0.0
    # How many times layers without fingerprints have been seen to enlarge an error.
    gain: float = 1.0

    @property
    def largest(self) -> float:
        """Of the outputs, and of what the weights' errors come to."""
        return max(self.gain * self.weights, self.activations)


def set_limits(pairs: list[Pair], unit: float, inherited: Inherited, unseen: int) -> float:
    """Gives a limit to each tensor but the new weights, and returns the forward pass's error.

    `unit` is that of the step's arithmetic. `unseen` counts the layers between two fingerprints.
    """
    floor = max(unit, _AFTER_UNSEEN_LAYERS) if unseen else unit
    forward, backward = inherited.largest, 0.0
    # The error at the ReLUs. Where the layers are not seen, it may be as large as any other.
    has_outputs = any(pair.key.kind == ACTIVATIONS for pair in pairs)
    switching = 0.0 if has_outputs and not unseen else forward
    if not has_outputs:
        switching = max(switching, 3 * unit)
    for pair in pairs:
        kind, own_unit = pair.key.kind, unit_of([pair.a.dtype, pair.b.dtype])
        if kind == STARTING_WEIGHTS:
            pair.limit = 0.0 if _is_whole(pair) else grown(max(own_unit, inherited.weights))
        elif kind == INPUTS:
            # A float input may be the output of another network, or of this one a step before.
            limit = min(grown(max(own_unit, _FINE_ERROR, inherited.activations)), USELESS_LIMIT)
            # The same integers in another dtype have other bits.
            of_integers = LEAST_ERROR * (pair.a.dtype != pair.b.dtype)
            pair.limit = of_integers if _is_whole(pair) else limit
        elif kind == ACTIVATIONS and _is_whole(pair):
            # Indices, as of a maximum, change wholly or not at all.
            pair.limit = 2.0 if forward else 0.0
            continue
        elif kind == ACTIVATIONS:
            pair.limit = grown(max(floor, _OF_AN_UNSEEN_LAYER * unseen * unit, forward))
        elif kind in (ACTIVATION_GRADIENTS, GRADIENTS):
            smooth = grown(max(floor, _OF_A_LONG_SUM, forward))
            pair.limit = max(smooth, grown(backward), _switches(switching, inherited.exposure))
            if pair.error > smooth and _is_multiple(pair):
                pair.limit = min(pair.limit, max(smooth, _largest_factor(switching, backward)))
            if inherited.exposure and forward >= _CHAOTIC * unit:
                pair.limit = max(pair.limit, _ANY_DIRECTION)
            backward = max(backward, min(pair.error, pair.limit))
            continue
        else:
            continue
        passed_on = min(pair.error, pair.limit)
        forward, switching = max(forward, passed_on), max(switching, passed_on)
    return switching


def follow_noise(pairs: list[Pair], noise: dict[Key, float], unit: float, excess: float) -> None:
    """Replaces the limits by a multiple of a harmless run's errors, where that run has any.

    `excess` is how many times larger than its errors those of the incoming weights were.
    """
    by_chance = 0.0
    for pair in pairs:
        harmless = noise.get(pair.key, 0.0)
        if not math.isfinite(harmless) or pair.key.kind == INPUTS or pair.is_update:
            continue
        if pair.key.kind == ACTIVATIONS and pair.error:
            # The harmless run may have had no switch by chance.
            by_chance = min(max(by_chance, _switches(pair.error)), _ONE_SWITCH)
        limit = _OVER_NOISE * max(excess, 1) * harmless
        # A few values can agree by chance, and float32's errors depend too much on the kernel.
        if unit > FLOAT32 and harmless > unit / 4 and pair.elements >= _MANY_ELEMENTS:
            is_backward = pair.key.kind in (ACTIVATION_GRADIENTS, GRADIENTS)
            pair.limit = max(limit, by_chance * is_backward)
            excess = max(excess, min(pair.error, pair.limit) / harmless)
        else:
            pair.limit = max(pair.limit, limit)


def typical(errors: Iterable[float]) -> float:
    """The median, or zero."""
    return statistics.median([*errors] or [0.0])


def _switches(forward_error: float, exposure: float = 0.0) -> float:
    """The error that switched ReLUs may give a gradient.

    In a small layer a switch is rare and weighs much. Each step is another chance of one, so the
    limit grows with `exposure`, the sum of the earlier steps' errors.
    """
    if not forward_error:
        return 0.0
    few = _FEW_SWITCHES * math.sqrt(forward_error + exposure)
    return min(few, _ONE_SWITCH + _MANY_SWITCHES * math.sqrt(forward_error))


def _largest_factor(forward_error: float, backward_error: float) -> float:
    """How far from 1 rounding may take a factor between two gradients."""
    if not backward_error:  # The loss's own gradient may be a difference of nearly equal values.
        return _switches(forward_error)
    by_clipping = min(_switches(forward_error), _FACTOR_FROM_CLIPPING)
    from_forward = _FACTOR_FROM_FORWARD * forward_error
    return max(by_clipping, from_forward, _FACTOR_FROM_BACKWARD * backward_error)


def _is_multiple(pair: Pair) -> bool:
    is_large = pair.elements >= _MANY_ELEMENTS
    return is_large and pair.error_apart_from(pair.factor) < _APART_FROM_A_FACTOR * pair.error


def _is_whole(pair: Pair) -> bool:
    return not any("float" in each.dtype or "complex" in each.dtype for each in (pair.a, pair.b))
