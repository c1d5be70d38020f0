"""Turns tensors into fingerprints: on the host, on a device, or from the shards of all ranks."""

import math
import struct
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tallyboard import _native
from tallyboard._errors import NoDataError, attempt, unreadable
from tallyboard._histogram.readings import Reading
from tallyboard._input import arrays, devices, tensors
from tallyboard._snapshot.fingerprints import SKETCH_LENGTH, Fingerprint
from tallyboard._snapshot.rows import Key
from tallyboard.training._probes import fingerprint_operations as operations
from tallyboard.training._probes import fingerprint_shards as shards
from tallyboard.training._probes.measuring import with_both_parts
from tallyboard.training._probes.shared_reads import SharedReads

# A fingerprint, or our refusal of the tensor.
Outcomes: TypeAlias = dict[Key, Fingerprint | Exception]

# The core's result starts with the checksum, the count of values that are not finite, and the sum
# of squares. A row is the same as float64, with the checksum in two halves so that rows add up.
_HEAD = struct.Struct("=QQd")
_ROW = 4 + SKETCH_LENGTH


class _Parts(NamedTuple):
    """The sums of a tensor's pieces. Those on a device have not been waited for."""

    on_host: NDArray[np.float64]
    on_device: Reading | None = None

    def row(self) -> NDArray[np.float64]:
        return self.on_host if self.on_device is None else self.on_host + self.on_device.array()


class _Shard(NamedTuple):
    """This rank's share of a tensor, and the number of elements in that share."""

    parts: _Parts | Exception
    elements: int = 0


class Fingerprinting:
    """Fingerprints in the making. The host's tensors are read at once, and no device is waited for.

    The tensors of `sharded_kinds` may be DTensors that all ranks add at the same step.
    """

    def __init__(self, shared: SharedReads, sharded_kinds: Iterable[str] = ()) -> None:
        self._shared, self._sharded_kinds = shared, frozenset(sharded_kinds)
        self._started: dict[Key, tuple[Any, Any, bytes | _Parts | _Shard | Exception]] = {}

    def add(self, values: Mapping[Key, Tensor]) -> None:
        """Starts on each tensor. The caller may change them afterwards."""
        jobs, started = {}, self._started
        for key, each in values.items():
            found: Any = self._shared.take(key) if self._shared.is_on else None
            if found is None and (array := _native.Array.of_plain_tensor(each)) is not None:
                jobs[key] = array, 0
            elif found is None and key.kind in self._sharded_kinds and shards.is_sharded(each):
                found = attempt(key.tag, _of_shard, each)
                found = _Shard(found) if isinstance(found, Exception) else found
            elif found is None:
                found = attempt(key.tag, _of_whole, each)
            started[key] = () if each.is_nested else each.shape, each.dtype, found
        if jobs:
            for key, found in zip(jobs, _native.fingerprints([*jobs.values()]), strict=True):
                started[key] = *started[key][:2], found

    def discard(self, is_unwanted: Callable[[Key], bool]) -> None:
        """Forgets some of the tensors."""
        self._started = {k: each for k, each in self._started.items() if not is_unwanted(k)}

    def take(self, ranks_devices: Sequence[torch.device] | None = None) -> Outcomes:
        """Waits for the devices. With the devices of a sharded model, all ranks must call this."""
        started, self._started = self._started, {}
        held = {key: found for key, (*_, found) in started.items() if type(found) is _Shard}
        wholes = {} if ranks_devices is None else _wholes(held, ranks_devices)
        outcomes: Outcomes = {}
        for key, (shape, dtype, found) in started.items():
            if isinstance(found, bytes):
                checksum, not_finite, squares = _HEAD.unpack_from(found)
                sketch = np.frombuffer(found, np.float64, SKETCH_LENGTH, _HEAD.size)
                outcomes[key] = Fingerprint(
                    tuple(shape), _name(dtype), checksum, sketch, math.sqrt(squares), not_finite
                )
            elif isinstance(found, _Parts):
                outcomes[key] = _from_row(shape, dtype, found.row())
            elif isinstance(found, Exception):
                outcomes[key] = found
            elif isinstance(found.parts, Exception):
                outcomes[key] = found.parts
            elif key not in wholes:
                outcomes[key] = NoDataError("the ranks do not have the same tensors at this step")
            elif wholes[key][-1] != math.prod(shape):
                outcomes[key] = NoDataError("some of its shards are missing")
            else:
                outcomes[key] = _from_row(shape, dtype, wholes[key][:-1])
        return outcomes


