"""Real trainers, a few steps each, under `install()`."""

import pytest
import torch

import tallyboard

from support.events import event_files, read_scalars, read_values

pytestmark = pytest.mark.frameworks


@pytest.fixture(autouse=True)
def installed(tmp_path, monkeypatch):
    """Also fails the test if an original writer was at work."""
    import tensorboardX.writer
    import torch.utils.tensorboard.writer

    for module in (torch.utils.tensorboard.writer, tensorboardX.writer):
        monkeypatch.setattr(module.FileWriter, "__init__", lambda *_, **__: pytest.fail("original"))
    monkeypatch.chdir(tmp_path)
    tallyboard.install()
    yield
    tallyboard.uninstall()


def only_run(root):
    [directory] = {path.parent for path in root.rglob("*tfevents*")}
    return directory


def steps(directory, tag):
    return [step for step, _ in read_scalars(directory, tag)]


def tags(directory):
    return {value.tag for _, value in read_values(directory)}


def test_lightning(tmp_path):
    import lightning

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.save_hyperparameters({"width": 4})
            self.layer = torch.nn.Linear(4, 1)
            self.example_input_array = torch.ones(1, 4)

        def forward(self, batch):
            return self.layer(batch)

        def training_step(self, batch):
            loss = self(batch).square().mean()
            self.log("loss", loss)
            self.logger.experiment.add_histogram("weight", self.layer.weight, self.global_step)
            return loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    logger = lightning.pytorch.loggers.TensorBoardLogger(tmp_path, log_graph=True)
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_epochs=1,
        logger=logger,
        log_every_n_steps=1,
        enable_checkpointing=False,
    )
    trainer.fit(Model(), torch.utils.data.DataLoader(torch.randn(8, 4), batch_size=2))
    run = only_run(tmp_path)
    assert steps(run, "loss") == [0, 1, 2, 3]
    assert {"weight", "_hparams_/session_start_info"} <= tags(run)
    assert b"Linear" in event_files(run)[0].read_bytes()  # The graph.


def test_transformers(tmp_path):
    import transformers

    config = transformers.GPT2Config(
        n_layer=1, n_head=1, n_embd=8, vocab_size=16, bos_token_id=0, eos_token_id=0
    )
    arguments = transformers.TrainingArguments(
        str(tmp_path),
        max_steps=3,
        logging_steps=1,
        report_to=["tensorboard"],
        save_strategy="no",
        use_cpu=True,
    )
    data = [{"input_ids": torch.arange(8), "labels": torch.arange(8)}] * 8
    trainer = transformers.Trainer(
        transformers.GPT2LMHeadModel(config), arguments, train_dataset=data
    )
    trainer.train()
    run = only_run(tmp_path)
    losses = [(row["step"], row["loss"]) for row in trainer.state.log_history if "loss" in row]
    assert read_scalars(run, "train/loss") == [(s, pytest.approx(loss)) for s, loss in losses]
    assert len(losses) == 3
    assert "args/text_summary" in tags(run)


def test_stable_baselines3(tmp_path):
    from stable_baselines3 import PPO, common

    agent = PPO(
        "MlpPolicy", "CartPole-v1", n_steps=32, batch_size=32, tensorboard_log=str(tmp_path)
    )
    agent.learn(96)
    extras = {
        "weights": next(agent.policy.parameters()),
        "video": common.logger.Video(torch.rand(1, 2, 3, 8, 8), fps=2),
        "image": common.logger.Image(torch.rand(3, 8, 8), "CHW"),
        "hparams": common.logger.HParam({"gamma": agent.gamma}, {"time/fps": 0}),
    }
    for key, value in extras.items():
        agent.logger.record(key, value, exclude=("stdout", "log", "json", "csv"))
    agent.logger.dump(100)
    run = only_run(tmp_path)
    assert steps(run, "time/fps") == [32, 64, 96]
    assert {"weights", "video", "image", "_hparams_/experiment"} <= tags(run)


def test_ignite(tmp_path):
    from ignite import engine
    from ignite.handlers import tensorboard_logger

    model = torch.nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    trainer = engine.create_supervised_trainer(model, optimizer, torch.nn.MSELoss())
    each_step = engine.Events.ITERATION_COMPLETED
    with tensorboard_logger.TensorboardLogger(str(tmp_path)) as logger:
        logger.attach_output_handler(trainer, each_step, "train", output_transform=lambda x: x)
        logger.attach(trainer, tensorboard_logger.GradsHistHandler(model), each_step)
        trainer.run([(torch.randn(2, 4), torch.randn(2, 1))] * 3)
    assert steps(tmp_path, "train/output") == [1, 2, 3]
    assert [v.histo.num for _, v in read_values(tmp_path) if v.tag == "grads/weight"] == [4] * 3
