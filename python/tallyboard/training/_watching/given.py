"""The Monitor that `watch` returns, for a model and optimizers that it is given."""

import atexit
import os
import sys
from collections.abc import Mapping
from contextlib import nullcontext, suppress
from typing import Any

from torch import nn

from tallyboard._errors import OnceWarner
from tallyboard._input.dynamo import untraced
from tallyboard.training import _options
from tallyboard.training._monitor import Monitor
from tallyboard.training._output import files
from tallyboard.training._probes.optimizers import current_optimizers, is_function
from tallyboard.training._watching.models import parameters_of
from tallyboard.training._watching.rounds import held_by
from tallyboard.training._watching.watcher import DEFAULTS, Watcher

_open: list["WatchingMonitor"] = []


class _WithoutAdviceOnReports(OnceWarner):
    def warn(self, tag: object, cause: str, message: str) -> None:
        if "on_batch_end" not in message:
            super().warn(tag, cause, message)


@untraced
class WatchingMonitor(Monitor):
    """Counts the steps by itself. Evaluations and further metrics may still be reported."""

    _new_warner = _WithoutAdviceOnReports

    def __init__(
        self, log_dir: str | os.PathLike[str], model: nn.Module, optimizer: Any, options: Any
    ) -> None:
        purge_step = options.get("purge_step")
        first_step = 1 if purge_step is None else max(_options.step(purge_step), 1)
        watcher = self._watcher = _GivenWatcher(model, optimizer, first_step)
        self._place = files.root(log_dir, False)
        # In a notebook, a cell that is run again replaces its earlier Monitor.
        for other in _open.copy():
            if other._place == self._place or other._watcher.root is model:
                other.close()
        if not is_function(optimizer):
            watcher.counter.rounds.restart(watcher.given_optimizers())
            # This list gains any optimizer that takes over, as after unfreezing.
            optimizer = watcher.counter.rounds.optimizers
        super().__init__(log_dir, model, optimizer, **DEFAULTS | options)
        watcher.follow(self, model)
        watcher.start()
        _open.append(self)
        atexit.register(self._close_at_exit)

    @property
    def step(self) -> int:
        """The last step that has ended."""
        return self._watcher.counter.step

    def on_batch_start(self, step: int, train: bool = True) -> None:
        """Announces a batch of an evaluation. Training batches need no announcement."""
        if not train and not self._watcher.has_failed:
            super().on_batch_start(step, train)

    def on_batch_end(
        self,
        step: int,
        metrics: Mapping[str, Any],
        train: bool = True,
        *,
        batch_size: int | None = None,
    ) -> None:
        """Reports a batch of an evaluation, or adds metrics to the last step that was counted."""
        if not train:
            super().on_batch_end(step, metrics, train, batch_size=batch_size)
        elif not (self._watcher.counter.has_begun or self._watcher.has_failed):
            super().on_batch_end(self.step, metrics)

    def close(self) -> None:
        """Stops counting, removes the hooks, and finishes the files."""
        self._close(is_complete=sys.exception() is None)

    def _close_at_exit(self) -> None:
        if self._watcher.is_in_its_process:
            self._close(is_complete=not hasattr(sys, "last_value"))

    def _close(self, is_complete: bool) -> None:
        atexit.unregister(self._close_at_exit)
        if self in _open:
            _open.remove(self)
        try:
            self._watcher.stop(is_complete)
        finally:
            with suppress(Exception) if self._watcher.has_failed else nullcontext():
                super().close()


class _GivenWatcher(Watcher):
    """Ignores the training of other models in the same process."""

    def __init__(self, model: nn.Module, optimizer: Any, first_step: int) -> None:
        super().__init__(first_step)
        self._model, self._given = model, optimizer
        self._is_watched_step = False

    def is_trained(self, module: nn.Module) -> bool:
        if module not in self.members and any(part is self._model for part in module.modules()):
            self.members.add(module)
        return module in self.members

    def before_backward(self, tensors: Any, scaler: Any) -> None:
        if not self.counter.rounds.optimizers:
            self.counter.rounds.restart(self.given_optimizers())
        if scaler is not None and self.monitor is not None:
            self.monitor._probes.expect_scaled_gradients(scaler)
        super().before_backward(tensors, scaler)

    def before_step(self, optimizer: Any) -> None:
        is_given = getattr(optimizer, "optimizer", optimizer) in self.given_optimizers()
        self._is_watched_step = is_given or bool(held_by(optimizer) & parameters_of([self._model]))
        if self._is_watched_step:
            super().before_step(optimizer)

    def after_step(self, optimizer: Any) -> None:
        if self._is_watched_step:
            super().after_step(optimizer)
        else:
            self.counter.skip_step()

    def is_meant_for_the_program(self, error: Exception) -> bool:
        return isinstance(error, Warning) or super().is_meant_for_the_program(error)

    def given_optimizers(self) -> list[Any]:
        """Those that `watch` was given, without their wrappers."""
        return [getattr(each, "optimizer", each) for each in current_optimizers(self._given)]
