"""One evaluation: a series of validation batches that becomes one point of each curve."""

import time

from tallyboard._errors import OnceWarner, attempt
from tallyboard._histogram.value import Histogram
from tallyboard._snapshot.snapshot import Snapshot
from tallyboard.training._loop.metrics import Metrics


class Evaluation:
    """Adds up validation batches. `given` is the step that the first of them came with."""

    def __init__(self, given: int, training_step: int | None, is_announced: bool) -> None:
        self.step, self.is_announced = _placed(given, training_step), is_announced
        self._last_given = given
        self._may_be_given_indices = given <= 1 or training_step is not None
        self._sums: dict[str, tuple[float, int]] = {}
        # The sum of each metric's histograms, or None if they did not add.
        self._histograms: dict[str, Histogram | None] = {}
        self._started = self._last_batch_ended = time.perf_counter()

    def continues_with(self, given: int, training_step: int | None) -> bool:
        """Whether a report with the step `given` belongs to this evaluation."""
        if self.is_announced:
            return given == self.step
        # Some loops pass the validation batch's index in place of the training step.
        last, self._last_given = self._last_given, given
        if given == last:
            self._may_be_given_indices = False
            return True
        if self._may_be_given_indices and given in (0, 1, last + 1):
            return True
        return _placed(given, training_step) == self.step

    def add(self, metrics: Metrics, weight: int, warner: OnceWarner) -> None:
        """Takes in one batch. Numbers are averaged, and histograms are added up."""
        self._last_batch_ended = time.perf_counter()
        for name, value in metrics.items() if weight else ():
            if isinstance(value, Histogram):
                self._add_histogram(name, value, warner)
            else:
                total, weights = self._sums.get(name, (0.0, 0))
                self._sums[name] = total + value * weight, weights + weight

    def snapshot(self, of_the_whole: Metrics | None) -> Snapshot:
        """Each metric's mean over the batches that had it, and the time that they took.

        `of_the_whole` has the metrics of `on_validation_end`, if that call ended the evaluation.
        """
        metrics: Metrics = {name: total / count for name, (total, count) in self._sums.items()}
        metrics |= {name: each for name, each in self._histograms.items() if each is not None}
        snapshot = Snapshot(self.step, metrics=metrics | (of_the_whole or {}))
        # Without an explicit end, the time after the last batch may have gone to anything.
        ended = self._last_batch_ended if of_the_whole is None else time.perf_counter()
        if self.is_announced and ended > self._started:
            snapshot.speed["validation_seconds"] = ended - self._started
        return snapshot

    def _add_histogram(self, name: str, histogram: Histogram, warner: OnceWarner) -> None:
        if name not in self._histograms:
            self._histograms[name] = histogram
        elif (earlier := self._histograms[name]) is not None:
            total = attempt(name, earlier.__add__, histogram)
            self._histograms[name] = None if isinstance(total, Exception) else total
            if isinstance(total, Exception):
                message = "this metric is skipped: its batches' histograms have different edges"
                warner.warn(name, "edges", message)


def _placed(given: int, training_step: int | None) -> int:
    return given if training_step is None else max(given, training_step)
