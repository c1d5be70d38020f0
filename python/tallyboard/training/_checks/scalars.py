"""The rules for spikes and NaN, applied to the curves of a log that no Monitor has checked."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tallyboard._reading.listener import some
from tallyboard._snapshot.finding import NOTE, WARNING, Finding
from tallyboard.training._checks.advice import AFTER_NAN_IN_A_LOSS, AFTER_SPIKE
from tallyboard.training._checks.curve import COOL_DOWN, WORRYING_RISE, Curve
from tallyboard.training._checks.names import DIVERGENCE, SPIKES
from tallyboard.training._loop.metrics import is_loss

# A metric that ends with this many NaN has stopped working. Fewer are routine, as in the gradient
# norm of a step that a GradScaler skips. A spike of this many points is more than a hard batch.
_LASTING = 3


class Points(NamedTuple):
    """A tag's scalars, in the order of logging."""

    steps: NDArray[np.int64]
    values: NDArray[np.float64]


class _Spike(NamedTuple):
    """`end` is the first step at which the loss was usual again, if there is one."""

    start: int
    end: int | None
    tag: str
    step: int
    peak: float
    typical: float
    is_grave: bool

    def covers(self, step: int) -> bool:
        return self.start <= step and (self.end is None or step < self.end)


def findings_in(curves: Mapping[str, Points]) -> list[Finding]:
    """The findings of one run, by step. Curves that go wrong together share one."""
    findings = _divergences(curves)
    diverged = [finding.step for finding in findings if finding.level == WARNING]
    spikes = [spike for tag in filter(is_loss, curves) for spike in _spikes(tag, curves[tag])]
    told: list[_Spike] = []
    for spike in sorted(spikes, key=lambda each: (not each.is_grave, each.start, len(each.tag))):
        is_told = any(other.covers(spike.start) for other in told)
        if not is_told and not any(map(spike.covers, diverged)):
            told.append(spike)
    return sorted([*findings, *map(_of_spike, told)], key=lambda finding: finding.step)


def _divergences(curves: Mapping[str, Points]) -> list[Finding]:
    """At most one warning, and one note about the tags that went wrong before it or without it."""
    has_loss = any(map(is_loss, curves))
    grave: dict[str, int] = {}
    others: dict[str, int] = {}
    for tag, (_, values) in curves.items():
        if not len(bad := np.flatnonzero(~np.isfinite(values))):
            continue
        # The best loss so far starts at infinity.
        start = int(np.argmin(np.isinf(values)))
        later = bad[bad >= start]
        may_be_loss = is_loss(tag) or (not has_loss and bool(np.isnan(values).any()))
        has_stopped = len(bad) < len(values) and not np.isfinite(values[-_LASTING:]).any()
        # A result of `add_hparams` is one point at step 0, wherever training went wrong.
        is_result = len(values) == 1 and ("hparam" in tag or not is_loss(tag))
        if len(later) and not is_result and (may_be_loss or has_stopped):
            grave[tag] = int(later[0])
        else:
            others[tag] = int(bad[0])
    if not grave:
        return [_of_bad_values(curves, others, is_grave=False)] if others else []
    warning = _of_bad_values(curves, grave, is_grave=True)
    others = {tag: i for tag, i in others.items() if curves[tag].steps[i] < warning.step}
    return [warning, _of_bad_values(curves, others, is_grave=False)] if others else [warning]


def _of_bad_values(curves: Mapping[str, Points], firsts: dict[str, int], is_grave: bool) -> Finding:
    """`firsts` has the index of each tag's first value that is not finite."""
    tag, *rest = sorted(firsts, key=lambda t: (not is_loss(t), curves[t].steps[firsts[t]], len(t)))
    (steps, values), first = curves[tag], firsts[tag]
    step, bad = int(steps[first]), np.count_nonzero(~np.isfinite(values[first:]))
    message = f"at step {step}: {tag!r} is {values[first]}"
    if (count := len(values) - first) > 1:
        message += f", and {bad:,} of its {count:,} values from there on are not finite"
    if rest:
        message += f". Such values are also in {some(map(repr, rest), len(rest))}"
    if is_grave:
        message = f"divergence {message}. {AFTER_NAN_IN_A_LOSS}"
    return Finding(DIVERGENCE, WARNING if is_grave else NOTE, tag, step, message)


def _spikes(tag: str, points: Points) -> Iterator[_Spike]:
    """A spike lasts until the loss has come down again, and is judged by its peak."""
    is_finite = np.isfinite(points.values)
    steps, values = points.steps[is_finite], points.values[is_finite]
    curve, last_end = Curve(), 0
    for start, value in enumerate(values.tolist()):
        if curve.is_usual(value):
            continue
        typical = curve.typical
        if not curve.is_spike(value) or typical is None or value < typical or start < last_end:
            continue
        is_down = values[start:] < (typical + value) / 2
        last_end = start + int(is_down.argmax() if is_down.any() else COOL_DOWN)
        top = start + int(values[start:last_end].argmax())
        if (peak := float(values[top])) - typical > WORRYING_RISE * abs(typical):
            end = int(steps[last_end]) if is_down.any() else None
            is_grave = curve.is_grave(peak, lasts=min(last_end, len(values)) - start >= _LASTING)
            yield _Spike(int(steps[start]), end, tag, int(steps[top]), peak, typical, is_grave)


def _of_spike(spike: _Spike) -> Finding:
    start, end, tag, step, peak, typical, is_grave = spike
    when = "" if step == start else f" at step {step}"
    message = f"spike at step {start}: {tag!r} is {peak:.4g}{when}, and was about {typical:.4g}. "
    message += "It did not come down again." if end is None else f"It was down again at step {end}."
    if is_grave:
        return Finding(SPIKES, WARNING, tag, start, f"{message} {AFTER_SPIKE}")
    return Finding(SPIKES, NOTE, tag, start, message)
