"""Decides which of a program's modules are watched: those that are called and trained."""

from collections.abc import Iterable
from typing import Any, Self
from weakref import WeakKeyDictionary, WeakSet

from torch import nn

from tallyboard.training._watching import models
from tallyboard.training._watching.passes import Witnesses
from tallyboard.training._watching.rounds import Rounds, held_by


class Search:
    """Keeps no module or optimizer alive."""

    def __init__(self) -> None:
        # In the order in which they were made, each with whether it is yet to be looked at.
        self._optimizers: WeakKeyDictionary[Any, bool] = WeakKeyDictionary()
        self._has_new_optimizers = self._has_given_up = False
        # The step after which each watched module was last called, in the order of first calls.
        self._calls: WeakKeyDictionary[nn.Module, int] = WeakKeyDictionary()
        self._once_watched: WeakSet[nn.Module] = WeakSet()
        # Modules that are called with gradients but are in no optimizer, such as a target network.
        # Each has the state of its gradients when it was last called.
        self._bystanders: WeakKeyDictionary[nn.Module, list[int | None]] = WeakKeyDictionary()

    def for_child(self) -> Self:
        """The search of a forked process, which has its parent's optimizers."""
        child = type(self)()
        child._optimizers = self._optimizers
        return child

    def add_optimizer(self, optimizer: Any, is_new: bool) -> None:
        """Takes an optimizer that is being made, or that steps."""
        self._optimizers[optimizer] = is_new
        self._has_new_optimizers |= is_new

    def take_new_optimizers(self, root: nn.Module | None) -> list[Any]:
        """The optimizers of the root that have been made since the last call."""
        if not self._has_new_optimizers:
            return []
        new = [each for each in self.optimizers_of(root) if self._optimizers[each]]
        self._optimizers.update(dict.fromkeys(self._optimizers, False))
        self._has_new_optimizers = False
        return new

    def optimizers_of(self, root: nn.Module | None) -> list[Any]:
        """The optimizers that hold any of the root's parameters."""
        own = models.parameters_of([] if root is None else [root])
        return [each for each in self._optimizers if not own.isdisjoint(held_by(each))]

    def see_call(self, module: nn.Module, step: int) -> None:
        """Takes a call of a watched module after `step`."""
        self._calls[module] = step

    def has_seen_call_after(self, step: int) -> bool:
        """Whether a watched module has been called since `step`."""
        return step in self._calls.values()

    def is_new_model(self, module: nn.Module) -> bool:
        """Whether a module that is called with gradients, and is not watched, should be."""
        if self._has_given_up or not models.is_trainable(module):
            return False
        if module not in self._bystanders and not (self._calls and self._is_left_out(module)):
            return True
        self._bystanders[module] = Witnesses(module.parameters()).gradient_versions()
        return False

    def bystander_with_gradients(self) -> nn.Module | None:
        """A module in no optimizer that the last backward pass has reached, if there is one."""
        for module, before in self._bystanders.items():
            now = Witnesses(module.parameters()).gradient_versions()
            if now != before and any(version is not None for version in now):
                return module
        return None

    def give_up(self) -> None:
        """Finds nothing from now on."""
        self._has_given_up = True
        self._bystanders.clear()

    def find_root(
        self, called: nn.Module | None, trained: Iterable[int], rounds: Rounds, step: int
    ) -> nn.Module | None:
        """The root of the models in training, one of which is `called`, or holds `trained`.

        The models of optimizers that have yet to step are taken along, so that a GAN's first step
        is seen whole. Those that have not been called since `step` are taken to be finished with,
        unless one comes back: then the program trains its models in turns.
        """
        in_turns = called in self._once_watched
        recent = [each for each, last in self._calls.items() if in_turns or last == step]
        kept = [each for each in recent if _has_gradients(each) or not self._is_left_out(each)]
        kept += [] if called is None else [called]
        wanted = models.parameters_of(kept) | {*trained}
        holdings = {each: held_by(each) for each in self._optimizers}
        # Otherwise the optimizers may hold a copy of the model, which is a mistake.
        if not wanted or any(not wanted.isdisjoint(held) for held in holdings.values()):
            for optimizer, held in holdings.items():
                if not (rounds.has_stepped(optimizer) and wanted.isdisjoint(held)):
                    wanted |= held
        found = models.find(kept, wanted)
        self._once_watched.update(self._calls)
        self._calls = WeakKeyDictionary(dict.fromkeys(kept, step))
        self._bystanders.clear()
        # A wrapper that is called now takes the place of the model in it.
        return models.root_of(found, next(iter(models.outermost(kept)), None))

    def _is_left_out(self, module: nn.Module) -> bool:
        return bool(self._optimizers) and not self.optimizers_of(module)


def _has_gradients(module: nn.Module) -> bool:
    return any(parameter.grad is not None for parameter in module.parameters())
