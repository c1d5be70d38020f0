"""A fingerprint by torch operations, for a tensor on a device. Nothing here waits for it.

This is the same stored format as the core's. int64 stands in for uint64, since both wrap alike.
"""

from functools import cache, lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tallyboard._input import devices
from tallyboard._snapshot.fingerprints import SKETCH_LENGTH

# The most values at a time. The temporary tensors take about 40 bytes for each.
PIECE = 1 << 22
_GROUP = 1024
_LOW_HALF = 0xFFFF_FFFF
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class _Tables(NamedTuple):
    """What all groups share. A row of `signs` or `places` serves one shift or turn."""

    low_keys: Tensor
    high_keys: Tensor
    signs: Tensor
    # For each bucket, the place in the group of the value that goes there.
    places: Tensor
    projection: Tensor


def row_of(piece: Tensor, start: int) -> Tensor:
    """The sums of a dense, real tensor whose first element has the position `start` in a whole.

    They are the checksum's two halves, how many values are not finite, the sum of squares and the
    sketch, all as float64. The rows of a whole's pieces add up.
    """
    first_group, offset = divmod(start, _GROUP)
    groups = _in_groups(piece.resolve_neg(), offset)
    # A table that is made on one stream may not yet be there for another.
    where = piece.device, devices.stream(piece.device)
    tables = _tables(*where)
    keys, shifts, turns = _group_tables(*where, first_group, len(groups))
    checksum = (_keyed_bits(groups, tables).sum(1) * keys).sum()

    given = groups.double()
    values = given.nan_to_num(0, 0, 0)
    counts = torch.stack([checksum & _LOW_HALF, _shifted(checksum, 32), (values != given).sum()])
    del given
    squares = torch.linalg.vector_norm(values).square().reshape(1)
    values *= tables.signs.index_select(0, shifts)
    buckets = values.gather(1, tables.places.index_select(0, turns)).sum(0)
    return torch.cat([counts.double(), squares, (tables.projection * buckets).sum(1)])


def _in_groups(piece: Tensor, offset: int) -> Tensor:
    """A row for each group. Zeros fill the first and the last, and add nothing to any sum."""
    end = offset + piece.numel()
    if offset or end % _GROUP:
        padded = piece.new_zeros(end + -end % _GROUP)
        padded[offset:end].view(piece.shape).copy_(piece)
        piece = padded
    return piece.contiguous().view(-1, _GROUP)


def _keyed_bits(groups: Tensor, tables: _Tables) -> Tensor:
    size = groups.element_size()
    bits = groups.view(_INTEGERS[size]).long()
    if size == 8:
        return (bits & _LOW_HALF) * tables.low_keys + _shifted(bits, 32) * tables.high_keys
    if size < 4:
        bits <<= 32 - 8 * size
    return bits.bitwise_and_(_LOW_HALF).mul_(tables.low_keys)


@cache
def _tables(device: torch.device, _stream: Any) -> _Tables:
    """They are computed on the device, since a copy from the host may wait for it."""
    numbers = torch.arange(3 * _GROUP, device=device)
    places = numbers % _GROUP
    hashes = _mix(numbers[: 2 * _GROUP])
    keys = _shifted(hashes, 32) | 1
    signs = _sign(_mix(places) ^ (numbers >> 10))
    rows = numbers[:SKETCH_LENGTH] + SKETCH_LENGTH * (hashes[:SKETCH_LENGTH] >> 1 & 15)
    parities = rows[:, None] & numbers[:_GROUP]
    for shift in (8, 4, 2, 1):
        parities ^= parities >> shift
    return _Tables(
        keys[:_GROUP],
        keys[_GROUP:],
        signs.unfold(0, _GROUP, 16),
        places.unfold(0, _GROUP, 1),
        _sign(parities) / SKETCH_LENGTH**0.5,
    )


@lru_cache(maxsize=128)
def _group_tables(
    device: torch.device, _stream: Any, first: int, count: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Each group's key, its row of `signs` and its row of `places`."""
    hashes = _mix(torch.arange(2 * _GROUP + first, 2 * _GROUP + first + count, device=device))
    return hashes | 1, hashes >> 47 & 127, _GROUP - _shifted(hashes, 54)


def _mix(numbers: Tensor) -> Tensor:
    """Those outputs of SplitMix64 with the seed zero."""
    z = (numbers + 1) * (0x9E37_79B9_7F4A_7C15 - 2**64)
    z = (z ^ _shifted(z, 30)) * (0xBF58_476D_1CE4_E5B9 - 2**64)
    z = (z ^ _shifted(z, 27)) * (0x94D0_49BB_1331_11EB - 2**64)
    return z ^ _shifted(z, 31)


def _shifted(words: Tensor, bits: int) -> Tensor:
    """A shift to the right that brings in zeros."""
    return words >> bits & (1 << 64 - bits) - 1


def _sign(words: Tensor) -> Tensor:
    return (1 - 2 * (words & 1)).double()
