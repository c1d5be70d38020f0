"""The flight recorder's measures, which are cheap enough for every step."""

import math
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any, TypeAlias

import torch
from torch import Tensor

from tallyboard import _native
from tallyboard._input import arrays, tensors
from tallyboard._snapshot.rows import GRADIENTS, LOCAL_GRADIENTS, Size
from tallyboard.training._probes.measuring import with_both_parts

# The fields of a `Size`. A number is a float, or else a tensor with one element on a device.
LaterSize: TypeAlias = tuple[Any, ...]
# By the fields of a `Key`. Plain tuples are quicker to make than named ones.
Sizes: TypeAlias = dict[tuple[str, str, int], LaterSize]

_NORM_DTYPES = {torch.float16, torch.bfloat16, torch.float32, torch.float64}


def of_output(tensor: Tensor) -> LaterSize | None:
    """The 2-norm, the largest magnitude and the number of values, if there are any."""
    tensor = with_both_parts(tensors.unwrapped(tensor))
    if (array := arrays.borrow(tensor)) is not None:
        largest, norm, count = _native.size_of(array)
        return (norm, largest, count) if count else None
    if not _has_norm(tensor) or not tensor.numel():
        return None
    norm_of = partial(torch.linalg.vector_norm, tensor, dtype=_accumulator(tensor))
    return norm_of(), norm_of(math.inf), tensor.numel()


def joined(first: LaterSize, second: LaterSize) -> LaterSize:
    """The size of two outputs together."""
    (norm, largest, count), (other_norm, other_largest, other_count) = first, second
    if isinstance(norm, Tensor) != isinstance(other_norm, Tensor):
        return first
    if isinstance(norm, Tensor):  # DataParallel runs a layer on several devices.
        other_norm, other_largest = _moved(other_norm, norm), _moved(other_largest, norm)
        return norm.hypot(other_norm), largest.maximum(other_largest), count + other_count
    return Size(*first).joined(Size(*second))


def of_gradients(parameters: Mapping[str, Tensor], scale: Any = None) -> Sizes:
    """The norm of each gradient, divided by `scale`, from the last parameter to the first."""
    norms: dict[tuple[str, str, int], Any] = {}
    on_host: dict[tuple[str, str, int], _native.Array] = {}
    alike: dict[tuple[torch.device, torch.dtype], dict[tuple[str, str, int], Tensor]] = {}
    for key, gradient in _gradients(parameters):
        if (array := _native.Array.of_plain_tensor(gradient)) is not None:
            norms[key], on_host[key] = None, array
        elif _has_norm(gradient := with_both_parts(gradient.detach())):
            norms[key] = None
            alike.setdefault((gradient.device, _accumulator(gradient)), {})[key] = gradient
    if on_host:
        divisor = 1.0 if scale is None else float(scale)
        for key, (_, norm, _) in zip(on_host, _native.sizes_of([*on_host.values()]), strict=True):
            norms[key] = norm / divisor if divisor else math.nan
    for (_, wide), group in alike.items():
        values = torch._foreach_norm([*group.values()], 2, wide)
        if isinstance(scale, Tensor):
            torch._foreach_div_(values, _moved(scale.reshape(()), values[0]))
        elif scale is not None:
            torch._foreach_div_(values, scale)
        norms.update(zip(group, values, strict=True))
    return {key: (norm,) for key, norm in reversed(norms.items())}


def _gradients(parameters: Mapping[str, Tensor]) -> Iterator[tuple[tuple[str, str, int], Tensor]]:
    """Of a sharded gradient, this rank's part: the other ranks do not know when it is needed."""
    for name, parameter in parameters.items():
        gradient: Any = parameter.grad
        if gradient is None:
            continue
        kind = GRADIENTS
        if type(gradient) is not Tensor and tensors.is_dtensor(gradient):
            kind, gradient = LOCAL_GRADIENTS, gradient.to_local()
        yield (kind, name, 1), gradient.coalesce().values() if gradient.is_sparse else gradient


def _moved(number: Tensor, like: Tensor) -> Tensor:
    """A copy to the host must block, since the host would use it before it has arrived."""
    return number.to(like, non_blocking=not like.is_cpu)


def _has_norm(tensor: Tensor) -> bool:
    is_plain = type(tensor) is Tensor and tensor.layout is torch.strided and not tensor.is_nested
    return is_plain and tensor.dtype in _NORM_DTYPES


def _accumulator(tensor: Tensor) -> torch.dtype:
    """The norm of float16 values overflows in their own type."""
    return torch.float64 if tensor.dtype is torch.float64 else torch.float32
