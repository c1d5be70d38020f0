"""Which step, micro-batch and evaluation this is, and what is due."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from tallyboard.training._loop.evaluation import Evaluation
from tallyboard.training._loop.intervals import Interval
from tallyboard.training._topics import NOTHING, Topics


class Due(NamedTuple):
    """What one report must log."""

    topics: Topics
    # The topics that the intervals made due. Unlike those after a spike, all ranks agree on them.
    scheduled: Topics
    finishes_file: bool


class Clock:
    """Follows a loop's announcements and reports.

    A loop *reports* a batch with `on_batch_end`, and may *announce* it with `on_batch_start`.
    Without announcements, the clock guesses that the step grows as it did last time.
    """

    def __init__(self, summaries: Interval, others: Sequence[Interval], files: Interval) -> None:
        self._summaries, self._files = summaries, files
        self._intervals = summaries, *others, files
        self.all_topics = self._scheduled_at(0)
        # The step after a spike is logged in full: the lowest such step, and its topics.
        self._after_spike: tuple[float, Topics] = math.inf, NOTHING
        self._stride, self.reports = 1, 0
        self.is_guessing = True
        # The step that was last reported, and the one before it.
        self.step: int | None = None
        self.previous_step: int | None = None
        # The step that has been announced since the last report.
        self.announced: int | None = None
        # The step that the next report is expected to have.
        self.coming = 0
        # Whether the last report that repeated a step was another micro-batch, if that is known.
        self.repeat_was_batch: bool | None = None
        # Reports of lower steps have nothing to log.
        self.idle_until = -math.inf
        self.evaluation: Evaluation | None = None

    def goes_back(self, step: int) -> bool:
        """Whether training has been rolled back to a checkpoint, if this step comes next."""
        return self.step is not None and step < self.step

    def roll_back(self) -> None:
        """Makes everything due at the next step, whatever its number."""
        self.step = self.previous_step = None
        self._after_spike = math.inf, NOTHING
        for interval in self._intervals:
            interval.restart()
        self.end_idling()

    def announce(self, step: int) -> None:
        """Takes the announcement of a training batch."""
        self.announced = self.coming = step

    def report(self, step: int) -> bool:
        """Takes the report of a training batch. Returns whether it is the first of its step."""
        last, was_announced = self.step, self.announced is not None
        self.step, self.announced = step, None
        self.reports += 1
        if step == last:
            self.is_guessing &= not was_announced
            self.repeat_was_batch = None if self.is_guessing else was_announced
        else:
            self.is_guessing = not was_announced
            self.previous_step = last
            if last is not None:
                self._stride = step - last
        self.coming = step + self._stride if self.is_guessing else step
        return step != last

    @property
    def known_step(self) -> int | None:
        """The step of the work that is under way, unless it is only a guess."""
        return None if self.is_guessing and self.announced is None else self.coming

    def is_summary_due(self, step: int) -> bool:
        """Whether `summary_interval` would make a report of this step due."""
        upcoming = self._summaries.next
        return step >= upcoming or (self.goes_back(step) and upcoming < math.inf)

    def expected(self) -> Topics:
        """What will be due at the coming step."""
        start, extra = self._after_spike
        return self._scheduled_at(self.coming) | (extra if self.coming >= start else NOTHING)

    def take_due(self, step: int) -> Due:
        """What is due at `step`. It is not due again."""
        # A file that was finished at the first step would hold next to nothing.
        is_first = self._files.next == -math.inf
        taken = [interval for interval in self._intervals if interval.take(step)]
        topics = scheduled = NOTHING.union(*(interval.topics for interval in taken))
        if step >= self._after_spike[0]:
            topics, self._after_spike = topics | self._after_spike[1], (math.inf, NOTHING)
        return Due(topics, scheduled, self._files in taken and not is_first)

    def add_after(self, step: int, topics: Topics) -> None:
        """Makes `topics` due once, at the first step after `step`. No interval moves."""
        self._after_spike = step + 1, topics

    def begin_idling(self) -> None:
        """Lets reports skip the work of logging until something is due."""
        self.idle_until = min(
            self._after_spike[0], *(interval.next for interval in self._intervals)
        )

    def end_idling(self) -> None:
        """Makes the next announcement or report look for things to log, whatever its step."""
        self.idle_until = -math.inf

    @property
    def is_idle(self) -> bool:
        """Whether nothing is due or overdue in the coming batch."""
        return self.idle_until > -math.inf

    def evaluation_continued_by(self, step: int) -> Evaluation | None:
        """The evaluation that is under way, if a validation report with this step belongs to it."""
        evaluation = self.evaluation
        return evaluation if evaluation and evaluation.continues_with(step, self.step) else None

    def begin_evaluation(self, step: int, *, is_announced: bool, is_exact: bool) -> Evaluation:
        """Begins an evaluation. Unless `is_exact`, `step` may be a validation batch's index."""
        self.evaluation = Evaluation(step, None if is_exact else self.step, is_announced)
        return self.evaluation

    def end_evaluation(self) -> Evaluation | None:
        """Ends the evaluation that is under way, if one is, and returns it."""
        evaluation, self.evaluation = self.evaluation, None
        return evaluation

    def _scheduled_at(self, step: int) -> Topics:
        return NOTHING.union(*(each.topics for each in self._intervals if each.next <= step))
