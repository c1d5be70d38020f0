"""A Monitor for the `Trainer` of Hugging Face transformers."""

import os
import sys
from types import FrameType
from typing import Any

import transformers

from tallyboard._errors import warn
from tallyboard.integrations._batch_size import size_of
from tallyboard.integrations._callback import Base
from tallyboard.integrations._directories import dated_directory
from tallyboard.integrations._session import CHECKPOINT_KEY
from tallyboard.training._probes.hooks import Patch

__all__ = ["MonitorCallback"]

# All that `predict` reports of data with no labels.
_TIMINGS = ("runtime", "samples_per_second", "steps_per_second", "model_preparation_time")


class MonitorCallback(Base, transformers.TrainerCallback):
    """Logs training and its evaluations: `Trainer(..., callbacks=[MonitorCallback()])`.

    Steps are `state.global_step`. The directory is below `<output_dir>/runs`.
    """

    _transient = ("_epoch", "_is_evaluating", "_replicas")
    _epoch: int | None = None
    _is_evaluating = False

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        trainer, session = _calling_trainer(state), self._session
        position, done = session.position, state.global_step
        if (position.fit is not None) != (done > 0):
            position.default_dir = None  # This is another run than the one that was logged last.
        position.trial = _trial_name(trainer)
        if done:
            session.restore(state.stateful_callbacks.get(CHECKPOINT_KEY))
        model, scaler = trainer.model_wrapped, trainer.accelerator.scaler
        session.open_fit(
            self._directory(args, state), model, lambda: trainer.optimizer, done, scaler
        )
        if stored := session.for_checkpoint():
            state.stateful_callbacks[CHECKPOINT_KEY] = stored
        self._epoch, self._is_evaluating = None, False
        if args.torch_compile and session.misses_compiled_activations:
            warn(
                "'activations': with torch_compile=True, the layers' outputs are not logged. "
                'Pass inside_compiled=True, or skip=["activations"]'
            )
        self._replicas = args.world_size // _ranks_sharing_a_batch(trainer)

        # No event of a callback has a step's loss or batch, or comes before the clipping.
        def train(call: Any, model: Any, inputs: Any, *rest: Any, **named: Any) -> Any:
            self.monitor.on_batch_start(state.global_step + 1)
            samples = size_of(inputs, args.train_batch_size)
            loss = call(model, inputs, *rest, **named)
            session.add_micro_batch(loss, 1, samples)  # The trainer has scaled it to add up.
            return loss

        def clip(call: Any, *rest: Any, **named: Any) -> Any:
            self.monitor.before_clipping(trainer.accelerator.scaler)
            return call(*rest, **named)

        def evaluate(call: Any, *rest: Any, **named: Any) -> Any:
            self._is_evaluating = True
            self.monitor.on_batch_start(state.global_step, train=False)
            outputs = call(*rest, **named)
            self.monitor.on_batch_end(state.global_step, {}, train=False)
            return outputs

        session.on_close(Patch(trainer, "training_step", train).remove)
        session.on_close(Patch(trainer, "prediction_step", evaluate).remove)
        if trainer.is_deepspeed_enabled:
            return  # DeepSpeed has clipped and stepped by the time that the trainer would clip.
        session.on_close(Patch(trainer.accelerator, "clip_grad_norm_", clip).remove)
        if hasattr(trainer, "_mixed_mesh_grad_norm"):  # It clips without the accelerator.
            session.on_close(Patch(trainer, "_mixed_mesh_grad_norm", clip).remove)

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._end_epoch()  # Only now, since an epoch's evaluation comes after `on_epoch_end`.
        self._epoch = int(state.epoch or 0)

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._session.end_step(state.global_step, {}, 1, self._replicas, args.device)

    def on_log(self, args: Any, state: Any, control: Any, logs: Any, **kwargs: Any) -> None:
        if self._session.monitor is not None and not self._is_evaluating:
            numbers = _numbers(logs)
            if "train_runtime" in logs:  # The closing summary repeats the last step's epoch.
                numbers.pop("epoch", None)
            # The prefix sets apart the trainer's `loss`, a mean over the steps since its last log.
            self.monitor.log(state.global_step, {"trainer": numbers})

    def on_evaluate(self, args: Any, state: Any, control: Any, metrics: Any, **kwargs: Any) -> None:
        self._is_evaluating = False
        if self._session.monitor is None:
            self._log_outside_training(args, state, "validation", _results(metrics, "eval_"))
        else:
            self.monitor.on_validation_end(state.global_step, _results(metrics, "eval_"))

    def on_predict(self, args: Any, state: Any, control: Any, metrics: Any, **kwargs: Any) -> None:
        if self._is_evaluating:
            self.on_evaluate(args, state, control, metrics)
        elif self._session.monitor is None and not all(key.endswith(_TIMINGS) for key in metrics):
            self._log_outside_training(args, state, "test", _results(metrics, "test_"))

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        try:
            self._end_epoch()
        finally:
            self._session.close()

    def _directory(self, args: Any, state: Any) -> str:
        position = self._session.position
        if position.default_dir is None:
            given = os.environ.get("TENSORBOARD_LOGGING_DIR") or getattr(args, "logging_dir", None)
            directory = given or dated_directory(args.output_dir, resumes=state.global_step > 0)
            position.default_dir = os.path.expanduser(directory)
        return position.default_dir

    def _log_outside_training(self, args: Any, state: Any, run: str, values: Any) -> None:
        step = state.global_step
        if args.load_best_model_at_end and state.best_model_checkpoint is not None:
            step = getattr(state, "best_global_step", None) or step  # The weights are that step's.
        self._session.open_evaluation(self._directory(args, state), None, step, run, values)
        try:
            self.monitor.on_validation_end(step, values)
        finally:
            self._session.close()

    def _end_epoch(self) -> None:
        if self._epoch is not None:
            self.monitor.on_epoch_end(self._epoch)


def _calling_trainer(state: Any) -> Any:
    """The trainer whose state this is. transformers does not pass it to callbacks."""
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        caller = frame.f_locals.get("self")
        if isinstance(caller, transformers.Trainer) and caller.state is state:
            return caller
        frame = frame.f_back
    raise RuntimeError("MonitorCallback must be called by a transformers.Trainer")


def _trial_name(trainer: Any) -> str:
    """The folder of the trial's checkpoints: its `hp_name`, or `run-<id>`. "" outside a search."""
    if not trainer.state.is_hyper_param_search:
        return ""
    name = os.path.relpath(trainer._get_output_dir(trainer._trial), trainer.args.output_dir)
    return str(trainer.state.trial_name or "") if name == os.curdir else str(name)


def _ranks_sharing_a_batch(trainer: Any) -> int:
    """More than one under tensor, context or sequence parallelism."""
    shared = 1
    for kind in ("tp", "cp", "sp"):
        shared *= getattr(trainer, f"get_{kind}_size", lambda: 1)()
    return shared


def _results(metrics: Any, prefix: str) -> dict[str, Any]:
    """Without the prefix, `eval_loss` overlays the training curve."""
    values = {name.removeprefix(prefix): value for name, value in _numbers(metrics).items()}
    values.pop("epoch", None)
    return values


def _numbers(logs: Any) -> dict[str, Any]:
    return {name: value for name, value in logs.items() if not isinstance(value, (str, list))}
