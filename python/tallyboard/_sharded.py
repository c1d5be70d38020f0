"""Histograms of tensors spread over ranks, in four all-reduces however many tensors there are.

A rank that meets bad input keeps to the sequence of collectives and tells the others through it,
since raising alone would leave them waiting.
"""

from __future__ import annotations

import hashlib
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray

from tallyboard import _native, _reduce, _tensors
from tallyboard._problems import NoDataError
from tallyboard._reducer import Reducer, Results

_RANGE = np.dtype([(name, "f8") for name in ("negated_min", "max", "shards", "wide", "failed")])
_TOTALS = ("num", "sum", "sum_squares", "nan_count", "inf_count", "shards", "failed")


class _Part(NamedTuple):
    """What this rank holds of one tensor."""

    local: Any
    # The lowest rank among those that hold this copy of the whole tensor together.
    leader: int
    shards: int
    # Whether the same shard is also at a lower coordinate of the mesh.
    replica: bool


def histograms(mapping: Mapping[str, Any], reducer: Reducer, group: Any = None) -> Results:
    """The whole tensor's histogram or an error for each name that has a value on some rank."""
    if not (dist.is_available() and dist.is_initialized()):
        return reducer.many({name: value for name, value in mapping.items() if value is not None})
    names = sorted(mapping, key=repr)
    _require_agreement(names, reducer, group)
    if not names:
        return {}
    held, own = _elect({name: mapping[name] for name in names}, group)

    fitted = reducer.rule.needs_extent
    local = {name: part.local for name, part in own.items()}
    counted = (reducer.statistics_only() if fitted else reducer).many(local)
    for name in own:
        if _is_partial(mapping[name]):
            counted[name] = RuntimeError("a partial DTensor has no values until it is reduced")
    ranges = _share_ranges(names, own, counted, group)

    rules = dict.fromkeys(names, reducer.rule)
    if fitted:
        for name, (negated_min, high, *_) in ranges.items():
            if -negated_min <= high:
                rules[name] = reducer.rule.over(-negated_min, high)
        counted |= reducer.many({n: v for n, v in local.items() if not ranges[n][-1]}, rules)
    buckets = len(np.frombuffer(_reduce.empty(reducer.rule, single=False).counts, np.int64))
    totals = _share_totals(names, counted, buckets, group)

    results: Results = {}
    for name in filter(held.__contains__, mapping):
        if isinstance(error := counted.get(name), NoDataError):
            results[name] = RuntimeError(str(error))  # What the other ranks get: all must raise.
        elif isinstance(error, Exception):
            results[name] = error
        else:
            results[name] = _whole(rules[name], ranges[name], totals[name])
    return results


def _all_reduce(array: NDArray[Any], operation: Any, group: Any) -> None:
    """Reduces float64 values in place. They hold every count below 2**53 exactly."""
    devices = [pair.partition(":")[0] for pair in dist.get_backend_config(group).split(",")]
    on_host = torch.from_numpy(array.view(np.float64))
    sent = on_host.to("cpu" if "cpu" in devices else devices[0])
    dist.all_reduce(sent, operation, group)
    on_host.copy_(sent)


def _require_agreement(names: list[str], reducer: Reducer, group: Any) -> None:
    """Later messages would differ in size or meaning, which hangs or misleads a backend."""
    edges = _reduce.empty(reducer.rule, single=False).edges
    digest = hashlib.blake2b(ascii(names).encode() + edges, digest_size=6).digest()
    extremes = np.array([1.0, -1.0]) * int.from_bytes(digest)
    _all_reduce(extremes, dist.ReduceOp.MAX, group)
    if extremes[0] != -extremes[1]:
        raise ValueError("all ranks must pass the same names and bins; None stands for no value")


def _elect(mapping: Mapping[str, Any], group: Any) -> tuple[set[str], dict[str, _Part]]:
    """The names that some rank has, and this rank's parts of the one copy that is counted."""
    parts = {name: _part(value) for name, value in mapping.items()}
    votes = np.array([-part.leader if part else -math.inf for part in parts.values()], np.float64)
    _all_reduce(votes, dist.ReduceOp.MAX, group)
    leaders = {name: -vote for name, vote in zip(parts, votes, strict=True) if vote > -math.inf}
    own = {n: p for n, p in parts.items() if p and p.leader == leaders[n] and not p.replica}
    return set(leaders), own


def _part(value: Any) -> _Part | None:
    if value is None:
        return None
    if not _tensors.is_dtensor(value):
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
    return _tensors.is_dtensor(value) and any(place.is_partial() for place in value.placements)


def _share_ranges(
    names: list[str], own: Mapping[str, _Part], counted: Results, group: Any
) -> dict[str, tuple[float, ...]]:
    """A `_RANGE` for each name, over all ranks."""
    table = np.full(len(names), -math.inf, _RANGE)
    table["failed"] = 0
    for index, name in enumerate(names):
        result = counted.get(name)
        if isinstance(result, Exception):
            table["failed"][index] = 1
        elif result is not None:
            (low, high, *_), part = result.stats, own[name]
            table[index] = -low, high, part.shards, not _reduce.is_single(part.local), 0
    _all_reduce(table, dist.ReduceOp.MAX, group)
    rows: list[Any] = table.tolist()
    return dict(zip(names, rows, strict=True))


def _share_totals(
    names: list[str], counted: Results, buckets: int, group: Any
) -> dict[str, NDArray[np.float64]]:
    """The `_TOTALS` and then the counts for each name, summed over all ranks."""
    table = np.zeros((len(names), len(_TOTALS) + buckets))
    for row, name in zip(table, names, strict=True):
        result = counted.get(name)
        if isinstance(result, Exception):
            row[_TOTALS.index("failed")] = 1
        elif result is not None:
            row[: len(_TOTALS)] = *result.stats[2:], 1, 0
            counts = np.frombuffer(result.counts, np.int64)
            if len(counts) == buckets:  # Otherwise only a first pass: another rank has failed.
                row[len(_TOTALS) :] = counts
    _all_reduce(table, dist.ReduceOp.SUM, group)
    return dict(zip(names, table, strict=True))


def _whole(
    rule: _native.Bins, extent: tuple[float, ...], totals: NDArray[np.float64]
) -> _native.Histogram | Exception:
    negated_min, high, expected, wide, _ = extent
    num, total, squares, nan_count, inf_count, shards, failed = totals[: len(_TOTALS)].tolist()
    if failed:
        return RuntimeError("its part on another rank could not be reduced")
    if shards != expected:
        return NoDataError("some of its shards are missing")
    stats = -negated_min, high, int(num), total, squares, int(nan_count), int(inf_count)
    counts = totals[len(_TOTALS) :].astype(np.int64).tobytes()
    return _native.Histogram(_reduce.empty(rule, single=not wide).edges, counts, stats)
