"""What the inspections so far have shown of each parameter. Several checks judge by it."""

from collections.abc import Iterable

from tallyboard.training._checks.mistakes.facts import Inspection, Optimizer, Parameter

# For so many steps a weight must stay as it is, before we say that nothing updates it.
_PATIENCE, _PATIENCE_AT_THE_END = 150, 20


class History:
    """Parameters are known by name. Each set holds what was true of their tensors at least once."""

    def __init__(self) -> None:
        self.parameters: dict[str, Parameter] = {}
        self.optimizers: list[Optimizer] = []
        self.optimized: set[str] = set()
        # Those of an optimizer that has been seen to step.
        self.stepped: set[str] = set()
        self.with_gradient: set[str] = set()
        self.with_nonzero_gradient: set[str] = set()
        self.moved: set[str] = set()
        self.has_backward = self.has_step = self.has_step_with_gradients = False
        self.has_optimized = self.is_over = False
        self._stepping: set[int] = set()
        # For each parameter: its first checksum, and the first and the last age that had it.
        self._checksums: dict[str, tuple[float, int, int]] = {}

    @property
    def patience(self) -> int:
        """For how many steps a thing must not have happened, before it counts as never."""
        return _PATIENCE_AT_THE_END if self.is_over else _PATIENCE

    @property
    def is_training(self) -> bool:
        """Whether anything has been seen to update weights."""
        return self.has_step_with_gradients or bool(self.moved)

    def see(self, seen: Inspection) -> None:
        """Takes in all that needs no value."""
        if seen.parameters:
            self._forget_replaced(seen.optimizers)
            self.parameters, self.optimizers = seen.parameters, seen.optimizers
        self._stepping.update(step.optimizer for step in seen.steps)
        for optimizer in self.optimizers if seen.is_thorough else ():
            self.optimized |= optimizer.parameters
            if optimizer.key in self._stepping:
                self.stepped |= optimizer.parameters
        self.has_optimized |= bool(self.optimized)
        for backward in seen.backwards:
            if backward.gradients is not None:
                self.with_gradient |= backward.gradients.reached | backward.gradients.present
        self.has_backward |= bool(seen.backwards)
        self.has_step |= bool(seen.steps)
        self.has_step_with_gradients |= any(step.tensors_with_gradient for step in seen.steps)

    def see_values(self, seen: Inspection) -> None:
        """Takes in the gradients' norms and the weights' checksums."""
        for backward in seen.backwards:
            norms = {} if backward.gradients is None else backward.gradients.norms
            self.with_nonzero_gradient.update(name for name, norm in norms.items() if norm() != 0)
        for name, checksum in seen.checksums.items():
            first, since, _ = self._checksums.get(name, (checksum(), seen.age, seen.age))
            self._checksums[name] = first, since, seen.age
            if checksum() != first:
                self.moved.add(name)

    def trainable(self) -> list[str]:
        """The parameters that require a gradient now."""
        return [name for name, parameter in self.parameters.items() if parameter.is_trainable]

    def set_aside(self) -> set[str]:
        """The parameters in eval mode beside parts that train: a teacher, or a fixed backbone."""
        evaluating = {name for name, each in self.parameters.items() if each.is_evaluating}
        # What trains may be outside the model, such as its input.
        trains_outside = self.has_step_with_gradients and not self.optimized
        return evaluating if trains_outside or len(evaluating) < len(self.parameters) else set()

    def in_doubt(self) -> list[str]:
        """The parameters for which only a checksum can tell whether they train."""
        if not (self.with_gradient or self.stepped):
            return []
        trained = self.stepped & self.with_gradient if self.has_step_with_gradients else set()
        return [name for name in self.trainable() if name not in trained and name not in self.moved]

    def strays(self, age: int) -> list[str]:
        """The parameters with gradients that may by now have gone too long without an optimizer."""
        outside = self.with_gradient - self.optimized - self.moved
        return [
            name
            for name, (_, since, _) in self._checksums.items()
            if name in outside and age - since >= self.patience
        ]

    def still_for(self, names: Iterable[str]) -> int:
        """For how many steps all of these parameters are known to have stayed as they were."""
        return min(map(self._still_for, names), default=0)

    def by_layer(self, names: Iterable[str]) -> dict[str, list[str]]:
        """The names, grouped by their layers."""
        layers: dict[str, list[str]] = {}
        for name in names:
            layers.setdefault(self.parameters[name].layer, []).append(name)
        return layers

    def share_of(self, names: Iterable[str]) -> str:
        """How many values these parameters have, in words."""
        size = sum(self.parameters[name].size for name in names)
        total = sum(parameter.size for parameter in self.parameters.values())
        return f"{size:,} of {total:,} values, {100 * size / max(total, 1):.3g}%"

    def _forget_replaced(self, optimizers: list[Optimizer]) -> None:
        """A name that an optimizer has lost belongs to a new tensor, as after a change of heads."""
        kept = {each.key for each in optimizers}
        before = (each.parameters for each in self.optimizers if each.key in kept)
        lost = set().union(*before).difference(*(each.parameters for each in optimizers))
        for names in self.optimized, self.stepped, self.moved:
            names -= lost
        self.with_gradient -= lost
        self.with_nonzero_gradient -= lost
        for name in lost:
            self._checksums.pop(name, None)

    def _still_for(self, name: str) -> int:
        _, first, last = self._checksums.get(name, (0, 0, 0))
        return 0 if name in self.moved else last - first
