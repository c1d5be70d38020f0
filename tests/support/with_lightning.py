"""A Lightning fit that keeps its own record of what a MonitorCallback should log."""

from collections import defaultdict

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader

from support.watching import NESTEROV, gradient_norm


class Model(lightning.LightningModule):
    def __init__(self, target=3):
        super().__init__()
        self.target = target
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
        self.expected, self.micro_batches = defaultdict(dict), []

    def training_step(self, batch):
        errors = (self.net(batch) - self.target).square()
        self.micro_batches.append(self.all_gather(errors.detach()).flatten())
        self.log("spread", batch.std(), on_step=True, on_epoch=True, sync_dist=False)
        if self.global_step == 1:
            self.log("once", 7.0)
        return errors.mean()

    def on_before_optimizer_step(self, optimizer):
        step, errors, self.micro_batches = self.global_step + 1, torch.cat(self.micro_batches), []
        self.expected["loss"][step] = errors.mean().item()
        self.expected["batch_size"][step] = len(errors)
        self.expected["total_gradient_norm_before_clipping"][step] = gradient_norm(self)
        self.expected["total_gradient_norm"][step] = self.trainer.gradient_clip_val
        self.expected["learning_rate/0"][step] = optimizer.param_groups[0]["lr"]

    def on_train_batch_end(self, *_):
        if not self.micro_batches:
            logged = self.trainer.callback_metrics["spread_step"]
            self.expected["spread_step"][self.global_step] = logged.item()

    def validation_step(self, batch):
        loss = (self.net(batch) - self.target).square().mean()
        self.log("val_loss", loss, batch_size=len(batch), sync_dist=True)

    def test_step(self, batch):
        loss = (self.net(batch) - self.target).square().mean()
        self.log("test_loss", loss, batch_size=len(batch))

    def configure_optimizers(self):
        optimizer = NESTEROV(self.parameters())
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)]


class Figures(lightning.Callback):
    """The trainer's own results."""

    def __init__(self):
        self.validation, self.epochs = {}, {}

    def on_validation_end(self, trainer, _):
        if not trainer.sanity_checking:
            self.validation[trainer.global_step] = trainer.callback_metrics["val_loss"].item()

    def on_train_epoch_end(self, trainer, _):
        self.epochs[trainer.current_epoch] = trainer.callback_metrics["spread_epoch"].item()


def loaders():
    """On one rank, an epoch has steps of 4 + 4, 4 + 4 and 4 + 2 samples."""
    data = torch.randn(32, 4, generator=torch.Generator().manual_seed(1))
    return DataLoader(data[:22], 4), DataLoader(data[22:], 4)


def trainer_for(root, callbacks, **options):
    quiet = dict.fromkeys(["enable_progress_bar", "enable_model_summary"], False)
    usual = {"max_epochs": 2, "accumulate_grad_batches": 2, "gradient_clip_val": 0.125}
    return lightning.Trainer(
        accelerator="cpu", default_root_dir=root, callbacks=callbacks, **quiet, **usual | options
    )
