"""How many samples a batch holds, also when they are not stacked along its first dimension."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset, default_collate

from tallyboard.training._probes.nested import first_tensor, samples_in


def size_of(batch: object, told: int | None) -> int | None:
    """The batch's samples, or None if they cannot be known. `told` is what its loader should give.

    That is the first dimension of the first tensor, unless the batch lists its samples one by one.
    """
    stacked = _first_dimension(batch)
    if stacked == told:
        return stacked
    lists = list(_lists_of_like_tensors(batch))
    if any(len(tensors) == told for tensors, _ in lists):
        return told
    if any(not (is_whole_batch and _are_fields(tensors)) for tensors, is_whole_batch in lists):
        return None
    return stacked


def size_from_loader(batch: object, loader: Any, index: int) -> int | None:
    """`size_of` the batch with this index in an epoch of a torch loader, or of several."""
    while isinstance(loader, (Mapping, list, tuple)) and loader:
        loader = next(iter(loader.values() if isinstance(loader, Mapping) else loader))
    if not isinstance(loader, DataLoader):
        return size_of(batch, None)
    if loader.collate_fn is default_collate:
        return _first_dimension(batch)
    told: int | None = getattr(loader.batch_sampler, "batch_size", None)
    sampler = getattr(loader.batch_sampler, "sampler", None)
    if told and hasattr(sampler, "__len__") and not isinstance(loader.dataset, IterableDataset):
        told = size_at(index, told, len(sampler))  # type: ignore[arg-type]
    return size_of(batch, told)


def size_at(index: int, batch_size: int, samples: int) -> int:
    """The size of the batch with this index, of which the last may be short."""
    return samples % batch_size if index == samples // batch_size else batch_size


def _first_dimension(batch: object) -> int | None:
    """`samples_in`, also where that suspects a list of samples. Here the loader decides that."""
    first = first_tensor(batch)
    return None if first is None or not first.ndim else samples_in(batch) or first.size(0)


def _lists_of_like_tensors(batch: object) -> Iterator[tuple[list[Tensor], bool]]:
    """The lists on the way to the first tensor whose items could each be a sample.

    Each comes as its items' first tensors, and with whether it is the batch itself.
    """
    part, first = batch, first_tensor(batch)
    while first is not None and (isinstance(part, Mapping) or type(part) in (list, tuple)):
        items: Sequence[object] = list(part.values()) if isinstance(part, Mapping) else part  # type: ignore[assignment]
        firsts = [first_tensor(item) for item in items]
        like = [
            t for t in firsts if t is not None and (t.ndim, t.dtype) == (first.ndim, first.dtype)
        ]
        if not isinstance(part, Mapping) and len(like) == len(items):
            yield like, part is batch
        part = next(item for item, tensor in zip(items, firsts, strict=True) if tensor is not None)


def _are_fields(tensors: list[Tensor]) -> bool:
    """Whether these look like stacked inputs and targets, and not like a list of images."""
    shares_a_first_dimension = len({tensor.shape[:1] for tensor in tensors}) == 1
    return shares_a_first_dimension and (tensors[0].ndim < 3 or len(tensors) <= 2)
