"""A training step for a Monitor to watch."""

import torch
from torch import nn

from tallyboard.training import Monitor

VOCABULARY, WIDTH, LAYERS, BATCH, LENGTH = 1024, 256, 4, 8, 32
EVERY_STEP = {"summary_interval": 1, "distribution_interval": 1}
RARELY = {"summary_interval": 10**9, "distribution_interval": 10**9}


class Training:
    """A small transformer that learns to copy its input."""

    def __init__(self, backend=None):
        torch.manual_seed(0)
        layer = nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, dropout=0, batch_first=True)
        self.model = nn.Sequential(
            nn.Embedding(VOCABULARY, WIDTH),
            nn.TransformerEncoder(layer, LAYERS),
            nn.Linear(WIDTH, VOCABULARY),
        )
        if backend is not None:
            self.model = torch.compile(self.model, backend=backend, fullgraph=True)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 1e-4)
        self.steps = 0

    def step(self):
        self.steps += 1
        tokens = torch.randint(VOCABULARY, (BATCH, LENGTH))
        self.optimizer.zero_grad()
        loss = nn.functional.cross_entropy(self.model(tokens).flatten(0, 1), tokens.flatten())
        loss.backward()
        self.optimizer.step()
        return loss


def with_monitor(training, directory, closing, kind=Monitor, **options):
    monitor = kind(directory, training.model, training.optimizer, **options)
    closing.enter_context(monitor)

    def step():
        loss = training.step()
        monitor.on_batch_end(training.steps, {"loss": loss})

    return step
