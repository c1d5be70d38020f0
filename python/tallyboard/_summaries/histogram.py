"""Histograms: reducing, writing, and saying what was left out."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from tallyboard import _native
from tallyboard._errors import Subject, converting, refused
from tallyboard._histogram import bins, device
from tallyboard._histogram.value import Histogram, core_of, require_values
from tallyboard._input import arrays
from tallyboard._summaries.call import Call


def write(call: Call, values: Any, given_bins: Any, max_bins: Any, on_device: bool) -> None:
    """Logs the histogram of `values`, or `values` itself if it is one."""
    if isinstance(values, Histogram):
        core = core_of(values)
    else:
        core = require_values(device.histogram(values, bins.rule(given_bins), on_device))
    coarse = core if max_bins is None else _coarsened(core, max_bins)
    written = call.log.ready().histogram(call.tag, coarse, call.step, call.time)
    _warn_of_omissions(call, values, core, written)


def write_all(
    call: Call,
    mapping: Mapping[Any, Any],
    clean: Callable[[Any], Any],
    given_bins: Any,
    max_bins: Any,
    on_device: bool,
) -> None:
    """`write` for each entry that is not None, in one append. After an error, none is written."""
    reducer, rule, native = device.backend(on_device)(), bins.rule(given_bins), call.log.ready()
    jobs = {tag: (v, rule) for tag, v in mapping.items() if not isinstance(v, Histogram)}
    reducer.submit(jobs)
    outcomes, cores, filed_as = reducer.outcomes(), {}, {}
    for tag, values in mapping.items():
        if values is not None:
            with call.part(tag):
                filed_as[tag] = native.check_tag(clean(tag))
                core = require_values(outcomes[tag]) if tag in outcomes else core_of(values)
                cores[tag] = core if max_bins is None else _coarsened(core, max_bins)
    records = [(filed_as[tag], core) for tag, core in cores.items()]
    written = call.log.ready().histograms(records, call.step, call.time)
    for (tag, core), was_written in zip(cores.items(), written, strict=True):
        _warn_of_omissions(call.part(tag), mapping[tag], core, was_written)


def write_raw(call: Call, stats: tuple[Any, ...], limits: Any, counts: Any) -> None:
    """Logs min, max, num, sum and sum of squares and the buckets, exactly as given."""
    if any(isinstance(value, (str, bytes)) for value in stats):
        raise refused(TypeError("min, max, num, sum and sum_squares must be numbers"))
    numbers = [0.0 if value is None else arrays.to_float(_real(value)) for value in stats]
    buckets = _doubles(limits), _doubles(counts)
    call.log.ready().raw_histogram(call.tag, numbers, *buckets, call.step, call.time)


def _coarsened(core: _native.Histogram, max_bins: Any) -> _native.Histogram:
    # As in the originals, a limit that is not exceeded need not be an integer.
    with converting:
        if not core.buckets > max_bins:
            return core
        return bins.coarsened(core, int(max_bins) if max_bins >= 1 else max_bins)


def _real(values: Any) -> Any:
    return values.real if hasattr(values, "dtype") and arrays.is_complex(values) else values


def _doubles(values: Any) -> bytes:
    with converting:
        count = len(values)
    if count > _native.MAX_BINS + 1:
        raise refused(ValueError(f"{count} buckets are over the limit of {_native.MAX_BINS}"))
    items = values if hasattr(values, "shape") else list(values)
    # The originals convert each item by itself, so a tensor of one element is a number too.
    if isinstance(items, list) and any(getattr(item, "ndim", 0) for item in items):
        items = [arrays.to_float(_real(item)) for item in items]
    array = _real(arrays.to_numpy(items))
    if array.dtype.kind in "SU" or array.size != count:
        raise refused(TypeError("bucket limits and counts must be flat sequences of real numbers"))
    with converting:
        return np.asarray(array, np.float64).tobytes()


def _warn_of_omissions(tag: Subject, values: Any, core: _native.Histogram, written: bool) -> None:
    stats = core.stats
    if stats.not_finite or not stats.num:
        bad = f"{stats.nan_count} NaN and {stats.inf_count} infinite values"
        if stats.num:
            tag.warn("not finite", f"{bad} were left out, beside {stats.num} finite ones")
        else:
            tag.warn("none finite", f"nothing was logged: no finite values, {bad}")
    if not written and stats.num:
        first, *_, last = np.frombuffer(core.edges, np.float64).tolist()
        ranges = f"the values span [{stats.min}, {stats.max}] and the bins [{first}, {last}]"
        tag.warn("out of range", f"nothing was logged: {ranges}, so all {stats.num} are outside")
    if arrays.is_complex(values):
        tag.warn("complex", "the imaginary parts were left out; log abs() to see both parts")
