"""Checks of the options and arguments that a Monitor is given."""

import difflib
import inspect
import operator
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

from tallyboard import _native
from tallyboard._histogram import bins as rules
from tallyboard.training._checks.names import DIVERGENCE, NEEDS
from tallyboard.training._topics import DISTRIBUTIONS, SUMMARIES, Topics
from tallyboard.writer import SummaryWriter


def check_names(options: Iterable[str], monitor: Callable[..., Any]) -> None:
    """Raises for an option that neither `monitor` nor a `SummaryWriter` takes."""
    known = [*inspect.signature(monitor).parameters, *inspect.signature(SummaryWriter).parameters]
    for name in options:
        if name not in known:
            raise TypeError(f"Monitor has no option {name!r}{_suggestion(name, known)}")


def check_writer_options(options: Mapping[str, Any]) -> None:
    """Raises now for bad values, since the real writers are only made for the first record."""
    SummaryWriter(**{**options, "log_dir": "unused", "write_to_disk": False}).close()


def skipped(skip: Collection[str]) -> Topics:
    """The checked `skip` option."""
    names = frozenset([skip] if isinstance(skip, str) else skip)
    known = SUMMARIES | DISTRIBUTIONS | NEEDS.keys()
    if unknown := sorted(names - known):
        hint = _suggestion(str(unknown[0]), known)
        raise ValueError(f"skip has {unknown}, which is not among {sorted(known)}{hint}")
    return names


def rule(bins: Any) -> _native.Bins:
    """The checked `bins` option."""
    if hasattr(bins, "__index__") and not getattr(bins, "ndim", 0):
        # histc's equal bins, since numpy's refuse a range that is too narrow.
        return _native.Bins.histc(rules.count(bins), 0, 0)
    return rules.rule_without_values(bins)


def count(option: str, given: int, least: int) -> int:
    """A checked option that is a number of calls or steps."""
    if not hasattr(given, "__index__"):
        raise TypeError(f"{option} must be a whole number, not {given!r}")
    if given < least:
        raise ValueError(f"{option} must be at least {least}, not {given}")
    return operator.index(given)


def recorded_steps(given: int | None) -> int:
    """The checked `flight_recorder` option. A layer's usual size takes a few steps to know."""
    return count("flight_recorder", given, 4) if given else 0


def scaler(given: Any) -> Any:
    """The checked `scaler` option; None for a scaler that is turned off."""
    if given is not None and not hasattr(given, "get_backoff_factor"):
        raise TypeError(f"scaler must be a GradScaler, not a {type(given).__name__}")
    return given if given is not None and given.is_enabled() else None


def raises(on_divergence: str, skipped: Topics) -> bool:
    """The checked `on_divergence` option."""
    if on_divergence not in ("warn", "raise"):
        raise ValueError(f"on_divergence must be 'warn' or 'raise', not {on_divergence!r}")
    if on_divergence == "raise" and DIVERGENCE in skipped:
        raise ValueError(f"on_divergence='raise' needs the check {DIVERGENCE!r}, which skip names")
    return on_divergence == "raise"


def check_metrics(metrics: object) -> None:
    """Raises unless `metrics` is a mapping."""
    if not hasattr(metrics, "items"):
        raise TypeError(f"metrics must map names to numbers, not be a {type(metrics).__name__}")


def step(given: int) -> int:
    """A step that a record can hold."""
    return _native.EventLog.check_moment(operator.index(given), 0.0)[0]


def _suggestion(name: str, known: Iterable[str]) -> str:
    nearest = difflib.get_close_matches(name, list(known), n=1, cutoff=0.5)
    return f"; did you mean {nearest[0]!r}?" if nearest else ""


def without_model(options: Mapping[str, Any]) -> dict[str, Any]:
    """The options, less those that a Monitor refuses unless it has a torch module."""
    return {**options, "flight_recorder": None, "fingerprint_interval": None}