def fingerprint_of(values: Any) -> Fingerprint:
    """The fingerprint of one tensor or numpy array. Raises if it has none."""
    key = Key("", "")
    (fingerprinting := Fingerprinting(SharedReads())).add({key: torch.as_tensor(values)})
    if isinstance(outcome := fingerprinting.take()[key], Exception):
        raise outcome
    return outcome


def _of_whole(tensor: Tensor) -> bytes | _Parts | Exception:
    if shards.is_sharded(tensor):
        raise unreadable("this rank has only a part of this DTensor")
    if (tensor := tensors.unwrapped(tensor)).is_nested:
        raise unreadable("a nested tensor has no positions")
    if tensors.is_borrowable(tensor):
        return _native.fingerprints([(tensors.borrow(tensor), 0)])[0]
    return _of_runs(_dense_runs(tensor))


def _of_shard(tensor: Tensor) -> _Shard:
    if (shard := shards.counted_shard(tensor)) is None:
        return _Shard(_of_runs(()))
    return _Shard(_of_runs(shards.runs_of(tensor, shard)), shard.numel())


def _dense_runs(tensor: Tensor) -> Iterator[tuple[Tensor, int]]:
    """A sparse embedding's gradient may be too large to be made dense at once."""
    if not (tensor.is_sparse and tensor.sparse_dim() and tensor.numel()):
        yield tensors.dense(tensor), 0
        return
    tensor, rows = tensor.coalesce(), tensor.size(0)
    row = tensor.numel() // rows
    slab = max(operations.PIECE // row, 1)
    for first in range(0, rows, slab):
        yield tensor.narrow_copy(0, first, min(slab, rows - first)).to_dense(), first * row


def _of_runs(runs: Iterable[tuple[Tensor, int]]) -> _Parts:
    """Takes dense tensors, each with the position of its first element in the whole."""
    on_host, on_device = np.zeros(_ROW), None
    for run, start in runs:
        if not run.numel():
            continue
        if run.is_complex():
            run, start = with_both_parts(run), 2 * start
        tensors.element(run.dtype)  # Refuses a dtype that has no numbers.
        if run.is_cpu or devices.has_float64(run.device):  # A lazy device's have no storage.
            tensors.require_storage(run)
        for piece in arrays.split(run, operations.PIECE):
            if (row := _row_on_device(piece, start)) is None:
                on_host += _row_on_host(piece, start)
            else:
                on_device = row if on_device is None else on_device + row
            start += piece.numel()
    return _Parts(on_host, None if on_device is None else Reading(on_device))


def _row_on_device(piece: Tensor, start: int) -> Tensor | None:
    if piece.is_cpu or not devices.has_float64(piece.device):
        return None
    try:
        return operations.row_of(piece, start)
    except torch.OutOfMemoryError:  # The host needs none of the device's memory.
        return None


def _row_on_host(piece: Tensor, start: int) -> NDArray[np.float64]:
    [found] = _native.fingerprints([(tensors.borrow(tensors.on_host(piece)), start)])
    if isinstance(found, Exception):
        raise found
    checksum, not_finite, squares = _HEAD.unpack_from(found)
    head = checksum % 2**32, checksum >> 32, not_finite, squares
    return np.concatenate([head, np.frombuffer(found, offset=_HEAD.size)])


def _wholes(held: dict[Key, _Shard], where: Sequence[torch.device]) -> dict[Key, NDArray[Any]]:
    """The sum of all ranks' rows, and behind it the number of elements that those cover."""
    keys, table = sorted(held), np.zeros((len(held), _ROW + 1))
    for key, row in zip(keys, table, strict=True):
        parts, elements = held[key]
        if not isinstance(parts, Exception):
            row[:-1], row[-1] = parts.row(), elements
            row[:2] = divmod(_checksum(row), 2**32)[::-1]  # Keeps the sums below 2 ** 53.
    return dict(zip(keys, table, strict=True)) if shards.added_up(keys, table, where) else {}


def _from_row(shape: Sequence[int], dtype: torch.dtype, row: NDArray[np.float64]) -> Fingerprint:
    return Fingerprint(
        tuple(shape), _name(dtype), _checksum(row), row[4:], math.sqrt(row[3]), int(row[2])
    )


def _checksum(row: NDArray[np.float64]) -> int:
    return (int(row[0]) + (int(row[1]) << 32)) % 2**64


@cache
def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
