"""Follows one optimizer's gradients from a step, through the backward passes, to the next step."""

import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from tallyboard.training._checks.mistakes.facts import Later, Leftover, Rounding, Step, Unscaling
from tallyboard.training._probes.inspection import values
from tallyboard.training._probes.inspection.observations import Observations, Probe, guarded
from tallyboard.training._probes.step_hooks import StepHooks
from tallyboard.training._probes.updates import module_of_step

_SMALL = 1 << 16
_SAMPLED_TENSORS, _SAMPLED_VALUES = 12, 512
_SHORT_FLOATS = torch.bfloat16, torch.float16
# The states to whose root an optimizer adds its epsilon.
_SECOND_MOMENTS = "exp_avg_sq", "square_avg", "sum"
# A loop that never steps must not make a list grow for ever.
_MOST_BACKWARDS = 4096


def witnesses(parameters: Iterable[Tensor]) -> list[Tensor]:
    """A few small parameters with a gradient. What is done to all gradients shows in theirs."""
    if not (filled := [p for p in parameters if p.is_leaf and p.grad is not None]):
        return []
    small = [p for p in filled if p.numel() <= _SMALL] or [min(filled, key=Tensor.numel)]
    return [small[place] for place in sorted({0, len(small) // 2, len(small) - 1})]


class StepFollower(StepHooks, Probe):
    """Adds a `Step` for each step of the optimizer, while its hooks are set."""

    def __init__(
        self, optimizer: Any, seen: Observations, parameters: Callable[[], Iterable[Tensor]]
    ) -> None:
        super().__init__(optimizer)
        self._seen, self._models_parameters = seen, parameters
        self._witnesses: list[Tensor] = []
        # The witnesses' gradients after the last step: their norm, and which tensors they were.
        self._left: tuple[Later, list[int]] | None = None
        # Those tensors and their versions, since a loop may clip them and then drop them.
        self._held: list[tuple[Tensor, int]] = []
        self._had_state = True
        self._forget_gradients()

    def _forget_gradients(self) -> None:
        self._before: list[Later] = []
        self._filled: Later | None = None
        self._unscaling: Unscaling | None = None
        self._used: list[Tensor] = []
        self._total: Later = lambda: math.nan
        self._is_as_left = False
        self._samples: list[tuple[Tensor, Tensor, Tensor]] = []

    def before_backward(self) -> None:
        """Notes what the backward pass will add to."""
        self.look_at_leftover()
        if len(self._before) < _MOST_BACKWARDS:
            # Any gradient that is there now must have come from an earlier pass.
            self._witnesses = self._witnesses or witnesses(self.own_parameters())
            self._before.append(self._norm())

    def after_backward(self) -> None:
        """Notes what the backward pass has left."""
        self._witnesses = self._witnesses or witnesses(self.own_parameters())
        self._filled = self._norm()

    def before_unscaling(self, scale: Any) -> None:
        """Notes the gradients while they are still scaled."""
        seen, all_gradients = self._seen, [p.grad for p in self._models_parameters()]
        sizes = values.joint_norm(seen, all_gradients), values.largest(seen, all_gradients)
        self._unscaling = Unscaling(self._norm(), *sizes, seen.later(scale))

    def look_at_leftover(self, only_if_changed: bool = False) -> None:
        """Notes what has become of the gradients that the last step used, and lets go of them."""
        if self._left is None or not self._held:
            return
        if only_if_changed and all(each._version == version for each, version in self._held):
            return
        held, self._held = [each for each, _ in self._held], []
        with suppress(RuntimeError):  # A CUDA graph has taken their memory back.
            afterwards = values.joint_norm(self._seen, held)
            self._seen.inspection.leftovers.append(Leftover(self._left[0], afterwards))

    @guarded
    def _begin(self, has_closure: bool) -> None:
        self.look_at_leftover()
        self._had_state = bool(getattr(self.optimizer, "state", True))
        # A fused step that is given a scale unscales the gradients itself.
        if (scale := getattr(self.optimizer, "grad_scale", None)) is not None:
            self.before_unscaling(scale)

    def _on_closure(self) -> None:
        pass

    @guarded
    def _read_gradients(self) -> None:
        own = self.own_parameters()
        self._witnesses = self._witnesses or witnesses(own)
        self._used = [p.grad for p in own if p.is_leaf and p.grad is not None]
        self._total = values.joint_norm(self._seen, self._used)
        self._is_as_left = self._left is not None and self._left[1] == self._identities()
        if _rounds_to_nearest(self.optimizer):
            self._samples = _samples([p for p in own if p.dtype in _SHORT_FLOATS and p.is_leaf])

    @guarded
    def _end(self) -> None:
        optimizer, groups = self.optimizer, self.optimizer.param_groups
        peaks = (_number(group.get("max_lr", group.get("initial_lr"))) for group in groups)
        step = Step(
            optimizer=id(optimizer),
            name=type(optimizer).__name__,
            left=self._left[0] if self._left and self._is_as_left else None,
            before_each_backward=self._before,
            filled=self._filled,
            unscaling=self._unscaling,
            total_norm=self._total,
            tensors_with_gradient=len(self._used),
            rates=[_number(group.get("lr")) for group in groups],
            scheduled_peak=max(filter(None, peaks), default=0.0),
            rounding=self._rounding(),
            float16_epsilon=_float16_epsilon(optimizer),
            has_made_its_state=not self._had_state and bool(optimizer.state),
        )
        self._seen.inspection.steps.append(step)
        self._forget_gradients()
        self._left = self._norm(), self._identities()
        # A loop that fills the gradients by hand overwrites them, which can look like clipping.
        left = () if step.filled is None else (p.grad for p in self._witnesses)
        self._held = [(each, each._version) for each in left if each is not None]

    def _norm(self) -> Later:
        return values.joint_norm(self._seen, [p.grad for p in self._witnesses])

    def _identities(self) -> list[int]:
        return [0 if p.grad is None else p.grad._cdata for p in self._witnesses]

    def _rounding(self) -> Rounding | None:
        if not self._samples:
            return None
        later, counts = self._seen.later, []
        for weights, before, has_gradient in self._samples:
            kept = (values.spread(weights, _SAMPLED_VALUES) == before) & has_gradient
            stands_for = weights.numel() / len(before)
            counts.append((stands_for, later(kept.sum()), later(has_gradient.sum())))

        def share() -> float:
            total = sum(factor * with_gradient() for factor, _, with_gradient in counts)
            unchanged = sum(factor * kept() for factor, kept, _ in counts)
            return unchanged / total if total else math.nan

        return Rounding(share, str(self._samples[0][0].dtype).removeprefix("torch."))


def _samples(parameters: Sequence[Tensor]) -> list[tuple[Tensor, Tensor, Tensor]]:
    """For a few parameters: the weights, a copy of some values, and which have a gradient."""
    filled = sorted((p for p in parameters if p.grad is not None), key=Tensor.numel, reverse=True)
    samples = []
    for parameter in filled[:: len(filled) // _SAMPLED_TENSORS + 1]:
        weights, gradient = values.plain(parameter), values.plain(parameter.grad)
        if weights is not None and gradient is not None and weights.shape == gradient.shape:
            before = values.spread(weights, _SAMPLED_VALUES).clone()
            samples.append((weights, before, values.spread(gradient, _SAMPLED_VALUES) != 0))
    return samples


def _rounds_to_nearest(optimizer: Any) -> bool:
    """Another optimizer may keep what is rounded off, or round at random, and so lose nothing."""
    home = module_of_step(optimizer)
    # With `found_inf`, a GradScaler may have told the step to do nothing.
    return home.startswith(("torch.optim.", "transformers.")) and not hasattr(
        optimizer, "found_inf"
    )


def _float16_epsilon(optimizer: Any) -> float | None:
    """A fused step computes in float32, whatever the type of its state."""
    for group in optimizer.param_groups:
        epsilon = group.get("eps")
        if isinstance(epsilon, (int, float)) and not group.get("fused"):
            for parameter in group["params"]:
                if parameter.dtype is torch.float16:
                    state = getattr(optimizer, "state", {}).get(parameter, {})
                    kinds = (getattr(state.get(name), "dtype", None) for name in _SECOND_MOMENTS)
                    if torch.float16 in kinds:
                        return float(epsilon)
    return None


def _number(rate: Any) -> float | None:
    """None also for a tensor on a device, which would have to be waited for."""
    return float(rate) if hasattr(rate, "__float__") and getattr(rate, "is_cpu", True) else None
