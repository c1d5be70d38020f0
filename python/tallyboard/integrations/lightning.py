"""A Monitor for Lightning's `Trainer`, from the package `lightning` or `pytorch_lightning`."""

import importlib
import importlib.util
import os
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from tallyboard._errors import warn
from tallyboard.integrations._batch_size import size_from_loader
from tallyboard.integrations._callback import Base
from tallyboard.integrations._directories import dated_directory
from tallyboard.integrations._session import CHECKPOINT_KEY
from tallyboard.training._probes.hooks import Patch

__all__ = ["MonitorCallback"]

# By run: the metrics that are also logged as `loss`, to overlay the training curve.
_LOSSES = {
    "validation": ("val_loss", "val/loss", "valid_loss"),
    "test": ("test_loss", "test/loss"),
}


def _callback_classes() -> list[type]:
    """A Trainer accepts only its own package's `Callback`, and Lightning comes as two packages."""
    packages = ("lightning", "pytorch_lightning")
    found = [name for name in packages if name in sys.modules]
    found = found or [name for name in packages if importlib.util.find_spec(name)]
    return [importlib.import_module(name).Callback for name in found or packages[:1]]


class _StepCounter:
    """Counts the steps of optimizers, also those that bypass Lightning's wrapper."""

    def __init__(self) -> None:
        self._steps = 0
        self._hooks: dict[Any, Any] = {}

    def follow(self, optimizers: list[Any]) -> None:
        """Counts these optimizers' steps from now on, and no others'."""
        for replaced in self._hooks.keys() - set(optimizers):
            self._hooks.pop(replaced).remove()
        for optimizer in optimizers:
            if optimizer not in self._hooks and hasattr(optimizer, "register_step_post_hook"):
                self._hooks[optimizer] = optimizer.register_step_post_hook(self._count)

    def take(self) -> int:
        """The steps since the last call. With no optimizer to follow, a batch is one step."""
        steps, self._steps = self._steps, 0
        return steps if self._hooks else 1

    def _count(self, *_: Any) -> None:
        self._steps += 1


@dataclass
class _Fit:
    """A fit that is under way."""

    # The last step that was reported, and by how much it exceeded the one before.
    step: int
    clips: bool
    stride: int = 1
    # The samples of the micro-batches since then that had a loss.
    weight: int = 0
    has_just_stepped: bool = False
    # The batches so far, until one of them ends a step.
    batches_without_a_step: int | None = 0
    # An epoch that has ended, and whose metrics have not been read yet.
    ended_epoch: int | None = None
    # The optimizers that the trainer had when the batch was announced.
    optimizers: list[Any] = field(default_factory=list)
    counter: _StepCounter = field(default_factory=_StepCounter)


@dataclass
class _Evaluation:
    """An evaluation that is under way, with the metrics of the loaders that are done."""

    run: str
    step: int
    loader: int = 0
    metrics: dict[str, Any] = field(default_factory=dict)


