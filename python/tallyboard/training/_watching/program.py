"""Watches a program that knows nothing of it: one process of `tallyboard watch`."""

import atexit
import functools
import multiprocessing.util
import os
import sys
import traceback
import weakref
from collections.abc import Mapping
from typing import Any

from torch import nn

from tallyboard.training import _options
from tallyboard.training._monitor import Monitor
from tallyboard.training._watching import passes
from tallyboard.training._watching.outcome import Outcome
from tallyboard.training._watching.rounds import held_by, steps_taken_by
from tallyboard.training._watching.search import Search
from tallyboard.training._watching.watcher import DEFAULTS, Watcher

# A program may make a new model for each task. Models are looked for in only this many steps.
_MOST_SEARCHES = 20


def start(settings: Mapping[str, Any]) -> None:
    """Watches this process from now on, and any child that it forks."""
    current = ProgramWatcher(settings)
    current.start()

    def start_in_child() -> None:
        nonlocal current
        parent, current = current, ProgramWatcher(settings)
        current.search = parent.search.for_child()
        current.start()

    original = Monitor.__init__

    @functools.wraps(original)
    def initialize(self: Monitor, log_dir: Any, *args: Any, **kwargs: Any) -> None:
        original(self, log_dir, *args, **kwargs)
        if type(self) is not _ProgramMonitor:
            current.give_way(self, log_dir)

    Monitor.__init__ = initialize  # type: ignore[method-assign]
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=start_in_child)


class _ProgramMonitor(Monitor):
    def __init__(self, outcome: Outcome, *arguments: Any, **options: Any) -> None:
        self._new_warner = outcome.new_warner
        super().__init__(*arguments, **options)


