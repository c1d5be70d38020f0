"""How fast the loop runs."""

import time
from collections.abc import Callable, Iterable


class Speedometer:
    """Times the training batches, without the validation and logging between them."""

    def __init__(self) -> None:
        self.restart()
        self._reset()
        self._first_names: list[str] = []
        self._first_was_sized = False
        # False once a step's further reports were seen to come without a forward pass.
        self.repeats_are_batches = True

    def _reset(self) -> None:
        self._seconds = 0.0
        self._steps = self._samples = self._unsized = 0
        self._repeated_samples = self._repeated_unsized = 0

    def restart(self) -> None:
        """Leaves out the time since the last batch."""
        self._since = time.perf_counter()

    def add_time(self) -> None:
        """Counts the time since the last batch as training."""
        now = time.perf_counter()
        self._seconds += now - self._since
        self._since = now

    def add_wait(self, wait: Callable[[], None]) -> None:
        """Counts only the time that a device needs to finish the training that it was given."""
        self.restart()
        wait()
        self.add_time()

    def count_step(self, names: Iterable[str], batch_size: int | None) -> None:
        """Counts the first report of a step, which has just ended."""
        now = time.perf_counter()
        self._seconds += now - self._since
        self._since = now
        self._steps += 1
        self._first_names, self._first_was_sized = [*names], batch_size is not None
        if batch_size is None:
            self._unsized += 1
        else:
            self._samples += batch_size

    def count_repeat(
        self, names: Iterable[str], batch_size: int | None, is_batch: bool | None
    ) -> None:
        """Counts a further report of a step: another micro-batch, or more about the same one.

        Unless `is_batch` says which, a micro-batch is known by looking like the first report.
        """
        self.add_time()
        if is_batch:
            self._samples += batch_size or 0
            self._unsized += batch_size is None
        elif is_batch is None and self._first_was_sized == (batch_size is not None):
            given = set(names)
            if not given.isdisjoint(self._first_names) or not (given or self._first_names):
                self._repeated_samples += batch_size or 0
                self._repeated_unsized += batch_size is None

    def take(self, batch_size: int | None) -> dict[str, float]:
        """The means since the last call. Batches of unknown size count as `batch_size`."""
        values = {}
        if self._steps and self._seconds:
            values["step_seconds"] = self._seconds / self._steps
            if batch_size is not None:
                samples = self._samples + self._unsized * batch_size
                if self.repeats_are_batches:
                    samples += self._repeated_samples + self._repeated_unsized * batch_size
                values["samples_per_second"] = samples / self._seconds
        self._reset()
        return values
