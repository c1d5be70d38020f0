"""Histograms of tensors that are sharded over the ranks of `torch.distributed`."""

from collections.abc import Mapping
from typing import Any

from tallyboard import _sharded
from tallyboard._histogram import Histogram
from tallyboard._problems import NoDataError, tagged, warn
from tallyboard._reducer import Reducer

__all__ = ["histograms"]


def histograms(
    mapping: Mapping[str, Any],
    bins: Any = "tensorflow",
    *,
    group: Any = None,
    on_device: bool = False,
) -> dict[str, Histogram]:
    """The exact histogram of each whole tensor, on every rank. No tensor is gathered.

    All ranks of `group`, by default the world, must call this with the same names. Of a DTensor,
    each shard is counted once. Any other value is taken from the lowest rank that has it. A name
    that is None on all ranks, such as a missing gradient, is left out of the result; so is, with
    a warning, one that lacks some of its shards. Bad input raises on every rank.

    `bins` is "tensorflow", a number of equal bins over the whole tensor's range, or a sequence of
    edges. `on_device` is that of `tallyboard.histogram`.
    """
    whole = {}
    for name, result in _sharded.histograms(mapping, Reducer.of(bins, on_device), group).items():
        if isinstance(result, NoDataError):
            warn(f"{name!r}: no histogram was made: {result}")
        elif isinstance(result, Exception):
            raise tagged(name, result)
        else:
            whole[name] = Histogram._of(result)
    return whole
