"""Turns tensors into rows. Wherever a tensor is, it fills the same measures."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tallyboard import _native
from tallyboard._errors import OnceWarner, attempt, is_refusal, named
from tallyboard._histogram import bins, device
from tallyboard._histogram.reducer import Outcome, Reducer
from tallyboard._input import arrays, tensors
from tallyboard._snapshot.rows import Key, Row
from tallyboard.training._probes import precision
from tallyboard.training._probes.shared_reads import SharedReads

# A row, or our refusal of the tensor.
Outcomes: TypeAlias = dict[Key, Row | Exception]


class Request(NamedTuple):
    """What to measure besides the statistics."""

    rule: _native.Bins | None = None
    precision: bool = False
    # For an output whose channels are to be looked at.
    channel_axis: int | None = None


STATISTICS = Request()


class Measurement:
    """Rows in the making. The host's tensors are read at once, and nothing waits for a device."""

    def __init__(self, backend: type[Reducer], shared: SharedReads | None = None) -> None:
        self._shared = shared
        self._reads_in_place = backend is not device.DeviceReducer
        self._reducer = backend()
        # None for a tensor that the reducer has.
        self._outcomes: dict[Key, _native.Measured | Exception | None] = {}
        self._channels: dict[Key, int] = {}
        # For each tensor that the reducer has, whether it gets a histogram, and what completes it.
        self._unfinished: dict[Key, tuple[bool, Callable[[Row], None] | None]] = {}

    def add(self, values: Mapping[Key, Any], request: Request) -> None:
        """Starts on each value that is not None. The caller may change the values afterwards."""
        rule, wants_precision, axis = request
        jobs, channels, others = {}, {}, {}
        for key, each in values.items():
            if each is None:
                continue
            self._outcomes[key] = None
            # A plain tensor has floats, and is dense.
            array = _native.Array.of_plain_tensor(each) if self._reads_in_place else None
            has_precision = wants_precision
            if array is None:
                each = with_both_parts(each)
                if not self._reads_in_place or (array := _borrowed(key, each)) is None:
                    others[key] = each
                    continue
                has_precision = wants_precision and precision.is_float(each)
            if has_precision and axis is not None:
                channels[key] = precision.channel_count(each, axis)
            jobs[key] = array, rule, has_precision, axis if channels.get(key) else None
        shared = self._shared if self._shared is not None and self._shared.is_on else None
        measure = partial(_native.measure, fingerprints=True) if shared else _native.measure
        for key, found in zip(jobs, measure([*jobs.values()]) if jobs else (), strict=True):
            if isinstance(found, Exception):
                if not is_refusal(found):
                    raise named(key.tag, found)
            elif shared is not None and found.fingerprint is not None:
                shared.keep(key, found.fingerprint)
            self._outcomes[key] = found
        self._channels |= channels
        if others:
            self._submit(others, request)

    def take(self) -> Outcomes:
        """Waits for the devices. Of a key that was added twice, the later row is given."""
        outcomes, reduced = {}, self._reducer.outcomes()
        for key, found in self._outcomes.items():
            if found is not None:
                outcomes[key] = found if isinstance(found, Exception) else self._row(key, found)
            elif key in reduced:
                outcomes[key] = self._finished(key, reduced[key])
        self._outcomes, self._channels, self._unfinished = {}, {}, {}
        return outcomes

    def _row(self, key: Key, found: _native.Measured) -> Row:
        row = Row(stats=found.stats, histogram=found.histogram)
        if (counts := found.magnitudes) is not None:
            row.precision = precision.from_counts(*counts)
        if (summary := found.channels) is not None and found.peaks is not None:
            count = self._channels[key]
            peaks = found.peaks * (
                4 * count // len(found.peaks)
            )  # One stands for a broadcast axis.
            row.channels = precision.from_peaks(count, *summary, peaks)
        return row

    def _finished(self, key: Key, reduced: Outcome) -> Row | Exception:
        if isinstance(reduced, Exception):
            return reduced
        has_histogram, complete = self._unfinished[key]
        row = Row(stats=reduced.stats, histogram=reduced if has_histogram else None)
        if complete is not None:
            complete(row)
        return row

    def _submit(self, values: Mapping[Key, Any], request: Request) -> None:
        rule = request.rule or bins.STATISTICS
        self._reducer.submit({key: (each, rule) for key, each in values.items()})
        started = self._start_precision(values, request) if request.precision else {}
        self._unfinished |= {key: (request.rule is not None, started.get(key)) for key in values}

    def _start_precision(self, values: Mapping[Key, Any], request: Request) -> precision.Started:
        return precision.start(values, self._reducer.known_statistics(), request.channel_axis)


class ShardedMeasurement(Measurement):
    """Rows of whole tensors, from their shards. All ranks add the same keys at the same step."""

    def __init__(self, backend: type[Reducer], devices: Sequence[Any], step: int | None) -> None:
        from tallyboard._histogram import sharded  # It imports torch.

        super().__init__(backend)
        self._reducer = sharded.across_ranks(backend, None, devices, step)
        self._add_up = partial(sharded.add_up, devices=devices)

    def add(self, values: Mapping[Key, Any], request: Request) -> None:
        """Does the work, in collectives. With no values, the ranks still compare their steps."""
        self._outcomes |= dict.fromkeys(values)
        self._submit({key: with_both_parts(each) for key, each in values.items()}, request)

    def _start_precision(self, values: Mapping[Key, Any], request: Request) -> precision.Started:
        if not values:
            return {}
        known = self._reducer.known_statistics()
        shards = {key: t.detach().to_local() for key, t in values.items() if tensors.is_dtensor(t)}
        whole = {key: each for key, each in values.items() if key not in shards}
        counted = precision.of_shards(dict.fromkeys(values) | shards, known, self._add_up)
        return precision.start(whole, known) | {key: counted[key] for key in shards}


def usable(outcomes: Outcomes, warner: OnceWarner) -> dict[Key, Row]:
    """The rows. Each tensor that was refused gets one warning."""
    rows = {}
    for key, outcome in outcomes.items():
        if isinstance(outcome, Exception):
            warner.warn(key.tag, "skipped", f"this tensor is skipped: {outcome}")
        else:
            rows[key] = outcome
    return rows


def with_both_parts(values: Any) -> Any:
    """Complex values as pairs of real ones, so that norms and NaN checks cover both parts."""
    if not arrays.is_complex(values):
        return values
    if not tensors.is_tensor(values):
        return np.stack([(array := np.asarray(values)).real, array.imag], axis=-1)
    values = values.detach().resolve_conj()
    return sys.modules["torch"].view_as_real(values.coalesce() if values.is_sparse else values)


def _borrowed(key: Key, values: object) -> _native.Array | None:
    """A refusal is left to the reducer, which will come upon it again."""
    array = attempt(key.tag, arrays.borrow, values)
    return None if isinstance(array, Exception) else array