class MonitorCallback(Base, *_callback_classes()):  # type: ignore[misc]
    """Logs a fit and its evaluations: `Trainer(callbacks=[MonitorCallback()])`.

    Steps are `trainer.global_step` after the optimizer's step. The directory is the logger's.
    """

    _transient = ("_fit", "_evaluation", "_logged", "_loading", "_loaded_step")
    _fit: _Fit | None = None
    _evaluation: _Evaluation | None = None
    _logged: dict[str, Any]
    _loading: Patch | None = None
    _loaded_step: int | None = None

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if trainer.current_epoch == 0:
            self._session.position.steps = 0  # Any that were counted are another trainer's.
        # Our own `on_load_checkpoint` is not called for a checkpoint with weights only.
        if stage in ("validate", "test"):
            self._loading = Patch(pl_module, "on_load_checkpoint", self._load_for_evaluation)

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: Any) -> None:
        if stored := self._session.for_checkpoint():
            checkpoint[CHECKPOINT_KEY] = stored

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: Any) -> None:
        if trainer.state.fn == "fit" and self._fit is None:
            self._session.restore(checkpoint.get(CHECKPOINT_KEY))

    def on_sanity_check_start(self, trainer: Any, pl_module: Any) -> None:
        # The check compiles the graph for validation, which must have its taps by then.
        self.on_train_start(trainer, pl_module)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        if self._fit is not None:
            return
        done, scaler = self._step(trainer), _scaler(trainer)
        self._session.open_fit(
            self._directory(trainer), pl_module, lambda: trainer.optimizers, done, scaler
        )
        self._logged = dict(trainer.logged_metrics)
        clipper = pl_module.configure_gradient_clipping.__qualname__
        clips = bool(trainer.gradient_clip_val) or not clipper.startswith("LightningModule.")
        self._fit = fit = _Fit(done, clips)
        self._session.on_close(lambda: fit.counter.follow([]))

        def start_batch(call: Any, *arguments: Any) -> Any:
            self._follow_optimizers(trainer, fit)
            return call(*arguments)

        # Lightning calls this after the module and all callbacks, which may replace an optimizer.
        self._session.on_close(Patch(trainer.strategy, "on_train_batch_start", start_batch).remove)

    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        self._end_epoch(trainer)

    def on_train_batch_start(self, trainer: Any, *_: Any) -> None:
        assert self._fit is not None
        self._report_late_metrics(trainer)
        self._fit.optimizers = list(trainer.optimizers)
        self.monitor.on_batch_start(self._fit.step + self._fit.stride)

    def on_before_optimizer_step(self, trainer: Any, pl_module: Any, optimizer: Any) -> None:
        # With manual optimization, any clipping has already happened.
        if self._fit is not None and self._fit.clips and pl_module.automatic_optimization:
            # Lightning leaves the gradients scaled for a fused optimizer.
            is_scaled = getattr(optimizer, "_step_supports_amp_scaling", False)
            self.monitor.before_clipping(_scaler(trainer) if is_scaled else None)

    def on_train_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        fit = self._fit
        assert fit is not None
        loss = outputs.get("loss") if isinstance(outputs, Mapping) else outputs
        samples = size_from_loader(batch, trainer.train_dataloader, batch_idx)
        # Lightning has divided the loss by the accumulation count, which is 1 in manual mode.
        factor = trainer.accumulate_grad_batches * (samples or 1)
        self._session.add_micro_batch(loss, factor, samples)
        fit.weight += 0 if loss is None else samples or 1
        if not pl_module.automatic_optimization:
            steps = fit.counter.take()
            if self._step(trainer) == fit.step:  # Lightning has counted none of them.
                self._session.position.steps += steps
        if (step := self._step(trainer)) > fit.step:
            weight, fit.weight = fit.weight, 0
            fit.stride, fit.step = step - fit.step, step
            replicas = (trainer.distributed_sampler_kwargs or {}).get("num_replicas", 1)
            self._session.end_step(step, self._news(trainer), weight, replicas, pl_module.device)
            fit.has_just_stepped, fit.batches_without_a_step = True, None
        elif fit.batches_without_a_step is not None:
            fit.batches_without_a_step += 1

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        assert self._fit is not None
        # The module logs its own epoch's metrics after this, so they are read later.
        self._fit.ended_epoch, self._fit.has_just_stepped = trainer.current_epoch, False

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        assert self._fit is not None
        batches = self._fit.batches_without_a_step
        self._end_epoch(trainer)
        self.teardown()
        if batches and not pl_module.automatic_optimization:
            warn(
                f"no optimizer has stepped in this fit's {batches:,} batches, so no step was "
                "logged or checked. With manual optimization, call optimizer.step() yourself"
            )

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        if trainer.sanity_checking:
            return
        step = self._step(trainer) if self._loaded_step is None else self._loaded_step
        self._evaluation = _Evaluation("test" if trainer.testing else "validation", step)
        if self._fit is None:
            directory = self._directory(trainer)
            self._session.open_evaluation(directory, pl_module, step, self._evaluation.run)
        self._report_late_metrics(trainer)
        self._logged = dict(trainer.logged_metrics)

    def on_validation_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if (evaluation := self._evaluation) is None:
            return
        if dataloader_idx != evaluation.loader:  # Lightning has just logged the last one's means.
            evaluation.loader = dataloader_idx
            evaluation.metrics |= self._news(trainer)
        self.monitor.on_batch_start(evaluation.step, train=False)

    def on_validation_batch_end(self, trainer: Any, *_: Any, **__: Any) -> None:
        if self._evaluation is not None:
            self._news(trainer)  # One batch's values do not describe the evaluation.
            self.monitor.on_batch_end(self._evaluation.step, {}, train=False)

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        evaluation, self._evaluation = self._evaluation, None
        if evaluation is None:
            return
        metrics = evaluation.metrics | self._news(trainer)
        for name in _LOSSES[evaluation.run]:
            if name in metrics:
                metrics.setdefault("loss", metrics[name])
        self.monitor.on_validation_end(evaluation.step, metrics)
        if self._fit is None:
            self.teardown()

    on_test_start = on_validation_start
    on_test_batch_start = on_validation_batch_start
    on_test_batch_end = on_validation_batch_end
    on_test_end = on_validation_end

    def on_exception(self, *_: Any) -> None:
        self.teardown()

    def teardown(self, *_: Any, **__: Any) -> None:
        if self._loading is not None:
            self._loading.remove()
        self._fit = self._evaluation = self._loading = self._loaded_step = None
        self._logged = {}
        self._session.close()

    def _step(self, trainer: Any) -> int:
        return int(trainer.global_step) + self._session.position.steps

    def _follow_optimizers(self, trainer: Any, fit: _Fit) -> None:
        if trainer.optimizers != fit.optimizers:  # The Monitor looks them up at an announcement.
            self.monitor.on_batch_start(fit.step + fit.stride)
        if not trainer.lightning_module.automatic_optimization:
            # Lightning's stand-in for "no optimizer" has no groups.
            fit.counter.follow([each for each in trainer.optimizers if each.param_groups])

    def _load_for_evaluation(self, load: Any, checkpoint: Any) -> None:
        """An evaluation belongs to its checkpoint's step, which Lightning does not restore."""
        stored = checkpoint.get(CHECKPOINT_KEY, {})
        if "global_step" in checkpoint:
            self._loaded_step = checkpoint["global_step"] + stored.get("steps", 0)
        if "callbacks" in checkpoint:  # Otherwise we had no part in it, and it names no fit.
            self._session.position.fit = stored.get("fit", "")
        load(checkpoint)

    def _directory(self, trainer: Any) -> str:
        position, own = self._session.position, getattr(trainer.logger, "log_dir", None)
        if own and isinstance(own, (str, os.PathLike)):
            # For most loggers `trainer.log_dir` is their `save_dir`, which they need not have.
            directory = os.fspath(trainer.log_dir or trainer.strategy.broadcast(own))
            # Our hparams' file would make TensorBoard's Python reader stop following the logger's.
            has_hparams = self._session.options.get("hparams") is not None
            return f"{directory}/monitor" if has_hparams else str(directory)
        resumes = self._step(trainer) > 0
        dated = position.default_dir if resumes else None
        dated = dated or dated_directory(trainer.default_root_dir, resumes)
        position.default_dir = str(trainer.strategy.broadcast(dated))
        return position.default_dir

    def _news(self, trainer: Any) -> dict[str, Any]:
        """What `self.log` has logged since the last call. Lightning keeps the older values too."""
        before, self._logged = self._logged, dict(trainer.logged_metrics)
        return {
            name: value
            for name, value in self._logged.items()
            if name not in before or not _is_same(value, before[name])
        }

    def _report_late_metrics(self, trainer: Any) -> None:
        """The module's own `on_train_batch_end` runs after ours, and may log too."""
        if self._fit is not None and self._fit.has_just_stepped:
            self._fit.has_just_stepped = False
            if late := self._news(trainer):
                self.monitor.on_batch_end(self._fit.step, late)

    def _end_epoch(self, trainer: Any) -> None:
        assert self._fit is not None
        epoch, self._fit.ended_epoch = self._fit.ended_epoch, None
        if epoch is not None:
            self.monitor.on_epoch_end(epoch, self._news(trainer))


def _scaler(trainer: Any) -> Any:
    return getattr(trainer.precision_plugin, "scaler", None)


def _is_same(value: Any, earlier: Any) -> bool:
    """Each call of `self.log` makes a new tensor, of which `logged_metrics` has views."""
    if hasattr(value, "data_ptr") and hasattr(earlier, "data_ptr"):
        return bool(value.data_ptr() == earlier.data_ptr())
    return value is earlier
