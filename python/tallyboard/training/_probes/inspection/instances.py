"""Finds objects that the Monitor was not given, by a search through all that Python holds."""

import gc
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor
from torch.optim import Optimizer


def of(kind: type) -> list[Any]:
    """The instances of the class and its subclasses. Each one refers to its class."""
    kinds = set(_with_subclasses(kind))
    return [each for each in gc.get_referrers(*kinds) if type(each) in kinds]


def held_by_optimizers(parameters: Mapping[str, Tensor]) -> set[str]:
    """The names of those parameters that any optimizer holds."""
    if not _held(parameters):
        return set()
    gc.collect()  # An optimizer that was replaced may linger in a cycle.
    return _held(parameters)


def _held(parameters: Mapping[str, Tensor]) -> set[str]:
    groups = (group for each in of(Optimizer) for group in vars(each).get("param_groups", ()))
    held = {id(parameter) for group in groups for parameter in group["params"]}
    return {name for name, parameter in parameters.items() if id(parameter) in held}


def _with_subclasses(kind: type) -> Iterator[type]:
    yield kind
    for subclass in type.__subclasses__(kind):
        yield from _with_subclasses(subclass)
