"""A Monitor for fastai's `Learner`."""

import math
from typing import Any

from fastai.callback.core import Callback
from fastai.callback.training import GradientAccumulation, GradientClip
from fastai.learner import Recorder
from fastai.torch_core import find_bs, num_distrib

from tallyboard.integrations._session import Base, dated_directory
from tallyboard.training._probes.hooks import Patch

__all__ = ["MonitorCallback"]


class MonitorCallback(Base, Callback):
    """Logs fits and their evaluations: `Learner(..., cbs=MonitorCallback())`.

    Steps are those of the optimizer, and go on from fit to fit, as do epochs. The directory is
    below `<learn.path>/runs`.
    """

    order = Recorder.order + 1
    # The Learner gets an attribute of this name, and fastai's own callbacks use `monitor`.
    name = "tallyboard"
    _default_dir: str | None = None
    _steps = _epochs = 0
    _is_fitting = False

    def before_fit(self) -> None:
        # `validate` and `get_preds` send this event too, so a fit is known by `before_train`.
        self._is_fitting = False
        self._session.close()

    def before_train(self) -> None:
        learn = self.learn
        if self._is_fitting or self._is_bystander():
            return
        if learn.epoch:  # `start_epoch`. fastai's checkpoints hold no step, so it is worked out.
            sizes = [cb.n_acc for cb in learn.cbs if isinstance(cb, GradientAccumulation)]
            batches_a_step = math.ceil(max(sizes, default=1) / learn.dl.bs)
            self._steps, self._epochs = learn.epoch * len(learn.dl) // batches_a_step, 0
        self._first_epoch, self._weight, self._has_stepped = self._epochs, 0, False
        scaler = getattr(learn, "scaler", None)
        self._session.open(self._directory(), learn.model, learn.opt, self._steps, scaler)
        self._is_fitting = True
        for clipper in (cb for cb in learn.cbs if isinstance(cb, GradientClip)):
            self._session.on_close(Patch(clipper, "before_step", self._clip).remove)

    def before_validate(self) -> None:
        if not (self._is_fitting or self._is_bystander()):
            self._session.open(self._directory(), self.learn.model)

    def before_batch(self) -> None:
        if not self._is_bystander():
            training = self.learn.training
            self.monitor.on_batch_start(self._steps + 1 if training else self._steps, training)

    def after_step(self) -> None:
        self._has_stepped = True

    def after_batch(self) -> None:
        learn = self.learn
        if self._is_bystander() or not len(learn.yb):
            return
        if not learn.training:
            self.monitor.on_batch_end(self._steps, {}, train=False)
            return
        samples = find_bs(learn.yb)
        self._session.add_micro_batch(learn.loss, samples, samples)
        self._weight += samples
        if self._has_stepped:
            weight, self._weight, self._has_stepped = self._weight, 0, False
            self._steps += 1
            self._session.end_step(self._steps, {}, weight, num_distrib() or 1, learn.loss.device)

    def after_validate(self) -> None:
        if not self._is_bystander():
            values = {metric.name: metric.value for metric in self.learn.recorder._valid_mets}
            known = {name: value for name, value in values.items() if value is not None}
            self.monitor.on_validation_end(self._steps, known)

    def after_epoch(self) -> None:
        if self._is_fitting:
            self._epochs = self._first_epoch + self.learn.epoch + 1
            self.monitor.on_epoch_end(self._epochs - 1)

    def after_fit(self) -> None:
        self.before_fit()

    def _is_bystander(self) -> bool:
        """`lr_find` and `get_preds` run the same loop, but neither trains nor evaluates."""
        return hasattr(self.learn, "lr_finder") or hasattr(self.learn, "gather_preds")

    def _directory(self) -> str:
        if self._default_dir is None:
            self._default_dir = dated_directory(self.learn.path, resumes=self._steps > 0)
        return self._default_dir

    def _clip(self, call: Any) -> None:
        self.monitor.before_clipping()
        call()
