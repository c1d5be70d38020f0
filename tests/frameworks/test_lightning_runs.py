"""Which run each Lightning fit and evaluation goes to. None may hide an earlier one in silence."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tallyboard import TallyboardWarning, reader

from support.stores import clear_memory_store
from support.watching import assert_curves, logged, shown

pytestmark = pytest.mark.frameworks


@pytest.fixture
def kit():
    from support import with_lightning

    return with_lightning


@pytest.fixture
def callback():
    from tallyboard.integrations.lightning import MonitorCallback

    return lambda log_dir=None, **options: MonitorCallback(log_dir, summary_interval=1, **options)


def saver(kit, directory, **options):
    return kit.lightning.pytorch.callbacks.ModelCheckpoint(
        directory, "{step}", save_top_k=-1, **options
    )


def runs_below(directory):
    return sorted(set(reader.scalars(directory)["run"]))


@pytest.mark.parametrize("weights_only", [False, True])
def test_evaluations_after_a_fit_leave_its_curve_alone(tmp_path, kit, callback, weights_only):
    figures, run, loader = kit.Figures(), tmp_path / "run", kit.loaders()[1]
    callbacks = [callback(run, flight_recorder=4), figures]
    callbacks.append(saver(kit, tmp_path, save_weights_only=weights_only))
    (trainer := kit.trainer_for(tmp_path, callbacks)).fit(model := kit.Model(), *kit.loaders())
    curve = dict(figures.validation)
    trainer.validate(model, loader, ckpt_path=tmp_path / "step=3.ckpt")
    trainer.validate(model, loader, ckpt_path=tmp_path / "step=6.ckpt")
    [other] = trainer.validate(model, kit.loaders()[0])
    trainer.test(model, loader, ckpt_path=tmp_path / "step=6.ckpt")
    trainer.test(model, loader, ckpt_path=tmp_path / "step=3.ckpt")

    expected = {
        "validation": curve,
        "validation_2": curve,
        "validation_3": {6: other["val_loss"]},
        "test": {6: curve[6]},
        "test_2": {3: curve[3]},
    }
    assert runs_below(run) == sorted([*expected, "train"])
    for name, points in expected.items():
        assert_curves(shown(run, name), {"loss": points})
        assert reader.scalars(run / name, tags="loss")["step"].tolist() == list(points)
    assert "test_loss" in logged(run, "test")
    assert "on_load_checkpoint" not in vars(model)


@pytest.mark.parametrize("shares_the_callback", [False, True])
def test_each_fold_has_its_own_run_and_resumes_in_it(tmp_path, kit, callback, shares_the_callback):
    logger = kit.lightning.pytorch.loggers.CSVLogger(tmp_path, version=0)
    shared, curves = callback(), {}

    def fit(fold, epochs, **resume):
        callbacks = [shared if shares_the_callback else callback(), saver(kit, tmp_path / fold)]
        trainer = kit.trainer_for(tmp_path, callbacks, logger=logger, max_epochs=epochs)
        trainer.fit(model := kit.Model(target=len(curves)), *kit.loaders(), **resume)
        curves[fold] = curves.get(fold, {}) | model.expected["loss"]
        return trainer

    for fold in ("", "fit_2", "fit_3"):
        trainer = fit(fold, 1)
    trainer.test(kit.Model(), kit.loaders()[1])
    trainer.test(kit.Model(), kit.loaders()[1], ckpt_path=tmp_path / "fit_2" / "step=3.ckpt")
    for fold in ("fit_2", ""):
        fit(fold, 2, ckpt_path=tmp_path / fold / "step=3.ckpt")

    run = Path(logger.log_dir)
    assert [len(curve) for curve in curves.values()] == [6, 6, 3]
    for fold, curve in curves.items():
        assert_curves(shown(run / fold), {"loss": curve})
    assert [name for name in runs_below(run) if "test" in name] == ["fit_2/test", "fit_3/test"]


def test_a_deleted_directory_is_used_again(tmp_path, kit, callback):
    for _ in range(2):
        shutil.rmtree(run := tmp_path / "run", ignore_errors=True)
        kit.trainer_for(tmp_path, [callback(run)], max_epochs=1).fit(kit.Model(), *kit.loaders())
    assert runs_below(run) == ["train", "validation"]


@pytest.mark.parametrize("all_ranks", [False, True])
def test_a_new_process_says_what_it_purges(tmp_path, kit, callback, all_ranks):
    def fit(run, epochs):
        trainer = kit.trainer_for(tmp_path, [callback(run, all_ranks=all_ranks)], max_epochs=epochs)
        trainer.fit(model := kit.Model(target=epochs), *kit.loaders())
        return model.expected["loss"]

    earlier = fit(tmp_path / "first", 2)
    # This process has not logged to the copy.
    run = shutil.copytree(tmp_path / "first", tmp_path / "run")
    count = (reader.scalars(run)["step"] > 0).sum()
    with pytest.warns(
        TallyboardWarning, match=f"{count:,} scalar points.*superseded=True"
    ) as caught:
        later = fit(run, 1)
    assert [each.category for each in caught].count(TallyboardWarning) == 1
    run = run / "rank0" if all_ranks else run
    assert_curves(shown(run), {"loss": later})
    kept = reader.scalars(run / "train", tags="loss", superseded=True)["value"]
    assert kept.tolist() == pytest.approx([*earlier.values(), *later.values()])


def test_folds_in_forked_workers_have_their_own_runs(tmp_path):
    code = f"""
