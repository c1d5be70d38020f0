"""A Monitor for Composer's `Trainer`."""

import os
from typing import Any

from composer import Callback
from composer.algorithms import GradientClipping
from composer.core import Precision
from composer.loggers import TensorboardLogger

from tallyboard.integrations._callback import Base

__all__ = ["MonitorCallback"]


class MonitorCallback(Base, Callback):
    """Logs a fit and its evaluations: `Trainer(..., callbacks=[MonitorCallback()])`.

    Steps are `state.timestamp.batch`. The directory is that of Composer's `TensorboardLogger`.
    """

    _transient = ("_is_fitting", "_clips", "_samples_before")
    _is_fitting = False

    def state_dict(self) -> dict[str, Any]:
        return self._session.for_checkpoint()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._session.restore(state)

    def fit_start(self, state: Any, logger: Any) -> None:
        directory, done, scaler = _directory(state, logger), _step(state), _scaler(state)
        self._session.open_fit(directory, state.model, lambda: state.optimizers, done, scaler)
        self._is_fitting = True
        self._clips = any(isinstance(a, GradientClipping) for a in state.algorithms)

    def batch_start(self, state: Any, logger: Any) -> None:
        self._samples_before = int(state.timestamp.sample)
        self.monitor.on_batch_start(_step(state) + 1)

    def after_backward(self, state: Any, logger: Any) -> None:
        # Algorithms run before callbacks, so this is the last event before the clipping.
        if self._clips and getattr(state.model, "require_backward_grad_sync", True):
            self.monitor.before_clipping(_scaler(state))

    def batch_end(self, state: Any, logger: Any) -> None:
        # Composer has already averaged these over the micro-batches and the ranks.
        losses = {
            "loss" if name == "loss/train/total" else name.replace("/train/", "/", 1): value
            for name, value in state.total_loss_dict.items()
        }
        samples = int(state.timestamp.sample) - self._samples_before
        metrics = {**state.train_metric_values, **losses}
        self.monitor.on_batch_end(_step(state), metrics, batch_size=samples)

    def epoch_checkpoint(self, state: Any, logger: Any) -> None:
        # Not `epoch_end`, which comes before the epoch's evaluation.
        self.monitor.on_epoch_end(int(state.timestamp.epoch) - 1)

    def fit_end(self, state: Any, logger: Any) -> None:
        self.close(state, logger)

    def eval_standalone_start(self, state: Any, logger: Any) -> None:
        if not self._is_fitting:
            self._session.open_evaluation(_directory(state, logger), state.model, _step(state))

    def eval_batch_start(self, state: Any, logger: Any) -> None:
        self.monitor.on_batch_start(_step(state), train=False)

    def eval_batch_end(self, state: Any, logger: Any) -> None:
        self.monitor.on_batch_end(_step(state), {}, train=False)

    def eval_end(self, state: Any, logger: Any) -> None:
        label = state.dataloader_label
        prefix = "" if label == "eval" else f"{label}/"
        names = state.eval_metrics.get(label, ())
        metrics = {prefix + name: state.eval_metric_values[name] for name in names}
        self.monitor.on_validation_end(_step(state), metrics)

    def eval_standalone_end(self, state: Any, logger: Any) -> None:
        if not self._is_fitting:
            self._session.close()

    def close(self, state: Any, logger: Any) -> None:
        self._is_fitting = False
        self._session.close()


def _step(state: Any) -> int:
    return int(state.timestamp.batch)


def _scaler(state: Any) -> Any:
    """Composer makes a scaler for every precision, and uses it only for this one."""
    return state.scaler if state.precision == Precision.AMP_FP16 else None


def _directory(state: Any, logger: Any) -> str:
    boards = (d for d in logger.destinations if isinstance(d, TensorboardLogger))
    root = next((board.log_dir for board in boards), None) or "tensorboard_logs"
    return os.path.join(root, state.run_name)
