"""Errors that name their tag, and warnings that come once."""

import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

from tallyboard._native import TallyboardWarning

# What bad input raises, most specific first. Frameworks catch these types, so they are kept.
INPUT_ERRORS = (
    NotImplementedError,
    AssertionError,
    ZeroDivisionError,
    OverflowError,
    IndexError,
    AttributeError,
    MemoryError,
    TypeError,
    ValueError,
    RuntimeError,
)

_PACKAGE = os.path.dirname(__file__) + os.sep
# A job that makes up tags for weeks must not grow its memory by remembering them.
_MOST_REMEMBERED = 10_000


class NoDataError(ValueError):
    """The input has a shape but no values, as on the meta device. Writers warn and go on."""


def tagged(tag: object, error: Exception) -> Exception:
    """An error of the same built-in type whose message starts with the tag."""
    kind = next(kind for kind in INPUT_ERRORS if isinstance(error, kind))
    return kind(f"{tag!r}: {error}").with_traceback(error.__traceback__)


@contextmanager
def naming(tag: object) -> Iterator[None]:
    """Puts the tag in the errors of the block. Hot paths use `tagged`, which is free until then."""
    try:
        yield
    except INPUT_ERRORS as error:
        raise tagged(tag, error) from None


def warn(message: str) -> None:
    """Issues a `TallyboardWarning` that points at the first caller outside this package."""
    frame: FrameType | None = sys._getframe()
    level = 1
    while frame is not None and frame.f_code.co_filename.startswith(_PACKAGE):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, TallyboardWarning, stacklevel=level)


class OnceWarner:
    """Warns once for each tag and cause."""

    def __init__(self) -> None:
        self._seen: set[tuple[str, str]] = set()

    def warn(self, tag: object, cause: str, message: str) -> None:
        """Warns with `message`, unless this tag has had a warning for `cause`."""
        key = (repr(tag), cause)
        if key in self._seen:
            return
        if len(self._seen) >= _MOST_REMEMBERED:
            self._seen.clear()
        self._seen.add(key)
        warn(f"{tag!r}: {message}")

    def warn_of_no_data(self, tag: object, error: NoDataError) -> None:
        """Warns that a call was skipped because its input has no values."""
        self.warn(tag, "no data", f"nothing was logged: {error}")
