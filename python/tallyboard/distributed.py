"""Histograms of tensors that are sharded over the ranks of `torch.distributed`."""

from collections.abc import Mapping
from typing import Any

from tallyboard._errors import NoDataError, named, warn
from tallyboard._histogram import device, sharded
from tallyboard._histogram.bins import rule_without_values
from tallyboard._histogram.value import Histogram, wrap
from tallyboard._input.dynamo import untraced

__all__ = ["histograms"]


@untraced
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
    that is None on all ranks, such as a missing gradient, is left out of the result. A name that
    lacks some of its shards is left out with a warning. Bad input raises on every rank.

    `bins` is "tensorflow", a number of equal bins over the whole tensor's range, or a sequence of
    edges. `on_device` is that of `tallyboard.histogram`.
    """
    reducer, whole = sharded.across_ranks(device.backend(on_device), group), {}
    rule = rule_without_values(bins)
    reducer.submit({name: (values, rule) for name, values in mapping.items()})
    for name, outcome in reducer.outcomes().items():
        if isinstance(outcome, NoDataError):
            warn(f"{name!r}: no histogram was made: {outcome}")
        elif isinstance(outcome, Exception):
            raise named(name, outcome)
        else:
            whole[name] = wrap(outcome)
    return whole
