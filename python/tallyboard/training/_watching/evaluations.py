"""Tells an evaluation from the other passes without gradients, where that can be done."""

import re
from types import CodeType

from torch import nn

from tallyboard.training._monitor import Monitor
from tallyboard.training._watching.models import frames

_EVALUATING_FUNCTION = re.compile(
    r"_?((do|run|get|compute)_)?(eval(uate|uation)?|val(id(ate|ation)?)?|test)"
    r"(_(one_)?(step|epoch|loop|model|loss|accuracy))?|estimate_loss"
)
_LONGEST_PAUSE = 1000


class Evaluations:
    """Announces evaluations to a Monitor, at growing distances: an agent may act after each step.

    A pass in training mode may be a rollout or a teacher's. It is taken for an evaluation only if
    it comes from a function with a name such as `validate`.
    """

    def __init__(self) -> None:
        self._next_step = 0
        self._training_code: set[CodeType] = set()
        # The step of the evaluation that is under way, and of the last look at the stack.
        self._step: int | None = None
        self._searched_step: int | None = None
        self.is_in_batch = False

    @property
    def is_under_way(self) -> bool:
        """Whether an evaluation has been announced since the last step."""
        return self._step is not None

    def see_training(self) -> None:
        """Takes the start of a step. The functions that run then do not mark an evaluation."""
        self._step = None
        if not self._training_code:
            self._training_code = {frame.f_code for frame in frames()}

    def begin_batch(self, monitor: Monitor, model: nn.Module, step: int) -> None:
        """Takes a call without gradients that follows `step`."""
        if step != self._step:
            if step < self._next_step or (model.training and not self._is_named(step)):
                return
            self._step, self._next_step = step, step + min(step, _LONGEST_PAUSE)
        self.is_in_batch = True
        Monitor.on_batch_start(monitor, step, train=False)

    def end_batch(self, monitor: Monitor, step: int) -> None:
        """Takes the end of a call that was announced."""
        self.is_in_batch = False
        Monitor.on_batch_end(monitor, step, {}, train=False)

    def _is_named(self, step: int) -> bool:
        if step == self._searched_step:
            return False
        self._searched_step = step
        codes = (frame.f_code for frame in frames() if frame.f_code not in self._training_code)
        return any(_EVALUATING_FUNCTION.fullmatch(code.co_name) for code in codes)
