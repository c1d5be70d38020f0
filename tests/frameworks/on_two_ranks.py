"""Trains with both callbacks under torchrun. Rank zero stores the figures that should be logged."""

import pickle
import sys
import warnings
from pathlib import Path

import torch.distributed as dist

from tallyboard import TallyboardWarning
from tallyboard.integrations import lightning, transformers

sys.path.insert(0, str(Path(__file__).parents[1]))
from support import with_lightning, with_transformers
from support.ranks import leave

OPTIONS = {"summary_interval": 1, "distribution_interval": 2}


def with_ddp_in_lightning(root):
    model, figures = with_lightning.Model(), with_lightning.Figures()
    callbacks = [lightning.MonitorCallback(**OPTIONS), figures]
    trainer = with_lightning.trainer_for(root, callbacks, devices=2, strategy="ddp")
    trainer.fit(model, *with_lightning.loaders())
    return dict(model.expected), {"loss": figures.validation}


def with_ddp_in_transformers(root):
    callbacks = [transformers.MonitorCallback(**OPTIONS)]
    trainer = with_transformers.trainer_for(root, callbacks, ddp_backend="gloo")
    trainer.train()
    assert trainer.args.world_size == 2
    # accelerate fills the last batches of 22 samples up to 24.
    curves = with_transformers.training_curves(trainer) | {"batch_size": {1: 16, 2: 8, 3: 16, 4: 8}}
    return curves, {"loss": with_transformers.history(trainer, "eval_loss")}


if __name__ == "__main__":
    directory = Path(sys.argv[1])
    warnings.simplefilter("error", TallyboardWarning)
    expected = {
        "lightning": with_ddp_in_lightning(directory / "lightning"),
        "transformers": with_ddp_in_transformers(directory / "transformers"),
    }
    if dist.get_rank() == 0:
        (directory / "expected.pickle").write_bytes(pickle.dumps(expected))
    leave()
