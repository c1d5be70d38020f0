"""Where curves part, and whether rounding explains it.

Rounding errors start tiny and grow over many steps. So an error is held against the largest one
that any curve had at an earlier step.
"""

import functools
import math
from collections.abc import Iterable
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tallyboard._analysis.diff import rounding, tags
from tallyboard._analysis.diff.curves import Curve
from tallyboard._analysis.diff.result import DIFFERENT, ROUNDING, SCALARS, Comparison, Point

Floats: TypeAlias = NDArray[np.float64]
Steps: TypeAlias = NDArray[np.int64]

# float32 sums in another order stay below this.
_FIRST_LIMIT = 5e-5
# One ReLU or one sign in Adam that falls the other way turns an error into about its square root.
_GROWTH, _GROWTH_IN_GRADIENTS = 3.0, 20.0
# Adam moves a bias before a batch norm by rounding noise alone, and only an evaluation feels that.
_IN_AN_EVALUATION = 0.03
_OVER_NOISE, _POINTS_AHEAD = 5.0, 3
_USELESS_LIMIT = 0.5
# An accuracy moves in whole samples. Rounding may change so many of them.
_SAMPLES = 2.5
_POINTS_SHOWN = 200


class _Judged(NamedTuple):
    curve: Curve
    # The curve's steps in the unit of the other curves.
    moments: Steps
    limits: Floats


class _Peak:
    """The largest error so far, as a function of the step."""

    def __init__(self, series: Iterable[tuple[Steps, Floats]]) -> None:
        rises = [(np.empty(0, np.int64), np.empty(0))]
        for steps, errors in series:
            peaks = np.maximum.accumulate(np.where(np.isfinite(errors), errors, 0))
            rising = np.flatnonzero(np.diff(peaks, prepend=0))
            rises.append((steps[rising], peaks[rising]))
        steps, peaks = map(np.concatenate, zip(*rises, strict=True))
        order = steps.argsort()
        self._steps, self._peaks = steps[order], np.maximum.accumulate(np.append(0, peaks[order]))

    def before(self, steps: Steps) -> Floats:
        return self._peaks[self._steps.searchsorted(steps)]

    def through(self, steps: Steps) -> Floats:
        return self._peaks[self._steps.searchsorted(steps, "right")]


def judge_curves(curves: list[Curve], rtol: float | None) -> Comparison:
    """The verdict on the curves. `rtol` is a fixed limit, in place of the one that grows."""
    comparison = Comparison()
    if not any(curve.errors.any() for curve in curves):
        return comparison
    longest = max(curves, key=lambda curve: curve.steps[-1])
    timed = [(curve, _moments(curve, longest)) for curve in curves]
    if rtol is None:
        judged = _with_growing_limits(timed)
    else:
        judged = [_Judged(curve, at, np.full(len(at), rtol)) for curve, at in timed]
    if not _blame(comparison, DIFFERENT, [(j, j.curve.errors > j.limits) for j in judged]):
        _blame(comparison, ROUNDING, [(j, j.curve.errors > 0) for j in judged])
        _describe_drift(comparison, judged, has_fixed_limit=rtol is not None)
    return comparison


def _moments(curve: Curve, longest: Curve) -> Steps:
    """A curve that counts epochs gets the steps that training had reached at its wall times."""
    if curve.steps[-1] >= longest.steps[-1] / 2 or curve.errors.max() == 0:
        return curve.steps
    reached = longest.steps[(longest.times.searchsorted(curve.times, "right") - 1).clip(0)]
    is_interleaved = curve.times[0] <= longest.times[-1] or "epoch" in curve.tag.lower()
    counts_epochs = is_interleaved and curve.steps[-1] < reached[-1] / 2 - 1
    return np.maximum.accumulate(reached) if counts_epochs else curve.steps


