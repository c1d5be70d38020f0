"""The checks that give warnings, together."""

import math
from collections.abc import Callable
from typing import Any

from tallyboard import _native
from tallyboard._errors import attempt
from tallyboard._snapshot.finding import NOTE, WARNING, Finding
from tallyboard._snapshot.snapshot import Snapshot, Snapshots
from tallyboard.training._checks.advice import AFTER_SPIKE, AFTER_STALL
from tallyboard.training._checks.blame import Recording
from tallyboard.training._checks.curve import COOL_DOWN, WORRYING_RISE
from tallyboard.training._checks.divergence import Divergence
from tallyboard.training._checks.layers.alarms import LayerFinding
from tallyboard.training._checks.names import SPIKES, STALLED_SCALER
from tallyboard.training._checks.scaler import TOO_MANY_SKIPPED, LossScale
from tallyboard.training._checks.spikes import Outlier, Spikes
from tallyboard.training._loop.metrics import is_gradient_norm, is_loss
from tallyboard.training._loop.rates import Origin
from tallyboard.training._topics import Topics


class Checks:
    """Spikes and the loss scale are checked at every step, and tensors when they are measured."""

    def __init__(self, divergence: Divergence, spikes: Spikes, scale: LossScale | None) -> None:
        self.divergence, self.spikes, self.scale = divergence, spikes, scale
        self.stalls: list[tuple[int, str]] = []
        # A fault in a layer may show as both of these, and gets only the first warning.
        self._blaming_spike: tuple[int, str] | None = None
        self._alarm_step: int | None = None
        # Whether a mistake has been named that makes every update too large.
        self._overshoots = False
        # For each gradient norm: the last step at which it overflowed, and how many in a row did.
        self._overflows: dict[str, tuple[int, int]] = {}

    def restart(self) -> None:
        """Forgets the recent steps, for training that has gone back to a checkpoint."""
        self._blaming_spike = self._alarm_step = None
        for check in (self.divergence, self.spikes, self.scale):
            if check is not None:
                check.restart()

    def check_scale(self, scale: float, good_steps: float | None, origin: Any) -> None:
        """Takes the scaler's state at the report that `origin` describes."""
        step = Origin(*origin).step
        if self.scale is not None and (stall := self.scale.follow(scale, good_steps, step)):
            self.stalls.append((step, stall))

    def add_outliers(self, snapshots: Snapshots, logged: Topics, reports: int) -> bool:
        """Adds each metric that is an outlier to the snapshot of its step, with its learning rates.

        Returns whether a new spike has begun.
        """
        outliers, self.spikes.outliers, is_new = self.spikes.outliers, [], False
        for outlier in outliers:
            name = attempt("", _native.EventLog.check_tag, outlier.name)
            if isinstance(name, Exception):
                continue
            step, rates, previous_step, previous_rates = outlier.origin
            snapshots[step].metrics[name] = outlier.value
            unlogged = snapshots[step].unlogged_metrics
            (unlogged.discard if "metrics" in logged else unlogged.add)(name)
            if self._is_skipped_overflow(outlier):
                self.divergence.excuse(name, step)
                continue
            if outlier.typical is not None and "learning_rates" in logged:
                for each, later in (previous_step, previous_rates), (step, rates):
                    if each is not None and later is not None:
                        snapshots[each].learning_rates |= later()
            is_new |= self.spikes.starts_new_spike(outlier, reports)
        return is_new

    def expect_consequences(self, told: list[Finding]) -> None:
        """The spikes and alarms that these findings explain will only be notes."""
        self._overshoots |= any(each.check == "gradients-not-cleared" for each in told)

    def take_findings(
        self, replay: Callable[[int], Recording] | None, gradients: Callable[[int], Snapshot]
    ) -> list[Finding]:
        """What is new in training since the last call, divergence first.

        Two snapshots are costly, and are only asked for if a finding needs them: `replay` gives
        the flight recorder's, and `gradients` the gradients as they are now.
        """
        spike, self.spikes.newest = self.spikes.newest, None
        stalls, self.stalls = self.stalls, []
        others = [self._of_stall(*stall, gradients) for stall in stalls]
        findings = self.divergence.take_findings(replay)
        if spike is not None and not findings:
            others += self._of_spike(spike, None if replay is None else replay(spike.origin.step))
        return findings + others

    def joined(self, findings: list[Finding], of_layers: list[LayerFinding]) -> list[Finding]:
        """Adds the layers' findings to those of `take_findings`. A fault keeps one warning."""
        for finding, onset in of_layers:
            if onset is not None:
                step, culprit = self._blaming_spike or (onset.usual_step, None)
                # Weights that have jumped are a better witness than the recorder.
                agrees = onset.jumped is None or onset.jumped.layer == culprit
                if agrees and step > onset.usual_step:
                    continue
                if self._overshoots and onset.jumped is None:
                    finding = finding._replace(level=NOTE)
                self._alarm_step = finding.step
                findings = [f._replace(level=NOTE) if f.check == SPIKES else f for f in findings]
            findings = [*findings, finding]
        return findings

    def _is_skipped_overflow(self, outlier: Outlier) -> bool:
        """Whether this is the gradient norm of an update that was not made, as is routine."""
        name, (step, rates, previous_step, _) = outlier.name, outlier.origin
        if math.isfinite(outlier.value) or not is_gradient_norm(name):
            return False
        if self.scale is not None:  # Too many skipped steps have their own warning.
            return True
        last, count = self._overflows.get(name, (step, 0))
        count = count + 1 if last in (previous_step, step) else 1
        self._overflows[name] = step, count
        return rates is None and count < TOO_MANY_SKIPPED

    def _of_spike(self, spike: Outlier, recording: Recording | None) -> list[Finding]:
        step = spike.origin.step
        is_explained = self._alarm_step is not None and step < self._alarm_step + COOL_DOWN
        findings = _of_spike(spike, recording, may_warn=not (is_explained or self._overshoots))
        if recording and recording.culprit and any(each.level == WARNING for each in findings):
            self._blaming_spike = step, recording.culprit.series.name
        return findings

    def _of_stall(self, step: int, stall: str, gradients: Callable[[int], Snapshot]) -> Finding:
        # A loss that is not finite spoils every gradient, and has had its own warning.
        if self.divergence.has_told_of_loss:
            return Finding(STALLED_SCALER, NOTE, "GradScaler", step, f"at step {step}, {stall}")
        spoiled = (key for key, _, stats in gradients(step).statistics() if stats.not_finite)
        if (key := next(spoiled, None)) is not None:
            stall += f". Going back from the loss, {key.name!r} is the first"
            stall += " whose gradient overflows"
        message = f"at step {step}, {stall}. {AFTER_STALL}"
        return Finding(STALLED_SCALER, WARNING, "GradScaler", step, message)


def _of_spike(spike: Outlier, recording: Recording | None, may_warn: bool) -> list[Finding]:
    """Only the flight recorder can tell a fault from a hard batch, so only it gives a warning."""
    name, value, typical, origin, is_grave = spike
    assert typical is not None
    message = f"spike at step {origin.step}: {name!r} is {value:.4g}, and was about {typical:.4g}."
    subject, is_wrong = str(name), False
    if recording is not None:
        subject, culprit = recording.with_culprit(subject), recording.culprit
        # A hard batch has large gradients too, but ordinary outputs.
        is_wrong = culprit is not None and (culprit.is_output or is_grave)
        if is_loss(name):
            is_wrong = is_grave or (is_wrong and value > typical)
        if is_wrong or culprit is None or culprit.is_output:
            message += f" {recording.explanation()}"
        else:
            subject = str(name)
            message += " The gradients rose too, but no watched output did, as in a hard batch."
    if is_wrong and may_warn:
        return [Finding(SPIKES, WARNING, subject, origin.step, f"{message} {AFTER_SPIKE}")]
    has_risen = is_loss(name) and value - typical > WORRYING_RISE * abs(typical)
    return [Finding(SPIKES, NOTE, subject, origin.step, message)] if has_risen else []
