"""Statistics and counts by ordinary torch operations, where the tensor is. None of them waits."""

from __future__ import annotations

import math
import sys
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from tallyboard._histogram.rows import Job
from tallyboard._input import arrays, devices, tensors

if TYPE_CHECKING:
    from torch import Tensor, dtype

# Bounds the temporaries: two float32 copies of a piece for statistics alone, and about four
# float64 copies for counts.
PIECE_ELEMENTS = 1 << 22


def statistics(jobs: Sequence[Job], exact_sums: bool = False) -> list[Tensor]:
    """The statistics of each job, as the start of a row.

    Without `exact_sums`, floats of up to 32 bits are not copied to float64, and their sums have
    float32's precision.

    A model's tensors come in few sizes. Pieces of one size are reduced together, as the rows of a
    matrix, so a small tensor costs little more than the one launch that copies it there.
    """
    torch = sys.modules["torch"]
    alike: dict[tuple[object, dtype, int], list[tuple[int, Tensor]]] = {}
    for index, job in enumerate(jobs):
        for piece in _pieces(job):
            is_narrow = piece.is_floating_point() and piece.element_size() <= 4 and not exact_sums
            kind = torch.float32 if is_narrow else torch.float64
            alike.setdefault((piece.device, kind, piece.numel()), []).append((index, piece))
    found: list[list[Tensor]] = [[] for _ in jobs]
    for (_, kind, size), members in alike.items():
        for start in range(0, len(members), most := PIECE_ELEMENTS // size):
            indices, pieces = zip(*members[start : start + most], strict=True)
            for index, row in zip(indices, _statistics_of_each(pieces, kind).unbind(), strict=True):
                found[index].append(row)
    return [rows[0] if len(rows) == 1 else _combined(rows) for rows in found]


def row(job: Job) -> Tensor:
    """The statistics and the counts, for a rule whose formula is a search."""
    torch, (planned, formula) = sys.modules["torch"], job.plan()
    [stats] = statistics([job], exact_sums=True)
    buckets, largest = len(planned) - 1, sys.float_info.max
    low, high = -largest, largest
    if job.rule.needs_extent:
        edges = _fitted_edges(stats[0], stats[1], buckets)
    else:
        edges = devices.sent(planned[:-1], stats.device)
        if formula != "open-ended":
            low, high = max(float(planned[0]), low), min(float(planned[-1]), high)
    counts = torch.zeros(buckets + 1, dtype=torch.int64, device=stats.device)
    for piece in _pieces(job):
        wide = piece.double().reshape(-1).contiguous()
        found = torch.bucketize(wide, edges[1:], right=True)
        found.masked_fill_(((wide >= low) & (wide <= high)).logical_not_(), buckets)
        # `histc` counts in the tensor's dtype, so large counts are wrong, and `bincount` waits.
        counts.scatter_add_(0, found, found.new_ones(()).expand_as(found))
    whole: Tensor = torch.cat([stats, counts[:buckets].double()])
    return whole


def distances(first: Tensor, second: Tensor) -> Tensor:
    """The 2-norm of `first - second` for each piece, in float32."""
    torch = sys.modules["torch"]
    pairs = zip(*(arrays.split(each, PIECE_ELEMENTS) for each in (first, second)), strict=True)
    # `sum` adds in a tree, and so loses far less than `norm` does.
    squares = [a.to(torch.float32, copy=True).sub_(b).square_().sum() for a, b in pairs]
    found: Tensor = squares[0].view(1) if len(squares) == 1 else torch.stack(squares)
    return found.sqrt_()


def unequal(first: Tensor, second: Tensor) -> Tensor:
    """For each piece, the number of places where the two differ. A float32 holds it exactly."""
    torch = sys.modules["torch"]
    pairs = zip(*(arrays.split(each, PIECE_ELEMENTS) for each in (first, second)), strict=True)
    counts = [a.ne(b).sum(dtype=torch.float32) for a, b in pairs]
    found: Tensor = counts[0].view(1) if len(counts) == 1 else torch.stack(counts)
    return found


def _pieces(job: Job) -> Iterator[Tensor]:
    for part in job.parts:
        yield from arrays.split(tensors.in_memory_order(part), PIECE_ELEMENTS)


def _statistics_of_each(pieces: Sequence[Tensor], kind: dtype) -> Tensor:
    torch, inf = sys.modules["torch"], math.inf
    wide = pieces[0].new_empty((len(pieces), pieces[0].numel()), dtype=kind)
    for place, piece in zip(wide.unbind(), pieces, strict=True):
        (place if piece.ndim == 1 else place.view(piece.shape)).copy_(piece)
    scratch = wide.nan_to_num(inf, inf, inf)
    low = scratch.amin(1)
    not_finite = scratch.eq_(inf).sum(1)
    high = torch.nan_to_num(wide, -inf, -inf, -inf, out=scratch).amax(1)
    nan = torch.ne(wide, wide, out=scratch).sum(1)
    if kind is torch.float64:
        sums = wide.nan_to_num_(0, 0, 0).sum(1), wide.square_().sum(1)
    else:
        sums = _sums_of_float32(wide, low, high, wide.size(1) - not_finite.double())
    table: Tensor = torch.stack([low, high, *sums, nan, not_finite], 1)
    return table


def _sums_of_float32(
    values: Tensor, low: Tensor, high: Tensor, count: Tensor
) -> tuple[Tensor, Tensor]:
    """The sums of each row's finite values and of their squares, as float64. Overwrites `values`.

    The values are moved to zero first, so that the spread of weights near 1 is not rounded away.
    They are scaled by a power of two, so that no square overflows or underflows.
    """
    centre = high.clamp(max=0).maximum(low).nan_to_num_(0, 0, 0)
    reach = (high - centre).maximum(centre - low).clamp_(min=2.0**-126)
    scale = reach.log2_().floor_().clamp_(max=126).exp2_()
    values.sub_(centre[:, None]).div_(scale[:, None]).nan_to_num_(0, 0, 0)
    centre, scale = centre.double(), scale.double()
    total, squares = values.sum(1) * scale, values.square_().sum(1) * scale.square()
    return total + count * centre, squares + centre * (2 * total + count * centre)


def _combined(rows: list[Tensor]) -> Tensor:
    torch = sys.modules["torch"]
    table = torch.stack(rows)
    whole: Tensor = torch.cat([table[:, :1].amin(0), table[:, 1:2].amax(0), table[:, 2:].sum(0)])
    return whole


def _fitted_edges(low: Tensor, high: Tensor, buckets: int) -> Tensor:
    """The left edges, to the last bit those of `linspace` in the core."""
    torch = sys.modules["torch"]
    places = torch.arange(buckets, dtype=torch.float64, device=low.device)
    # Given a number, CUDA would multiply by its reciprocal, which rounds differently.
    divisor = low.new_full((), buckets)
    step, half_step = (high - low) / divisor, (high * 0.5 - low * 0.5) / divisor
    usual, overflowing = (places * step + low).minimum(high), (places * half_step + low * 0.5) * 2
    edges: Tensor = usual.where(step.isfinite(), overflowing)
    return edges
