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


def optimized_sets(parameters: Mapping[str, Tensor]) -> Iterator[set[str]]:
    """For each optimizer, the names of those parameters that it holds."""
    for optimizer in of(Optimizer):
        groups = vars(optimizer).get("param_groups", ())
        held = {id(parameter) for group in groups for parameter in group["params"]}
        yield {name for name, parameter in parameters.items() if id(parameter) in held}


def _with_subclasses(kind: type[object]) -> Iterator[type]:
    yield kind
    for subclass in kind.__subclasses__():
        yield from _with_subclasses(subclass)
