"""Histograms of tensors spread over ranks, in four all-reduces however many tensors there are.

A rank that fails keeps to the sequence of collectives and tells the others through them, since
raising alone would leave the others waiting.
"""

import hashlib
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray

from tallyboard import _native
from tallyboard._errors import NoDataError, unreadable
from tallyboard._histogram import bins
from tallyboard._histogram.reducer import Jobs, Outcome, Reducer
from tallyboard._input import ranks, tensors

_RANGE = np.dtype([(name, "f8") for name in ("negated_min", "max", "shards", "wide", "failed")])
_SUMS = ("num", "sum", "sum_squares", "nan_count", "inf_count")
_TOTALS = (*_SUMS, "shards", "failed")


class _Part(NamedTuple):
    """What this rank holds of one tensor."""

    local: Any
    # The lowest rank among those that hold this copy of the whole tensor together.
    leader: int
    shards: int
    # Whether the same shard is also at a lower coordinate of the mesh.
    replica: bool


def across_ranks(
    backend: type[Reducer],
    group: Any = None,
    devices: Sequence[torch.device] = (),
    step: int | None = None,
) -> Reducer:
    """A reducer of whole tensors. Without a process group, the local values are whole.

    `devices` are where the model is, for a process group that cannot send from the host.
    Every rank raises if they pass different steps.
    """
    return (
        _ShardedReducer(backend, group, devices, step) if ranks.has_process_group() else backend()
    )


def add_up(array: NDArray[np.float64], devices: Sequence[torch.device]) -> None:
    """Sums an array in place over all ranks."""
    _all_reduce(array, dist.ReduceOp.SUM, None, _buffer_device(None, devices))


def all_agree(message: bytes, devices: Sequence[torch.device]) -> bool:
    """Whether all ranks pass the same message."""
    pair = np.array([-1.0, 1.0]) * _digest(message)
    _all_reduce(pair, dist.ReduceOp.MAX, None, _buffer_device(None, devices))
    return bool(-pair[0] == pair[1])


def _digest(message: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(message, digest_size=6).digest())


def _all_reduce(array: NDArray[Any], operation: Any, group: Any, device: torch.device) -> None:
    """Reduces float64 values in place. They hold every count below 2**53 exactly."""
    on_host = torch.from_numpy(array.view(np.float64))
    sent = on_host.to(device)
    dist.all_reduce(sent, operation, group)
    on_host.copy_(sent)


