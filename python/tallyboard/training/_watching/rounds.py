"""With several optimizers, a step is one round of them. This finds where a round ends."""

from collections import Counter
from collections.abc import Iterable
from typing import Any
from weakref import WeakSet

from torch import Tensor

# An optimizer that steps this often in one round, in turns with others, sets the pace from then on.
_MOST_TURNS = 3


def held_by(optimizer: Any) -> set[int]:
    """The ids of the optimizer's parameters."""
    return {id(p) for group in getattr(optimizer, "param_groups", ()) for p in group["params"]}


def steps_taken_by(optimizers: Iterable[Any]) -> int:
    """The most steps that their states tell of, as after loading a checkpoint. SGD counts none."""
    states = [state for each in optimizers for state in getattr(each, "state", {}).values()]
    counts: list[Any] = [state.get("step") for state in states if isinstance(state, dict)]
    return max((int(n) for n in counts if isinstance(n, int) or _is_scalar(n)), default=0)


def _is_scalar(value: object) -> bool:
    return type(value) is Tensor and value.numel() == 1


class Rounds:
    """A round ends with the step of the *pacing* optimizer.

    At first that is the last one to step, such as a GAN's generator. If another steps more often,
    as a critic may, that one takes over.
    """

    def __init__(self) -> None:
        # The optimizers that are in use, or are about to be. A Monitor follows this very list.
        self.optimizers: list[Any] = []
        self._ever_stepped: WeakSet[Any] = WeakSet()
        self._pacing: Any = None
        self._last: Any = None
        self._turns: Counter[Any] = Counter()
        self._newcomers: list[Any] = []

    def __bool__(self) -> bool:
        """Whether an optimizer has stepped in this round."""
        return bool(self._turns)

    @property
    def has_pace(self) -> bool:
        """Whether it is known which optimizer ends a round."""
        return self._pacing is not None

    def has_stepped(self, optimizer: Any) -> bool:
        """Whether the optimizer has ever stepped."""
        return optimizer in self._ever_stepped

    def restart(self, optimizers: Iterable[Any]) -> None:
        """Starts afresh, for other models."""
        self.optimizers[:] = optimizers
        self._pacing = self._last = None

    def expect(self, optimizer: Any) -> None:
        """Lists an optimizer."""
        if optimizer not in self.optimizers:
            self.optimizers.append(optimizer)

    def beside(self, optimizer: Any) -> list[Any]:
        """The optimizers that have stepped in this round, or that train other parameters."""
        own = held_by(optimizer)
        return [
            each for each in self.optimizers if self._turns[each] or own.isdisjoint(held_by(each))
        ]

    def has_ended_before(self, optimizer: Any) -> bool:
        """Whether the coming step of this optimizer shows that the round was over."""
        turns = self._turns[optimizer]
        if turns and (optimizer is self._last or turns + 1 >= _MOST_TURNS):
            self._pacing = optimizer
            return True
        return False

    def ends_with(self, optimizer: Any) -> bool:
        """Takes an optimizer's step, and returns whether it ends the round."""
        self._turns[optimizer] += 1
        self._last = optimizer
        if optimizer not in self._ever_stepped:
            self._ever_stepped.add(optimizer)
            self._newcomers.append(optimizer)
        if self._pacing is None or (self._newcomers and self._pacing in self._replaced()):
            # An optimizer of the same parameters is a spare, or is inside one that has stepped.
            stepped = set().union(*map(held_by, self._turns))
            if any(stepped.isdisjoint(held_by(each)) for each in self._idle()):
                return False
            self._pacing = optimizer
        return optimizer is self._pacing

    def finish(self) -> None:
        """Begins the next round. An optimizer that is dropped here comes back if it steps."""
        if self._newcomers:
            replaced = self._replaced()
            self.optimizers[:] = [each for each in self.optimizers if each not in replaced]
        self._newcomers.clear()
        self._turns.clear()

    def _idle(self) -> list[Any]:
        return [each for each in self.optimizers if each not in self._turns]

    def _replaced(self) -> list[Any]:
        taken = set().union(*map(held_by, self._newcomers))
        return [each for each in self._idle() if not taken.isdisjoint(held_by(each))]