import multiprocessing, sys
sys.path.insert(0, {str(Path(__file__).parents[1])!r})
from support import with_lightning as kit
from tallyboard.integrations.lightning import MonitorCallback
def fit():
    kit.trainer_for(".", [MonitorCallback("run")], max_epochs=1).fit(kit.Model(), kit.loaders()[0])
for fold in range(2):
    (worker := multiprocessing.get_context("fork").Process(target=fit)).start()
    worker.join()
"""
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
    assert runs_below(tmp_path / "run") == ["fit_2/train", "train"]


def test_a_fit_below_a_url_is_resumed(tmp_path, kit, callback, monkeypatch, request):
    request.addfinalizer(clear_memory_store)
    root, dates = f"memory://{tmp_path.name}", iter(range(9))
    # Two fits may begin within one second.
    dated = "tallyboard.integrations._directories.default_log_dir"
    monkeypatch.setattr(dated, lambda _: f"runs/date{next(dates)}")
    for epochs, resume in ((1, None), (2, tmp_path / "step=3.ckpt")):
        callbacks = [callback(), saver(kit, tmp_path)]
        trainer = kit.trainer_for(root, callbacks, logger=False, max_epochs=epochs)
        trainer.fit(kit.Model(), *kit.loaders(), ckpt_path=resume)
    losses = reader.scalars(root, tags="loss", runs="*/train")
    assert set(losses["run"]) == {"runs/date0/train"}
    assert losses["step"].tolist() == [1, 2, 3, 4, 5, 6]


def test_loggers_with_no_save_dir(tmp_path, kit, callback):
    class Own(kit.lightning.pytorch.loggers.Logger):
        name, version, log_dir = "own", 0, tmp_path / "own"
        log_metrics = log_hyperparams = lambda *_, **__: None

    trainer = kit.trainer_for(tmp_path, [callback()], logger=Own(), max_epochs=1)
    trainer.fit(model := kit.Model(), *kit.loaders())
    assert_curves(shown(tmp_path / "own"), {"loss": model.expected["loss"]})

    # This puts in a logger that answers every attribute with a function.
    kit.trainer_for(tmp_path, [callback()], fast_dev_run=2).fit(kit.Model(), *kit.loaders())
    [run] = (tmp_path / "runs").iterdir()
    assert list(logged(run)["loss"]) == [1]
