"""The callback in the Trainer of transformers, against the trainer's own history."""

import os
import pickle
import runpy
from pathlib import Path

import pytest
import torch

from tallyboard import TallyboardWarning, reader

from support.callbacks import assert_plain_pickle
from support.watching import assert_curves, logged, names_below, shown

pytestmark = pytest.mark.frameworks
EVERY_STEP = {"summary_interval": 1, "distribution_interval": 2}


@pytest.fixture
def kit():
    from support import with_transformers

    return with_transformers


@pytest.fixture
def callback():
    from tallyboard.integrations.transformers import MonitorCallback

    return MonitorCallback


def only_run(directory):
    [run] = (directory / "runs").iterdir()
    return run


@pytest.mark.parametrize(
    "options", [{}, {"label_smoothing_factor": 0.2, "gradient_checkpointing": True}]
)
def test_training_with_accumulation_clipping_and_evaluation(tmp_path, kit, callback, options):
    (unwatched := kit.trainer_for(tmp_path / "unwatched", [], **options)).train()
    state = unwatched.model.state_dict(), torch.get_rng_state()
    watching = pickle.loads(pickle.dumps(callback(**EVERY_STEP)))
    (trainer := kit.trainer_for(tmp_path, [watching], **options)).train()
    torch.testing.assert_close(
        state, (trainer.model.state_dict(), torch.get_rng_state()), rtol=0, atol=0
    )
    assert kit.history(trainer, "loss") == kit.history(unwatched, "loss")
    assert not {"training_step", "prediction_step"} & set(vars(trainer))
    assert_plain_pickle(watching)

    run, evaluations = only_run(tmp_path), kit.history(trainer, "eval_loss")
    sizes = {1: 8, 2: 8, 3: 6, 4: 8, 5: 8, 6: 6}
    assert_curves(shown(run), {**kit.training_curves(trainer), "batch_size": sizes})
    by_epoch = dict(enumerate(evaluations.values()))
    assert_curves(shown(run, "validation"), {"loss": evaluations, "epoch/loss": by_epoch})
    assert not [tag for tag in logged(run) if "eval" in tag]
    assert list(logged(run)["activations/lm_head"]) == [1, 2, 4, 6]
    assert list(logged(run, "validation")["activations/lm_head"]) == [3, 6]


def test_the_loss_is_the_steps_own_whatever_the_trainer_logs(tmp_path, kit, callback):
    class Doubling(kit.transformers.Trainer):
        def compute_loss(self, *args, **kwargs):
            return 2 * super().compute_loss(*args, **kwargs)

    options = {"kind": Doubling, "eval_strategy": "no"}
    (reference := kit.trainer_for(tmp_path, [], **options)).train()
    kit.trainer_for(tmp_path, [callback(summary_interval=3)], logging_steps=2, **options).train()
    losses = kit.history(reference, "loss")
    means = {step: (losses[step - 1] + losses[step]) / 2 for step in (2, 4, 6)}
    expected = {"loss": {step: losses[step] for step in (1, 3, 6)}, "trainer/loss": means}
    assert_curves(shown(only_run(tmp_path)), expected)


def test_an_optimizer_that_is_replaced_in_mid_training(tmp_path, kit, callback):
    class Replacing(kit.transformers.TrainerCallback):
        def on_step_end(self, *_, **__):
            trainer.optimizer = torch.optim.SGD(trainer.model.parameters(), 0.5)

    callbacks = [Replacing(), callback(summary_interval=1)]
    (trainer := kit.trainer_for(tmp_path, callbacks, eval_strategy="no", max_steps=3)).train()
    rates, norms = {1: 0.01, 2: 0.5, 3: 0.5}, dict.fromkeys([1, 2, 3], 0.125)
    assert_curves(
        shown(only_run(tmp_path)), {"learning_rate/0": rates, "total_gradient_norm": norms}
    )


