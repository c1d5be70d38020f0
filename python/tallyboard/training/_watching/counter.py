"""Turns forward passes, backward passes and optimizer steps into numbered training steps."""

from collections.abc import Callable, Iterable
from typing import Any, Protocol
from weakref import WeakKeyDictionary

from torch import Tensor

from tallyboard.training._watching import passes
from tallyboard.training._watching.passes import Pass, Witnesses
from tallyboard.training._watching.rounds import Rounds

# If an optimizer has never stepped after this many backward passes, each pass counts as a step, so
# that the checks get to see the loop. Passes whose gradients add up may be a long accumulation.
_MOST_CLEARED_PASSES, _MOST_ACCUMULATED_PASSES = 64, 1024
# The same, once the program has ended.
_FEWEST_PASSES_OF_A_LOOP = 8


class Loop(Protocol):
    """What is told of the steps."""

    def announce(self, step: int) -> None:
        """A step is about to begin."""

    def report(self, step: int, losses: dict[str, Any], samples: int | None) -> None:
        """A step has ended. With hand-written updates, a report without losses comes before."""


class StepCounter:
    """A step ends when the optimizers have stepped or, without one, when the weights have moved.

    Its loss is the sum over its backward passes, since its gradient is the gradient of that sum.
    """

    def __init__(self, loop: Loop, first_step: int, name_of: Callable[[Any], str]) -> None:
        self._loop, self._name_of = loop, name_of
        # The last step that has ended, and whether the next one has been announced.
        self.step, self.has_begun = first_step - 1, False
        self.rounds, self._witnesses = Rounds(), Witnesses(())
        self.backward_passes = 0
        # The passes whose gradients wait for a step, and the gradients around the last one.
        self._waiting: list[Pass] = []
        self._versions: list[int | None] = []
        self._running = Pass(None, None)
        self._is_stepping = self._has_closure_run = False
        self._has_optimizer_stepped = self._steps_at_each_pass = False
        # The passes that this round's optimizers have used, by the name of their loss.
        self._used: dict[str, Pass] = {}
        self._loss_names: WeakKeyDictionary[Any, str] = WeakKeyDictionary()
        # These three are for a program in which no optimizer has stepped.
        self._weights: list[Tensor] | None = None
        self._since_update: list[Pass] = []
        self._passes_per_update = 1

    @property
    def has_passes(self) -> bool:
        """Whether the step that has begun has had a backward pass."""
        return bool(self._waiting or self.rounds)

    @property
    def has_witnesses(self) -> bool:
        """Whether any parameters are known."""
        return bool(self._witnesses)

    @property
    def counts_idle_passes(self) -> bool:
        """Whether backward passes count as steps, since nothing has ever updated the weights."""
        return self._steps_at_each_pass and not self._has_optimizer_stepped

    def follow(self, parameters: Iterable[Tensor]) -> None:
        """Looks at these parameters from now on, to see gradients cleared and weights move."""
        self._witnesses, self._versions = Witnesses(parameters), []
        self._weights = None if self._weights is None else self._witnesses.values()

    def begin(self) -> None:
        """Takes a sign of training, such as a forward pass with gradients."""
        self._end_without_optimizer()
        if not self.has_begun:
            self._loop.announce(self.step + 1)
            self.has_begun = True

    def before_backward(self, loss: Tensor | None, samples: int | None) -> None:
        """Takes a backward pass."""
        self.begin()
        self._running = Pass(loss, samples)
        if not self._has_optimizer_stepped:  # A hook may update the weights within the pass.
            self._weights = self._witnesses.values()
        before, self._versions = self._versions, self._witnesses.gradient_versions()
        # As after a bad batch or an adversarial example. L-BFGS only tries further weights.
        if _were_cleared(before, self._versions) and not self._has_closure_run:
            self._waiting.clear()

    def after_backward(self) -> None:
        """Takes the end of that pass. One that has raised, as for lack of memory, has none."""
        self.backward_passes += 1
        before, self._versions = self._versions, self._witnesses.gradient_versions()
        if self._has_closure_run:
            return
        self._has_closure_run = self._is_stepping
        if len(self._waiting) >= _MOST_ACCUMULATED_PASSES:
            self._waiting[:] = [_together(self._waiting)]
        self._waiting.append(self._running._replace(is_ours=before != self._versions))
        if self._has_optimizer_stepped:
            return
        if self.rounds.optimizers:
            self._since_update.append(self._waiting[-1])
        elif len(self._waiting) == self._passes_per_update:
            # A hand-written update will have cleared the gradients by the time that it is seen.
            self._loop.report(self.step + 1, {}, _together(self._waiting).samples)

    def before_step(self, optimizer: Any) -> None:
        """Takes the start of an optimizer's step."""
        self._weights, self._has_optimizer_stepped = None, True
        self._since_update.clear()
        if self.rounds.has_ended_before(optimizer):
            self._end_round()
        self.rounds.expect(optimizer)
        self.begin()
        self._is_stepping, self._has_closure_run = True, False

    def after_step(self, optimizer: Any) -> None:
        """Takes its end."""
        self._is_stepping = self._has_closure_run = False
        if self._waiting:
            self._used.setdefault(self._loss_name(optimizer), self._take_passes())
        if self.rounds.ends_with(optimizer):
            self._end_round()

    def skip_step(self) -> None:
        """Takes the step of an optimizer that is not watched, which has used its own passes."""
        self._waiting = [each for each in self._waiting if each.is_ours]
        self._since_update = [each for each in self._since_update if each.is_ours]

    def finish(self, is_complete: bool) -> None:
        """Ends the step that is under way. `is_complete` says that the loop was not cut short."""
        self._end_without_optimizer()
        if self.rounds and not self.rounds.has_pace:
            self._end_round()
        idle = len(self._since_update)
        if idle >= _FEWEST_PASSES_OF_A_LOOP and (is_complete or idle > len(self._waiting)):
            self._count_passes_as_steps()

    def look_for_update(self) -> None:
        """Ends the step if the weights have moved since the last pass, with no optimizer's step."""
        if self._weights is not None and passes.differ(self._weights, self._witnesses.values()):
            self._weights, self._passes_per_update = None, len(self._waiting)
            self._since_update.clear()
            self._end_step({"loss": self._take_passes()})

    def _end_without_optimizer(self) -> None:
        self.look_for_update()
        if self._weights is None:
            return
        self._weights = None
        are_cleared = len(self._since_update) > len(self._waiting)
        limit = _MOST_CLEARED_PASSES if are_cleared else _MOST_ACCUMULATED_PASSES
        if self._steps_at_each_pass or len(self._since_update) >= limit:
            self._count_passes_as_steps()

    def _count_passes_as_steps(self) -> None:
        idle, self._since_update = self._since_update, []
        self._steps_at_each_pass = True
        self._waiting.clear()
        for each in idle:
            self.begin()
            self._end_step({"loss": each})

    def _end_round(self) -> None:
        used, self._used = self._used, {}
        self._end_step(used)
        self.rounds.finish()

    def _end_step(self, used: dict[str, Pass]) -> None:
        self.step, self.has_begun = self.step + 1, False
        losses = {name: each.loss for name, each in used.items() if each.loss is not None}
        self._loop.report(self.step, losses, used["loss"].samples if "loss" in used else None)

    def _take_passes(self) -> Pass:
        waiting, self._waiting = self._waiting, []
        return _together(waiting)

    def _loss_name(self, optimizer: Any) -> str:
        """The first optimizer of a model has "loss", and so has one that takes its place."""
        if (name := self._loss_names.get(optimizer)) is None:
            is_taken = any(
                self._loss_names.get(each) == "loss" for each in self.rounds.beside(optimizer)
            )
            # As for a temperature with an optimizer of its own, which steps first.
            is_aside = len(self.rounds.optimizers) > 1 and not any(p.is_ours for p in self._waiting)
            name = f"loss/{self._name_of(optimizer)}" if is_taken or is_aside else "loss"
            self._loss_names[optimizer] = name
        return name


def _were_cleared(before: list[int | None], now: list[int | None]) -> bool:
    remaining = [new for old, new in zip(before, now, strict=False) if old is not None]
    return bool(remaining) and all(version is None for version in remaining)


def _together(several: list[Pass]) -> Pass:
    losses = [each.loss for each in several if each.loss is not None]
    sizes = [each.samples for each in several if each.samples is not None]
    samples = sum(sizes) if sizes and len(sizes) == len(several) else None
    return Pass(passes.total(losses) if losses else None, samples)
