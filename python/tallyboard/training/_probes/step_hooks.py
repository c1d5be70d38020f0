"""The hooks of one optimizer. They find the moment when the gradients are the ones it uses."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tallyboard.training._probes import hooks
from tallyboard.training._probes.unobserved import unobserved

_Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class StepHooks(ABC):
    """Follows the steps of one optimizer while `set_hooks` is on.

    At the step, gradients are accumulated, unscaled, clipped and not yet zeroed.
    """

    def __init__(self, optimizer: Any) -> None:
        self.optimizer = optimizer
        self._handles: list[hooks.Handle] = []
        self._rate_hook: list[hooks.Handle] = []
        self._is_stepping = self._has_read_gradients = self.paused = False
        # The rate of each group in the last step, until the owner takes them.
        self.used_rates: list[Any] | None = None
        # A compiled optimizer step calls these outside its graph.
        self._untraced_before_step = torch.compiler.disable(self._before_step)
        self._untraced_after_step = torch.compiler.disable(self._after_step)
        self._untraced_before_closure = torch.compiler.disable(self._enter_closure)
        self._untraced_after_closure = torch.compiler.disable(self._after_closure)

    def note_rates(self) -> None:
        """Notes the learning rates of every step from now on, since a spike comes with no notice.

        By the time of the report, a scheduler may have set the next step's rates.
        """
        if isinstance(self.optimizer, torch.optim.Optimizer):
            self._rate_hook.append(self.optimizer.register_step_post_hook(self._note_rates))
        else:
            self._rate_hook.append(hooks.Patch(self.optimizer, "step", self._note_rates_and_step))

    def set_hooks(self, wanted: bool) -> None:
        """Adds or removes the hooks that follow a step."""
        optimizer, self._is_stepping = self.optimizer, False
        if not wanted:
            hooks.remove_all(self._handles)
        elif self._handles:
            return
        elif isinstance(optimizer, torch.optim.Optimizer):
            self._handles.append(optimizer.register_step_pre_hook(self._untraced_before_step))
            self._handles.append(optimizer.register_step_post_hook(self._untraced_after_step))
        else:  # fastai's has no hooks.
            self._handles.append(hooks.Patch(optimizer, "step", self._around_step))

    def close(self) -> None:
        """Removes all hooks."""
        self.set_hooks(False)
        hooks.remove_all(self._rate_hook)

    def own_parameters(self) -> list[Tensor]:
        """The tensors that the optimizer holds now."""
        return [p for group in self.optimizer.param_groups for p in group["params"]]

    @abstractmethod
    def _begin(self, has_closure: bool) -> None:
        """Called before the step."""

    def _before_closure(self) -> None:  # noqa: B027
        """Called just before the step's closure runs for the first time."""

    @abstractmethod
    def _on_closure(self) -> None:
        """Called when the step's closure has run for the first time."""

    @abstractmethod
    def _read_gradients(self) -> None:
        """Called once in each step."""

    @abstractmethod
    def _end(self) -> None:
        """Called after the step."""

    def _note_rates(self, *_: object) -> None:
        if not torch.compiler.is_compiling():  # A compiled step must keep its graph.
            self.used_rates = [_plain(group.get("lr")) for group in self.optimizer.param_groups]

    def _note_rates_and_step(self, step: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._note_rates()
        return step(*args, **kwargs)

    def _around_step(self, step: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = self._before_step(None, args, kwargs)
        result = step(*args, **kwargs)
        self._after_step()
        return result

    def _before_step(self, _optimizer: object, args: Any, kwargs: Any) -> _Arguments:
        self._is_stepping = self._has_read_gradients = False
        if self.paused or hooks.is_recording():
            return args, kwargs
        by_keyword = callable(kwargs.get("closure"))
        by_position = bool(args) and args[-1] is not self.optimizer and callable(args[-1])
        unobserved(self._begin, by_keyword or by_position)
        self._is_stepping = True
        # Some optimizers overwrite the gradients, so those are read as soon as they are ready.
        if by_keyword:
            return args, {**kwargs, "closure": partial(self._run_closure, kwargs["closure"])}
        if by_position:
            return (*args[:-1], partial(self._run_closure, args[-1])), kwargs
        self._read_unless_scaled()
        return args, kwargs

    def _run_closure(self, closure: Any, /, *args: Any, **kwargs: Any) -> Any:
        # The first gradients are those of the weights before the step. L-BFGS asks for more.
        if is_first := self._is_stepping and not self._has_read_gradients:
            self._untraced_before_closure()
        loss = closure(*args, **kwargs)
        if is_first:
            self._untraced_after_closure()
        return loss

    def _enter_closure(self) -> None:
        unobserved(self._before_closure)

    def _after_closure(self) -> None:
        unobserved(self._on_closure)
        self._read_unless_scaled()

    def _read_unless_scaled(self) -> None:
        # A fused step that is given a scale unscales the gradients itself. They are read after it.
        if getattr(self.optimizer, "grad_scale", None) is None:
            self._has_read_gradients = True
            unobserved(self._read_gradients)

    def _after_step(self, *_: object) -> None:
        was_stepping, self._is_stepping = self._is_stepping, False
        if was_stepping:
            if not self._has_read_gradients:
                unobserved(self._read_gradients)
            unobserved(self._end)


def _plain(rate: Any) -> Any:
    """A rate that is a tensor is read now, since a scheduler changes it in place.

    One on a device is left out, since reading it would wait for the device.
    """
    if type(rate) is float or not isinstance(rate, Tensor):
        return rate
    return unobserved(rate.item) if rate.is_cpu else None
