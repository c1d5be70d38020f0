"""What the callbacks share: a Monitor's life within a trainer, and the sum of micro-batches."""

import math
import os
from collections.abc import Collection, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from tallyboard._input.ranks import rank
from tallyboard.integrations._directories import Experiment, below
from tallyboard.training import Monitor, _options

# The key of our entry in a trainer's checkpoint, and the version of that entry.
CHECKPOINT_KEY = "tallyboard"
_CHECKPOINT_VERSION = 1


@dataclass
class Position:
    """Where a callback has got to. It lasts from fit to fit, and pickles hold these fields."""

    # The dated directory, if the callback had to choose one.
    default_dir: str | None = None
    # The folder of the search's trial, and the name of the fit, once that is known.
    trial: str = ""
    fit: str | None = None
    # The steps and epochs that the callback has counted because the trainer does not.
    steps: int = 0
    epochs: int = 0


class _Evaluator(Monitor):
    """A Monitor whose evaluations go to the run that it is given."""

    def __init__(self, run: str, *arguments: Any, **options: Any) -> None:
        self._evaluation_run = run
        super().__init__(*arguments, **options)


class Session:
    """Opens a Monitor for each fit, or for each evaluation outside a fit.

    Pickles of callbacks that have no version call this class by its path, with both arguments.
    """

    def __init__(self, log_dir: str | os.PathLike[str] | None, options: dict[str, Any]) -> None:
        _options.check_names(options, Monitor)
        self.log_dir = None if log_dir is None else os.fspath(log_dir)
        self.options, self.position = options, Position()
        self._reset()

    def _reset(self) -> None:
        self.monitor: Monitor | None = None
        self._closing = ExitStack()
        self._losses: list[torch.Tensor] = []
        self._samples: float = 0

    def open_fit(self, directory: str, model: Any, optimizer: Any, done: int, scaler: Any) -> None:
        """Opens a Monitor below `log_dir`, or else below the trainer's `directory`.

        `optimizer` is a function that returns the trainer's current ones.
        `done` counts the steps so far. Later ones are purged, so that the curve of a resumed run
        does not double back. A fit from step 0 does not purge another fit of this process.
        """
        self.close()
        root, position = self._root(directory), self.position
        experiment = self._experiment(root)
        if experiment is not None and not done:
            position.fit = experiment.new_fit()
            if "purge_step" not in self.options:
                experiment.warn_of_purge(position.fit)
        elif experiment is not None and position.fit is None:
            position.fit = experiment.last_fit()
        fit = position.fit = position.fit or ""
        known = scaler if hasattr(scaler, "get_backoff_factor") else None
        options = {"purge_step": done + 1, "scaler": known, **self.options}
        monitor = Monitor(below(root, fit), model, optimizer, **options)
        if experiment is not None:
            self._closing.enter_context(experiment.running(fit))
        self.monitor = self._closing.enter_context(monitor)

    def open_evaluation(
        self,
        directory: str,
        model: Any,
        step: int,
        kind: str = "validation",
        tags: Collection[str] | None = None,
    ) -> None:
        """Opens a Monitor for an evaluation outside a fit, which logs `tags` at `step`.

        It goes to the run `kind` of the last fit, or to a new run if it would hide points there.
        """
        self.close()
        root, fit, run = self._root(directory), self.position.fit, kind
        if (experiment := self._experiment(root)) is not None:
            fit = experiment.last_fit() if fit is None else fit
            run = experiment.run_for_evaluation(fit, kind, step, tags)
        # These concern the training steps, of which there are none.
        unused = dict.fromkeys(["purge_step", "flight_recorder", "fingerprint_interval"])
        options = {**self.options, **unused}
        monitor = _Evaluator(run, below(root, fit or ""), model, **options)
        self.monitor = self._closing.enter_context(monitor)

    def for_checkpoint(self) -> dict[str, Any]:
        """What a resumed fit needs to find its curve. For most fits that is nothing."""
        fit, steps = self.position.fit or "", self.position.steps
        return {"version": _CHECKPOINT_VERSION, "fit": fit, "steps": steps} if fit or steps else {}

    def restore(self, stored: Mapping[str, Any] | None) -> None:
        """Goes back to the fit of a checkpoint, given what `for_checkpoint` returned for it."""
        stored = stored or {}
        self.position.fit, self.position.steps = stored.get("fit", ""), stored.get("steps", 0)

    @property
    def misses_compiled_activations(self) -> bool:
        """Whether the options ask for activations, but not for those inside compiled code."""
        if self.options.get("inside_compiled"):
            return False
        skipped = _options.skipped(self.options.get("skip", ()))
        return (
            self.options.get("distribution_interval") is not None and "activations" not in skipped
        )

    def on_close(self, undo: Any) -> None:
        """Calls `undo` when the Monitor closes."""
        self._closing.callback(undo)

    def close(self) -> None:
        """Closes the Monitor, if one is open."""
        try:
            self._closing.close()
        finally:
            self._reset()

    def add_micro_batch(self, loss: Any, factor: float, samples: int | None) -> None:
        """Counts a micro-batch. The step's loss gains `loss * factor`, if there is a loss."""
        if isinstance(loss, torch.Tensor) and loss.numel() == 1:
            # The product is a copy. A CUDA graph overwrites its output at the next micro-batch.
            self._losses.append(loss.detach().reshape(()).float() * factor)
        # One micro-batch of unknown size makes the total unknown, on all ranks.
        self._samples += math.nan if samples is None else samples

    def end_step(
        self,
        step: int,
        metrics: Mapping[str, Any],
        weight: float,
        replicas: int = 1,
        device: Any = None,
    ) -> None:
        """Reports the micro-batches as one step, whose loss is their sum divided by `weight`.

        `replicas` is the number of ranks that train on different data. Due steps cover them all.
        """
        assert self.monitor is not None
        losses, samples, self._losses, self._samples = self._losses, self._samples, [], 0
        total: Any = sum(losses)
        weight, samples = weight if losses else 0, samples * replicas
        if replicas > 1 and dist.is_initialized() and self.monitor.is_due(step):
            sums = torch.tensor([float(total), weight, samples], dtype=torch.float64, device=device)
            dist.all_reduce(sums)
            total, weight, samples = (sums / dist.get_world_size()).tolist()
        loss = {"loss": total / weight} if weight else {}
        batch_size = round(samples) if samples > 0 else None
        self.monitor.on_batch_end(step, {**metrics, **loss}, batch_size=batch_size)

    def _root(self, directory: str) -> str:
        return below(self.log_dir or os.fspath(directory), self.position.trial)

    def _experiment(self, root: str) -> Experiment | None:
        """None on a rank that writes nothing, and so need not look at the directory."""
        if self.options.get("all_ranks"):
            return Experiment(root, f"rank{rank()}")
        return Experiment(root, "") if rank() == 0 else None
