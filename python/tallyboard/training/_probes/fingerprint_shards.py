"""Where a DTensor's shard lies in the whole tensor, and the sum of all ranks' fingerprints."""

import math
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tallyboard._errors import unreadable
from tallyboard._input import tensors

# For one dimension: the ranges of the whole tensor's indices that a shard has, in its order.
_Ranges = tuple[range, ...]
_SLAB = 1 << 22


def is_sharded(tensor: Any) -> bool:
    """Whether no single rank has the tensor's values."""
    return tensors.is_dtensor(tensor) and not all(p.is_replicate() for p in tensor.placements)


def counted_shard(tensor: Any) -> Tensor | None:
    """This rank's shard, unless another rank counts the same elements.

    Of several copies of a model, the one that rank zero belongs to is counted.
    """
    mesh, placements = tensor.device_mesh, tensor.placements
    if any(placement.is_partial() for placement in placements):
        raise unreadable("a partial DTensor has no values until it is reduced")
    if (coordinate := mesh.get_coordinate()) is None or not _has_rank_zero(mesh):
        return None
    if any(index and p.is_replicate() for index, p in zip(coordinate, placements, strict=True)):
        return None
    return tensors.unwrapped(tensor.detach().to_local())


def runs_of(tensor: Any, shard: Tensor) -> Iterator[tuple[Tensor, int]]:
    """Tensors that each fill consecutive positions of the whole, and the first of those.

    A shard of columns is spread out among zeros, which add nothing to a fingerprint.
    """
    mesh, shape = tensor.device_mesh, tuple(tensor.shape)
    ranges = _ranges(shape, tuple(tensor.placements), tuple(mesh.shape), (*mesh.get_coordinate(),))
    if [sum(map(len, each)) for each in ranges] != list(shard.shape):
        raise unreadable(f"a DTensor placed as {tensor.placements} has a shard of an unknown form")
    if not shard.numel():
        return
    row, done = math.prod(shape[1:]), 0
    slab = max(_SLAB // row, 1)
    for rows in ranges[0]:
        for first in rows[::slab]:
            part = shard[done : (done := done + min(slab, rows.stop - first))]
            for dim in range(1, len(shape)):
                part = _spread(part, dim, ranges[dim], shape[dim])
            yield part, first * row


def added_up(
    names: Sequence[object], table: NDArray[np.float64], devices: Sequence[torch.device]
) -> bool:
    """Sums the table over all ranks, if they all give the same names for its rows."""
    from tallyboard._histogram import sharded

    if not sharded.all_agree(ascii(names).encode(), devices):
        return False
    if names:
        sharded.add_up(table, devices)
    return True


@lru_cache(maxsize=16)
def _has_rank_zero(mesh: Any) -> bool:
    return bool(mesh.mesh.min() == 0)


@lru_cache(maxsize=1024)
def _ranges(
    shape: tuple[int, ...],
    placements: tuple[Any, ...],
    mesh_shape: tuple[int, ...],
    coordinate: tuple[int, ...],
) -> list[_Ranges]:
    """Each placement splits what those before it have left, as `torch.chunk` does."""
    held = [np.arange(size) for size in shape]
    for placement, ranks, rank in zip(placements, mesh_shape, coordinate, strict=True):
        if placement.is_replicate():
            continue
        if type(placement).__name__ not in ("Shard", "_StridedShard"):
            raise unreadable(f"a DTensor placed as {placement} has a shard of an unknown form")
        # FSDP2 splits what tensor parallelism has split before, though its placement comes first.
        earlier = getattr(placement, "split_factor", 1)
        pieces = (_chunk(held[placement.dim], earlier, index) for index in range(earlier))
        held[placement.dim] = np.concatenate([_chunk(piece, ranks, rank) for piece in pieces])
    runs = (np.split(indices, np.flatnonzero(np.diff(indices) != 1) + 1) for indices in held)
    return [tuple(range(run[0], run[-1] + 1) for run in each if len(run)) for each in runs]


def _chunk(indices: NDArray[Any], count: int, index: int) -> NDArray[Any]:
    size = -(-len(indices) // count)
    return indices[index * size : (index + 1) * size]


def _spread(part: Tensor, dim: int, ranges: _Ranges, size: int) -> Tensor:
    if part.size(dim) == size:
        return part
    whole = part.new_zeros((*part.shape[:dim], size, *part.shape[dim + 1 :]))
    for piece, indices in zip(part.split([*map(len, ranges)], dim), ranges, strict=True):
        whole.narrow(dim, indices.start, len(indices)).copy_(piece)
    return whole
