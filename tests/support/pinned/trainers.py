"""Fits in real trainers. They run in float64, since a trainer clips with torch's own kernels.

An epoch has steps of 8 + 8, 8 + 8 and 8 + 4 samples. Each program imports its own trainer.
"""

import torch
from torch import nn
from torch.utils.data import DataLoader

from support.pinned.portable import batch, mlp, sgd

OPTIONS = {"summary_interval": 2, "distribution_interval": 4, "exclude": ["*.bias"]}


def _data():
    return batch(0, 44).double(), batch(1, 12).double()


def _loss(outputs):
    return (outputs - 1).square().mean()


def _fit_with_lightning(directory, is_manual, **options):
    import lightning

    from tallyboard.integrations.lightning import MonitorCallback

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net, self.automatic_optimization = mlp().double(), not is_manual

        def training_step(self, inputs):
            loss = _loss(self.net(inputs))
            self.log("largest", inputs.max(), on_step=True, on_epoch=True)
            if is_manual:
                self.manual_backward(loss)
                self.optimizers().step()
                self.optimizers().zero_grad()
            return loss

        def validation_step(self, inputs):
            self.log("val_loss", _loss(self.net(inputs)), batch_size=len(inputs))

        def configure_optimizers(self):
            optimizer = sgd(self)
            halving = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
            return [optimizer], [] if is_manual else [halving]

    off = ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"]
    lightning.Trainer(
        accelerator="cpu",
        default_root_dir=directory,
        callbacks=[MonitorCallback(directory, **OPTIONS)],
        **dict.fromkeys(off, False),
        **options,
    ).fit(Model(), *(DataLoader(rows, 8) for rows in _data()))


def lightning_with_accumulation(directory):
    options = {"max_epochs": 2, "accumulate_grad_batches": 2, "gradient_clip_val": 0.5}
    _fit_with_lightning(directory, is_manual=False, **options)


def lightning_with_manual_optimization(directory):
    _fit_with_lightning(directory, is_manual=True, max_epochs=1, val_check_interval=3)


class _WithLoss(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = mlp().double()

    def forward(self, inputs, labels):
        outputs = self.net(inputs)
        return {"loss": _loss(outputs), "logits": outputs}


def transformers_with_accumulation(directory):
    import transformers

    from tallyboard.integrations.transformers import MonitorCallback

    training, validation = ([{"inputs": row, "labels": 0} for row in rows] for rows in _data())
    arguments = transformers.TrainingArguments(
        str(directory),
        num_train_epochs=2,
        gradient_accumulation_steps=2,
        max_grad_norm=0.5,
        learning_rate=0.01,
        per_device_train_batch_size=8,
        per_device_eval_batch_size=8,
        train_sampling_strategy="sequential",
        logging_steps=2,
        eval_strategy="epoch",
        save_strategy="no",
        use_cpu=True,
        disable_tqdm=True,
        report_to=[],
    )
    trainer = transformers.Trainer(
        _WithLoss(),
        arguments,
        train_dataset=training,
        eval_dataset=validation,
        callbacks=[MonitorCallback(directory, **OPTIONS)],
    )
    trainer.train()
    trainer.evaluate(metric_key_prefix="final")


PROGRAMS = [
    lightning_with_accumulation,
    lightning_with_manual_optimization,
    transformers_with_accumulation,
]
