"""A Monitor for Lightning's `Trainer`, from the package `lightning` or `pytorch_lightning`."""

import importlib
import importlib.util
import sys
from collections.abc import Mapping
from typing import Any

from tallyboard.integrations._session import Base, dated_directory
from tallyboard.training._probes.nested import samples_in

__all__ = ["MonitorCallback"]


def _callback_classes() -> list[type]:
    """A Trainer accepts only its own package's `Callback`, and Lightning comes as two packages."""
    packages = ("lightning", "pytorch_lightning")
    found = [name for name in packages if name in sys.modules]
    found = found or [name for name in packages if importlib.util.find_spec(name)]
    return [importlib.import_module(name).Callback for name in found or packages[:1]]


class MonitorCallback(Base, *_callback_classes()):  # type: ignore[misc]
    """Logs a fit and its evaluations: `Trainer(callbacks=[MonitorCallback()])`.

    Steps are `trainer.global_step` after the optimizer's step. The directory is the logger's.
    """

    _default_dir: str | None = None
    _logged: dict[str, Any]
    _loaded_step: int | None = None
    _is_fitting = _has_just_stepped = False

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: Any) -> None:
        # `trainer.validate(ckpt_path=...)` does not restore `global_step`.
        self._loaded_step = checkpoint.get("global_step")

    def on_sanity_check_start(self, trainer: Any, pl_module: Any) -> None:
        # The check compiles the graph for validation, which must have its taps by then.
        self.on_train_start(trainer, pl_module)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        if self._is_fitting and self._session.monitor is not None:
            return
        self._open(trainer, pl_module, trainer.optimizers, trainer.global_step)
        self._is_fitting, self._epoch = True, None
        self._step, self._stride, self._weight = trainer.global_step, 1, 0
        clipper = pl_module.configure_gradient_clipping.__qualname__
        self._clips = bool(trainer.gradient_clip_val) or not clipper.startswith("LightningModule.")

    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        self._end_epoch(trainer)

    def on_train_batch_start(self, trainer: Any, *_: Any) -> None:
        self._report_late_metrics(trainer)
        self.monitor.on_batch_start(self._step + self._stride)

    def on_before_optimizer_step(self, trainer: Any, pl_module: Any, optimizer: Any) -> None:
        # With manual optimization, any clipping has already happened.
        if self._is_fitting and self._clips and pl_module.automatic_optimization:
            # Lightning leaves the gradients scaled for a fused optimizer.
            is_scaled = getattr(optimizer, "_step_supports_amp_scaling", False)
            scaler = getattr(trainer.precision_plugin, "scaler", None) if is_scaled else None
            self.monitor.before_clipping(scaler)

    def on_train_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, *_: Any
    ) -> None:
        loss = outputs.get("loss") if isinstance(outputs, Mapping) else outputs
        samples = samples_in(batch)
        # Lightning has divided the loss by the accumulation count, which is 1 in manual mode.
        factor = trainer.accumulate_grad_batches * (samples or 1)
        self._session.add_micro_batch(loss, factor, samples)
        self._weight += 0 if loss is None else samples or 1
        if (step := trainer.global_step) > self._step:
            weight, self._weight, self._stride, self._step = (
                self._weight,
                0,
                step - self._step,
                step,
            )
            replicas = (trainer.distributed_sampler_kwargs or {}).get("num_replicas", 1)
            self._session.end_step(step, self._news(trainer), weight, replicas, pl_module.device)
            self._has_just_stepped = True

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        # The module logs its own epoch's metrics after this, so they are read later.
        self._epoch, self._has_just_stepped = trainer.current_epoch, False

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._end_epoch(trainer)
        self.teardown()

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        if trainer.sanity_checking:
            return
        loaded = None if self._is_fitting else self._loaded_step
        self._evaluated_step = trainer.global_step if loaded is None else loaded
        if not self._is_fitting:
            self._open(trainer, pl_module, None, None)
        self._report_late_metrics(trainer)
        self._news(trainer)

    def on_validation_batch_start(self, trainer: Any, *_: Any, **__: Any) -> None:
        if not trainer.sanity_checking:
            self.monitor.on_batch_start(self._evaluated_step, train=False)

    def on_validation_batch_end(self, trainer: Any, *_: Any, **__: Any) -> None:
        if not trainer.sanity_checking:
            self._news(trainer)  # One batch's values do not describe the evaluation.
            self.monitor.on_batch_end(self._evaluated_step, {}, train=False)

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        if trainer.sanity_checking:
            return
        metrics = self._news(trainer)
        for name in ("val_loss", "val/loss", "valid_loss"):
            if name in metrics:  # Also as `loss`, to overlay the training curve.
                metrics.setdefault("loss", metrics[name])
        self.monitor.on_validation_end(self._evaluated_step, metrics)
        if not self._is_fitting:
            self.teardown()

    def on_exception(self, *_: Any) -> None:
        self.teardown()

    def teardown(self, *_: Any, **__: Any) -> None:
        self._is_fitting, self._has_just_stepped, self._logged = False, False, {}
        self._loaded_step = None
        self._session.close()

    def _open(self, trainer: Any, model: Any, optimizers: Any, done: int | None) -> None:
        if hasattr(trainer.logger, "log_dir") and trainer.logger.log_dir:
            directory = trainer.log_dir
            if self._session.options.get("hparams") is not None:
                # Their file would make TensorBoard's Python reader stop following the logger's.
                directory = f"{directory}/monitor"
        else:
            resumes = trainer.global_step > 0
            directory = self._default_dir if resumes else None
            directory = directory or dated_directory(trainer.default_root_dir, resumes)
            directory = self._default_dir = trainer.strategy.broadcast(directory)
        scaler = getattr(trainer.precision_plugin, "scaler", None)
        self._session.open(directory, model, optimizers, done, scaler)
        self._logged = dict(trainer.logged_metrics)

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
        has_just_stepped, self._has_just_stepped = self._has_just_stepped, False
        if has_just_stepped and (late := self._news(trainer)):
            self.monitor.on_batch_end(self._step, late)

    def _end_epoch(self, trainer: Any) -> None:
        epoch, self._epoch = self._epoch, None
        if epoch is not None:
            self.monitor.on_epoch_end(epoch, self._news(trainer))


def _is_same(value: Any, earlier: Any) -> bool:
    """Each call of `self.log` makes a new tensor, of which `logged_metrics` has views."""
    if hasattr(value, "data_ptr") and hasattr(earlier, "data_ptr"):
        return bool(value.data_ptr() == earlier.data_ptr())
    return value is earlier
