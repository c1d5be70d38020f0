"""The held-out programs that need a framework."""

import lightning
import torch
import transformers
from stable_baselines3 import A2C
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from tallyboard.integrations import lightning as for_lightning
from tallyboard.integrations import transformers as for_transformers
from tallyboard.training import watch

from scoreboard.cases import healthy
from scoreboard.held_out import ROW
from scoreboard.held_out.common import (
    VOCABULARY,
    above,
    accuracy,
    below,
    classify,
    mlp,
    points,
    ring,
    text,
)
from scoreboard.held_out.generative import off_ring

QUIET = {
    "accelerator": "cpu",
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
}


class Gan(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False
        self.generator, self.critic = mlp(4, 32, 2), mlp(2, 32, 32, 1)

    def training_step(self, real):
        g_optimizer, d_optimizer = self.optimizers()
        with self.toggled_optimizer(g_optimizer):
            fake = self.generator(torch.randn(len(real), 4))
            self.descend(g_optimizer, "g_loss", F.softplus(-self.critic(fake)))
        with self.toggled_optimizer(d_optimizer):
            errors = F.softplus(self.critic(fake.detach())) + F.softplus(-self.critic(real))
            self.descend(d_optimizer, "d_loss", errors)

    def descend(self, optimizer, name, errors):
        self.log(name, errors.mean())
        self.manual_backward(errors.mean())
        optimizer.step()
        optimizer.zero_grad()

    def configure_optimizers(self):
        return [torch.optim.Adam(net.parameters(), 3e-3, (0.5, 0.999)) for net in self.children()]


def lightning_by_hand(directory):
    """A GAN with manual optimization, where each half is frozen during the other's turn."""
    model, callback = Gan(), for_lightning.MonitorCallback(directory, distribution_interval=50)
    trainer = lightning.Trainer(max_epochs=10, callbacks=[callback], **QUIET)
    trainer.fit(model, DataLoader(ring(640), 32, shuffle=True))
    below(off_ring(model.generator(torch.randn(256, 4))), 0.9)


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = mlp(16, 32, 4, norm=torch.nn.BatchNorm1d, dropout=0.1)

    def training_step(self, batch):
        return classify(self.net, batch)

    def validation_step(self, batch):
        self.log("val_loss", classify(self.net, batch))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1, momentum=0.9)


def lightning_with_averaging(directory):
    """Accumulation, clipping, and the last epoch of weight averaging, which takes no step."""
    model = Classifier()
    averaging = lightning.pytorch.callbacks.StochasticWeightAveraging(0.05, annealing_epochs=2)
    callbacks = [averaging, for_lightning.MonitorCallback(directory, summary_interval=10)]
    options = {"max_epochs": 8, "accumulate_grad_batches": 2, "gradient_clip_val": 1.0}
    loaders = [DataLoader(TensorDataset(*points(count)), 16) for count in (496, 48)]
    lightning.Trainer(callbacks=callbacks, **options, **QUIET).fit(model, *loaders)
    above(accuracy(model.net), 0.85)


def fit_language_model(directory, config, **arguments):
    rows = [{"input_ids": row, "labels": row} for row in text(416)]
    arguments = transformers.TrainingArguments(
        str(directory / "output"),
        learning_rate=1e-2,
        eval_strategy="steps",
        eval_steps=40,
        save_strategy="no",
        use_cpu=True,
        disable_tqdm=True,
        **arguments,
    )
    trainer = transformers.Trainer(
        transformers.AutoModelForCausalLM.from_config(config),
        arguments,
        train_dataset=rows[16:],
        eval_dataset=rows[:16],
        callbacks=[for_transformers.MonitorCallback(directory, distribution_interval=20)],
    )
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()
    below(trainer.evaluate()["eval_loss"], 2.0)


SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
}


def trainer_with_checkpointing(directory):
    """A Llama from scratch, with checkpointing, noisy embeddings and a cosine schedule."""
    options = {"lr_scheduler_type": "cosine", "warmup_steps": 20, "neftune_noise_alpha": 0.1}
    config = transformers.LlamaConfig(**SIZES, tie_word_embeddings=True)
    fit_language_model(directory, config, max_steps=120, activation_checkpointing=True, **options)


def trainer_with_experts(directory):
    """A Mixtral with its router's loss, and Adafactor."""
    config = transformers.MixtralConfig(**SIZES, num_local_experts=4, output_router_logits=True)
    fit_language_model(directory, config, max_steps=120, optim="adafactor")


def stable_baselines(directory):
    """A2C on CartPole. The library acts in eval mode, and trains in train mode."""
    agent = A2C("MlpPolicy", "CartPole-v1", seed=0, device="cpu")
    with watch(directory, agent.policy, agent.policy.optimizer):
        agent.learn(2000)
    above(max(episode["r"] for episode in agent.ep_info_buffer), 80)


PROGRAMS = [
    lightning_by_hand,
    lightning_with_averaging,
    trainer_with_checkpointing,
    trainer_with_experts,
    stable_baselines,
]
CASES = [healthy(program, row=ROW) for program in PROGRAMS]