class _ShardedReducer(Reducer):
    """Every rank of the group must submit the same names at the same point."""

    def __init__(
        self, backend: type[Reducer], group: Any, devices: Sequence[torch.device], step: int | None
    ) -> None:
        super().__init__()
        self._backend, self._group, self._devices = backend, group, devices
        self._failure: Exception | None = None
        self._step = step

    def submit(self, jobs: Jobs) -> None:
        """Does all the work, in collectives."""
        given = [values.device for values, _ in jobs.values() if tensors.is_tensor(values)]
        self._device = _buffer_device(self._group, [*self._devices, *given])
        super().submit(jobs)

    def _start(self, jobs: Jobs) -> dict[Any, Any]:
        """Reduces each name that has a value on some rank. All jobs have the same native rule."""
        names, rule = sorted(jobs, key=repr), bins.DEFAULT
        if names:
            rule = bins.rule_without_values(jobs[names[0]][1])
        edges = rule.plan("float64")[0]
        self._require_agreement(ascii((self._step, names)).encode() + edges)
        if not names:
            return {}
        held, own = self._elect({name: jobs[name][0] for name in names})
        rules = dict.fromkeys(names, rule)
        first = bins.STATISTICS if rule.needs_extent else rule
        counted = self._count({name: (part.local, first) for name, part in own.items()})
        for name in filter(lambda name: _is_partial(jobs[name][0]), own):
            counted[name] = unreadable("a partial DTensor has no values until it is reduced")
        ranges = self._share_ranges(names, own, counted, rule)
        if rule.needs_extent:
            rules |= {
                n: rule.over(-low, top) for n, (low, top, *_) in ranges.items() if -low <= top
            }
            counted |= self._count({n: (own[n].local, rules[n]) for n in own if not ranges[n][-1]})
        totals = self._share_totals(names, counted, len(edges) // 8 - 1)
        if any(row[_TOTALS.index("failed")] == math.inf for row in totals.values()):
            # All ranks leave together, or they would meet in different collectives next.
            failure, self._failure = self._failure, None
            raise failure or RuntimeError("another rank failed while it was making histograms")
        outcomes = {n: _whole(rules[n], ranges[n], totals[n]) for n in jobs if n in held}
        # The rank that refused a part has the precise message. A part without data is an error
        # here, because the other ranks raise for it too.
        for name, error in counted.items():
            if isinstance(error, Exception):
                outcomes[name] = unreadable(str(error)) if isinstance(error, NoDataError) else error
        return outcomes

    def _count(self, jobs: Jobs) -> dict[str, Outcome]:
        try:
            (reducer := self._backend()).submit(jobs)
            return reducer.outcomes()
        except Exception as error:
            self._failure = error
            return dict.fromkeys(jobs, error)

    def _all_reduce(self, array: NDArray[Any], operation: Any) -> None:
        _all_reduce(array, operation, self._group, self._device)

    def _require_agreement(self, request: bytes) -> None:
        """Raises on all ranks if requests differ, before messages of unequal size can hang them."""
        try:
            lowest, highest = self._extremes(_digest(request))
        except RuntimeError as error:
            if self._step is not None:
                error.add_note(
                    f"tallyboard waited at step {self._step} for the other ranks' Monitors; "
                    "all ranks must report the same steps"
                )
            raise
        if lowest == highest:
            return
        first, last = self._extremes(self._step)
        if first < last:
            raise ValueError(
                f"the ranks disagree on the step: they are at steps {first:.0f} to {last:.0f}, "
                f"and rank {dist.get_rank()} is at {self._step}"
            )
        raise ValueError("all ranks must pass the same names and bins; None means no value")

    def _extremes(self, number: int | None) -> tuple[float, float]:
        """The lowest and the highest of the ranks' numbers."""
        pair = np.full(2, -math.inf) if number is None else np.array([-1.0, 1.0]) * number
        self._all_reduce(pair, dist.ReduceOp.MAX)
        return -pair[0], pair[1]

    def _elect(self, mapping: Mapping[str, Any]) -> tuple[set[str], dict[str, _Part]]:
        """The names that some rank has, and this rank's parts of the one copy that is counted."""
        parts = {name: _part(value) for name, value in mapping.items()}
        votes = np.array([-part.leader if part else -math.inf for part in parts.values()], float)
        self._all_reduce(votes, dist.ReduceOp.MAX)
        leaders = {name: -vote for name, vote in zip(parts, votes, strict=True) if vote > -math.inf}
        own = {n: p for n, p in parts.items() if p and p.leader == leaders[n] and not p.replica}
        return set(leaders), own

    def _share_ranges(
        self, names: list[str], own: Mapping[str, _Part], counted: Mapping[str, Outcome], rule: Any
    ) -> dict[str, Any]:
        """A `_RANGE` for each name, over all ranks."""
        table = np.full(len(names), -math.inf, _RANGE)
        table["failed"] = 0
        for index, name in enumerate(names):
            outcome = counted.get(name)
            if isinstance(outcome, Exception):
                table["failed"][index] = 1
            elif outcome is not None:
                stats, part = outcome.stats, own[name]
                table[index] = -stats.min, stats.max, part.shards, _is_wide(rule, part.local), 0
        self._all_reduce(table, dist.ReduceOp.MAX)
        return dict(zip(names, table.tolist(), strict=True))

    def _share_totals(
        self, names: list[str], counted: Mapping[str, Outcome], buckets: int
    ) -> dict[str, NDArray[np.float64]]:
        """The `_TOTALS` and then the counts for each name, summed over all ranks."""
        table = np.zeros((len(names), len(_TOTALS) + buckets))
        for row, name in zip(table, names, strict=True):
            outcome = counted.get(name)
            if isinstance(outcome, Exception):
                row[_TOTALS.index("failed")] = math.inf if self._failure else 1
            elif outcome is not None:
                row[: len(_TOTALS)] = *(getattr(outcome.stats, field) for field in _SUMS), 1, 0
                counts = np.frombuffer(outcome.counts, np.int64)
                if len(counts) == buckets:  # If not, another rank failed in the pass for ranges.
                    row[len(_TOTALS) :] = counts
        self._all_reduce(table, dist.ReduceOp.SUM)
        return dict(zip(names, table, strict=True))


def _buffer_device(group: Any, used: Sequence[torch.device]) -> torch.device:
    """The host if the group can send from it, or else the device that the tensors are on."""
    kinds = [part.partition(":")[0] for part in dist.get_backend_config(group).split(",")]
    if "cpu" in kinds:
        return torch.device("cpu")
    return next((device for device in used if device.type in kinds), torch.device(kinds[0]))


def _part(value: Any) -> _Part | None:
    if value is None:
        return None
    if not tensors.is_dtensor(value):
        return _Part(value, dist.get_rank(), shards=1, replica=False)
    mesh = value.device_mesh
    coordinate = mesh.get_coordinate()
    if coordinate is None:
        return None
    copied = [placement.is_replicate() for placement in value.placements]
    shards = math.prod(size for size, copy in zip(mesh.shape, copied, strict=True) if not copy)
    replica = any(index and copy for index, copy in zip(coordinate, copied, strict=True))
    with torch.no_grad():
        return _Part(value.to_local(), int(mesh.mesh.min()), shards, replica)


def _is_partial(value: Any) -> bool:
    return tensors.is_dtensor(value) and any(place.is_partial() for place in value.placements)


def _is_wide(rule: _native.Bins, values: Any) -> bool:
    """Whether fitted edges are those of float64 values. Ranks without a shard need to know."""
    fitted = rule.needs_extent and tensors.is_tensor(values)
    return not fitted or rule.plan(tensors.element(values.dtype.to_real()))[1] != "float32"


def _whole(rule: _native.Bins, extent: tuple[float, ...], totals: NDArray[np.float64]) -> Outcome:
    negated_min, high, expected, wide, _ = extent
    num, total, squares, nan, inf, shards, failed = totals[: len(_TOTALS)].tolist()
    if failed:
        return unreadable("its part on another rank could not be reduced")
    if shards != expected:
        return NoDataError("some of its shards are missing")
    stats = _native.Statistics(-negated_min, high, int(num), total, squares, int(nan), int(inf))
    counts = totals[len(_TOTALS) :].astype(np.int64).tobytes()
    return _native.Histogram(rule.plan("float64" if wide else "float32")[0], counts, stats)
