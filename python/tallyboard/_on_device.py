"""Histograms by torch operations, where the tensor lives. Only counts and sums reach the host."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Iterator
from functools import reduce
from typing import TYPE_CHECKING

import numpy as np

from tallyboard import _arrays, _native, _reduce, _tensors

if TYPE_CHECKING:
    from torch import Tensor

# Bounds the temporaries, which are a few arrays of 8 bytes for each element of a piece.
PIECE_ELEMENTS = 1 << 21

_DEFAULT_EDGES = np.array(_native.Bins.default_edges()).tobytes()


def histogram(
    values: object, rule: _native.Bins | str, *, histc: bool = False
) -> _native.Histogram:
    """What `_reduce.histogram` gives. `histc` says that `rule` is one of `Bins.histc`."""
    if isinstance(rule, str):
        raise ValueError(f"on_device=True takes 'tensorflow', a count or edges, not bins={rule!r}")
    # Apple's GPUs have no float64, and share the host's memory.
    if not _tensors.is_tensor(values) or values.is_mps:
        return _reduce.histogram(values, rule)
    parts = list(_tensors.dense_parts(_tensors.unwrapped(values)))
    # The zeros of a sparse tensor are one element repeated, which the host counts in no time.
    repeated = [part for part in parts if _is_one_element_repeated(part)]
    stored = [part for part in parts if part.numel() and not _is_one_element_repeated(part)]

    on_host = [_reduce.histogram(part, _reduce.STATISTICS) for part in repeated]
    on_device = [_statistics(part) for part in stored]
    nothing = _reduce.empty(_reduce.STATISTICS, single=True)
    whole = reduce(_native.Histogram.merged, on_host + on_device, nothing)
    if rule is _reduce.STATISTICS:
        return whole
    low, high, finite, *_ = whole.stats
    if finite and rule.needs_extent:
        rule = rule.over(low, high)

    single = _reduce.is_single(values)
    empty = _reduce.empty(rule, single=single)
    counts = np.frombuffer(empty.counts, np.int64).copy()
    for part in repeated:
        counts += np.frombuffer(_reduce.histogram(part, rule).counts, np.int64)
    for part in stored:
        counts += _counts(part, empty.edges, histc, single)
    return _native.Histogram(empty.edges, counts.tobytes(), whole.stats)


def _is_one_element_repeated(part: Tensor) -> bool:
    return part.is_cpu and part.numel() > 1 and not any(part.stride())


def _pieces(part: Tensor) -> Iterator[Tensor]:
    """Flat float64 pieces, which may share memory with `part`."""
    if not part.untyped_storage().nbytes():
        raise ValueError("the tensor's storage has been freed")
    for piece in _arrays.split(part, PIECE_ELEMENTS):
        yield piece.double().reshape(-1)


def _statistics(part: Tensor) -> _native.Histogram:
    torch = sys.modules["torch"]
    rows = []
    for piece in _pieces(part):
        finite = piece.isfinite()
        low, high = piece.where(finite, math.inf).min(), piece.where(finite, -math.inf).max()
        zeroed = piece.where(finite, 0.0)
        sums = finite.sum(), piece.isnan().sum(), zeroed.sum(), zeroed.square_().sum()
        rows.append(torch.stack([low, high, *(total.double() for total in sums)]))
    table = torch.stack(rows)
    row = torch.cat([table[:, :1].amin(0), table[:, 1:2].amax(0), table[:, 2:].sum(0)])
    low, high, finite, nan, total, squares = row.tolist()
    stats = low, high, int(finite), total, squares, int(nan), part.numel() - int(finite + nan)
    return _reduce.with_stats(_reduce.empty(_reduce.STATISTICS, single=True), stats)


def _counts(part: Tensor, edge_bytes: bytes, histc: bool, single: bool) -> list[int]:
    torch = sys.modules["torch"]
    host_edges = np.frombuffer(edge_bytes, np.float64)
    edges, bins = torch.tensor(host_edges, device=part.device), len(host_edges) - 1
    low, high = float(host_edges[0]), float(host_edges[-1])
    arithmetic = _histc_arithmetic(low, high, bins, single, part) if histc else None
    if edge_bytes == _DEFAULT_EDGES:  # Their outermost buckets take what lies beyond.
        low, high = -math.inf, math.inf
    low, high = max(low, -sys.float_info.max), min(high, sys.float_info.max)

    counts = torch.zeros(bins + 1, dtype=torch.int64, device=part.device)
    for piece in _pieces(part):
        if arithmetic is None:
            buckets = torch.bucketize(piece.contiguous(), edges, right=True).sub_(1)
        else:
            buckets = arithmetic(piece)
        inside = (piece >= low) & (piece <= high)
        # Not torch.histc, which counts in the tensor's own dtype and so stalls.
        counts += buckets.clamp_(0, bins - 1).where(inside, bins).bincount(minlength=bins + 1)
    listed: list[int] = counts[:bins].tolist()
    return listed


def _histc_arithmetic(
    low: float, high: float, bins: int, single: bool, part: Tensor
) -> Callable[[Tensor], Tensor] | None:
    """The native kernel's formula for a bucket, in its precision; None where that searches."""
    torch = sys.modules["torch"]
    for dtype in (torch.float32, torch.float64) if single else (torch.float64,):
        start, end = torch.tensor([low, high], dtype=torch.float64, device="cpu").to(dtype)
        if ((end - start) * bins).isfinite():
            break
    else:
        return None
    # On the device, since CUDA would multiply by the reciprocal of a number, which rounds apart.
    width = (end - start).to(part.device)
    return lambda piece: (piece.to(dtype) - low).mul_(bins).div_(width).long()
