"""Backward passes: their losses, and what they do to a few of the parameters."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tallyboard._input import tensors
from tallyboard.training._probes.metrics import scale_of

_WITNESSES = 8
_SAMPLED_VALUES = 256


class Pass(NamedTuple):
    """One backward pass."""

    loss: Tensor | None
    # The size of the batch that a model was last given before it.
    samples: int | None
    # Whether it added to the gradients of the watched parameters.
    is_ours: bool = True


def loss_of(outputs: Any, scaler: Any) -> Tensor | None:
    """A copy of the scalars that `backward` was given, added up and without the scaler's factor."""
    scalars = [
        each.detach()
        for each in _tensors(outputs)
        if each.numel() == 1 and each.is_floating_point()
    ]
    if not scalars:
        return None
    scale: Tensor | float = scale_of(scaler) if scaler is not None and scaler.is_enabled() else 1
    # A sum of 16-bit losses would be rounded. The division also makes the copy.
    return total(each.float() if each.element_size() < 4 else each for each in scalars) / scale


def total(losses: Iterable[Tensor]) -> Tensor:
    """The sum of the losses, on the device of the first."""
    first, *others = (loss.reshape(()) for loss in losses)
    return sum((other.to(first.device) for other in others), first)


def leaves_of(outputs: Any) -> list[Tensor]:
    """The tensors that a backward pass from `outputs` will give gradients to."""
    waiting: list[Any] = [each.grad_fn for each in _tensors(outputs)]
    seen, leaves = set(), []
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [following for following, _ in node.next_functions]
            if type(node).__name__ == "AccumulateGrad":
                leaves.append(node.variable)
    return leaves


class Witnesses:
    """A few trained parameters, spread over all of them. Looking at all would slow each step."""

    def __init__(self, parameters: Iterable[Tensor]) -> None:
        trained = [p for p in parameters if p.requires_grad and p.is_leaf]
        self._parameters = trained[:: -(len(trained) // _WITNESSES + 1)]

    def __bool__(self) -> bool:
        return bool(self._parameters)

    def gradient_versions(self) -> list[int | None]:
        """A backward pass that reaches the parameters changes these. None is for no gradient."""
        return [None if (grad := p.grad) is None else grad._version for p in self._parameters]

    def values(self) -> list[Tensor]:
        """Copies of some values of each. An update through `.data` leaves no other trace."""
        samples = []
        for parameter in self._parameters:
            if nn.parameter.is_lazy(parameter):
                continue
            local: Any = parameter.detach()
            local = local.to_local() if tensors.is_dtensor(local) else local
            is_plain = type(local) is Tensor and local.layout is torch.strided and not local.is_meta
            if is_plain and local.untyped_storage().nbytes():
                stride = local.numel() // _SAMPLED_VALUES + 1
                samples.append(
                    local.flatten()[::stride].clone(memory_format=torch.contiguous_format)
                )
        return samples


def differ(before: Sequence[Tensor], now: Sequence[Tensor]) -> bool:
    """Whether the bits of two results of `Witnesses.values` differ. Waits for the devices."""
    return len(before) == len(now) and any(
        (old.device, old.dtype) == (new.device, new.dtype)
        and not torch.equal(old.view(torch.uint8), new.view(torch.uint8))
        for old, new in zip(before, now, strict=True)
    )


def _tensors(outputs: Any) -> list[Tensor]:
    several = outputs if isinstance(outputs, (list, tuple)) else [outputs]
    return [each for each in several if isinstance(each, Tensor)]
