"""How often something is due."""

import math
import operator

from tallyboard.training._topics import Topics


class Interval:
    """Makes some topics due at the first step, and then once in every `length` steps.

    A test of the step's remainder would fail in two ways. A step that is reported again would be
    due again, and a counter that goes up in strides could miss every multiple.
    """

    def __init__(self, option: str, length: int | None, topics: Topics) -> None:
        if length is not None:
            if not hasattr(length, "__index__"):
                raise TypeError(f"{option} must be a whole number of steps or None, not {length!r}")
            if length < 1:
                raise ValueError(f"{option} must be at least 1, or None for never, not {length}")
        self._length = None if length is None else operator.index(length)
        self.topics = topics
        self.restart()

    def restart(self) -> None:
        """Makes the next step due, whatever its number."""
        self.next = math.inf if self._length is None else -math.inf

    def take(self, step: int) -> bool:
        """Whether `step` is due. It is not due again."""
        if self._length is None or step < self.next:
            return False
        self.next = (step // self._length + 1) * self._length
        return True