class ProgramWatcher(Watcher):
    """Opens a Monitor before the first forward pass, and another whenever the models change."""

    def __init__(self, settings: Mapping[str, Any]) -> None:
        super().__init__(first_step=1)
        self._options = DEFAULTS | settings["options"]
        self._most_steps: int | None = settings["steps"]
        # The steps that a resumed program took before this process.
        self._earlier_steps = 0
        self._outcome, self.search = Outcome(settings), Search()
        self._scaler: weakref.ref[Any] | None = None
        self._searches: set[int] = set()
        # The optimizers that were made after the first step, and have not been counted yet.
        self._latecomers = weakref.WeakSet[Any]()
        self._is_side_step = False
        self._is_needed, self._is_ending = True, False

    def give_way(self, monitor: Monitor, log_dir: Any) -> None:
        """Leaves the work to the program's own Monitor. Steps are still counted, for `--steps`."""
        self._is_needed = False
        self._close_monitor()
        self._outcome.follow_own(monitor, log_dir)
        self._end_with_process()

    def is_trained(self, module: nn.Module) -> bool:
        if module not in self.members:
            if not self.search.is_new_model(module):
                return False
            self.counter.look_for_update()
            self._stop_if_done()
            self._look_for_models(module)
        self.search.see_call(module, self.counter.step)
        self._outcome.has_seen_call = True
        self._expect_new_optimizers()
        return True

    def before_backward(self, tensors: Any, scaler: Any) -> None:
        self.counter.look_for_update()
        self._stop_if_done()
        if not self._searches or (self.root is None and not self.counter.has_witnesses):
            # The model is called inside compiled code, or the program has none.
            leaves = passes.leaves_of(tensors)
            if not self._searches:
                self._look_for_models(None, {*map(id, leaves)})
            if self.root is None:
                self.counter.follow(leaves)
        self._expect_new_optimizers()
        super().before_backward(tensors, scaler)

    def after_backward(self) -> None:
        if (module := self.search.bystander_with_gradients()) is not None:
            self._look_for_models(module)
        super().after_backward()

    def before_step(self, optimizer: Any) -> None:
        self._stop_if_done()
        self.search.add_optimizer(optimizer, is_new=False)
        is_stranger = optimizer in self._latecomers and optimizer not in self._own_optimizers()
        self._is_side_step = is_stranger and self._is_using_trained_model()
        if self._is_side_step:
            return
        self._latecomers.discard(optimizer)
        if is_stranger or not self._searches:
            self._look_for_models(None, held_by(optimizer))
        super().before_step(optimizer)

    def after_step(self, optimizer: Any) -> None:
        if self._is_side_step:
            self.counter.skip_step()
        else:
            super().after_step(optimizer)

    def add_optimizer(self, optimizer: Any) -> None:
        self.search.add_optimizer(optimizer, is_new=True)
        if self.counter.step and not self.counter.rounds.has_stepped(optimizer):
            self._latecomers.add(optimizer)

    def add_scaler(self, scaler: Any) -> None:
        if scaler.is_enabled():
            self._scaler = weakref.ref(scaler)

    def before_scripting(self, module: nn.Module) -> None:
        """TorchScript cannot compile our hooks. The next forward pass opens another Monitor."""
        if self.monitor is not None and not self.members.isdisjoint(module.modules()):
            self._close_monitor()
            self.follow(None, None)

    def enter_module(self, module: nn.Module, inputs: Any) -> None:
        super().enter_module(module, inputs)
        if self.counter.has_begun:
            self._stop_if_done()

    def report(self, step: int, losses: dict[str, Any], samples: int | None) -> None:
        super().report(step, losses, samples)
        self._outcome.see_step(self.counter.step - self._earlier_steps)
        if len(self._searches) > _MOST_SEARCHES:  # Their models are gone, and they must go too.
            self.counter.rounds.restart(())

    def fail(self, error: Exception) -> None:
        if isinstance(error, Warning):  # The program turns warnings into errors: its own.
            traceback.print_exception(error, limit=0)
        else:
            super().fail(error)

    def _own_optimizers(self) -> list[Any]:
        return self.search.optimizers_of(self.root)

    def _expect_new_optimizers(self) -> None:
        for optimizer in self.search.take_new_optimizers(self.root):
            self.counter.rounds.expect(optimizer)

    def _is_using_trained_model(self) -> bool:
        """An optimizer of other tensors then does no training: it may attack or calibrate."""
        was_trained = any(map(self.counter.rounds.has_stepped, self._own_optimizers()))
        return was_trained and self.search.has_seen_call_after(self.counter.step)

    def _stop_if_done(self) -> None:
        """Comes at the start of the next step, so that the last one has run to its end."""
        most, taken = self._most_steps, self.counter.step - self._earlier_steps
        if most is not None and taken >= most and not self._is_ending:
            self._outcome.was_stopped = True
            raise SystemExit(0)

    def _look_for_models(self, called: nn.Module | None, trained: Any = frozenset()) -> None:
        self._searches.add(self.counter.step)
        self._end_with_process()
        rounds, is_last = self.counter.rounds, len(self._searches) > _MOST_SEARCHES
        self._close_monitor()
        root = None
        if is_last:
            self.search.give_up()
            self._outcome.remark("so many models were made that only the loss is logged from here")
        else:
            root = self.search.find_root(called, trained, rounds, self.counter.step)
        rounds.restart(self.search.optimizers_of(root))
        if not (self.counter.step or self.counter.has_begun):
            self.counter.step = self._earlier_steps = steps_taken_by(rounds.optimizers)
        self.follow(None, root)
        if self._is_needed and not self.has_failed:
            options = self._options | {"scaler": self._scaler and self._scaler()}
            if root is None:
                options = _options.without_model(options)
            if self.counter.step > self._earlier_steps:
                # An earlier Monitor has purged and logged, and a new optimizer is no resume.
                options["purge_step"] = None
                options["skip"] = [*options.get("skip", ()), "optimizer-state-lost"]
            elif "purge_step" in options:
                options["purge_step"] = self._earlier_steps + 1
            optimizers = None if is_last else rounds.optimizers
            directory = self._outcome.directory()
            monitor = _ProgramMonitor(self._outcome, directory, root, optimizers, **options)
            self._outcome.follow(monitor)
            self.follow(monitor, root)
            self._end_with_process()

    def _close_monitor(self) -> None:
        monitor, self.monitor = self.monitor, None
        if monitor is not None:
            try:
                monitor.close()
            except Exception as error:
                self.fail(error)

    def _end_with_process(self) -> None:
        """Registered anew after each Monitor, so that it runs before the Monitor's last uploads."""
        atexit.unregister(self.end)
        atexit.register(self.end)
        # The workers of `multiprocessing` end without calling the functions of `atexit`.
        if multiprocessing.parent_process() is not None:
            multiprocessing.util.Finalize(None, self.end, exitpriority=1 << 20)

    def end(self) -> None:
        """Closes the Monitor, and stores what the summary needs."""
        if self.is_in_its_process and not self._is_ending:
            self._is_ending = True
            self.stop(is_complete=not hasattr(sys, "last_value"))
            self._close_monitor()
            if self.counter.counts_idle_passes:
                self._outcome.remark(
                    "no optimizer stepped, so each backward pass counted as a step"
                )
            self._outcome.finish(self.counter.backward_passes, self.has_failed)
