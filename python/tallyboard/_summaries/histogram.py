"""Histograms: reducing, writing, and saying what was left out."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from tallyboard import _arrays, _bins, _native, _reduce
from tallyboard._event_writer import EventWriter
from tallyboard._histogram import Histogram
from tallyboard._problems import NoDataError, OnceWarner, naming


def write(
    log: _native.EventLog,
    warner: OnceWarner,
    tag: object,
    values: Any,
    bins: Any,
    max_bins: Any,
    step: object,
    time: object,
) -> None:
    """Logs the histogram of `values`, or `values` itself if it is one."""
    if isinstance(values, Histogram):
        core = values._core
    else:
        try:
            core = _reduce.require_values(_reduce.histogram(values, _bins.rule(bins)))
        except NoDataError as error:
            warner.warn_of_no_data(tag, error)
            return
    written = log.histogram(tag, _bins.coarsened(core, max_bins), step, time)
    _warn_of_omissions(warner, tag, values, core, written)


def write_all(
    events: EventWriter,
    warner: OnceWarner,
    mapping: Mapping[Any, Any],
    bins: Any,
    max_bins: Any,
    step: object,
    time: object,
) -> None:
    """`write` for each entry, in few appends. One bad entry and none is written."""
    log, rule = events.active_log(), _bins.rule(bins)
    step, time = log.check_moment(step, time)
    mapping = {tag: values for tag, values in mapping.items() if values is not None}
    jobs = {tag: (v, rule) for tag, v in mapping.items() if not isinstance(v, Histogram)}
    results = _reduce.histograms(jobs)
    cores = {}
    for tag, values in mapping.items():
        result = results[tag] if tag in jobs else values._core
        if isinstance(result, NoDataError):
            warner.warn_of_no_data(tag, result)
            continue
        with naming(tag):
            log.check_tag(tag)
            if isinstance(result, Exception):
                raise result
            cores[tag] = _bins.coarsened(
                _reduce.require_values(result) if tag in jobs else result, max_bins
            )
    with events.batch():
        written = {tag: log.histogram(tag, core, step, time) for tag, core in cores.items()}
    for tag, core in cores.items():
        _warn_of_omissions(warner, tag, mapping[tag], core, written[tag])


def write_raw(
    log: _native.EventLog,
    tag: object,
    stats: tuple[Any, ...],
    limits: Any,
    counts: Any,
    step: object,
    time: object,
) -> None:
    """Logs min, max, num, sum and sum of squares and the buckets, exactly as given."""
    if any(isinstance(value, (str, bytes)) for value in stats):
        raise TypeError("min, max, num, sum and sum_squares must be numbers")
    numbers = [0.0 if value is None else _arrays.to_float(value) for value in stats]
    log.raw_histogram(tag, numbers, _doubles(limits), _doubles(counts), step, time)


def _doubles(values: Any) -> bytes:
    if len(values) > _native.MAX_BINS + 1:
        raise ValueError(f"{len(values)} buckets are over the limit of {_native.MAX_BINS}")
    array = _arrays.to_numpy(values if hasattr(values, "shape") else list(values))
    if array.dtype.kind in "SUc" or array.size != len(values):
        raise TypeError("bucket limits and counts must be flat sequences of real numbers")
    return array.astype(np.float64).tobytes()


def _warn_of_omissions(
    warner: OnceWarner, tag: object, values: Any, core: _native.Histogram, written: bool
) -> None:
    low, high, finite, _, _, nan_count, inf_count = core.stats
    not_finite = f"{nan_count} NaN and {inf_count} infinite values"
    if not finite:
        warner.warn(tag, "none finite", f"nothing was logged: no finite values, {not_finite}")
    elif nan_count or inf_count:
        warner.warn(tag, "not finite", f"{not_finite} were left out, beside {finite} finite ones")
    if finite and not written:
        first, *_, last = np.frombuffer(core.edges, np.float64).tolist()
        ranges = f"the values span [{low}, {high}] and the bins [{first}, {last}]"
        warner.warn(tag, "out of range", f"nothing was logged: {ranges}")
    if _arrays.is_complex(values):
        warner.warn(tag, "complex", "the imaginary parts were left out")
