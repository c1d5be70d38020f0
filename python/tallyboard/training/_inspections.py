"""Decides which batches are inspected for mistakes, and takes their facts to the checks."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING

from tallyboard._errors import OnceWarner
from tallyboard._snapshot.finding import Finding
from tallyboard.training._checks import names
from tallyboard.training._checks.mistakes.facts import Inspection
from tallyboard.training._checks.mistakes.suite import Mistakes
from tallyboard.training._loop.clock import Clock
from tallyboard.training._loop.inspection_plan import InspectionPlan
from tallyboard.training._probes.unobserved import unobserved

if TYPE_CHECKING:
    from tallyboard.training._probes.inspection.inspector import Arrival, Inspector

# How often the model's calls are watched from one evaluation until the next.
_MOST_WAITS = 2


class Inspections:
    """While `is_on` is false, a training report need not call this at all.

    A failure in here gives one warning and ends the inspections, since training must go on.
    """

    def __init__(
        self, inspector: Inspector | None, clock: Clock, checked: set[str], warner: OnceWarner
    ) -> None:
        """`checked` gains the name of each check once it has what it needs."""
        self._inspector, self._clock = inspector, clock
        self._checked, self._warner = checked, warner
        self._mistakes, self._plan = Mistakes(), InspectionPlan()
        self._arrivals: deque[Arrival] = deque()
        self._findings: list[Finding] = []
        self._failure: Exception | None = None
        self.is_on = False
        # Whether the evaluation under way has been looked at, and a call is still to be seen.
        self._has_seen_evaluation = self._awaits_validation = False
        self._is_evaluating, self._evaluations = False, 0

    def arm(self, is_logged: bool) -> None:
        """Prepares for the coming training batch."""
        if is_logged or self.is_on:
            self._guarded(self._arm, is_logged)

    def report(self, step: int) -> None:
        """Takes the report of a training batch, before anything of it waits for a device."""
        self._guarded(self._report, step)

    def announce_validation(self) -> None:
        """Takes the announcement of a validation batch."""
        if not self._has_seen_evaluation:
            self._guarded(self._watch_validation)

    def report_validation(self, step: int, is_end: bool) -> None:
        """Takes the report of a validation batch, or of a whole evaluation."""
        if is_end or not self._has_seen_evaluation:
            self._guarded(self._report_validation, step, is_end)

    def take_findings(self, may_wait: bool = False) -> list[Finding]:
        """What is new. Values on a device are waited for only if `may_wait`."""
        if self._arrivals:
            self._guarded(self._receive, may_wait)
        if (error := self._failure) is not None:
            self._failure = None
            message = f"the checks for mistakes have stopped, after this error in them: {error!r}"
            self._warner.warn(None, "inspections", message)
        findings, self._findings = self._findings, []
        return findings

    def finish(self) -> list[Finding]:
        """Removes the hooks, and gives what the checks say of the whole run."""
        self._guarded(self._finish)
        self.close()
        return self.take_findings()

    def close(self) -> None:
        """Removes the hooks."""
        inspector, self._inspector, self.is_on = self._inspector, None, False
        if inspector is not None:
            unobserved(inspector.close)

    def _guarded(self, work: Callable[..., None], *arguments: object) -> None:
        if self._inspector is not None:
            try:
                unobserved(work, self._inspector, *arguments)
            except Exception as error:
                self._failure = error
                self.close()

    def _arm(self, inspector: Inspector, is_logged: bool) -> None:
        plan = self._plan
        if is_logged:
            plan.note_logged(self._clock.coming)
        request = self._mistakes.request(plan.is_thorough) if plan.is_on else None
        inspector.arm(request, self._awaits_validation, is_validating=False)
        self.is_on = plan.is_on or self._awaits_validation

    def _report(self, inspector: Inspector, step: int) -> None:
        plan, mistakes = self._plan, self._mistakes
        self._is_evaluating = self._has_seen_evaluation = False
        seen = inspector.take_training()
        if not plan.is_on:
            return
        seen.step, seen.age, seen.follows = step, plan.age(step, self._clock.reports), plan.follows
        if has_trained := bool(seen.backwards or seen.steps or seen.is_thorough):
            self._examine(inspector, seen)
        is_by_hand = bool(mistakes.history.moved) and not mistakes.history.has_step
        plan.advance(has_trained, bool(seen.steps), is_by_hand, mistakes.wants_more)

    def _watch_validation(self, inspector: Inspector) -> None:
        request = self._mistakes.request(self._plan.is_thorough) if self._plan.is_on else None
        inspector.arm(request, for_validation=True, is_validating=True)
        self.is_on = True

    def _report_validation(self, inspector: Inspector, step: int, is_end: bool) -> None:
        if not self._clock.reports and inspector.was_in_training_mode:
            self._mistakes.note_evaluation_after_training_mode()
        seen = inspector.take_validation()
        if seen.validation is not None and not self._has_seen_evaluation:
            seen.step, self._has_seen_evaluation = step, True
            self._checked |= names.OF_VALIDATION
            self._examine(inspector, seen)
        if not self._is_evaluating:
            self._evaluations += 1
            self._plan.note_evaluation(self._evaluations)
        # A loop that reports an evaluation once, afterwards, has its calls seen only by waiting.
        self._awaits_validation = (
            self._checked.isdisjoint(names.OF_VALIDATION)
            and self._evaluations <= _MOST_WAITS
            and inspector.has_layers_in_training_mode()
        )
        if is_end or self._has_seen_evaluation:
            self._arm(inspector, is_logged=False)
        else:
            self._watch_validation(inspector)  # The next report may be of the same evaluation.
        self._is_evaluating = not is_end
        self._has_seen_evaluation &= not is_end
        self.is_on |= not is_end

    def _examine(self, inspector: Inspector, seen: Inspection) -> None:
        history = self._mistakes.history
        self._findings += self._mistakes.see(seen)
        if seen.is_thorough:
            inspector.add_checksums(seen, history.in_doubt())
            if history.is_training:
                strays = history.strays(seen.age)
                history.optimized |= inspector.find_waiting_optimizers(strays, history.optimized)
        self._arrivals.append(inspector.send_off(seen))
        self._receive(inspector, may_wait=False)
        if history.has_backward:
            self._checked |= names.OF_MODELS
        if history.has_step:
            self._checked |= names.OF_OPTIMIZERS

    def _receive(self, inspector: Inspector, may_wait: bool) -> None:
        while self._arrivals and (may_wait or self._arrivals[0].is_complete):
            seen = inspector.receive(self._arrivals.popleft())
            self._findings += self._mistakes.see_values(seen)
            if seen.comparisons:
                self._checked |= names.OF_RANKS

    def _finish(self, inspector: Inspector) -> None:
        self._receive(inspector, may_wait=True)
        if (step := self._clock.step) is not None and self._mistakes.history.parameters:
            self._mistakes.history.is_over = True
            last = Inspection(True, step, self._plan.age(step, self._clock.reports))
            self._examine(inspector, last)
            self._receive(inspector, may_wait=True)
