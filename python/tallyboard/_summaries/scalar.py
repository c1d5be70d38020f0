"""Scalars."""

from tallyboard import _arrays
from tallyboard._problems import NoDataError, OnceWarner


def number(tag: object, value: object, warner: OnceWarner) -> float | None:
    """The number to log for `value`, or None after a warning that it has none."""
    try:
        return _arrays.to_float(value)
    except NoDataError as error:
        warner.warn(tag, "no data", f"nothing was logged: {error}")
        return None