def _with_growing_limits(timed: list[tuple[Curve, Steps]]) -> list[_Judged]:
    metrics = [(curve, at) for curve, at in timed if not _is_of_one_tensor(curve)]
    tensors = [(curve, at) for curve, at in timed if _is_of_one_tensor(curve)]
    errors = [(at, curve.errors / _cancellation(curve)) for curve, at in metrics]
    peak = _Peak([*errors, _typical_errors(tensors)])

    @functools.cache
    def rounds_from() -> float:
        steps = (at[(curve.errors > 0) & (curve.errors <= _FIRST_LIMIT)] for curve, at in timed)
        return min((int(each[0]) for each in steps if len(each)), default=math.inf)

    def judged(curve: Curve, at: Steps) -> _Judged:
        # A schedule does not feel the drift of other curves.
        is_schedule = tags.is_learning_rate(curve.tag)
        earlier = (_Peak([(at, curve.errors)]) if is_schedule else peak).before(at)
        limits = np.maximum(_FIRST_LIMIT, _GROWTH * np.sqrt(earlier))
        if tags.is_of_gradients(curve.tag):
            # Rounding in a step's forward pass switches ReLUs in the same step's backward pass.
            forward = np.maximum(earlier, rounding.FLOAT32 * (at >= rounds_from()))
            limits = np.maximum(limits, _GROWTH_IN_GRADIENTS * np.sqrt(forward))
        if tags.is_of_an_evaluation(curve.run, curve.tag):
            limits = np.maximum(limits, _IN_AN_EVALUATION * (earlier > 0))
        limits = limits * _cancellation(curve)
        if curve.noise is not None:
            limits = np.maximum(limits, _OVER_NOISE * _errors_around(curve.noise, curve.steps))
        if (curve.errors > limits).any():
            limits = np.maximum(limits, np.where(earlier > 0, _whole_samples(curve), 0))
        return _Judged(curve, at, limits)

    return [judged(*each) for each in metrics] + _by_majority([judged(*each) for each in tensors])


def _errors_around(noise: Curve, steps: Steps) -> Floats:
    """One point of a harmless run can agree by chance, so all before it and a few after count."""
    ahead = noise.steps.take(noise.steps.searchsorted(steps) + _POINTS_AHEAD, mode="clip")
    return _Peak([(noise.steps, noise.errors)]).through(ahead)


def _is_of_one_tensor(curve: Curve) -> bool:
    return curve.values is None or tags.is_of_one_tensor(curve.tag)


def _cancellation(curve: Curve) -> Floats | float:
    """Near a crossing of zero, a relative error is so many times larger than elsewhere."""
    if curve.values is None or not (curve.values[0] < 0).any() or not (curve.values[0] > 0).any():
        return 1.0
    sizes = np.nan_to_num(np.maximum(*np.abs(curve.values)), posinf=0)
    return np.asarray(np.median(sizes) / np.where(sizes > 0, sizes, np.inf)).clip(1)


def _whole_samples(curve: Curve) -> Floats | float:
    """The error of a few samples, if the values are all multiples of one unit."""
    if curve.values is None or len(levels := np.unique(curve.values)) < 4:
        return 0.0
    with np.errstate(all="ignore"):
        gaps = np.diff(levels)
        multiples = gaps / gaps.min()
        if not (np.abs(multiples - multiples.round()) < 0.01).all():
            return 0.0
        return np.nan_to_num(_SAMPLES * gaps.min() / np.maximum(*np.abs(curve.values)))  # type: ignore[no-any-return]


def _typical_errors(timed: list[tuple[Curve, Steps]]) -> tuple[Steps, Floats]:
    """For each step, the geometric mean of the errors that are not zero."""
    moments = np.concatenate([np.empty(0, np.int64), *(at for _, at in timed)])
    errors = np.concatenate([np.empty(0), *(curve.errors for curve, _ in timed)])
    differs = (errors > 0) & np.isfinite(errors)
    steps, which = np.unique(moments[differs], return_inverse=True)
    return steps, np.exp(np.bincount(which, np.log(errors[differs])) / np.bincount(which))


