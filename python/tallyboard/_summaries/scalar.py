"""Scalars."""

from collections.abc import Mapping
from typing import Any

from tallyboard import _arrays
from tallyboard._problems import NoDataError, OnceWarner


def series(mapping: Mapping[str, Any]) -> list[tuple[str, Any]]:
    """The keys and values of an `add_scalars` call."""
    if not hasattr(mapping, "items"):
        raise AttributeError(f"a dict of scalars is expected, not {type(mapping).__name__}")
    for key in mapping:
        if not isinstance(key, str):
            raise TypeError(f"a key names a directory, so it must be a str, not {key!r}")
    return list(mapping.items())


def number(tag: object, value: object, warner: OnceWarner) -> float | None:
    """The number to log for `value`, or None after a warning that it has none."""
    try:
        return _arrays.to_float(value)
    except NoDataError as error:
        warner.warn_of_no_data(tag, error)
        return None
