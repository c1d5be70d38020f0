"""The callback in Composer's Trainer, against what Composer gives its own loggers."""

import pickle

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Subset, TensorDataset

from support.callbacks import assert_plain_pickle
from support.watching import NESTEROV, assert_curves, gradient_norm, logged, names_below, shown

pytestmark = pytest.mark.older_torch


@pytest.fixture
def fit(tmp_path, monkeypatch):
    import composer.algorithms

    from tallyboard.integrations.composer import MonitorCallback

    monkeypatch.chdir(tmp_path)

    class Norms(composer.Callback):
        def after_backward(self, state, logger):
            self.last = gradient_norm(state.model)

        def batch_end(self, state, logger):
            logger.log_metrics({"unclipped": self.last}, int(state.timestamp.batch) - 1)

    def fit(watched=True, before=None, after=None, **options):
        torch.manual_seed(0)
        net = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3))
        model = composer.models.ComposerClassifier(net, num_classes=3)
        data = TensorDataset(torch.randn(22, 4), torch.randint(3, (22,)))
        watching = MonitorCallback(summary_interval=1, distribution_interval=2)
        trainer = composer.Trainer(
            model=model,
            train_dataloader=DataLoader(data, 8),
            eval_dataloader=DataLoader(data, 5),
            optimizers=NESTEROV(model.parameters()),
            algorithms=[composer.algorithms.GradientClipping("norm", 0.125)],
            callbacks=[Norms(), *([pickle.loads(pickle.dumps(watching))] if watched else [])],
            loggers=[memory := composer.loggers.InMemoryLogger()],
            **{"max_duration": "2ep", "device_train_microbatch_size": 3, "device": "cpu"}
            | {"run_name": "run", "progress_bar": False, "seed": 1, **options},
        )
        if before:
            before(trainer)
        trainer.fit()
        if after:
            after(trainer)
        state = model.state_dict(), torch.get_rng_state()
        trainer.close()
        return state, memory.data

    return fit


def curve(data, name, ahead=0):
    return {int(time.batch) + ahead: float(value) for time, value in data[name]}


def test_a_fit_with_microbatches_clipping_and_evaluation(tmp_path, fit):
    (state, data), (unwatched, _) = fit(), fit(watched=False)
    torch.testing.assert_close(state, unwatched, rtol=0, atol=0)
    run = tmp_path / "tensorboard_logs" / "run"
    # Composer logs a batch's loss before it counts the batch, and its metrics again for the epoch.
    expected = {
        "loss": curve(data, "loss/train/total", 1),
        "total_gradient_norm_before_clipping": curve(data, "unclipped"),
        "total_gradient_norm": dict.fromkeys(range(1, 7), 0.125),
        "batch_size": {1: 8, 2: 8, 3: 6, 4: 8, 5: 8, 6: 6},
        "MulticlassAccuracy": curve(data, "metrics/train/MulticlassAccuracy", 1),
    }
    del expected["MulticlassAccuracy"][7]
    assert_curves(shown(run), expected)
    evaluations = curve(data, "metrics/eval/CrossEntropy")
    by_epoch = dict(enumerate(evaluations.values()))
    assert_curves(
        shown(run, "validation"), {"CrossEntropy": evaluations, "epoch/CrossEntropy": by_epoch}
    )
    assert list(logged(run)["activations/module.2"]) == [1, 2, 4, 6]
    assert list(logged(run, "validation")["activations/module.2"]) == [3, 6]


def test_a_resumed_curve_does_not_double_back(tmp_path, fit):
    _, first = fit(save_folder="saved", save_filename="{batch}.pt")
    _, second = fit(load_path="saved/3.pt", max_duration="3ep")
    run = tmp_path / "tensorboard_logs" / "run"
    losses = curve(first, "loss/train/total", 1) | curve(second, "loss/train/total", 1)
    assert list(losses) == list(range(1, 10))
    assert_curves(shown(run), {"loss": losses})
    assert [step for step, _ in shown(run, "validation")["CrossEntropy"]] == [3, 6, 9]


def test_each_fold_has_its_own_run_and_resumes_in_it(tmp_path, fit):
    curves = {}
    for seed, fold in enumerate(["", "fit_2", "fit_3"]):
        saving = {"save_folder": f"saved{seed}", "save_filename": "{batch}.pt"}
        _, data = fit(max_duration="1ep", device_train_microbatch_size=seed + 1, **saving)
        curves[fold] = curve(data, "loss/train/total", 1)
    _, data = fit(load_path="saved1/3.pt")
    curves["fit_2"] |= curve(data, "loss/train/total", 1)
    assert [len(points) for points in curves.values()] == [3, 6, 3]
    for fold, points in curves.items():
        assert_curves(shown(tmp_path / "tensorboard_logs" / "run" / fold), {"loss": points})


def test_an_evaluation_after_the_fit_leaves_its_curve_alone(tmp_path, fit):
    from composer import Evaluator

    def evaluate(trainer):
        data = trainer.state.train_dataloader.dataset
        loaders = {"eval": DataLoader(data, 5), "few": DataLoader(Subset(data, range(3)), 5)}
        names = ["CrossEntropy"]
        trainer.eval(
            [Evaluator(label=k, dataloader=v, metric_names=names) for k, v in loaders.items()]
        )
        [watching] = [each for each in trainer.state.callbacks if "Monitor" in type(each).__name__]
        assert_plain_pickle(watching)

    _, data = fit(after=evaluate)
    run, curves = tmp_path / "tensorboard_logs" / "run", curve(data, "metrics/eval/CrossEntropy")
    assert_curves(shown(run, "validation"), {"CrossEntropy": curves})
    few = curve(data, "metrics/few/CrossEntropy")
    expected = {"CrossEntropy": {6: curves[6]}, "few/CrossEntropy": few}
    assert_curves(shown(run, "validation_2"), expected)


def test_a_scaler_that_the_precision_does_not_use_is_not_logged(tmp_path, fit):
    def enable(trainer):  # As it is on a machine with a GPU.
        trainer.state.scaler = torch.amp.GradScaler("cpu")

    fit(before=enable, max_duration="1ep")
    assert not names_below(logged(tmp_path / "tensorboard_logs" / "run"), "scaler")


def test_an_optimizer_that_is_replaced_in_mid_fit(tmp_path, fit):
    import composer

    class Replacing(composer.Callback):
        def epoch_end(self, state, logger):
            state.optimizers = torch.optim.SGD(state.model.parameters(), 0.5)

    fit(before=lambda trainer: trainer.state.callbacks.append(Replacing()))
    expected = {
        "learning_rate/0": {step: 0.1 if step <= 3 else 0.5 for step in range(1, 7)},
        "total_gradient_norm": dict.fromkeys(range(1, 7), 0.125),
    }
    assert_curves(shown(tmp_path / "tensorboard_logs" / "run"), expected)