def _by_majority(judged: list[_Judged]) -> list[_Judged]:
    """Excuses a step's tensors if most of those that differ do so by rounding.

    Some gradients are nothing but rounding noise, such as that of a bias before a normalization.
    They and their weights differ wholly between any two runs that round differently.
    """
    if not judged:
        return []
    steps, which = np.unique(np.concatenate([j.moments for j in judged]), return_inverse=True)
    differing = np.bincount(which, np.concatenate([j.curve.errors > 0 for j in judged]))
    beyond = np.bincount(which, np.concatenate([j.curve.errors > j.limits for j in judged]))
    is_excused = (beyond > 0) & (2 * beyond < differing)
    for curve, moments, limits in judged:
        excused = is_excused[steps.searchsorted(moments)] & np.isfinite(curve.errors)
        limits[excused & (curve.errors > limits)] = np.inf
    return judged


def _blame(
    comparison: Comparison, verdict: str, marked: list[tuple[_Judged, NDArray[np.bool_]]]
) -> bool:
    """Names the first marked point, if there is one."""
    firsts = [(judged, int(marks.argmax())) for judged, marks in marked if marks.any()]
    if not firsts:
        return False

    def rank(first: tuple[_Judged, int]) -> tuple[int, bool, bool, float]:
        (curve, moments, _), index = first
        is_rescaled = moments is not curve.steps
        return moments[index], is_rescaled, _is_of_one_tensor(curve), -curve.errors[index]

    (judged, index), *others = sorted(firsts, key=rank)
    start = max(index - _POINTS_SHOWN // 2, 0)
    shown = range(start, min(start + _POINTS_SHOWN, len(judged.limits)))
    comparison.blame(verdict, [_point(judged, each) for each in shown], index - start)
    comparison.run = judged.curve.run
    comparison.also = [j.curve.tag for j, i in others if j.moments[i] == judged.moments[index]]
    return True


def _point(judged: _Judged, index: int) -> Point:
    curve, step = judged.curve, int(judged.curve.steps[index])
    remark = "histograms"
    if curve.values is not None:
        a, b = (values[index] for values in curve.values)
        digits = next((n for n in (6, 9) if f"{a:.{n}g}" != f"{b:.{n}g}" or a == b), 17)
        remark = f"A {a:.{digits}g}, B {b:.{digits}g}"
    error, limit = float(curve.errors[index]), float(judged.limits[index])
    return Point(step, SCALARS, curve.tag, f"step {step}", error, limit, remark)


def _describe_drift(comparison: Comparison, judged: list[_Judged], has_fixed_limit: bool) -> None:
    assert comparison.point is not None
    metrics = [j for j in judged if tags.is_loss(j.curve.tag)]
    metrics = metrics or [j for j in judged if not _is_of_one_tensor(j.curve)] or judged
    worst = max((j.curve for j in metrics), key=lambda curve: curve.errors.max())
    if error := worst.errors.max():
        step = worst.steps[worst.errors.argmax()]
        comparison.hints.append(f"The error of {worst.tag} is largest at step {step}: {error:.2g}.")
    # A limit that is infinite, or large near a crossing of zero, says nothing of later points.
    lasting = [(j.moments, np.minimum.accumulate(j.limits[::-1])[::-1]) for j in metrics]
    useless = [at[limits >= _USELESS_LIMIT] for at, limits in lasting]
    if not has_fixed_limit:
        comparison.drift_step = min((int(at[0]) for at in useless if len(at)), default=None)
    first = min(j.moments[(j.curve.errors > 0).argmax()] for j in judged if j.curve.errors.any())
    comparison.could_hide[SCALARS] = float(
        max(limits.take(at.searchsorted(first), mode="clip") for at, limits in lasting)
    )