def test_a_loss_whose_memory_is_used_again(tmp_path, kit, callback):
    class Reusing(kit.transformers.Trainer):
        output = torch.zeros(())  # As the output of a CUDA graph is.

        def training_step(self, *args):
            return self.output.copy_(super().training_step(*args))

    options = {"kind": Reusing, "eval_strategy": "no", "max_steps": 2}
    (trainer := kit.trainer_for(tmp_path, [callback(summary_interval=1)], **options)).train()
    assert_curves(shown(only_run(tmp_path)), {"loss": kit.history(trainer, "loss")})


def test_a_resumed_curve_does_not_double_back(tmp_path, kit, callback):
    options = {"save_strategy": "steps", "save_steps": 2, "eval_strategy": "steps", "eval_steps": 2}
    kit.trainer_for(tmp_path, [callback(**EVERY_STEP)], **options).train()
    trainer = kit.trainer_for(tmp_path, [callback(**EVERY_STEP)], num_train_epochs=3, **options)
    trainer.train(resume_from_checkpoint=str(tmp_path / "checkpoint-2"))
    trainer.evaluate(metric_key_prefix="test")
    assert list(kit.history(trainer, "loss")) == list(range(1, 10))
    assert_curves(shown(only_run(tmp_path)), kit.training_curves(trainer))
    curves = {
        "loss": kit.history(trainer, "eval_loss"),
        "test_loss": kit.history(trainer, "test_loss"),
    }
    assert_curves(shown(only_run(tmp_path), "validation"), curves)


@pytest.mark.parametrize("loads_best", [False, True])
def test_evaluations_and_predictions_after_training(tmp_path, kit, callback, loads_best):
    # The "best" model is the first, which has the greater loss.
    best = {"load_best_model_at_end": True, "save_strategy": "epoch", "greater_is_better": True}
    watching, run = callback(tmp_path / "run", flight_recorder=4), tmp_path / "run"
    trainer = kit.trainer_for(tmp_path, [watching], **(best if loads_best else {}))
    trainer.train()
    curve = kit.history(trainer, "eval_loss")
    step = max(curve, key=curve.get) if loads_best else 6
    assert not loads_best or step == 3
    other = trainer.evaluate(trainer.train_dataset)["eval_loss"]
    trainer.predict(trainer.eval_dataset)
    trainer.predict([{"input_ids": row["input_ids"]} for row in trainer.eval_dataset])

    assert {path.name for path in run.iterdir()} == {"train", "validation", "validation_2", "test"}
    assert_curves(shown(run, "validation"), {"loss": curve})
    assert_curves(shown(run, "validation_2"), {"loss": {step: other}})
    assert_curves(shown(run, "test"), {"loss": {step: curve[step]}})


@pytest.mark.parametrize("names", [None, ["a", "b", "a"]])
def test_each_trial_of_a_search_has_its_own_run(tmp_path, kit, callback, names):
    rates, run = [0.1, 0.01, 0.001], tmp_path / "run"
    options = {"searches": True, "eval_strategy": "no", "max_steps": 1}
    trainer = kit.trainer_for(tmp_path, [callback(run)], **options)
    trainer.hyperparameter_search(
        lambda trial: {"learning_rate": rates[trial.number]},
        n_trials=3,
        backend="optuna",
        hp_name=names and (lambda trial: names[trial.number]),
    )
    folders = ["a", "b", "a/fit_2"] if names else ["run-0", "run-1", "run-2"]
    assert set(reader.scalars(run)["run"]) == {
        f"{folder}/{name}" for folder in folders for name in ("train", "validation")
    }
    for folder, rate in zip(folders, rates, strict=True):
        assert_curves(shown(run / folder), {"learning_rate/0": {1: rate}})


