"""How long `flush` may keep the training waiting."""

import inspect
import signal
import sys
import time
from itertools import pairwise
from types import CodeType, FrameType
from typing import Any

# The share of a writer's life that flushes may take.
SHARE = 0.03
# What a new writer has to spend, in seconds.
FIRST_CREDIT = 0.5
# A flush waits at least this long for a sign of progress, if it waits at all...
SHORTEST_PATIENCE = 3.0
# ...and never longer than this in all. Schedulers commonly kill 30 s after their signal.
LONGEST_WAIT = 20.0

_ENDINGS = ("SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGXCPU", "SIGALRM")
_SIGNALS = [getattr(signal, name) for name in _ENDINGS if hasattr(signal, name)]


class WaitingBudget:
    """Credit grows with time and is spent by waiting. One wait may overdraw it."""

    def __init__(self) -> None:
        self._credit, self._since = FIRST_CREDIT, time.monotonic()

    def patience(self, is_failing: bool) -> float:
        """How long a flush may now wait without progress. Zero means that it must not wait."""
        if is_handling_a_signal():  # The process is probably about to end.
            return LONGEST_WAIT
        self.spend(0)
        return 0.0 if is_failing or self._credit <= 0 else max(self._credit, SHORTEST_PATIENCE)

    def spend(self, seconds: float) -> None:
        """Accounts for a wait."""
        now = time.monotonic()
        self._credit = min(self._credit + SHARE * (now - self._since), LONGEST_WAIT) - seconds
        self._since = now


def is_handling_a_signal() -> bool:
    """Whether a handler of a signal that ends jobs is among this thread's callers."""
    handlers = {code for number in _SIGNALS for code in _codes(signal.getsignal(number))}
    frames = [sys._getframe(1)]
    while frames[-1].f_back is not None:
        frames.append(frames[-1].f_back)
    if any(frame.f_code in handlers for frame in frames):
        return True
    # Some handlers restore the default before they flush. They are known by what they were given:
    # the signal, and the frame that it interrupted. Reading a frame's variables keeps their values
    # alive, tensors included, so that is done only where the frame below has an extra reference.
    usual, *references = map(sys.getrefcount, frames)
    return any(
        count > usual and _was_given_a_signal(frame)
        for frame, count in zip(frames, references, strict=False)
    )


def _was_given_a_signal(frame: FrameType) -> bool:
    arguments = inspect.getargvalues(frame)
    given = [arguments.locals.get(name) for name in arguments.args]
    if type(rest := arguments.locals.get(arguments.varargs or "")) is tuple:
        given += rest
    return any(
        second is frame.f_back and type(first) is int and first in _SIGNALS
        for first, second in pairwise(given)
    )


def _codes(handler: Any) -> list[CodeType]:
    """Of a function, a method, a `partial` or a callable object."""
    handler = getattr(handler, "func", handler)
    functions = (handler, type(handler).__call__) if callable(handler) else ()
    return [function.__code__ for function in functions if hasattr(function, "__code__")]
