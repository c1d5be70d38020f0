"""Finds NaN and infinite values, and the tensor in which they began."""

import math
from collections.abc import Callable
from typing import NamedTuple

from tallyboard._snapshot.finding import NOTE, WARNING, Finding
from tallyboard._snapshot.rows import ACTIVATION_GRADIENTS, ACTIVATIONS, WEIGHTS, Key
from tallyboard._snapshot.snapshot import Snapshot
from tallyboard.training._checks.advice import AFTER_NAN_IN_A_LOSS, AFTER_NAN_IN_A_METRIC
from tallyboard.training._checks.blame import Recording
from tallyboard.training._checks.names import DIVERGENCE
from tallyboard.training._loop.metrics import is_loss

_USE_RECORDER = ". With flight_recorder=50, this warning would name the layer where it began"


class _Fault(NamedTuple):
    subject: str
    description: str
    step: int
    # None for a metric.
    kind: str | None = None


class Divergence:
    """Keeps the faults of a step until that step has been written.

    Each metric gets one finding. Of a step's tensors only the first does, since one bad layer
    spoils all that follows it. If the Monitor `raises`, a fault is found again each time.
    """

    def __init__(self, raises: bool, has_layers: bool, has_recorder: bool) -> None:
        self.raises, self._has_recorder, self._has_loss = raises, has_recorder, False
        self._advice = _USE_RECORDER if has_layers and not has_recorder else ""
        self._faults: list[_Fault] = []
        # The subjects that get no further finding.
        self.reported: set[str] = set()
        self._excused: set[tuple[str, int]] = set()
        self.restart()

    def restart(self) -> None:
        """Makes every fault new again, for training that has gone back to a checkpoint."""
        self.reported.clear()
        self._weights_are_reported = False
        self._bad_losses: set[str] = set()
        # The last step whose tensors were all finite, and the first fault in training since then.
        self._clean_step: int | None = None
        self._spoiled_step: int | None = None
        # Whether the last tensors of training had faults whose source cannot be known.
        self.has_spread = False

    @property
    def has_findings(self) -> bool:
        """Whether `take_findings` would give any."""
        return any(fault.subject not in self.reported for fault in self._faults)

    @property
    def has_told_of_loss(self) -> bool:
        """Whether a loss in training has had a warning, and has not been finite for long since."""
        return not self._bad_losses.isdisjoint(self.reported)

    def excuse(self, name: str, step: int) -> None:
        """Says that this metric, at a step that is about to be examined, is no fault."""
        self._excused.add((name, step))

    def examine_training(self, snapshot: Snapshot, previous_step: int | None) -> None:
        """Notes the faults of a training step. `previous_step` is the step reported before it."""
        step, tensors = snapshot.step, _tensor_faults(snapshot, "")
        metrics = [
            f for f in _metric_faults(snapshot, "") if (f.subject, step) not in self._excused
        ]
        self._excused = {each for each in self._excused if each[1] != step}
        bad_losses = self._losses_among(metrics, snapshot)
        self._bad_losses |= bad_losses
        loss_is_bad = bool(bad_losses)
        if snapshot.rows:
            self.has_spread = bool(tensors) and not self._knows_source(
                snapshot, next(iter(tensors)), loss_is_bad, previous_step
            )
        if loss_is_bad or any(key.kind != ACTIVATIONS for key in tensors):
            self._spoiled_step = step if self._spoiled_step is None else self._spoiled_step
        elif snapshot.rows:
            self._clean_step, self._spoiled_step = step, None
        hides_source = bool(tensors) and self.has_spread
        if hides_source or not snapshot.of_kind(ACTIVATIONS):
            metrics = [
                self._with_advice(each) if each.subject in bad_losses else each for each in metrics
            ]
        if not hides_source:
            self._add([*tensors.values()], metrics)
        elif loss_is_bad or self.has_told_of_loss:  # The loss has the one finding.
            self._add([], metrics)
            self._weights_are_reported |= any(key.kind == WEIGHTS for key in tensors)
        else:
            self._add([self._with_advice(_spread_fault(tensors, step))], metrics)

    def examine(self, snapshot: Snapshot, prefix: str = "") -> None:
        """Notes the faults of anything but a training step."""
        self._add([*_tensor_faults(snapshot, prefix).values()], _metric_faults(snapshot, prefix))

    def take_findings(self, replay: Callable[[int], Recording] | None = None) -> list[Finding]:
        """The faults that are new since the last call, causes first.

        `replay` gives the flight recorder's steps, which explain the first.
        """
        faults, self._faults = self._faults, []
        firsts = {fault.subject: fault for fault in reversed(faults)}
        new = [f for f in faults if f is firsts[f.subject] and f.subject not in self.reported]
        is_follow_up = self.has_told_of_loss and bool(new) and new[0].kind is not None
        if not self.raises:
            self.reported.update(fault.subject for fault in new)
            self._weights_are_reported |= any(fault.kind == WEIGHTS for fault in new)
        if is_follow_up:
            subject, description, step, _ = new[0]
            message = f"at step {step}, {description}, and all that is computed before it is finite"
            # The recorder has named the source in the loss's warning.
            return [] if self._has_recorder else [Finding(DIVERGENCE, NOTE, subject, step, message)]
        told = new[:1] if new and new[0].kind else [fault for fault in new if not fault.kind]
        return [self._finding(fault, replay if fault is told[0] else None) for fault in told]

    def _finding(self, fault: _Fault, replay: Callable[[int], Recording] | None) -> Finding:
        subject, description, step, kind = fault
        message = f"divergence at step {step}: {description}. "
        is_in_training = kind is not None or subject in self._bad_losses
        if replay is not None:
            recording = replay(step)
            subject = recording.with_culprit(subject)
            message += f"{recording.explanation()} "
        message += AFTER_NAN_IN_A_LOSS if is_in_training else AFTER_NAN_IN_A_METRIC
        return Finding(DIVERGENCE, WARNING, subject, step, message)

    def _add(self, tensors: list[_Fault], metrics: list[_Fault]) -> None:
        """The metrics are computed after the forward pass, and before all else."""
        tensors = [] if self._weights_are_reported else tensors
        self._faults += [fault for fault in tensors if fault.kind == ACTIVATIONS]
        self._faults += metrics
        self._faults += [fault for fault in tensors if fault.kind != ACTIVATIONS]

    def _losses_among(self, faults: list[_Fault], snapshot: Snapshot) -> set[str]:
        """In a run where no metric's name says that it is the loss, any NaN may be the loss."""
        self._has_loss = self._has_loss or any(map(is_loss, snapshot.metrics))
        names = [fault.subject for fault in faults]
        if self._has_loss:
            return set(filter(is_loss, names))
        return {name for name in names if snapshot.metrics[name] not in (math.inf, -math.inf)}

    def _with_advice(self, fault: _Fault) -> _Fault:
        return fault._replace(description=fault.description + self._advice)

    def _knows_source(
        self, snapshot: Snapshot, first: Key, loss_is_bad: bool, previous_step: int | None
    ) -> bool:
        """Whether the first bad tensor is where the fault began.

        One bad update spoils the weights of all layers. From then on, the first bad tensor is
        merely the first that is computed.
        """
        if loss_is_bad and first.kind != ACTIVATIONS:
            return False
        weights = {key: stats for key, _, stats in snapshot.statistics() if key.kind == WEIGHTS}
        if weights and not any(stats.not_finite for stats in weights.values()):
            return True
        if self._spoiled_step is not None and self._spoiled_step < snapshot.step:
            return False
        if previous_step is None or self._clean_step in (previous_step, snapshot.step):
            return True
        # The step before was not measured. Is anything finite that a bad update would have spoiled?
        if first.kind != ACTIVATIONS and any(map(is_loss, snapshot.metrics)):
            return True
        # An update spoils only the rows of an embedding that were used, and a batch may miss them.
        partly_spoiled = {key.layer for key, of in weights.items() if of.not_finite and of.num}
        for key, row, _ in snapshot.statistics():
            if key == first:
                break
            if key.kind == ACTIVATIONS and key.layer in partly_spoiled:
                continue
            if key.kind != ACTIVATION_GRADIENTS and (row.is_trained or key.kind != ACTIVATIONS):
                return True
        return False


def _metric_faults(snapshot: Snapshot, prefix: str) -> list[_Fault]:
    return [
        _Fault(prefix + name, f"{prefix + name!r} is {value}", snapshot.step)
        for name, value in snapshot.metrics.items()
        if isinstance(value, float) and not math.isfinite(value)
    ]


def _tensor_faults(snapshot: Snapshot, prefix: str) -> dict[Key, _Fault]:
    faults = {}
    for key, _, stats in snapshot.statistics():
        # The gradients of activations carry a GradScaler's scale, and overflow at times by design.
        if stats.not_finite and key.kind != ACTIVATION_GRADIENTS:
            subject = prefix + key.tag
            counts = f"{stats.nan_count} NaN and {stats.inf_count} infinite values"
            faults[key] = _Fault(subject, f"{subject!r} has {counts}", snapshot.step, key.kind)
    return faults


def _spread_fault(tensors: dict[Key, _Fault], step: int) -> _Fault:
    description = f"NaN or infinite values from an earlier step are in {len(tensors)} tensors"
    return _Fault("the model", description, step, list(tensors)[-1].kind)
