"""Weights that get gradients, and that nothing updates."""

import math

from tallyboard.training._checks.mistakes.check import Check, Verdict, quoted, subject
from tallyboard.training._checks.mistakes.facts import Inspection
from tallyboard.training._checks.mistakes.history import History

# Gradients that only pile up look like accumulation, which can be this long.
_LONGEST_ACCUMULATION, _LONGEST_ACCUMULATION_AT_THE_END = 1024, 100
_EMPTY_STEPS = 4


class OptimizerMismatch(Check):
    """The optimizer holds a copy of the model, or tensors that have been replaced."""

    name = "optimizer-mismatch"

    def __init__(self, history: History) -> None:
        super().__init__(history)
        self._empty_steps: dict[int, float] = {}

    def see_values(self, seen: Inspection) -> Verdict | None:
        history, counts = self.history, self._empty_steps
        for step in seen.steps:
            more = -math.inf if step.tensors_with_gradient else 1
            counts[step.optimizer] = counts.get(step.optimizer, 0) + more
        for optimizer in history.optimizers if seen.is_thorough else ():
            is_idle = counts.get(optimizer.key, 0) >= _EMPTY_STEPS
            if not (is_idle and optimizer.foreign and not optimizer.parameters):
                continue
            # Beside an optimizer that works, this one may be for something that trains later.
            steps = history.patience if history.is_training else _EMPTY_STEPS
            if layers := _neglected(history, steps, hidden=False):
                names = [name for each in layers.values() for name in each]
                return Verdict(
                    subject(layers),
                    f"none of the {optimizer.foreign} tensors that {optimizer.name} holds is the "
                    f"model's, and none gets a gradient. The model's {len(names)} parameters in "
                    f"{quoted(layers)} do get gradients, and have not changed in "
                    f"{history.still_for(names)} steps, so they learn nothing. Make the optimizer "
                    "after the model has been copied, loaded, moved or wrapped",
                )
        return None


class NotOptimized(Check):
    """A new head, or a group of parameters that was forgotten."""

    name = "not-optimized"

    def see_values(self, seen: Inspection) -> Verdict | None:
        history = self.history
        # If no parameter at all is optimized, something else is, as in style transfer.
        if not (seen.is_thorough and history.has_step and history.has_optimized):
            return None
        if not (layers := _neglected(history, history.patience, hidden=False)):
            return None
        names = [name for each in layers.values() for name in each]
        return Verdict(
            subject(layers),
            f"the parameters {quoted(names)} ({history.share_of(names)}) get gradients, but are in "
            f"no optimizer and have not changed in {history.still_for(names)} steps, so they learn "
            "nothing. Make the optimizer after the last layer is added, or call add_param_group. "
            "If they are meant to stay as they are, call requires_grad_(False) on them",
        )


class HiddenParameter(Check):
    """Layers in a plain list, which `model.parameters()` does not find."""

    name = "hidden-parameter"

    def see_values(self, seen: Inspection) -> Verdict | None:
        history = self.history
        if not (seen.is_thorough and history.is_training):
            return None
        if not (layers := _neglected(history, history.patience, hidden=True)):
            return None
        names = [name for each in layers.values() for name in each]
        return Verdict(
            subject(layers),
            f"the loss depends on {quoted(names)} ({history.share_of(names)}), which neither "
            f"model.parameters() nor an optimizer has. They have not changed in "
            f"{history.still_for(names)} steps, and state_dict() will not save them. Keep layers "
            "in an nn.ModuleList or nn.ModuleDict, and assign an nn.Parameter without calling "
            ".to() on it",
        )


class NeverStepped(Check):
    """No `optimizer.step()`."""

    name = "never-stepped"

    def __init__(self, history: History) -> None:
        super().__init__(history)
        self._were_filled = self._were_cleared = self._has_foreign_step = False
        self._last_overflow = 0

    def see_values(self, seen: Inspection) -> Verdict | None:
        history = self.history
        if history.has_step_with_gradients:
            return self._of_an_idle_optimizer() if seen.is_thorough else None
        self._has_foreign_step |= seen.has_foreign_step
        # What trains may be outside the model, such as a prompt or an image.
        if history.has_step or history.moved or (self._has_foreign_step and not history.optimized):
            return None
        for backward in seen.backwards:
            self._were_cleared |= self._were_filled and backward.before() == 0
            self._were_filled = backward.after() > 0
            norms = () if backward.gradients is None else backward.gradients.norms.values()
            if not all(math.isfinite(norm()) for norm in (backward.after, *norms)):
                self._last_overflow = seen.age  # A GradScaler would skip this step.
        names = [name for name in history.trainable() if name in history.with_nonzero_gradient]
        steps = min(history.still_for(names), seen.age - self._last_overflow)
        longest = _LONGEST_ACCUMULATION_AT_THE_END if history.is_over else _LONGEST_ACCUMULATION
        if steps < (history.patience if self._were_cleared else longest):
            return None
        fate = "are cleared again" if self._were_cleared else "pile up"
        return Verdict(
            subject(history.by_layer(names)),
            f"{len(names)} parameters get gradients, which {fate}, but no optimizer has stepped "
            f"and no weight has changed in {steps} steps. The model learns nothing. Call "
            "optimizer.step() after backward()",
        )

    def _of_an_idle_optimizer(self) -> Verdict | None:
        """Beside an optimizer that works, another may step rarely, or start late."""
        history = self.history
        waiting = (history.optimized - history.stepped) & history.with_nonzero_gradient
        names = [name for name in history.trainable() if name in waiting]
        if (steps := history.still_for(names)) < history.patience:
            return None
        return Verdict(
            subject(layers := history.by_layer(names)),
            f"the layers {quoted(layers)} ({history.share_of(names)}) get gradients, but their "
            f"optimizer has not changed them in {steps} steps, while another one steps. Unless "
            "they are meant to start later, call its step() too",
            is_note=True,
        )


def _neglected(history: History, steps: int, hidden: bool) -> dict[str, list[str]]:
    """By layer: the parameters that get gradients, are in no optimizer, and stay as they are."""
    parameters = history.parameters
    outside = [
        name
        for name in history.trainable()
        if name in history.with_nonzero_gradient and name not in history.optimized
    ]
    if not outside:
        return {}
    set_aside = history.set_aside()
    # A 16-bit weight may stay as it is for long, while its float32 master copy moves.
    may_have_masters = history.has_step_with_gradients and any(
        optimizer.foreign > len(optimizer.parameters) for optimizer in history.optimizers
    )
    suspects = (
        name
        for name in outside
        if parameters[name].is_hidden == hidden
        and name not in set_aside
        and not (may_have_masters and parameters[name].has_16_bits)
    )
    layers = history.by_layer(suspects)
    return {layer: names for layer, names in layers.items() if history.still_for(names) >= steps}
