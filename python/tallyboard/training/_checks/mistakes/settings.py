"""An optimizer whose rate, precision or state keeps it from its work."""

import math

from tallyboard.training._checks.mistakes.check import Check, Verdict
from tallyboard.training._checks.mistakes.facts import Inspection, Step
from tallyboard.training._checks.mistakes.history import History

_STEPS_AT_ZERO, _STEPS_AT_ZERO_FROM_START_TO_END = 50, 16
# Healthy training in bfloat16 at a high rate leaves about half of the weights as they are.
_FEW_LOST, _MOST_LOST, _NEARLY_ALL_LOST = 0.5, 0.8, 0.9
# A warm-up by hand may hold a low rate for a while.
_STEPS_BEFORE_FULL_RATE = 50
# Half of the least float16 above zero. All below it rounds to zero.
_LEAST_FLOAT16 = 2.0**-25
_FAR_FROM_THE_START = 50


class LearningRateZero(Check):
    """A warm-up that is never advanced, or a schedule that ends early."""

    name = "learning-rate-zero"

    def __init__(self, history: History) -> None:
        super().__init__(history)
        self._are_zero: dict[int, bool] = {}
        self._first: Inspection | None = None
        self._last_age, self._highest = 0, 0.0

    def see(self, seen: Inspection) -> Verdict | None:
        for step in seen.steps:
            self._are_zero[step.optimizer] = all(rate == 0 for rate in step.rates)
            self._highest = max([self._highest, *filter(None, step.rates)])
        if seen.steps:
            current = {each.key for each in self.history.optimizers}
            current.update(step.optimizer for step in seen.steps)
            self.wants_more = all(self._are_zero.get(key, True) for key in current)
            # Without the steps between, two zeros may be the low points of a cycle.
            self._first = (seen.follows and self._first) or seen if self.wants_more else None
            self._last_age = seen.age
        if self._first is None:
            return None
        steps = self._last_age - self._first.age + 1
        is_whole_run = self.history.is_over and not self._highest
        if steps < (_STEPS_AT_ZERO_FROM_START_TO_END if is_whole_run else _STEPS_AT_ZERO):
            return None
        fix = "If a warm-up starts at 0, call scheduler.step() after each optimizer.step()"
        if self._highest:
            fix = (
                f"It was {self._highest:.3g} before. Make the schedule as long as the run, and "
                "check how often scheduler.step() is called"
            )
        return Verdict(
            "learning_rate",
            f"the learning rate of every parameter group has been 0 for {steps} steps, since step "
            f"{self._first.step}, so the model learns nothing. {fix}",
        )


class UpdatesLost(Check):
    """16-bit weights that round small updates away."""

    name = "updates-lost"

    def __init__(self, history: History) -> None:
        super().__init__(history)
        # For each optimizer: its last rate, and its highest.
        self._rates: dict[int, tuple[float, float]] = {}
        # For each optimizer, the share that is too much. It rises once a step has lost less.
        self._limits: dict[int, float] = {}
        self._lossy: dict[int, Verdict] = {}

    def see_values(self, seen: Inspection) -> Verdict | None:
        for step in seen.steps:
            limit = self._limits.get(step.optimizer, _MOST_LOST)
            if step.rounding is None:
                continue
            share, rate = step.rounding.unchanged_share(), max(filter(None, [-1, *step.rates]))
            self.wants_more = share >= limit and not seen.follows
            if not self._is_at_full_rate(step, rate, seen.follows):
                continue
            if share >= limit:
                dtype = step.rounding.dtype
                self._lossy[step.optimizer] = _of_lost_updates(step.name, share, dtype, rate)
            elif share < limit:  # Neither holds if no value had a gradient.
                self._lossy.pop(step.optimizer, None)
                # The updates of a healthy run may shrink later, because it has converged.
                is_healthy = share < _FEW_LOST or seen.age > _STEPS_BEFORE_FULL_RATE
                self._limits[step.optimizer] = (
                    math.inf if is_healthy else max(limit, _NEARLY_ALL_LOST)
                )
        if not self.wants_more and (self.history.is_over or seen.age > _STEPS_BEFORE_FULL_RATE):
            return next(iter(self._lossy.values()), None)
        return None

    def _is_at_full_rate(self, step: Step, rate: float, follows: bool) -> bool:
        last, highest = self._rates.get(step.optimizer, (0.0, 0.0))
        self._rates[step.optimizer] = rate, max(highest, rate)
        if rate > 1.5 * highest:
            self._lossy.pop(step.optimizer, None)  # That was a warm-up after all.
        # After a gap, only a scheduler's peak can tell that a rate is no longer on its way up.
        is_rising = rate > last if follows else rate != last and not step.scheduled_peak
        return rate > 0 and not is_rising and rate >= max(highest, step.scheduled_peak) / 2


class Float16Epsilon(Check):
    """An epsilon that is zero in the type of the optimizer's state."""

    name = "float16-epsilon"

    def see(self, seen: Inspection) -> Verdict | None:
        for step in seen.steps:
            if step.float16_epsilon is not None and step.float16_epsilon <= _LEAST_FLOAT16:
                return Verdict(
                    step.name,
                    f"{step.name} keeps its state in float16, where its eps of "
                    f"{step.float16_epsilon:g} is 0. A small gradient is then divided by zero, and "
                    "the weights become infinite or NaN. Keep the weights in float32 and use "
                    "autocast, or use bfloat16, or set eps to 1e-4",
                )
        return None


class OptimizerStateLost(Check):
    """A run that is resumed without its optimizer's state."""

    name = "optimizer-state-lost"
    # The step and the age of the first batch that trained.
    _first: tuple[int, int] | None = None
    _has_stepped = False
    _fresh: str | None = None

    def see(self, seen: Inspection) -> Verdict | None:
        start, age = self._first = self._first or (seen.step, seen.age)
        if seen.steps and not self._has_stepped:
            self._has_stepped = True
            self._fresh = next((step.name for step in seen.steps if step.has_made_its_state), None)
        if self._fresh is None or seen.step <= start:
            return None
        # A loop may count samples or tokens, so that its very first step has a high number.
        stride = (seen.step - start) / max(seen.age - age, 1)
        # Steps that were reported before the first update, as to fill a buffer, are of this run.
        if start < (_FAR_FROM_THE_START + age - 1) * stride:
            self._fresh = None
            return None
        return Verdict(
            self._fresh,
            f"training began at step {start}, but the state of {self._fresh} was empty. Its "
            "moments start again from nothing, which often makes the loss jump. To resume, save "
            "optimizer.state_dict() with the model's, and load both",
        )


def _of_lost_updates(optimizer: str, share: float, dtype: str, rate: float) -> Verdict:
    return Verdict(
        optimizer,
        f"at its full learning rate of {rate:.3g}, a step of {optimizer} leaves {share:.0%} of the "
        f"{dtype} weights that have a gradient exactly as they were. Their updates are rounded "
        "away, so most of the model does not learn. Keep the weights in float32 and use autocast, "
        "or use an optimizer with master weights, Kahan sums or stochastic rounding",
    )
