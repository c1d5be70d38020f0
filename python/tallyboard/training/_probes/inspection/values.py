"""The few numbers that an inspection takes from tensors. None is waited for."""

import math
from collections.abc import Mapping, Sequence
from functools import lru_cache
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from tallyboard._input import tensors
from tallyboard.training._checks.mistakes.facts import Later, Scale
from tallyboard.training._probes import sizes
from tallyboard.training._probes.inspection.observations import Observations

_PLAIN = Tensor, nn.Parameter
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_MOST_INPUT_VALUES = 1 << 14


def plain(tensor: Any) -> Tensor | None:
    """This rank's values as an ordinary tensor, if it has any such."""
    if type(tensor) not in _PLAIN and tensors.is_dtensor(tensor):
        tensor = tensor._local_tensor
    if type(tensor) not in _PLAIN:
        return None
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized:
        return None
    # A sharded model frees a parameter's memory, and keeps its shape.
    if tensor.is_meta or not tensor.numel() or not tensor.untyped_storage().nbytes():
        return None
    found: Tensor = tensor.detach()
    return found


def spread(tensor: Tensor, most: int) -> Tensor:
    """At most so many of the values, from all over the tensor."""
    flat = tensor.reshape(-1)
    # An odd stride does not fall on the same columns again and again.
    return flat if len(flat) <= most else flat[:: -(len(flat) // -most) | 1]


def gradient_norms(seen: Observations, parameters: Mapping[str, Any]) -> dict[str, Later]:
    """The norm of this rank's part of each gradient that can be read."""
    return {key[1]: seen.later(norm) for key, (norm,) in sizes.of_gradients(parameters).items()}


def joint_norm(seen: Observations, gradients: Sequence[Tensor | None]) -> Later:
    """The norm of the gradients together; NaN if one cannot be read."""
    held = {str(i): SimpleNamespace(grad=g) for i, g in enumerate(gradients) if g is not None}
    norms = gradient_norms(seen, held).values() if held else ()
    if len(norms) < len(held):
        return lambda: math.nan
    return lambda: math.hypot(*(norm() for norm in norms))


def largest(seen: Observations, gradients: Sequence[Tensor | None]) -> Later:
    """The largest magnitude in the gradients."""
    readable = [each for each in map(plain, gradients) if each is not None]
    numbers = [*map(seen.later, torch._foreach_norm(readable, math.inf))] if readable else []
    return lambda: max((number() for number in numbers), default=math.nan)


def weight_checksum(seen: Observations, parameter: Tensor) -> Later | None:
    """The sum of the bit patterns. It is taken in their own width, which needs no copy."""
    if (local := plain(parameter)) is None or (kind := _INTEGERS.get(local.itemsize)) is None:
        return None
    total = local.view(kind).sum(dtype=kind)
    return seen.later(_folded(total) if kind is torch.int64 else total)


def input_checksum(seen: Observations, tensor: Tensor) -> Later | None:
    """A checksum in which a value's place counts, since one-hot inputs all have the same sum."""
    if (kind := _INTEGERS.get(tensor.itemsize)) is None or tensor.is_conj() or tensor.is_neg():
        return None
    bits = spread(tensor, _MOST_INPUT_VALUES).view(kind)
    return seen.later(_folded((bits * _factors(len(bits), bits.device)).sum()))


def scale(seen: Observations, tensor: Tensor) -> Scale:
    """The range, mean and deviation of a sample of the values."""
    sample = spread(tensor, _MOST_INPUT_VALUES).float()
    is_image = tensor.ndim == 4 and not {tensor.size(1), tensor.size(3)}.isdisjoint((1, 3))
    least, most = map(seen.later, sample.aminmax())
    return Scale(least, most, seen.later(sample.mean()), seen.later(sample.std()), is_image)


def _folded(number: Tensor) -> Tensor:
    """The sum of an int64's halves, which a float64 holds exactly."""
    return number.reshape(1).view(torch.int32).sum()


@lru_cache(maxsize=8)
def _factors(length: int, device: torch.device) -> Tensor:
    places = torch.arange(1, length + 1, dtype=torch.int64, device=device)
    return places * places * places * 40_503 + places
