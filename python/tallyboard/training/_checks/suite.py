"""The checks that give warnings, together."""

from collections.abc import Callable
from typing import Any

from tallyboard import _native
from tallyboard._errors import attempt
from tallyboard._snapshot.finding import WARNING, Finding
from tallyboard._snapshot.snapshot import Snapshot, Snapshots
from tallyboard.training._checks.blame import Recording
from tallyboard.training._checks.divergence import Divergence
from tallyboard.training._checks.names import SPIKES, STALLED_SCALER
from tallyboard.training._checks.scaler import LossScale
from tallyboard.training._checks.spikes import Outlier, Spikes
from tallyboard.training._loop.metrics import is_loss
from tallyboard.training._loop.rates import Origin
from tallyboard.training._topics import Topics

# With no layer to blame, a loss gets a warning if it rises by this share of its usual value.
_WORRYING_RISE = 0.5


class Checks:
    """Spikes and the loss scale are checked at every step, and tensors when they are measured."""

    def __init__(self, divergence: Divergence, spikes: Spikes, scale: LossScale | None) -> None:
        self.divergence, self.spikes, self.scale = divergence, spikes, scale
        self.stalls: list[tuple[int, str]] = []

    def restart(self) -> None:
        """Forgets the recent steps, for training that has gone back to a checkpoint."""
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
            if outlier.typical is not None and "learning_rates" in logged:
                for each, later in (previous_step, previous_rates), (step, rates):
                    if each is not None and later is not None:
                        snapshots[each].learning_rates |= later()
            is_new |= self.spikes.starts_new_spike(outlier, reports)
        return is_new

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
        findings = self.divergence.take_findings()
        if replay is not None and findings:
            first = findings[0]
            findings[0] = first._replace(
                message=f"{first.message}. {replay(first.step).explanation()}"
            )
        elif replay is not None and spike is not None:
            others += _of_spike(spike, replay(spike.origin.step))
        return findings + others

    def _of_stall(self, step: int, stall: str, gradients: Callable[[int], Snapshot]) -> Finding:
        # A loss that is not finite spoils every gradient, and has had its own warning.
        if not any(map(is_loss, self.divergence.reported)):
            spoiled = (key for key, _, stats in gradients(step).statistics() if stats.not_finite)
            if (key := next(spoiled, None)) is not None:
                stall += f". Going back from the loss, {key.name!r} is the first"
                stall += " whose gradient overflows"
        return Finding(STALLED_SCALER, WARNING, "GradScaler", step, f"at step {step}, {stall}")


def _of_spike(spike: Outlier, recording: Recording) -> list[Finding]:
    """A finding only if something seems to be wrong."""
    name, value, typical, origin = spike
    assert typical is not None
    seems_wrong = recording.culprit is not None
    if is_loss(name):
        seems_wrong = value - typical > (0 if seems_wrong else _WORRYING_RISE * abs(typical))
    message = (
        f"spike at step {origin.step}: {name!r} is {value:.4g}, and was about {typical:.4g}. "
        f"{recording.explanation()}"
    )
    return [Finding(SPIKES, WARNING, str(name), origin.step, message)] if seems_wrong else []
