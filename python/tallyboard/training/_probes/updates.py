"""What one optimizer's step shows: gradients, changes of the weights, and learning rates."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from tallyboard._histogram.readings import Reading
from tallyboard._input import tensors
from tallyboard.training._probes import sizes
from tallyboard.training._probes.changes import LaterChanges, WeightsBefore
from tallyboard.training._probes.measuring import Measurement
from tallyboard.training._probes.parameters import Gradients, Parameters
from tallyboard.training._probes.recorder import Recorder
from tallyboard.training._probes.step_hooks import StepHooks
from tallyboard.training._topics import NOTHING, OF_UPDATES, RATIOS, Topics


@dataclass
class Update:
    """What was seen of one step of an optimizer. `step` is None unless it had been announced."""

    topics: Topics
    step: int | None
    learning_rates: dict[int, Callable[[], float]] = field(default_factory=dict)
    gradients: Gradients | None = None
    changes: LaterChanges | None = None
    # These are for an optimizer that clips within its step, or that alone has the weights.
    norm_before_clipping: float | None = None
    weights: Measurement | None = None


def later_number(number: Any) -> Callable[[], float]:
    """What gives the number as it is now. One on a device comes with the step's other numbers."""
    if isinstance(number, Tensor) and not number.is_cpu:
        reading = Reading.of_copy(number)
        return lambda: reading.values()[0]
    return partial(float, float(number))


class UpdateProbe(StepHooks):
    """Looks at an optimizer's steps while it is armed, and at all of them for the recorder."""

    followed_topics = OF_UPDATES

    def __init__(self, optimizer: Any, parameters: Parameters, recorder: Recorder | None) -> None:
        super().__init__(optimizer)
        self._parameters, self._recorder = parameters, recorder
        # The only optimizer shows all gradients, also those of parameters that it lacks.
        self.is_alone = True
        # What was due while the optimizer did not step, as in accumulation or after an overflow.
        self.overdue = self._topics = NOTHING
        self._step: int | None = None
        self._under_way: Update | None = None
        self._finished: Update | None = None
        self._before: WeightsBefore | None = None
        # A few weights from the start of a step that has a closure.
        self._at_start: Tensor | None = None
        self._moves_before_closure = False
        self._sample: Tensor | None = None
        # For the recorder. They are kept until the step, which a GradScaler may yet skip.
        self._unclipped_norms: sizes.Sizes | None = None

    def arm(self, expected: Topics, step: int | None) -> None:
        """Adds or removes the hooks, for what is expected to be due and what is overdue."""
        self._topics, self._step = (expected & self.followed_topics) | self.overdue, step
        self._before = None
        self.set_hooks(bool(self._topics) or self._recorder is not None)

    def take(self, due: Topics) -> Update | None:
        """The last step since the previous call, if it showed anything that is due or overdue."""
        update, self._finished = self._finished, None
        wanted = (due & self.followed_topics) | self.overdue
        if update is not None:
            update.topics &= wanted
            self._sample = None
        self.overdue = wanted - update.topics if update else wanted
        return update if update and update.topics else None

    def before_clipping(self, scale: Any) -> None:
        """Takes the recorder's norms now, since clipping would hide which gradient has grown."""
        self._unclipped_norms = self._recorded_norms(scale)

    def stepped_unseen(self) -> bool:
        """Whether weights changed between this call and the last, while the hooks saw no step."""
        if not self.overdue or self._finished or (now := self._some_weights()) is None:
            return False
        before, self._sample = self._sample, now
        return _differ(before, now)

    @property
    def has_update(self) -> bool:
        """Whether `take` has a step to give."""
        return self._finished is not None

    @property
    def has_sample(self) -> bool:
        """Whether `stepped_unseen` has weights to compare with."""
        return self._sample is not None

    def _begin(self, has_closure: bool) -> None:
        self._under_way = self._before = None
        # A GradScaler tells a fused optimizer to ignore gradients that overflowed.
        if not self._topics or getattr(self.optimizer, "found_inf", False):
            return
        self._under_way = Update(self._topics, self._step)
        # A closure runs forward and backward, when memory peaks. So the copy waits for it.
        if not has_closure or self._moves_before_closure:
            self._copy_weights()
        elif self._topics & RATIOS and not _has_torchs_step(self.optimizer):
            self._at_start = self._some_weights()

    def _before_closure(self) -> None:
        # An optimizer such as SAM moves the weights first. Its next copy is made in time.
        at_start, self._at_start = self._at_start, None
        if at_start is not None and _differ(at_start, self._some_weights()):
            self._moves_before_closure = True

    def _on_closure(self) -> None:
        if self._under_way is not None and self._before is None and not self._moves_before_closure:
            self._copy_weights()

    def _copy_weights(self) -> None:
        if self._topics & RATIOS:
            parameters = self._parameters
            self._before = WeightsBefore(parameters.selected(self._owned(parameters.current())))

    def _read_gradients(self) -> None:
        if self._recorder is not None:
            norms, self._unclipped_norms = self._unclipped_norms, None
            overflowed = getattr(self.optimizer, "found_inf", None)
            self._recorder.add_gradients(norms or self._recorded_norms(None), overflowed)
        if (update := self._under_way) is not None:
            parameters = self._parameters.current()
            own = parameters if self.is_alone else self._owned(parameters)
            update.gradients = self._parameters.measure_gradients(own, update.topics, update.step)

    def _end(self) -> None:
        update, before, self._under_way, self._before = self._under_way, self._before, None, None
        if update is None:
            return
        self._read_rates(update)
        if before is not None:
            update.changes = before.changes(self._parameters, update.step)
        elif update.topics & RATIOS:
            update.topics -= RATIOS
            self._moves_before_closure = True
        self._finished = update

    def _read_rates(self, update: Update) -> None:
        if "learning_rates" in update.topics:
            for index, group in enumerate(self.optimizer.param_groups):
                if (rate := group.get("lr")) is not None:
                    update.learning_rates[index] = later_number(rate)

    def _recorded_norms(self, scale: Any) -> sizes.Sizes:
        parameters = self._parameters
        return sizes.of_gradients(parameters.selected(self._owned(parameters.local())), scale)

    def _some_weights(self) -> Tensor | None:
        """A few values of the last trained parameter, since the first may be an idle embedding."""
        for parameter in reversed(self.own_parameters()):
            if is_lazy(parameter):
                continue
            local: Any = parameter.detach()
            local = local.to_local() if tensors.is_dtensor(local) else local
            is_plain = type(local) is Tensor and local.layout is torch.strided and not local.is_meta
            if parameter.requires_grad and is_plain and local.untyped_storage().nbytes():
                return local.flatten()[:256].clone()  # type: ignore[no-any-return]
        return None

    def _owned(self, parameters: dict[str, Tensor]) -> dict[str, Tensor]:
        own = {*map(id, self.own_parameters())}
        return {name: p for name, p in parameters.items() if id(p) in own}


def _has_torchs_step(optimizer: Any) -> bool:
    """torch's own optimizers all call their closure first, so no device need be waited for."""
    return module_of_step(optimizer).startswith("torch.optim.")


def module_of_step(optimizer: Any) -> str:
    """Where its class's `step` is defined. A wrapper that passes attributes on has none."""
    return str(getattr(getattr(type(optimizer), "step", None), "__module__", ""))


def _differ(before: Tensor | None, now: Tensor | None) -> bool:
    if before is None or now is None or before.device != now.device:
        return False
    return not torch.equal(before.view(torch.uint8), now.view(torch.uint8))
