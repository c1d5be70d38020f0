"""A Monitor for fastai's `Learner`."""

import math
import weakref
from typing import Any

from fastai.callback.core import Callback
from fastai.callback.training import GradientAccumulation, GradientClip
from fastai.learner import Recorder
from fastai.torch_core import find_bs, num_distrib

from tallyboard.integrations._batch_size import size_at, size_of
from tallyboard.integrations._callback import Base
from tallyboard.integrations._directories import dated_directory
from tallyboard.integrations._session import Position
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
    _transient = ("_is_fitting", "_trained_model", "_first_epoch", "_weight", "_has_stepped")
    _trained_model: "weakref.ref[Any] | None" = None
    _is_fitting = False

    def before_fit(self) -> None:
        # `validate` and `get_preds` send this event too, so a fit is known by `before_train`.
        self._is_fitting = False
        self._session.close()

    def before_train(self) -> None:
        learn = self.learn
        if self._is_fitting or self._is_bystander():
            return
        if self._trained_model is not None and self._trained_model() is not learn.model:
            self._session.position = Position()  # The callback has moved on to another model.
        self._trained_model, position = weakref.ref(learn.model), self._session.position
        if learn.epoch:  # `start_epoch`. fastai's checkpoints hold no step, so it is worked out.
            sizes = [cb.n_acc for cb in learn.cbs if isinstance(cb, GradientAccumulation)]
            batches_a_step = math.ceil(max(sizes, default=1) / learn.dl.bs)
            position.steps, position.epochs = learn.epoch * len(learn.dl) // batches_a_step, 0
        self._first_epoch, self._weight, self._has_stepped = position.epochs, 0, False
        scaler = getattr(learn, "scaler", None)
        self._session.open_fit(
            self._directory(), learn.model, lambda: learn.opt, self._steps, scaler
        )
        self._is_fitting = True
        for clipper in (cb for cb in learn.cbs if isinstance(cb, GradientClip)):
            self._session.on_close(Patch(clipper, "before_step", self._clip).remove)

    def before_validate(self) -> None:
        if not (self._is_fitting or self._is_bystander()):
            self._session.open_evaluation(self._directory(), self.learn.model, self._steps)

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
        samples = _samples(learn)
        self._session.add_micro_batch(learn.loss, samples or 1, samples)
        self._weight += samples or 1
        if self._has_stepped:
            weight, self._weight, self._has_stepped = self._weight, 0, False
            self._session.position.steps += 1
            self._session.end_step(self._steps, {}, weight, num_distrib() or 1, learn.loss.device)

    def after_validate(self) -> None:
        if not self._is_bystander():
            values = {metric.name: metric.value for metric in self.learn.recorder._valid_mets}
            known = {name: value for name, value in values.items() if value is not None}
            self.monitor.on_validation_end(self._steps, known)

    def after_epoch(self) -> None:
        if self._is_fitting:
            epoch = self._first_epoch + self.learn.epoch
            self._session.position.epochs = epoch + 1
            self.monitor.on_epoch_end(epoch)

    def after_fit(self) -> None:
        self.before_fit()

    @property
    def _steps(self) -> int:
        return self._session.position.steps

    def _is_bystander(self) -> bool:
        """`lr_find` and `get_preds` run the same loop, but neither trains nor evaluates."""
        return hasattr(self.learn, "lr_finder") or hasattr(self.learn, "gather_preds")

    def _directory(self) -> str:
        position = self._session.position
        if position.default_dir is None:
            position.default_dir = dated_directory(self.learn.path, resumes=self._steps > 0)
        return position.default_dir

    def _clip(self, call: Any) -> None:
        self.monitor.before_clipping()
        call()


def _samples(learn: Any) -> int | None:
    loader = learn.dl
    told = getattr(loader, "bs", None)
    if told and getattr(loader, "n", None):
        told = size_at(learn.iter, told, loader.n)
    # fastai's own count also covers targets that are not tensors.
    counted: int = find_bs(learn.yb)
    return counted if counted == told else size_of(learn.yb, told)
