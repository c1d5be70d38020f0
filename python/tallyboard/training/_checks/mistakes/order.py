"""Clearing, clipping and stepping in the wrong order."""

import math
from collections import Counter
from collections.abc import Sequence

from tallyboard.training._checks.mistakes.check import Check, Verdict
from tallyboard.training._checks.mistakes.facts import Inspection, Step
from tallyboard.training._checks.mistakes.history import History

# How often a thing must be seen, so that it is the loop's habit and no accident.
_TIMES = 3
# A loop may drop a few bad batches in a row, but not so many, or for so many steps.
_DROPPED_IN_A_ROW, _DROPPED_FOR = 20, 90
# A norm that falls below this share of itself has been scaled down.
_SHRUNK = 0.99
# A limit for clipping below this is taken for a mistake.
_LEAST_LIMIT = 0.009


class GradientsNotCleared(Check):
    """No `zero_grad`."""

    name = "gradients-not-cleared"

    def __init__(self, history: History) -> None:
        super().__init__(history)
        self._times = Counter[int]()

    def see_values(self, seen: Inspection) -> Verdict | None:
        self.wants_more = False
        for step in seen.steps:
            before = [norm() for norm in step.before_each_backward]
            if not before or step.filled is None or not all(0 < each < math.inf for each in before):
                continue
            # Unless the step before was seen, what was there may have been accumulated.
            self.wants_more |= not seen.follows
            if step.left is None or step.filled() == before[0] or step.total_norm() == 0:
                continue
            if before[0] <= step.left():  # It is less if the gradients were clipped meanwhile.
                self._times[step.optimizer] += 1
                self.wants_more = True
            if self._times[step.optimizer] >= _TIMES:
                return Verdict(
                    step.name,
                    f"in {_TIMES} steps of {step.name}, backward() added to gradients that the "
                    "step before had already used, and the sum was used again. Its norm is now "
                    f"{step.total_norm():.3g}. Each update then repeats all earlier gradients, and "
                    "training overshoots or diverges. Call optimizer.zero_grad() in each step",
                )
        return None


class GradientsNotClearedByHand(Check):
    """The same with no optimizer, where only a change of the weights shows an update."""

    name = GradientsNotCleared.name
    _filled = 0.0
    _is_ruled_out = False
    # The batches since the weights were seen to have moved.
    _times = 0

    def see_values(self, seen: Inspection) -> Verdict | None:
        history = self.history
        self._is_ruled_out |= history.has_step or bool(history.optimizers)
        trained = history.with_nonzero_gradient
        has_moved = 2 * len(history.moved & trained) > len(trained)
        for backward in () if self._is_ruled_out else seen.backwards:
            self._is_ruled_out |= self._filled != 0 and not 0 < backward.before() <= self._filled
            self._filled = backward.after()
        self._times += has_moved and bool(seen.backwards)
        self.wants_more = has_moved and not self._is_ruled_out
        if not self.wants_more or self._times <= _TIMES:
            return None
        return Verdict(
            "gradients",
            "the weights are updated by hand, but the gradients have never been cleared, so each "
            "backward() adds to those that were already used. Each update then repeats all earlier "
            "gradients, and training overshoots or diverges. Call model.zero_grad() in each step",
        )


class ClearedBeforeStep(Check):
    """`zero_grad` between backward and the step."""

    name = "cleared-before-step"

    def __init__(self, history: History) -> None:
        super().__init__(history)
        # For each optimizer: the ages of its empty steps since the last one that had gradients.
        self._empty: dict[int, list[int]] = {}
        self._working: set[int] = set()

    def see_values(self, seen: Inspection) -> Verdict | None:
        self._working.update(step.optimizer for step in seen.steps if step.total_norm() != 0)
        for step in seen.steps:
            self.wants_more = False
            if step.total_norm() != 0:
                self._empty.pop(step.optimizer, None)
            elif step.filled is not None and 0 < step.filled() < math.inf:
                (ages := self._empty.setdefault(step.optimizer, [])).append(seen.age)
                # Beside an optimizer that works, this one may be held back while that warms up.
                self.wants_more = self._working <= {step.optimizer}
                if self._is_habit(ages, is_alone=self.wants_more):
                    found = "zeros" if step.tensors_with_gradient else "none"
                    return Verdict(
                        step.name,
                        f"in each of the last {len(ages)} steps that were inspected, backward() "
                        f"filled the gradients, and {step.name}.step() then found {found}. Its "
                        "parameters learn nothing from the data. Call zero_grad() before "
                        "backward() or after step(), and not between them",
                    )
        return None

    def _is_habit(self, ages: list[int], is_alone: bool) -> bool:
        # A device's values come too late to ask for more, so a long span counts too.
        span = ages[-1] - ages[0] if len(ages) > 2 * _TIMES else 0
        if not is_alone:
            return span >= self.history.patience
        return len(ages) >= _DROPPED_IN_A_ROW or span >= _DROPPED_FOR


class ClippedAfterStep(Check):
    """Clipping that comes too late to have an effect."""

    name = "clipped-after-step"
    _times = 0

    def see_values(self, seen: Inspection) -> Verdict | None:
        for leftover in seen.leftovers:
            left, afterwards = leftover.left(), leftover.afterwards()
            self.wants_more = 0 < afterwards < _SHRUNK * left < math.inf
            self._times += self.wants_more
            if self._times >= _TIMES:
                return Verdict(
                    "gradients",
                    f"in {_TIMES} steps, the gradients were scaled down after the optimizer had "
                    f"used them, last to {100 * afterwards / left:.3g}% of their size. The updates "
                    "are not clipped at all. Clip between backward() and optimizer.step()",
                )
        return None


class ClippedWhileScaled(Check):
    """Clipping before the GradScaler's `unscale_`."""

    name = "clipped-while-scaled"

    def __init__(self, history: History) -> None:
        super().__init__(history)
        # For each optimizer, in each step whose gradients shrank: their norm and largest value.
        self._sizes: dict[int, list[tuple[float, float]]] = {}

    def see_values(self, seen: Inspection) -> Verdict | None:
        for step in seen.steps:
            self.wants_more = _has_shrunk(step)
            if step.unscaling is None or not self.wants_more:
                continue
            sizes = self._sizes.setdefault(step.optimizer, [])
            sizes[:] = *sizes[1 - _TIMES :], (step.unscaling.total_norm(), step.unscaling.largest())
            # Averaging over ranks or tokens shrinks gradients too, but to no constant size.
            limits = [each[-1] for each in zip(*sizes, strict=True) if _is_constant(each)]
            scale = step.unscaling.scale()
            if limits and limits[0] < _LEAST_LIMIT * scale:
                return Verdict(
                    step.name,
                    f"in {_TIMES} steps, the gradients were clipped to {limits[0]:.3g} while they "
                    f"were still multiplied by the loss scale of {scale:g}. So the real limit is "
                    f"{limits[0] / scale:.3g}, and the updates are far too small or lose their "
                    "precision. Call scaler.unscale_(optimizer) before clipping",
                )
            self.wants_more = len(sizes) < _TIMES
        return None


def _has_shrunk(step: Step) -> bool:
    if step.unscaling is None or step.filled is None:
        return False
    return 0 < step.unscaling.norm() < _SHRUNK * step.filled() < math.inf


def _is_constant(sizes: Sequence[float]) -> bool:
    return len(sizes) >= _TIMES and max(sizes) <= 1.001 * min(sizes)
