"""The way of a validation batch: which evaluation it belongs to, and when that is written."""

import os

from tallyboard._errors import OnceWarner
from tallyboard._snapshot.snapshot import Snapshot
from tallyboard.training._checks.divergence import Divergence
from tallyboard.training._loop.clock import Clock
from tallyboard.training._loop.evaluation import Evaluation
from tallyboard.training._loop.metrics import Metrics
from tallyboard.training._output.runs import TrainingRun, ValidationRun
from tallyboard.training._probes.base import Probes
from tallyboard.training._probes.unobserved import unobserved

_PREFIX = "validation/"


class Validation:
    """Takes the announcements and reports of validation batches."""

    def __init__(
        self,
        clock: Clock,
        probes: Probes,
        divergence: Divergence,
        train: TrainingRun,
        run: ValidationRun,
        warner: OnceWarner,
    ) -> None:
        self._clock, self._probes, self._divergence = clock, probes, divergence
        self._train, self.run, self._warner = train, run, warner

    def announce(self, step: int) -> None:
        """Takes an announcement. The first batch of an evaluation shows its activations."""
        clock = self._clock
        is_first = clock.evaluation is None or step != clock.evaluation.step
        if is_first:
            self.claim_stored_values()
            self._train.pending.write()
            self.end()
            clock.begin_evaluation(step, is_announced=True, is_exact=True)
        shows_activations = is_first and "activations" in clock.all_topics
        unobserved(self._probes.begin_validation_batch, shows_activations)

    def report(self, step: int, metrics: Metrics, weight: int) -> None:
        """Takes a report, which may be the first of another evaluation."""
        evaluation = self._evaluation_at(step, is_exact=False)
        if not evaluation.is_announced:
            unobserved(self._probes.forget_forward)
        self.claim_stored_values()
        self._take_activations(evaluation.step)
        evaluation.add(metrics, weight, self._warner)
        self._divergence.examine(Snapshot(evaluation.step, metrics=metrics), _PREFIX)

    def end_at(self, step: int, of_the_whole: Metrics) -> None:
        """Ends the evaluation at `step`, which need not have had any batches."""
        self._evaluation_at(step, is_exact=True)
        self.claim_stored_values()
        self.end(of_the_whole)
        self._divergence.examine(Snapshot(step, metrics=of_the_whole), _PREFIX)

    def end(self, of_the_whole: Metrics | None = None) -> None:
        """Writes the evaluation that is under way, if one is, and then finishes the files."""
        if self._clock.evaluation is not None:
            self.write(of_the_whole)
            self._hand_over_files()

    def end_epoch(self, epoch: int) -> None:
        """Ends any evaluation, writes the epoch's points, and finishes the files."""
        self.write()
        self.run.write_epoch(epoch)
        self._hand_over_files()

    def write(self, of_the_whole: Metrics | None = None) -> None:
        """Writes the evaluation that is under way, if one is."""
        if (evaluation := self._clock.end_evaluation()) is not None:
            self._take_activations(evaluation.step)
            self.run.write_evaluation(evaluation, of_the_whole)

    def claim_stored_values(self) -> None:
        """What is put in the storage during an evaluation belongs to the validation run."""
        if (evaluation := self._clock.evaluation) is not None and self._train.pending.records:
            self._train.pending.give_to(self.run.pending, evaluation.step)

    def _evaluation_at(self, step: int, is_exact: bool) -> Evaluation:
        if (evaluation := self._clock.evaluation_continued_by(step)) is not None:
            return evaluation
        self.end()
        return self._clock.begin_evaluation(step, is_announced=False, is_exact=is_exact)

    def _take_activations(self, step: int) -> None:
        unobserved(self._probes.end_validation_batch, snapshot := Snapshot(step))
        if snapshot.rows:
            self._divergence.examine(snapshot, _PREFIX)
            self.run.write_activations(snapshot)

    def _hand_over_files(self) -> None:
        self._train.files.hand_over()
        self.run.files.hand_over()


def write_last_evaluation(clock: Clock, run: ValidationRun, creator: int) -> None:
    """For a Monitor that is never closed. A forked child leaves this to its parent."""
    if creator == os.getpid() and (evaluation := clock.end_evaluation()) is not None:
        run.write_evaluation(evaluation)
