"""Chooses for each tensor where it is reduced, and by what."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from tallyboard import _native
from tallyboard._errors import NoDataError, attempt, refused
from tallyboard._histogram import bins, host, operations, staging
from tallyboard._histogram.fused import checked
from tallyboard._histogram.reducer import Jobs, Outcome, Reducer
from tallyboard._histogram.rows import Job, Row
from tallyboard._input import arrays, devices, tensors

if TYPE_CHECKING:
    from torch import Tensor


def backend(on_device: bool) -> type[Reducer]:
    """The backend that the public `on_device` argument stands for."""
    return DeviceReducer if on_device else DefaultReducer


def histogram(values: object, rule: bins.Rule, on_device: bool = False) -> _native.Histogram:
    """The histogram of the real part of `values`, which may be empty."""
    if not (on_device or isinstance(rule, str)):
        if (array := arrays.borrow(values)) is not None:
            return _native.reduce(array, rule)
        if isinstance(values := arrays.prepared(values), np.ndarray):
            return host.of_prepared(values, rule)
    reducer = DeviceReducer() if on_device else DefaultReducer()
    work: _Work | _native.Histogram = reducer.begin(values, rule)
    if isinstance(work, _Work):
        reducer.queue([work])
        return work.histogram()
    return work


@dataclass
class _Work:
    """Values on a device: a job, then a result to come. A sparse tensor also has `zeros`."""

    state: Job | Row | staging.Crossing | _native.Histogram
    rule: _native.Bins
    zeros: Tensor | None
    name: Any = None

    def histogram(self) -> _native.Histogram:
        assert not isinstance(self.state, Job)
        own = self.state if isinstance(self.state, _native.Histogram) else self.state.histogram()
        if self.zeros is None:
            return own
        rule = self.rule.over(own.stats.min, own.stats.max) if self.rule.needs_extent else self.rule
        return own.merged(host.histogram(self.zeros, rule))


class DefaultReducer(host.HostReducer):
    """Counts on the host. If only statistics are wanted of a tensor, its device computes them."""

    def begin_unborrowed(self, values: object, rule: bins.Rule) -> Any:
        """Work for a device, or else the result."""
        values = arrays.prepared(values)
        if isinstance(values, np.ndarray) or (found := self._parts(values)) is None:
            return host.of_prepared(values, rule)
        parts, count = found
        zeros = tensors.zeros(count, parts[0].dtype) if count else None
        if isinstance(rule, str):  # numpy's rules read the values several times.
            copies = [*map(tensors.on_host, parts)]
            return host.of_prepared(copies if zeros is None else [*copies, zeros], rule)
        return _Work(Job(parts, rule), rule, zeros)

    def queue(self, works: list[_Work]) -> None:
        """Starts on the jobs, and lets go of their tensors."""
        jobs = [work.state for work in works if isinstance(work.state, Job)]
        try:
            rows = self._rows(jobs)
        except sys.modules["torch"].OutOfMemoryError:  # The host needs none of the device's memory.
            rows = [None] * len(jobs)
        for work, job, row in zip(works, jobs, rows, strict=True):
            work.state = _cross(job) if row is None else Row(job, row)

    def _rows(self, jobs: list[Job]) -> list[Tensor | None]:
        """For each job that its device reduces, the row."""
        chosen = [
            index
            for index, job in enumerate(jobs)
            if job.rule is bins.STATISTICS and devices.has_float64(job.parts[0].device)
        ]
        rows = dict(zip(chosen, operations.statistics([jobs[i] for i in chosen]), strict=True))
        return [rows.get(index) for index in range(len(jobs))]

    def _stays(self, tensor: Tensor) -> bool:
        """Whether the tensor is reduced as a device's, and not as the host's."""
        return not tensor.is_cpu

    def _parts(self, values: Any) -> tuple[list[Tensor], int] | None:
        """Of `prepared` values with one device and dtype: the stored parts, and further zeros."""
        items = values if isinstance(values, list) else [values]
        if not all(tensors.is_tensor(item) and self._stays(item) for item in items):
            return None
        if any(devices.is_capturing(item.device) for item in items):
            raise NoDataError("a tensor has no values while a CUDA graph is being captured")
        parts, zeros = [], 0
        for item in items:
            stored, implied = tensors.stored_parts(item)
            # One zero joins the stored values, so that their range is that of the whole.
            parts += [*stored, stored[0].new_zeros(1)] if implied else stored
            zeros += max(implied - 1, 0)
        parts = [part for part in parts if part.numel()]
        if len({(part.device, part.dtype) for part in parts}) != 1:
            return None
        tensors.element(parts[0].dtype)  # Refuses a dtype that has no numbers.
        if devices.has_float64(parts[0].device):  # A lazy device's tensors have no storage.
            for part in parts:
                tensors.require_storage(part)
        return parts, zeros

    def _start(self, jobs: Jobs) -> dict[Any, Any]:
        works = super()._start(jobs)
        if waiting := {name: work for name, work in works.items() if type(work) is _Work}:
            for name, work in waiting.items():
                work.name = name
            self.queue([*waiting.values()])
        return works

    def _finish(self, works: list[Any]) -> Iterable[Outcome]:
        return [attempt(w.name, w.histogram) if type(w) is _Work else w for w in works]


class DeviceReducer(DefaultReducer):
    """Counts where the tensor is, so that only rows reach the host."""

    def begin(self, values: object, rule: bins.Rule) -> Any:
        """Work for a device, or else the result."""
        if isinstance(rule, str):
            raise refused(
                ValueError(
                    f"on_device=True takes 'tensorflow', a count or edges, not bins={rule!r}"
                )
            )
        return self.begin_unborrowed(values, rule)

    def _stays(self, tensor: Tensor) -> bool:
        return True

    def _rows(self, jobs: list[Job]) -> list[Tensor | None]:
        rows = checked.rows_of(jobs)
        left = [index for index, row in enumerate(rows) if row is None]
        for index, row in zip(left, super()._rows([jobs[index] for index in left]), strict=True):
            job = jobs[index]
            rows[index] = operations.row(job) if row is None and _can_count(job) else row
        return rows


def _can_count(job: Job) -> bool:
    searches = job.plan()[1] in ("search", "open-ended")
    return searches and devices.has_float64(job.parts[0].device)


def _cross(job: Job) -> staging.Crossing | _native.Histogram:
    """Takes the values to the host, once."""
    if staging.is_open(job.parts[0].device):
        try:
            return staging.Crossing(job)
        except sys.modules["torch"].OutOfMemoryError:
            pass
    # Fitted bins read the values twice. Any others need only a piece at a time.
    parts = [*map(tensors.on_host, job.parts)] if job.rule.needs_extent else job.parts
    return host.of_prepared(parts, job.rule)
