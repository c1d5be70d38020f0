"""The checks for mistakes, together."""

from collections.abc import Callable

from tallyboard._snapshot.finding import NOTE, WARNING, Finding
from tallyboard.training._checks.mistakes import data, flow, modes, order, ranks, settings, wiring
from tallyboard.training._checks.mistakes.check import Check, Verdict
from tallyboard.training._checks.mistakes.facts import Inspection, Request
from tallyboard.training._checks.mistakes.history import History
from tallyboard.training._checks.names import MISTAKE_NOTES

_NOTHING_TRAINS = {"optimizer-mismatch", "never-stepped", "cleared-before-step"}
_NOTHING_TRAINS |= {"learning-rate-zero", "float16-epsilon"}
# A check stays silent once a mistake has been found that would explain what it sees.
_CAUSES = {
    "not-optimized": {"optimizer-mismatch"},
    "no-gradient": _NOTHING_TRAINS | {"updates-lost"},
    "updates-lost": _NOTHING_TRAINS | {"clipped-while-scaled"},
}


class Mistakes:
    """Each check gives one finding at most. A skipped one runs too, as it may explain others."""

    def __init__(self) -> None:
        history = self.history = History()
        self._flow = flow.Flow(history)
        self._eval_mode = modes.TrainedInEvalMode(history)
        # Causes come before their consequences.
        self._checks: list[Check] = [
            settings.Float16Epsilon(history),
            settings.LearningRateZero(history),
            wiring.OptimizerMismatch(history),
            wiring.NeverStepped(history),
            wiring.NotOptimized(history),
            wiring.HiddenParameter(history),
            order.ClearedBeforeStep(history),
            order.GradientsNotCleared(history),
            order.GradientsNotClearedByHand(history),
            order.ClippedAfterStep(history),
            order.ClippedWhileScaled(history),
            settings.UpdatesLost(history),
            flow.NoGradient(history, self._flow),
            data.SoftmaxTwice(history),
            self._eval_mode,
            modes.ValidatedInTrainMode(history),
            ranks.ReplicasDiffer(history),
            ranks.RanksShareData(history),
            flow.Frozen(history, self._flow),
            flow.Unused(history, self._flow),
            modes.FrozenNormDrifts(history),
            settings.OptimizerStateLost(history),
            data.BatchRepeats(history),
            data.InputScale(history),
        ]
        self.found: set[str] = set()

    @property
    def wants_more(self) -> bool:
        """Whether a check has a suspicion that the next batch may settle."""
        return any(check.wants_more for check in self._checks)

    def request(self, is_thorough: bool) -> Request:
        """What the probes are to look at in the coming batch."""
        history = self.history
        if not is_thorough:
            return Request(False, frozenset(), not history.optimizers, False, None)
        # Until the first update, every norm is wanted, to tell steps that a GradScaler skips.
        settled = frozenset(history.with_nonzero_gradient if history.is_training else ())
        has_strays = not history.optimized.issuperset(history.with_gradient)
        return Request(True, settled, has_strays, self._flow.wants_layers, self._flow.trace)

    def note_evaluation_after_training_mode(self) -> None:
        """Eval mode is then what an evaluation has left, even in the first training step."""
        self._eval_mode.was_evaluated_first = True

    def see(self, seen: Inspection) -> list[Finding]:
        """The findings that need no value."""
        self.history.see(seen)
        self._flow.see(seen)
        return self._ask(seen, lambda check: check.see(seen))

    def see_values(self, seen: Inspection) -> list[Finding]:
        """The other findings."""
        self.history.see_values(seen)
        self._flow.see_values(seen)
        return self._ask(seen, lambda check: check.see_values(seen))

    def _ask(self, seen: Inspection, ask: Callable[[Check], Verdict | None]) -> list[Finding]:
        findings = []
        for check in [*self._checks]:
            if (verdict := ask(check)) is None:
                continue
            name, is_note = check.name, verdict.is_note or check.name in MISTAKE_NOTES
            self._checks.remove(check)
            if self.found.isdisjoint(_CAUSES.get(name, ())):
                if not is_note:
                    self.found.add(name)
                message = f"{name} at step {seen.step}: {verdict.message}"
                findings.append(
                    Finding(name, NOTE if is_note else WARNING, verdict.subject, seen.step, message)
                )
        return findings