def test_each_fold_has_its_own_run_and_resumes_in_it(tmp_path, kit, callback):
    def train(fold, rate, steps, checkpoint=None):
        options = {"save_strategy": "steps", "save_steps": 2, "eval_strategy": "no"}
        watching = callback(tmp_path / "run", summary_interval=1)
        trainer = kit.trainer_for(
            tmp_path / fold, [watching], learning_rate=rate, max_steps=steps, **options
        )
        trainer.train(checkpoint and str(tmp_path / fold / checkpoint))
        curves[fold] = kit.history(trainer, "loss")

    curves = {}
    for fold, rate in {"": 0.1, "fit_2": 0.01, "fit_3": 0.001}.items():
        train(fold, rate, 3)
    train("fit_2", 0.01, 4, "checkpoint-2")
    train("", 0.1, 5, "checkpoint-2")
    assert [len(curve) for curve in curves.values()] == [5, 4, 3]
    for fold, curve in curves.items():
        assert_curves(shown(tmp_path / "run" / fold), {"loss": curve})


def test_clipping_of_gradients_on_several_meshes(tmp_path, kit, callback):
    trainer = kit.trainer_for(tmp_path, [callback(summary_interval=1)], eval_strategy="no")
    trainer._mixed_mesh_grads = True  # As it finds under expert parallelism.
    trainer.accelerator.clip_grad_norm_ = lambda *_: pytest.fail("the usual clipping ran")
    trainer.train()
    assert_curves(shown(only_run(tmp_path)), kit.training_curves(trainer))


def test_inside_torch_compile(tmp_path, kit, callback, monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ.copy())  # The arguments set variables.
    torch.compiler.reset()
    options = {"torch_compile": True, "torch_compile_backend": "aot_eager", "max_steps": 2}
    watching = callback(inside_compiled=True, flight_recorder=4, **EVERY_STEP)
    trainer = kit.trainer_for(tmp_path, [watching], eval_strategy="no", **options)
    try:
        trainer.train()
    finally:
        trainer.accelerator.state._reset_state()
        torch.compiler.reset()
    assert_curves(shown(only_run(tmp_path)), kit.training_curves(trainer))
    for kind in ("activations", "activation_gradients"):
        assert list(logged(only_run(tmp_path))[f"{kind}/transformer.h.0.mlp.c_fc"]) == [1, 2]


def test_torch_compile(tmp_path, kit, callback, monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ.copy())  # The arguments set variables.
    options = {"torch_compile": True, "torch_compile_backend": "eager", "max_steps": 2}
    trainer = kit.trainer_for(tmp_path, [callback(**EVERY_STEP)], eval_strategy="no", **options)
    try:
        with pytest.warns(TallyboardWarning, match="Pass inside_compiled=True") as caught:
            trainer.train()
    finally:
        trainer.accelerator.state._reset_state()
    assert [warning.category for warning in caught].count(TallyboardWarning) == 1
    assert hasattr(trainer.model_wrapped, "_orig_mod")
    run = only_run(tmp_path)
    assert_curves(shown(run), {**kit.training_curves(trainer), "batch_size": {1: 8, 2: 8}})
    assert names_below(logged(run), "activations") == ["output"]
    assert "transformer.wte.weight" in names_below(logged(run), "gradients")


def test_the_example_with_a_tiny_model(tmp_path, kit):
    import tokenizers

    letters = {letter: n for n, letter in enumerate(tokenizers.pre_tokenizers.ByteLevel.alphabet())}
    tokenizer = kit.transformers.GPT2Tokenizer(vocab=letters, merges=[])
    config = kit.transformers.GPT2Config(n_layer=2, n_head=1, n_embd=8, vocab_size=len(tokenizer))
    for part in (tokenizer, kit.transformers.GPT2LMHeadModel(config)):
        part.save_pretrained(tmp_path / "tiny")
    example = runpy.run_path(Path(__file__).parents[2] / "examples" / "fine_tune.py")
    example["fine_tune"](str(tmp_path / "out"), str(tmp_path / "tiny"))
    run = only_run(tmp_path / "out")
    assert list(logged(run, "validation")["loss"]) == [0, 4, 8, 12]
    assert "activations/transformer.h.1" in logged(run)
