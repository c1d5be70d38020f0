"""The shortest fit in each trainer, for the stored pickles of the callbacks.

Each takes a callback and the trainer's root directory, and makes three steps.
"""

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from support.pinned.portable import batch, sgd


def lightning(callback, root):
    from support import with_lightning

    options = {"max_epochs": 1, "logger": False, "enable_checkpointing": False}
    trainer = with_lightning.trainer_for(root, [callback], **options)
    trainer.fit(with_lightning.Model(), *with_lightning.loaders())


def transformers(callback, root):
    from support import with_transformers

    with_transformers.trainer_for(root, [callback], num_train_epochs=1).train()


def composer(callback, root):
    from composer import Trainer
    from composer.loggers import TensorboardLogger
    from composer.models import ComposerClassifier

    model = ComposerClassifier(nn.Linear(4, 2), num_classes=2)
    trainer = Trainer(
        model=model,
        train_dataloader=DataLoader(TensorDataset(batch(0, 12), torch.arange(12) % 2), 4),
        optimizers=sgd(model),
        callbacks=[callback],
        loggers=[TensorboardLogger(str(root))],
        max_duration="1ep",
        device="cpu",
        run_name="run",
        progress_bar=False,
    )
    trainer.fit()
    trainer.close()


def fastai(callback, root):
    from fastai.data.all import DataLoaders, TfmdDL
    from fastai.learner import Learner

    data = [(row, row[:1]) for row in batch(0, 12)]
    loaders = DataLoaders(TfmdDL(data, bs=4), TfmdDL(data, bs=4), device="cpu")
    learner = Learner(loaders, nn.Linear(4, 1), nn.MSELoss(), cbs=[callback], path=root)
    learner.fit(1)
    learner.remove_cb(callback)  # Or its pickle would hold the whole Learner.
