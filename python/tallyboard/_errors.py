"""Errors that name their tag, and warnings that come once."""

import os
import sys
import traceback
import warnings
from collections.abc import Callable
from itertools import dropwhile
from types import FrameType
from typing import Any, Self, TypeVar

from tallyboard._native import TallyboardWarning

_Result = TypeVar("_Result")
_Error = TypeVar("_Error", bound=Exception)

# The attribute that marks a refusal. The native module sets it too. A refusal has no type of its
# own, because callers expect the exact types that the originals raise.
_MARK = "tallyboard_refusal"
# What Python and the converting libraries raise for a value that they cannot take.
_CONVERSION_ERRORS = {NotImplementedError, AssertionError, ZeroDivisionError, OverflowError}
_CONVERSION_ERRORS |= {IndexError, AttributeError, TypeError, ValueError}
_CONVERTING_LIBRARIES = {"numpy", "PIL", "google", "json"}
_COMPREHENSIONS = {"<listcomp>", "<dictcomp>", "<setcomp>", "<genexpr>"}
_PACKAGE = os.path.dirname(__file__) + os.sep
# A job that makes up tags for weeks must not grow its memory by remembering them.
_MOST_REMEMBERED = 10_000


class NoDataError(ValueError):
    """The input has a shape but no values, as on the meta device. Writers warn and go on."""


def refused(error: _Error) -> _Error:
    """`error`, marked as our refusal of an input. A check raises `refused(ValueError(...))`."""
    vars(error)[_MARK] = True
    return error


def unreadable(message: str) -> RuntimeError:
    """The refusal of a tensor or a model whose values cannot be had."""
    return refused(RuntimeError(message))


def is_refusal(error: BaseException) -> bool:
    """Whether `error` says that we refuse an input, and not that something else has failed."""
    return isinstance(error, NoDataError) or _MARK in vars(error)


def mark_failed_conversion(error: BaseException) -> None:
    """Marks an error as a refusal if the statement that caught it, or a library, has raised it.

    An error from any other function stays as it is. That may be a user's `__array__`, a signal
    handler, or a function of ours, which marks its own refusals.
    """
    _, *frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    # A comprehension has a frame of its own, but is part of the statement.
    called = dropwhile(lambda frame: frame.f_code.co_name in _COMPREHENSIONS, frames)
    packages = [frame.f_globals.get("__name__", "").partition(".")[0] for frame in called]
    is_from_conversion = not packages or packages[-1] in _CONVERTING_LIBRARIES
    if type(error) in _CONVERSION_ERRORS and is_from_conversion and "tallyboard" not in packages:
        vars(error)[_MARK] = True


class _Converting:
    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if error is not None:
            mark_failed_conversion(error)


# A `with` block around the few statements that hand a user's value to Python or to a library.
# Where a tenth of a microsecond matters, call `mark_failed_conversion` in an `except` clause.
converting = _Converting()


def named(tag: object, error: Exception) -> Exception:
    """`error` itself, with the tag in front of a refusal's message, or else as a note."""
    if is_refusal(error):
        error.args = (f"{tag!r}: {error}",)
    else:
        error.add_note(f"while tallyboard was logging {tag!r}")
    return error


def retyped(refusal: Exception, kind: type[Exception]) -> Exception:
    """The refusal as an exception of `kind`, with the same message.

    An original raises NotImplementedError or AttributeError for a container that only we accept.
    That says nothing about the fault, so the exception then also keeps its own type.
    """
    if isinstance(refusal, kind):
        return refusal
    if kind in (NotImplementedError, AttributeError):
        error = _of_both_types(kind, type(refusal), refusal.args)
    else:
        error = kind(*refusal.args)
    return refused(error).with_traceback(refusal.__traceback__)


def _of_both_types(first: type[Exception], second: type[Exception], args: Any) -> Exception:
    def reduce(error: Exception) -> tuple[Any, ...]:  # Workers send their exceptions as pickles.
        return _of_both_types, (first, second, error.args), vars(error)

    both: type[Exception] = type(first.__name__, (first, second), {"__reduce__": reduce})
    return both(*args)


def attempt(tag: object, work: Callable[..., _Result], *arguments: Any) -> _Result | Exception:
    """Calls `work`, and returns its result or its refusal. Other exceptions are raised."""
    try:
        return work(*arguments)
    except Exception as error:
        if is_refusal(error):
            return error.with_traceback(None)  # The traceback would keep the input alive.
        named(tag, error)
        raise


def warn(message: str) -> None:
    """Issues a `TallyboardWarning` at the first caller outside this package and torch."""
    frame: FrameType | None = sys._getframe()
    level = 1
    while frame is not None and _is_a_librarys(frame):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, TallyboardWarning, stacklevel=level)


def _is_a_librarys(frame: FrameType) -> bool:
    is_torchs = str(frame.f_globals.get("__name__")).startswith("torch.")  # It calls our hooks.
    return is_torchs or frame.f_code.co_filename.startswith(_PACKAGE)


def warn_from_thread(message: str) -> None:
    """`warn`, where a filter that turns warnings into errors must not end the work."""
    try:
        warn(message)
    except Warning as error:
        traceback.print_exception(error, limit=0)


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
        warn(message if tag is None else f"{tag!r}: {message}")


class Subject:
    """A `with` block about one tag. Errors get the tag, and input without data gets a warning."""

    def __init__(self, label: Any, warner: OnceWarner, whole: "Subject | None" = None) -> None:
        self.label, self.warner, self._whole = label, warner, whole
        self._named_by_part = False

    def part(self, label: object) -> "Subject":
        """A block within this one, for an entry whose own tag says more."""
        return Subject(label, self.warner, self)

    def warn(self, cause: str, message: str) -> None:
        """Warns, unless this tag has had a warning for `cause`."""
        self.warner.warn(self.label, cause, message)

    def replacement(self, refusal: Exception) -> Exception:
        """The exception to raise for a refusal that leaves the block."""
        return refusal

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> bool | None:
        if not isinstance(error, Exception):
            return None
        final = error
        if not isinstance(error, NoDataError) and is_refusal(error):
            final = self.replacement(error)
        if isinstance(final, NoDataError):
            self.warn("no data", f"nothing was logged: {final}")
            return True
        if self.label is not None and not self._named_by_part:
            named(self.label, final)
        if self._whole is not None:
            self._whole._named_by_part = True
        if final is not error:
            raise final from None
        return None
