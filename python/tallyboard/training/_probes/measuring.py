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
from tallyboard._histogram.reducer import Reducer
from tallyboard._input import arrays, tensors
from tallyboard._snapshot.rows import Key, Row
from tallyboard.training._probes import precision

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

    def __init__(self, backend: type[Reducer]) -> None:
        self._reads_in_place = backend is not device.DeviceReducer
        self._reducer = backend()
        # None for a tensor that the reducer has.
        self._outcomes: dict[Key, Row | Exception | None] = {}
        # For each of those, whether it gets a histogram, and what adds the overview's measures.
        self._unfinished: dict[Key, tuple[bool, Callable[[Row], None] | None]] = {}

    def add(self, values: Mapping[Key, Any], request: Request) -> None:
        """Starts on each value that is not None. The caller may change the values afterwards."""
        borrowed, others = {}, {}
        for key, each in values.items():
            if each is None:
                continue
            self._outcomes[key] = None
            array = _native.Array.of_plain_tensor(each) if self._reads_in_place else None
            if array is None:
                each = with_both_parts(each)
                array = _borrowed(key, each) if self._reads_in_place else None
            if array is None:
                others[key] = each
            else:
                borrowed[key] = array, request.rule, *precision.asked_of(each, *request[1:])
        if borrowed:
            self._measure_in_place(borrowed, values)
        if others:
            self._submit(others, request)

    def take(self) -> Outcomes:
        """Waits for the devices. Of a key that was added twice, the later row is given."""
        outcomes, unfinished = self._outcomes, self._unfinished
        self._outcomes, self._unfinished = {}, {}
        for key, reduced in self._reducer.outcomes().items():
            if isinstance(reduced, Exception):
                outcomes[key] = reduced
                continue
            has_histogram, complete = unfinished[key]
            row = outcomes[key] = Row(stats=reduced.stats)
            row.histogram = reduced if has_histogram else None
            if complete is not None:
                complete(row)
        return {key: outcome for key, outcome in outcomes.items() if outcome is not None}

    def _measure_in_place(self, jobs: dict[Key, Any], values: Mapping[Key, Any]) -> None:
        for (key, job), found in zip(jobs.items(), _native.measure([*jobs.values()]), strict=True):
            if isinstance(found, Exception):
                if not is_refusal(found):
                    raise named(key.tag, found)
                self._outcomes[key] = found
                continue
            row = self._outcomes[key] = Row(stats=found.stats, histogram=found.histogram)
            if found.magnitudes is not None:
                row.precision = precision.from_counts(*found.magnitudes)
            if found.channels is not None:
                row.channels = precision.from_peaks(values[key].size(job[-1]), *found.channels)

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
