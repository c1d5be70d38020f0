"""The callback in Lightning's Trainer, against the figures of the module and the trainer."""

import pickle
import re
import runpy
from pathlib import Path

import pytest
import torch

from tallyboard import TallyboardWarning, integrations
from tallyboard.training import get_event_storage

from support.callbacks import assert_plain_pickle
from support.watching import assert_curves, gradient_norm, logged, names_below, shown

pytestmark = pytest.mark.frameworks
EVERY_STEP = {"summary_interval": 1, "distribution_interval": 2}


@pytest.fixture
def kit():
    from support import with_lightning

    return with_lightning


@pytest.fixture
def callback():
    from tallyboard.integrations.lightning import MonitorCallback

    return MonitorCallback


def test_a_fit_with_accumulation_clipping_and_evaluation(tmp_path, kit, callback):
    model, figures, unwatched = kit.Model(), kit.Figures(), kit.Model()
    torch.manual_seed(0)
    trainer = kit.trainer_for(tmp_path, [callback(**EVERY_STEP), figures])
    trainer.fit(model, *kit.loaders())
    state = model.state_dict(), torch.get_rng_state()
    torch.manual_seed(0)
    kit.trainer_for(tmp_path / "unwatched", []).fit(unwatched, *kit.loaders())
    torch.testing.assert_close(
        state, (unwatched.state_dict(), torch.get_rng_state()), rtol=0, atol=0
    )

    run = Path(trainer.logger.log_dir)
    assert model.expected["batch_size"] == {1: 8, 2: 8, 3: 6, 4: 8, 5: 8, 6: 6}
    assert_curves(
        shown(run), {**model.expected, "once": {2: 7}, "epoch/spread_epoch": figures.epochs}
    )
    by_epoch = dict(enumerate(figures.validation.values()))
    curves = {"loss": figures.validation, "val_loss": figures.validation, "epoch/loss": by_epoch}
    assert_curves(shown(run, "validation"), curves)
    train, validation = logged(run), logged(run, "validation")
    assert not [tag for tag in train if "val" in tag]
    assert not [tag for tag in validation if "spread" in tag]
    assert list(train["activations/net.2"]) == list(train["gradients/net.2.bias"]) == [1, 2, 4, 6]
    assert (
        list(validation["activations/net.2"])
        == list(validation["speed/validation_seconds"])
        == [3, 6]
    )


def test_a_resumed_curve_does_not_double_back(tmp_path, kit, callback):
    from lightning.pytorch.callbacks import ModelCheckpoint

    def fit(**resume):
        saver = ModelCheckpoint(tmp_path, "{step}", save_top_k=-1)
        callbacks = [callback(**EVERY_STEP), figures := kit.Figures(), saver]
        trainer = kit.trainer_for(tmp_path, callbacks, max_epochs=3, logger=False)
        trainer.fit(model := kit.Model(), *kit.loaders(), **resume)
        return model.expected["loss"], figures.validation

    first, second = fit(), fit(ckpt_path=tmp_path / "step=3.ckpt")
    assert list(second[0]) == [4, 5, 6, 7, 8, 9]
    [run] = (tmp_path / "runs").iterdir()
    assert_curves(shown(run), {"loss": first[0] | second[0]})
    assert_curves(shown(run, "validation"), {"loss": first[1] | second[1]})

    trainer = kit.trainer_for(tmp_path, [callback(tmp_path / "later")], logger=False)
    for step in (3, 6):
        path = tmp_path / f"step={step}.ckpt"
        trainer.validate(kit.Model(), kit.loaders()[1], ckpt_path=path, verbose=False)
    assert_curves(
        shown(tmp_path / "later", "validation"), {"loss": {s: first[1][s] for s in (3, 6)}}
    )


def test_an_evaluation_in_the_middle_of_a_step(tmp_path, kit, callback):
    model, figures = kit.Model(), kit.Figures()
    callbacks = [callback(tmp_path, **EVERY_STEP), figures]
    trainer = kit.trainer_for(tmp_path, callbacks, val_check_interval=3, max_epochs=1)
    trainer.fit(model, *kit.loaders())
    assert_curves(shown(tmp_path), model.expected)
    assert_curves(shown(tmp_path, "validation"), {"loss": figures.validation})
    assert list(figures.validation) == [1, 3]


