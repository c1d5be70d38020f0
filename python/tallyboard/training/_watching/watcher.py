"""What the command and the function share: from torch's events to a Monitor's calls."""

import os
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any
from weakref import WeakSet

from torch import nn

from tallyboard._errors import warn_from_thread
from tallyboard.training._loop.intervals import Growing
from tallyboard.training._monitor import Monitor
from tallyboard.training._probes import hooks, nested, unobserved
from tallyboard.training._probes.group import ModelGroup
from tallyboard.training._watching import events, passes
from tallyboard.training._watching.counter import StepCounter
from tallyboard.training._watching.evaluations import Evaluations
from tallyboard.training._watching.models import entries_of, frames, parameters_of
from tallyboard.training._watching.rounds import held_by

DEFAULTS: dict[str, Any] = {
    "summary_interval": Growing(first=1, longest=100),
    "distribution_interval": Growing(first=10, longest=1000),
}


class Watcher(events.Listener):
    """Counts the steps of one thread, and reports them to `monitor` while there is one."""

    def __init__(self, first_step: int) -> None:
        self.monitor: Monitor | None = None
        self.root: nn.Module | None = None
        self.counter = StepCounter(self, first_step, self._name_of)
        self.has_failed = self._has_given_up = False
        # The watched modules, with their parts and the wrappers that they were called through.
        self.members: WeakSet[nn.Module] = WeakSet()
        # The ids of those whose inputs need not be a batch, and the size of the last batch.
        self._parts: set[int] = set()
        self._samples: int | None = None
        self._evaluations = Evaluations()
        self._began_in_eval_mode = False
        self._thread: threading.Thread | None = None
        self._process = os.getpid()

    @property
    def is_in_its_process(self) -> bool:
        """False in a forked child, which must leave the Monitor to its parent."""
        return self._process == os.getpid()

    def start(self) -> None:
        """Begins to listen."""
        events.add(self)
        unobserved.rescuers.append(self._rescue)

    def stop(self, is_complete: bool) -> None:
        """Reports what remains, and stops listening. The Monitor stays open."""
        if self._rescue in unobserved.rescuers:
            unobserved.rescuers.remove(self._rescue)
            events.remove(self)
            if self.is_in_its_process:
                try:
                    unobserved.unobserved(self.counter.finish, is_complete)
                except Exception as error:
                    self.fail(error)

    def follow(self, monitor: Monitor | None, root: nn.Module | None) -> None:
        """Reports to this Monitor from now on, also the step that has begun."""
        self.monitor, self.root, self._evaluations = monitor, root, Evaluations()
        self.members = WeakSet(() if root is None else root.modules())
        self.counter.follow(() if root is None else root.parameters())
        self._parts = {id(part) for part in self.members} - {*map(id, entries_of(root))}
        if self.counter.has_begun:
            self.announce(self.counter.step + 1)

    def announce(self, step: int) -> None:
        """Passes on the start of a step."""
        self._evaluations.see_training()
        self._began_in_eval_mode = self.root is not None and not self.root.training
        self._drive(Monitor.on_batch_start, step)

    def report(self, step: int, losses: dict[str, Any], samples: int | None) -> None:
        """Passes on its end."""
        self._drive(partial(Monitor.on_batch_end, batch_size=samples), step, losses)

    def heeds_this_thread(self) -> bool:
        """Once a thread trains, the others are ignored: a Monitor is for one loop."""
        thread = self._thread
        return thread is None or thread is threading.current_thread() or not thread.is_alive()

    def enter_module(self, module: nn.Module, inputs: Any) -> None:
        """A call with gradients begins a step. One without may be part of an evaluation."""
        counter = self.counter
        if hooks.makes_gradients():
            if self.is_trained(module):
                self._forget_evaluation_with_gradients()
                counter.begin()
                if id(module) not in self._parts:
                    self._samples = nested.samples_in(inputs)
        elif module in self.members:
            counter.look_for_update()
            if counter.step and not counter.has_begun:
                self._see_pass_without_gradients()

    def leave_module(self) -> None:
        """Ends a batch of an evaluation."""
        if self._evaluations.is_in_batch:
            self._drive(self._evaluations.end_batch, self.counter.step)

    def before_backward(self, tensors: Any, scaler: Any) -> None:
        """Takes the loss."""
        self._thread = threading.current_thread()
        self.counter.before_backward(passes.loss_of(tensors, scaler), self._samples)

    def after_backward(self) -> None:
        """Passes the event on."""
        self.counter.after_backward()

    def before_step(self, optimizer: Any) -> None:
        """Passes the event on."""
        self.counter.before_step(optimizer)

    def after_step(self, optimizer: Any) -> None:
        """Passes the event on."""
        self.counter.after_step(optimizer)

    def is_trained(self, module: nn.Module) -> bool:
        """Whether a call of the module with gradients is a sign of training."""
        raise NotImplementedError

    def is_meant_for_the_program(self, error: Exception) -> bool:
        """Whether the user has asked for this exception."""
        return isinstance(error, FloatingPointError)

    def fail(self, error: Exception) -> None:
        """Warns once, and removes the Monitor's hooks. Steps are still counted."""
        if self.is_meant_for_the_program(error):
            raise error
        self._warn_of(error)
        self._give_up()

    def _drive(self, call: Callable[..., None], *arguments: Any) -> None:
        if self.has_failed:  # A hook that fails cannot remove the others.
            self._give_up()
        elif self.monitor is not None:
            try:
                call(self.monitor, *arguments)
            except Exception as error:
                self.fail(error)

    def _give_up(self) -> None:
        if self.monitor is not None and not self._has_given_up:
            self._has_given_up = True
            with suppress(Exception):
                self.monitor._inspections.close()
            with suppress(Exception):
                self.monitor._probes.close()

    def _rescue(self, error: Exception) -> bool:
        """Takes a failure in a hook. One in a call of a Monitor is left to its caller."""
        for frame in frames():
            if events.is_telling(frame) or frame.f_globals is vars(sys.modules[Monitor.__module__]):
                return False
        if self.monitor is None:
            return False
        self._warn_of(error)
        return True

    def _warn_of(self, error: Exception) -> None:
        if not self.has_failed:
            self.has_failed = True
            cause = "".join(traceback.format_exception_only(error)).strip()
            warn_from_thread(
                f"watching has stopped at step {self.counter.step + 1}, and training goes on "
                f"without it. The cause: {cause}"
            )

    def _see_pass_without_gradients(self) -> None:
        root, monitor = self.root, self.monitor
        # With several models, one may run for the other's sake, as a GAN's generator does.
        if root is None or monitor is None or (type(root) is ModelGroup and len(root._modules) > 1):
            return
        # The program may announce its evaluations itself.
        if monitor._clock.evaluation is None or self._evaluations.is_under_way:
            self._drive(self._evaluations.begin_batch, root, self.counter.step)

    def _forget_evaluation_with_gradients(self) -> None:
        """Passes in eval mode that no backward pass has followed were no part of the step."""
        root, counter = self.root, self.counter
        if self._began_in_eval_mode and root is not None and root.training:
            self._began_in_eval_mode = False
            if counter.has_begun and not counter.has_passes:
                self._drive(lambda monitor: monitor._probes.forget_forward())

    def _name_of(self, optimizer: Any) -> str:
        """The part of the root that has all of the optimizer's parameters, or else its number."""
        held, others = held_by(optimizer), self.counter.rounds.optimizers
        for name, part in () if self.root is None else self.root.named_modules():
            own = parameters_of([part])
            if name and held <= own and sum(held_by(each) <= own for each in others) == 1:
                return str(name).rpartition(".")[2]
        return f"optimizer_{others.index(optimizer) + 1}"
