"""A model's weights, and what an optimizer's step shows: gradients, updates and learning rates."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from tallyboard import _sharded, _tensors
from tallyboard._reducer import Reducer, Results
from tallyboard.training import _modules


class Parameters:
    """Reduces a model's parameters, together with the other ranks if they are sharded."""

    def __init__(self, model: nn.Module | None, writes: bool) -> None:
        self._model, self._writes = model, writes
        self._sharded = False

    def current(self) -> dict[str, Tensor]:
        """The parameters by name; none on a rank that neither writes nor holds shards."""
        found = {} if self._model is None else _modules.parameters(self._model)
        self._sharded = any(map(_tensors.is_dtensor, found.values()))
        return found if self._writes or self._sharded else {}

    def reduce(self, tensors: Mapping[str, Tensor | None], reducer: Reducer) -> Results:
        """The histograms of the `current` parameters, or of tensors that are placed like them."""
        if self._sharded:
            return _sharded.histograms(tensors, reducer)
        return reducer.many({name: t for name, t in tensors.items() if t is not None})

    def weights(self, reducer: Reducer) -> Results:
        """The histogram of each parameter."""
        return self.reduce(self.current(), reducer)

    def gradients(self, reducer: Reducer) -> Results:
        """The histogram of each gradient that there is."""
        return self.reduce({name: p.grad for name, p in self.current().items()}, reducer)


@dataclass
class Update:
    """What was seen of one step of the optimizer."""

    learning_rates: dict[int, float] = field(default_factory=dict)
    gradients: Results = field(default_factory=dict)
    changes: Results = field(default_factory=dict)


class OptimizerProbe:
    """While armed, looks at each step of the optimizer.

    That is the one moment when gradients are accumulated, unscaled, clipped and not yet zeroed.
    """

    def __init__(self, optimizer: Any, parameters: Parameters) -> None:
        self._optimizer = getattr(optimizer, "optimizer", optimizer)  # Accelerate wraps it.
        if not isinstance(self._optimizer, torch.optim.Optimizer):
            raise TypeError(f"a torch optimizer is expected, not {type(optimizer).__name__}")
        self._parameters = parameters
        self._handles: list[RemovableHandle] = []
        self._for_gradients: Reducer | None = None
        self._for_changes: Reducer | None = None
        self._gradients: Results | None = None
        self._before: dict[str, tuple[Tensor, Tensor]] = {}
        self._update: Update | None = None

    def arm(
        self, armed: bool, gradients: Reducer | None = None, changes: Reducer | None = None
    ) -> None:
        """Adds or removes the hooks, and says how to reduce what is wanted."""
        self._for_gradients, self._for_changes, self._before = gradients, changes, {}
        if armed and not self._handles:
            self._handles = [
                self._optimizer.register_step_pre_hook(torch.compiler.disable(self._before_step)),
                self._optimizer.register_step_post_hook(torch.compiler.disable(self._after_step)),
            ]
        while not armed and self._handles:
            self._handles.pop().remove()

    @property
    def has_stepped(self) -> bool:
        """Whether there is a step to `take`."""
        return self._update is not None

    def take(self) -> Update:
        """The last step since the previous call; empty if there was none."""
        update, self._update = self._update, None
        return update or Update()

    def _before_step(self, optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._gradients, self._before = None, {}
        if _is_skipped(optimizer):
            return
        # A closure makes the gradients within the step, and a fused step unscales them itself.
        # Otherwise they are read now, since some optimizers use them as scratch space.
        has_closure = any(map(callable, (*args[1:], kwargs.get("closure"))))
        if not has_closure and getattr(optimizer, "grad_scale", None) is None:
            self._gradients = self._reduce_gradients()
        if self._for_changes is not None:
            owned = {id(p) for group in optimizer.param_groups for p in group["params"]}
            for name, parameter in self._parameters.current().items():
                if parameter.requires_grad and id(parameter) in owned:
                    self._before[name] = parameter.detach().clone(), parameter

    def _after_step(self, optimizer: Any, _args: object, _kwargs: object) -> None:
        before, self._before = self._before, {}
        if _is_skipped(optimizer):
            return
        rates = [group.get("lr") for group in optimizer.param_groups]
        update = Update({i: float(rate) for i, rate in enumerate(rates) if rate is not None})
        update.gradients = self._reduce_gradients() if self._gradients is None else self._gradients
        if self._for_changes is not None:
            changes = {name: old.sub_(new.detach()) for name, (old, new) in before.items()}
            update.changes = self._parameters.reduce(changes, self._for_changes)
        self._update = update

    def _reduce_gradients(self) -> Results:
        reducer = self._for_gradients
        return {} if reducer is None else self._parameters.gradients(reducer)


def _is_skipped(optimizer: Any) -> bool:
    """Whether a GradScaler has told a fused optimizer to ignore gradients that overflowed."""
    return bool(getattr(optimizer, "found_inf", False))
