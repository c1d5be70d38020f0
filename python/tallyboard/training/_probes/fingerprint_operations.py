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
_WORDS = {1: torch.uint8, 2: torch.uint16, 4: torch.uint32, 8: torch.uint32}


class _Tables(NamedTuple):
    """What all groups share. A row of `signs` or `places` serves one shift or turn."""

    keys: Tensor
    # For the two words of each element of 64 bits, side by side.
    paired_keys: Tensor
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
    checksum = (_keyed_bits(groups, tables) * keys).sum(0, keepdim=True)

    given = groups.double()
    values = given.nan_to_num(0, 0, 0)
    not_finite = (values != given).sum().reshape(1)
    del given
    squares = torch.linalg.vector_norm(values).square().reshape(1)
    values *= tables.signs.index_select(0, shifts)
    buckets = values.gather(1, tables.places.index_select(0, turns)).sum(0)
    sketch = (tables.projection * buckets).sum(1)
    return torch.cat([checksum.view(torch.uint32).double(), not_finite.double(), squares, sketch])


def _in_groups(piece: Tensor, offset: int) -> Tensor:
    """A row for each group. Zeros fill the first and the last, and add nothing to any sum."""
    end = offset + piece.numel()
    if offset or end % _GROUP:
        padded = piece.new_zeros(end + -end % _GROUP)
        padded[offset:end].view(piece.shape).copy_(piece)
        piece = padded
    return piece.contiguous().view(-1, _GROUP)


def _keyed_bits(groups: Tensor, tables: _Tables) -> Tensor:
    """Each group's sum of words times keys. A narrow element fills a word from the top."""
    size = groups.element_size()
    words = groups.view(_WORDS[size]).long()
    words *= tables.paired_keys if size == 8 else tables.keys
    return words.sum(1) if size >= 4 else words.sum(1) * 2 ** (32 - 8 * size)


@cache
def _tables(device: torch.device, _stream: Any) -> _Tables:
    """They are computed on the device, since a copy from the host may wait for it."""
    numbers = torch.arange(3 * _GROUP, device=device)
    places, hashes = _bits(numbers, 0, 10), _mix(numbers[: 2 * _GROUP])
    keys = _bits(hashes, 33, 31) * 2 + 1
    signs = _sign(_mix(places) ^ _bits(numbers, 10, 1))
    rows = numbers[:SKETCH_LENGTH] + SKETCH_LENGTH * _bits(hashes[:SKETCH_LENGTH], 1, 4)
    common = rows[:, None] & numbers[:_GROUP]
    for half in (8, 4, 2, 1):  # Leaves the parity of the bits in the lowest.
        common ^= _bits(common, half, half)
    return _Tables(
        keys[:_GROUP],
        keys.view(2, _GROUP).T.flatten(),
        signs.unfold(0, _GROUP, 16),
        places.unfold(0, _GROUP, 1),
        _sign(common) / SKETCH_LENGTH**0.5,
    )


@lru_cache(maxsize=128)
def _group_tables(
    device: torch.device, _stream: Any, first: int, count: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Each group's key, its row of `signs` and its row of `places`."""
    hashes = _mix(torch.arange(2 * _GROUP + first, 2 * _GROUP + first + count, device=device))
    return hashes | hashes.new_ones(()), _bits(hashes, 47, 7), _GROUP - _bits(hashes, 54, 10)


def _mix(numbers: Tensor) -> Tensor:
    """Those outputs of SplitMix64 with the seed zero."""
    z = (numbers + 1) * (0x9E37_79B9_7F4A_7C15 - 2**64)
    z = (z ^ _bits(z, 30, 34)) * (0xBF58_476D_1CE4_E5B9 - 2**64)
    z = (z ^ _bits(z, 27, 37)) * (0x94D0_49BB_1331_11EB - 2**64)
    return z ^ _bits(z, 31, 33)


def _bits(words: Tensor, lowest: int, count: int) -> Tensor:
    """The number that some of each word's bits make."""
    return (words >> words.new_full((), lowest)) & words.new_full((), 2**count - 1)


def _sign(words: Tensor) -> Tensor:
    return (1 - 2 * _bits(words, 0, 1)).double()
