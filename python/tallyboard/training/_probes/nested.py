"""Finds the tensor that stands for a layer's output, or for a batch, in nested containers."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torch import Tensor
from torch.nn.utils.rnn import PackedSequence


def first_tensor(value: object) -> Tensor | None:
    """The first tensor in nested tuples, lists, mappings and dataclasses."""
    first = _first(value, None)
    return first.data if isinstance(first, PackedSequence) else first


def tensors_in(value: object) -> Iterator[Tensor]:
    """All tensors in nested tuples, lists, mappings and dataclasses."""
    if isinstance(value, Tensor):
        yield value
    else:
        for member in _members(value) or ():
            yield from tensors_in(member)


def samples_in(batch: object) -> int | None:
    """The first dimension of the batch's first tensor, or the number of its packed sequences.

    None if that tensor is itself only one sample in a list of them.
    """
    containers: list[Any] = []
    if isinstance(first := _first(batch, containers), PackedSequence):
        return int(first.batch_sizes[0])
    if first is None or not first.ndim:
        return None
    # The outermost container holds the fields of the batch, such as inputs and targets.
    return None if len(containers) > 1 and _are_samples(containers[0]) else first.size(0)


def tensors_by_path(value: Any, path: str) -> Iterator[tuple[str, Tensor]]:
    """Every tensor in nested containers. Its path has their keys, fields and indices."""
    if isinstance(value, Tensor):
        yield path, value
    elif (members := _members(value)) is not None:
        fields = getattr(type(value), "__dataclass_fields__", None) or getattr(
            value, "_fields", None
        )
        names = value.keys() if isinstance(value, Mapping) else fields or itertools.count()
        for name, member in zip(names, members, strict=False):
            yield from tensors_by_path(member, f"{path}.{name}" if path else str(name))


def unknown_type(value: object) -> type | None:
    """In a value with no tensor, the type of the first part that is not None."""
    if (members := _members(value)) is None:
        return None if value is None else type(value)
    return next(filter(None, map(unknown_type, members)), None)


def _members(value: Any) -> Iterable[Any] | None:
    if isinstance(value, (tuple, list)):
        return value
    if isinstance(value, Mapping):
        return list(value.values())
    if hasattr(type(value), "__dataclass_fields__"):
        return [getattr(value, name, None) for name in type(value).__dataclass_fields__]
    return None


def _first(value: object, containers: list[Any] | None) -> Tensor | PackedSequence | None:
    """`containers` gains those around the result, the innermost first."""
    if isinstance(value, (Tensor, PackedSequence)):
        return value
    for member in _members(value) or ():
        if (found := _first(member, containers)) is not None:
            if containers is not None:
                containers.append(value)
            return found
    return None


def _are_samples(items: object) -> bool:
    """Whether these are single images, as detection models take, or sequences of unequal length."""
    if not (isinstance(items, (tuple, list)) and all(isinstance(each, Tensor) for each in items)):
        return False
    if len({(each.ndim, each.dtype) for each in items}) > 1:
        return False
    lengths = {each.size(0) for each in items}
    return len(lengths) > 1 or (items[0].ndim == 3 and lengths <= {1, 3})
