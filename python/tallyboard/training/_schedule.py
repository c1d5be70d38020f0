"""Which steps are due."""

import math
import operator


class Interval:
    """Due at the first step, then once for each multiple of `every` that the steps reach or pass.

    Comparing with `next`, rather than taking a remainder, is what keeps a step counter that stands
    still from being due twice, and one that strides from never being due.
    """

    def __init__(self, name: str, every: int | None) -> None:
        if every is not None:
            if not hasattr(every, "__index__"):
                raise TypeError(f"{name} must be a whole number of steps or None, not {every!r}")
            if every < 1:
                raise ValueError(f"{name} must be at least 1, or None for never, not {every}")
        self._every = None if every is None else operator.index(every)
        self.restart()

    def restart(self) -> None:
        """Makes the next step due, whatever its number."""
        self.next = math.inf if self._every is None else -math.inf

    def take(self, step: int) -> bool:
        """Whether `step` is due. It is not due again."""
        if self._every is None or step < self.next:
            return False
        self.next = (step // self._every + 1) * self._every
        return True