def test_manual_optimization_with_two_optimizers(tmp_path, kit, callback):
    class Manual(kit.lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.automatic_optimization = False
            self.parts = torch.nn.ModuleList(torch.nn.Linear(4, 1) for _ in range(2))

        def training_step(self, batch):
            get_event_storage().put_scalar("inner", self.global_step + 2)
            for part, optimizer in zip(self.parts, self.optimizers(), strict=True):
                optimizer.zero_grad()
                self.manual_backward(3 * part(batch).mean())
                optimizer.step()

        def on_train_batch_end(self, *_):
            self.log("late", float(self.global_step))

        def configure_optimizers(self):
            return [torch.optim.SGD(part.parameters()) for part in self.parts]

    plain = {"accumulate_grad_batches": 1, "gradient_clip_val": None, "max_steps": 12}
    trainer = kit.trainer_for(tmp_path, [callback(tmp_path, summary_interval=4)], **plain)
    trainer.fit(Manual(), kit.loaders()[0])
    norms = {f"gradient_norm/parts.{n}.bias": dict.fromkeys([2, 4, 8, 12], 3) for n in (0, 1)}
    own = {"inner": {s: s for s in range(2, 13, 2)}, "late": {s: s for s in (2, 4, 8)}}
    assert_curves(shown(tmp_path), norms | own)


def test_manual_optimization_that_never_steps(tmp_path, kit, callback):
    class Idle(kit.lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.automatic_optimization, self.layer = False, torch.nn.Linear(4, 1)

        def training_step(self, batch):
            self.manual_backward(self.layer(batch).mean())

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    plain = {"accumulate_grad_batches": 1, "gradient_clip_val": None}
    trainer = kit.trainer_for(
        tmp_path, [callback(tmp_path)], max_epochs=1, limit_train_batches=3, **plain
    )
    with pytest.warns(TallyboardWarning, match="no optimizer has stepped in this fit's 3 batches"):
        trainer.fit(Idle(), kit.loaders()[0])


@pytest.mark.parametrize("is_configured", [True, False])
def test_manual_optimization_that_lightning_does_not_count(tmp_path, kit, callback, is_configured):
    class Bare(kit.Model):
        def __init__(self):
            super().__init__()
            self.automatic_optimization, self.own = False, torch.optim.SGD(self.parameters(), 0.1)

        def training_step(self, batch, index):
            self.manual_backward(loss := (self.net(batch) - 3).square().mean())
            if index % batches_a_step == batches_a_step - 1:
                step = (6 * self.current_epoch + index + 1) // batches_a_step
                self.expected["index"][step] = index
                self.log("index", float(index))
                if is_configured:
                    self.expected["total_gradient_norm"][step] = gradient_norm(self)
                self.own.step()
                self.own.zero_grad()
            return loss

        def on_train_batch_end(self, *_):
            pass

        def configure_optimizers(self):
            return self.own if is_configured else None

    def fit(epochs, **resume):
        watching = callback(run, summary_interval=1, skip=["gradient_norms"] * (not is_configured))
        plain = {"accumulate_grad_batches": 1, "gradient_clip_val": None, "max_epochs": epochs}
        trainer = kit.trainer_for(tmp_path, [watching], **plain)
        trainer.fit(model := Bare(), *kit.loaders(), **resume)
        trainer.save_checkpoint(tmp_path / "last.ckpt")
        assert trainer.global_step == 0
        assert not model.own._optimizer_step_post_hooks
        return model.expected

    run, batches_a_step = tmp_path / "run", 2 if is_configured else 1
    first, second = fit(1), fit(2, ckpt_path=tmp_path / "last.ckpt")
    assert_curves(shown(run), {tag: first[tag] | second[tag] for tag in first})
    last = 12 // batches_a_step
    assert list(logged(run)["loss"]) == list(range(1, last + 1))
    assert list(logged(run, "validation")["loss"]) == [last // 2, last]


def test_an_optimizer_that_is_replaced_in_mid_fit(tmp_path, kit, callback):
    class Replacing(kit.lightning.Callback):
        def on_train_batch_start(self, trainer, model, *_):
            if trainer.global_step == 2:
                trainer.optimizers = [torch.optim.Adam(model.parameters(), 0.03)]

    callbacks = [callback(tmp_path, summary_interval=1), Replacing()]
    kit.trainer_for(tmp_path, callbacks).fit(model := kit.Model(), *kit.loaders())
    assert list(model.expected["learning_rate/0"].values()) == [0.1, 0.1, 0.03, 0.03, 0.03, 0.03]
    assert_curves(shown(tmp_path), model.expected)


@pytest.mark.parametrize("adds_index", [True, False])
def test_each_of_several_loaders_has_its_metrics(tmp_path, kit, callback, adds_index):
    class Several(kit.Model):
        def validation_step(self, batch, index, dataloader_idx):
            name = "mean" if adds_index else f"mean{dataloader_idx}"
            self.log(name, batch.mean(), on_step=True, add_dataloader_idx=adds_index)

        test_step = validation_step

        def on_validation_epoch_end(self):
            self.log("whole", 5.0)

        on_test_epoch_end = on_validation_epoch_end

    train, other = kit.loaders()
    loaders = [other, torch.utils.data.DataLoader(other.dataset[:3], 4), train]
    trainer = kit.trainer_for(tmp_path, [callback(tmp_path)])
    trainer.fit(model := Several(), train, loaders)
    trainer.test(model, loaders)
    tag = "mean_epoch/dataloader_idx_{}" if adds_index else "mean{}_epoch"
    means = {tag.format(n): each.dataset.mean().item() for n, each in enumerate(loaders)}
    for run, steps in (("validation", [3, 6]), ("test", [6])):
        curves = {name: dict.fromkeys(steps, v) for name, v in (means | {"whole": 5}).items()}
        assert_curves(shown(tmp_path, run), curves)
        assert not [name for name in logged(tmp_path, run) if "_step" in name]


def test_a_batch_of_images_of_different_sizes(tmp_path, kit, callback):
    class Detector(kit.lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = torch.nn.Conv2d(3, 1, 1)

        def forward(self, images):
            return sum(self.net(image).mean() for image in images)

        def training_step(self, batch):
            return self(batch)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    images = [torch.ones(3, 2 + n, 2) for n in range(21)]
    loader = torch.utils.data.DataLoader(images, 8, collate_fn=tuple)
    watching = callback(tmp_path, summary_interval=1)
    kit.trainer_for(tmp_path, [watching], max_epochs=1).fit(Detector(), loader)
    assert_curves(shown(tmp_path), {"batch_size": {1: 16, 2: 5}})


def test_a_compiled_module_and_the_trainer_s_scaler(tmp_path, kit, callback):
    from lightning.pytorch.plugins import MixedPrecision

    torch.compiler.reset()
    model, scaler = kit.Model(), torch.amp.GradScaler("cpu", init_scale=8)
    model.net = torch.compile(model.net, backend="aot_eager", fullgraph=True)
    watching = callback(inside_compiled=True, **EVERY_STEP)
    plugins = [MixedPrecision("16-mixed", "cpu", scaler)]
    trainer = kit.trainer_for(tmp_path, [watching], plugins=plugins, max_epochs=1)
    trainer.fit(model, *kit.loaders())
    log = logged(Path(trainer.logger.log_dir))
    assert list(log["activations/net.1"]) == list(log["activation_gradients/net.1"]) == [1, 2]
    assert log["scaler/loss_scale"] == {1: 8, 2: 8, 3: 8}
    assert list(logged(Path(trainer.logger.log_dir), "validation")["activations/net.1"]) == [3]


def test_an_exception_closes_the_monitor(tmp_path, kit, callback):
    class Failing(kit.Model):
        def on_before_optimizer_step(self, optimizer):
            watching.monitor.writer.add_text("note", "hello")
            raise KeyError("the cause")

    model, watching = Failing(), callback(tmp_path, hparams={"width": 8}, **EVERY_STEP)
    with pytest.raises(KeyError, match="the cause"):
        kit.trainer_for(tmp_path, [watching]).fit(model, *kit.loaders())
    assert not model.net[0]._forward_hooks
    assert names_below(logged(tmp_path), "note") == ["text_summary"]
    with pytest.raises(RuntimeError, match="only while"):
        _ = watching.monitor


def test_a_callback_pickles_also_during_a_fit(tmp_path, kit, callback):
    class Pickling(kit.lightning.Callback):
        def on_train_epoch_end(self, *_):
            assert_plain_pickle(watching)
            copies.append(pickle.loads(pickle.dumps(watching)))

    watching, copies = callback(tmp_path, summary_interval=2), []
    kit.trainer_for(tmp_path, [watching, Pickling()], max_epochs=1).fit(kit.Model(), *kit.loaders())
    kit.trainer_for(tmp_path, copies, max_steps=2).fit(model := kit.Model(), *kit.loaders())
    assert_curves(shown(tmp_path / "fit_2"), {"loss": model.expected["loss"]})
    assert_plain_pickle(watching)
    with pytest.raises(TypeError, match="did you mean 'summary_interval'"):
        callback(sumary_interval=1)


def test_the_package_pytorch_lightning(tmp_path):
    import pytorch_lightning
    from pytorch_lightning.demos.boring_classes import BoringModel

    # A fresh copy of the module, as if it were imported after pytorch_lightning.
    module = runpy.run_path(Path(integrations.__file__).with_name("lightning.py"))
    callbacks = [module["MonitorCallback"](summary_interval=1)]
    options = {"accelerator": "cpu", "max_steps": 2, "default_root_dir": tmp_path}
    pytorch_lightning.Trainer(callbacks=callbacks, **options).fit(BoringModel())
    assert list(logged(tmp_path / "lightning_logs" / "version_0")["loss"]) == [1, 2]


def test_the_readmes_example(tmp_path, kit, monkeypatch):
    """Its fence says `py`, so that the tests of the docs, which lack Lightning, pass it over."""
    readme = (Path(__file__).parents[2] / "README.md").read_text()
    [code] = re.findall(r"^```py\n(from lightning.*?)^```", readme, re.M | re.S)
    monkeypatch.chdir(tmp_path)
    exec(code, names := {})
    names["trainer"].fit_loop.max_epochs = 1
    names["trainer"].fit(model := kit.Model(), kit.loaders()[0])
    run = tmp_path / "lightning_logs" / "version_0"
    assert_curves(shown(run), {"loss": {1: model.expected["loss"][1]}})
    assert "activations/net.0" in logged(run)
