"""Turns verdicts into findings, so that one fault gives one warning."""

from typing import NamedTuple

from tallyboard._snapshot.finding import Finding
from tallyboard.training._checks.layers import messages
from tallyboard.training._checks.layers.verdict import Onset, Verdict


class LayerFinding(NamedTuple):
    """A finding, and for a warning how its alarm began."""

    finding: Finding
    onset: Onset | None = None


class Alarms:
    """Collects findings until they are taken."""

    def __init__(self) -> None:
        self._new: list[LayerFinding] = []
        self.restart()

    def restart(self) -> None:
        """Makes every fault new again, for training that has gone back to a checkpoint."""
        self._told_steps: set[int] = set()
        self._told_subjects: set[str] = set()

    def add(self, verdict: Verdict) -> None:
        """Takes a verdict. A NaN has no onset, and gets its warning from another check."""
        if verdict.inherited:
            self._new.append(LayerFinding(messages.of_inheritance(verdict.inherited, verdict.step)))
        if (onset := verdict.onset) is None or onset.step in self._told_steps:
            return
        finding = messages.of_alarm(verdict.ranked[0][0], onset, verdict.step)
        if finding.subject not in self._told_subjects:
            self._told_steps.add(onset.step)
            self._told_subjects.add(finding.subject)
            self._new.append(LayerFinding(finding, onset))

    def take(self) -> list[LayerFinding]:
        """The findings since the last call."""
        new, self._new = self._new, []
        return new
