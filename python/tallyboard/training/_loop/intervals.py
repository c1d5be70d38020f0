"""How often something is due."""

import math
import operator
from typing import NamedTuple

from tallyboard.training._topics import Topics


class Growing(NamedTuple):
    """The length of an interval in a run of unknown length: tenfold from step 100, 1,000, ..."""

    first: int
    longest: int

    def at(self, step: int) -> int:
        """The length of the interval that begins at `step`."""
        length, reach = self.first, 100
        while step >= reach and length < self.longest:
            length, reach = length * 10, reach * 10
        return length


class Interval:
    """Makes some topics due at the first step, and then once in every `length` steps.

    A test of the step's remainder would fail in two ways. A step that is reported again would be
    due again, and a counter that goes up in strides could miss every multiple.
    """

    def __init__(self, option: str, length: int | Growing | None, topics: Topics) -> None:
        if length is not None and not isinstance(length, Growing):
            if not hasattr(length, "__index__"):
                raise TypeError(f"{option} must be a whole number of steps or None, not {length!r}")
            if length < 1:
                raise ValueError(f"{option} must be at least 1, or None for never, not {length}")
            length = operator.index(length)
        self._length, self.topics = length, topics
        self.restart()

    def restart(self) -> None:
        """Makes the next step due, whatever its number."""
        self.next = math.inf if self._length is None else -math.inf

    def take(self, step: int) -> bool:
        """Whether `step` is due. It is not due again."""
        if self._length is None or step < self.next:
            return False
        length = self._length.at(step) if isinstance(self._length, Growing) else self._length
        self.next = (step // length + 1) * length
        return True
