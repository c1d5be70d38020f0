"""Which batches are inspected for mistakes.

Inspected batches come in runs. One starts with training, and later ones at logged steps. Only a
run's first batch is inspected thoroughly, and the first few of all.
"""

_FIRST_BATCHES, _FIRST_UPDATES = 6, 6
# A run starts at most once in so many steps, however often steps are logged.
_STEPS_BETWEEN_RUNS = 50
_FIRST_EVALUATIONS = 3
# A run waits for an optimizer's step or a check's suspicion, but for no more batches than these.
_LONGEST_RUN, _MOST_IDLE_BATCHES = 300, 10


class InspectionPlan:
    """Is told of logged steps, evaluations and inspected batches."""

    def __init__(self) -> None:
        self.is_on = self.is_thorough = True
        # Whether the coming batch continues a run.
        self.follows = False
        self._period: int | None = None
        self._batches = self._updates = 0
        # Of the run under way.
        self._length = self._idle = 0
        self._has_update = False
        self._age, self._last_report = 0, (0, 0)

    def note_logged(self, step: int) -> None:
        """Starts a run with the coming batch, which will be logged, unless one was recent."""
        if (period := step // _STEPS_BETWEEN_RUNS) != self._period:
            self._period = period
            self._start()

    def note_evaluation(self, number: int) -> None:
        """Starts a run after the first evaluations, which may have left the model in eval mode."""
        if number <= _FIRST_EVALUATIONS and not self.is_on:
            self._start()
            self.is_thorough = self._batches < _FIRST_BATCHES

    def age(self, step: int, reports: int) -> int:
        """The steps so far. A loop may report a step many times, or count steps in strides."""
        (last_step, last_reports), self._last_report = self._last_report, (step, reports)
        self._age += max(min(step - last_step, reports - last_reports), 0) if self._age else 1
        return self._age

    def advance(self, has_trained: bool, has_update: bool, is_by_hand: bool, more: bool) -> None:
        """Takes an inspected batch. `more` asks for the next one too."""
        self._length += 1
        self._idle = 0 if has_trained else self._idle + 1
        self._batches += has_trained
        self._updates += has_update
        self._has_update |= has_update
        self.follows |= has_trained
        is_starting = self._batches < _FIRST_BATCHES
        self.is_thorough = is_starting or (self.is_thorough and not has_trained)
        if self._updates:
            awaits_update = self._updates < _FIRST_UPDATES or not self._has_update
        else:
            awaits_update = not is_by_hand and self._batches < _LONGEST_RUN
        is_too_long = self._length >= _LONGEST_RUN or self._idle >= _MOST_IDLE_BATCHES
        if is_too_long or not (self.is_thorough or awaits_update or more):
            self.is_on = self.is_thorough = self.follows = False

    def _start(self) -> None:
        if not self.is_on:
            self._length, self._idle, self._has_update = 0, 0, False
        self.is_on = self.is_thorough = True
