"""The callback in fastai's Learner, against the Learner's own record."""

import pickle
from functools import partial
from itertools import pairwise

import pytest
import torch
from torch import nn

from support.callbacks import assert_plain_pickle
from support.watching import NESTEROV, assert_curves, gradient_norm, logged, shown

pytestmark = pytest.mark.older_torch


@pytest.fixture
def learner(tmp_path):
    from fastai.callback import all as callbacks
    from fastai.data.all import DataLoaders, TfmdDL
    from fastai.learner import Learner
    from fastai.metrics import mae

    from tallyboard.integrations.fastai import MonitorCallback

    class Figures(callbacks.Callback):
        order = callbacks.GradientClip.order - 1  # After the accumulation, before the clipping.

        def before_step(self):
            self.norms.append(gradient_norm(self.learn.model))

    def learner(watched=True, **options):
        torch.manual_seed(0)
        data = [(row, row.sum(0, keepdim=True) + 3) for row in torch.randn(34, 4)]
        loaders = DataLoaders(TfmdDL(data[:24], bs=4), TfmdDL(data[24:], bs=4), device="cpu")
        model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
        (figures := Figures()).norms = []
        cbs = [callbacks.GradientAccumulation(8), callbacks.GradientClip(0.125), figures]
        if watched:
            watching = MonitorCallback(summary_interval=1, distribution_interval=2)
            cbs.append(pickle.loads(pickle.dumps(watching)))
        return Learner(loaders, model, nn.MSELoss(), metrics=mae, cbs=cbs, path=tmp_path, **options)

    return learner


def losses_of_steps(learn, first_step=1):
    """The recorder keeps a debiased moving average of the batches' losses, which is undone here."""
    averages = [0.0] + [float(v) * (1 - 0.98**n) for n, v in enumerate(learn.recorder.losses, 1)]
    losses = [(new - 0.98 * old) / 0.02 for old, new in pairwise(averages)]
    pairs = zip(losses[::2], losses[1::2], strict=True)
    return {step: (a + b) / 2 for step, (a, b) in enumerate(pairs, first_step)}


def only_run(directory):
    [run] = (directory / "runs").iterdir()
    return run


@pytest.mark.parametrize("optimizer", ["fastai's", "torch's"])
def test_a_fit_with_accumulation_clipping_and_evaluation(tmp_path, learner, optimizer):
    from fastai.optimizer import OptimWrapper

    options = {"opt_func": partial(OptimWrapper, opt=NESTEROV)} if optimizer == "torch's" else {}
    (unwatched := learner(watched=False, **options)).fit_one_cycle(2, 0.1)
    state = unwatched.model.state_dict(), torch.get_rng_state()
    (learn := learner(**options)).fit_one_cycle(2, 0.1)
    torch.testing.assert_close(
        state, (learn.model.state_dict(), torch.get_rng_state()), rtol=0, atol=0
    )

    run, steps, records = only_run(tmp_path), range(1, 7), learn.recorder.values
    expected = {
        "loss": losses_of_steps(learn),
        "batch_size": dict.fromkeys(steps, 8),
        "learning_rate/0": dict(zip(steps, learn.recorder.lrs[1::2], strict=True)),
        "total_gradient_norm_before_clipping": dict(zip(steps, learn.figures.norms, strict=True)),
        "total_gradient_norm": dict.fromkeys(steps, 0.125),
    }
    assert_curves(shown(run), expected)
    curves = {
        "loss": {3: records[0][1], 6: records[1][1]},
        "mae": {3: records[0][2], 6: records[1][2]},
        "epoch/loss": {0: records[0][1], 1: records[1][1]},
    }
    assert_curves(shown(run, "validation"), curves)
    assert (
        list(logged(run)["activations/2"]) == list(logged(run)["gradients/2.bias"]) == [1, 2, 4, 6]
    )
    assert list(logged(run, "validation")["activations/2"]) == [3, 6]


def test_steps_go_on_from_fit_to_fit_and_predictions_log_nothing(tmp_path, learner):
    (learn := learner()).fit(1)
    losses = losses_of_steps(learn)
    learn.get_preds()
    learn.lr_find(num_it=12, show_plot=False, suggest_funcs=None)
    learn.fit(1)
    assert_curves(shown(only_run(tmp_path)), {"loss": losses | losses_of_steps(learn, 4)})
    assert list(logged(only_run(tmp_path), "validation")["epoch/loss"]) == [0, 1]
    loss, _ = learn.validate(ds_idx=0)
    assert list(logged(only_run(tmp_path), "validation")["loss"]) == [3, 6]
    assert_curves(shown(only_run(tmp_path), "validation_2"), {"loss": {6: loss}})


def test_a_resumed_curve_does_not_double_back(tmp_path, learner):
    (first := learner()).fit(2)
    (second := learner()).fit(3, start_epoch=1)
    losses = losses_of_steps(first) | losses_of_steps(second, 4)
    assert list(losses) == list(range(1, 10))
    assert_curves(shown(only_run(tmp_path)), {"loss": losses})
    assert [step for step, _ in shown(only_run(tmp_path), "validation")["loss"]] == [3, 6, 9]


@pytest.mark.parametrize("shares_the_callback", [False, True])
def test_each_fold_has_its_own_run(tmp_path, learner, shares_the_callback):
    from tallyboard.integrations.fastai import MonitorCallback

    new_callback = partial(MonitorCallback, tmp_path / "run", summary_interval=1)
    shared, folds = new_callback(), {"": 0.1, "fit_2": 0.2, "fit_3": 0.3}
    for rate in folds.values():
        learner(watched=False).fit(1, rate, cbs=shared if shares_the_callback else new_callback())
    assert_plain_pickle(shared)
    learner(watched=False).fit(2, 0.3, cbs=new_callback(), start_epoch=1)
    for fold, rate in folds.items():
        steps = range(1, 7 if fold == "fit_3" else 4)
        assert_curves(
            shown(tmp_path / "run" / fold), {"learning_rate/0": dict.fromkeys(steps, rate)}
        )


def test_an_optimizer_that_is_replaced_in_mid_fit(tmp_path, learner):
    from fastai.callback.core import Callback
    from fastai.optimizer import SGD

    class Replacing(Callback):
        def after_epoch(self):
            self.learn.opt = SGD(list(self.learn.model.parameters()), 0.5)

    learner().fit(2, 0.1, cbs=Replacing())
    expected = {
        "learning_rate/0": {step: 0.1 if step <= 3 else 0.5 for step in range(1, 7)},
        "total_gradient_norm": dict.fromkeys(range(1, 7), 0.125),
    }
    assert_curves(shown(only_run(tmp_path)), expected)
