"""Small models with data that they can learn, and the usual loop around them."""

from collections import OrderedDict

import torch
from torch import nn
from torch.nn import functional

from tallyboard.training import Monitor

STEPS = 210


class Task:
    """A model, its optimizer, and its data. A program changes any of them before it trains."""

    model: nn.Module
    head: str

    def __init__(self):
        self.model = self.build()
        self.optimizer = self.optimize(self.model.parameters())

    def loss(self, model=None):
        inputs, targets = self.batch()
        outputs = (self.model if model is None else model)(inputs)
        return functional.cross_entropy(outputs.flatten(0, -2).float(), targets.flatten())

    def step(self):
        self.optimizer.zero_grad()
        loss = self.loss()
        loss.backward()
        self.optimizer.step()
        return loss

    def to(self, dtype):
        """Converts the weights and the inputs."""
        self.model.to(dtype)
        batch = self.batch
        self.batch = lambda: [t.to(dtype) if t.is_floating_point() else t for t in batch()]
        return self


class Images(Task):
    """A convolutional network with batch norm tells four noisy patterns apart."""

    def build(self):
        self.patterns = torch.randn(4, 1, 6, 6)
        body = nn.Sequential(nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten())
        layers = OrderedDict(body=body, neck=nn.Linear(64, 16), relu=nn.ReLU())
        return nn.Sequential(OrderedDict(**layers, drop=nn.Dropout(0.1), head=nn.Linear(16, 4)))

    def optimize(self, parameters):
        return torch.optim.SGD(parameters, 0.02, momentum=0.9)

    def batch(self):
        labels = torch.randint(4, (16,))
        return self.patterns[labels] + 2 * torch.randn(16, 1, 6, 6), labels


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm, self.drop = nn.LayerNorm(width), nn.Dropout(0.1)
        self.attend, self.mix = nn.Linear(width, 3 * width), nn.Linear(width, width)

    def forward(self, states):
        parts = self.attend(self.norm(states)).chunk(3, -1)
        attended = functional.scaled_dot_product_attention(*parts, is_causal=True)
        return states + self.drop(self.mix(functional.gelu(attended)))


class Text(Task):
    """A transformer predicts the next of some noisy counting tokens."""

    def build(self):
        layers = OrderedDict(body=nn.Embedding(20, 16), neck=Block(16), norm=nn.LayerNorm(16))
        return nn.Sequential(OrderedDict(**layers, head=nn.Linear(16, 20)))

    def optimize(self, parameters):
        return torch.optim.AdamW(parameters, 3e-3)

    def batch(self):
        tokens = (torch.randint(20, (8, 1)) + torch.randint(1, 3, (8, 9)).cumsum(1)) % 20
        return tokens[:, :-1], tokens[:, 1:]


def train(directory, task, step=None, *, steps=STEPS, start=0, after=None, **options):
    """Reports `step(number)` as a float. `after(monitor, number)` comes after each report."""
    optimizer = options.pop("optimizer", task.optimizer)
    with Monitor(directory, task.model, optimizer, **options) as monitor:
        for number in range(start, start + steps):
            loss = task.step() if step is None else step(number)
            monitor.on_batch_end(number, {"loss": loss.item()})
            if after is not None:
                after(monitor, number)


def validation(task, *, evaluate=True, restore=True, tell="batches", every=40):
    """Gives `train` an `after` that validates. It tells the Monitor in one of four ways."""

    def validate(monitor, step):
        if step % every != every - 1:
            return
        if evaluate:
            task.model.eval()
        for _ in range(3):
            if tell == "announced":
                monitor.on_batch_start(step, train=False)
            with torch.no_grad():
                loss = task.loss().item()
            if tell in ("announced", "batches"):
                monitor.on_batch_end(step, {"loss": loss}, train=False)
        if restore:
            task.model.train()
        if tell == "once":
            monitor.on_batch_end(step, {"loss": loss}, train=False)

    return validate


class Apply(nn.Module):
    """A function as a layer."""

    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, inputs):
        return self.function(inputs)


class Around(nn.Module):
    """A layer that is called as `how(layer, inputs)`."""

    def __init__(self, layer, how):
        super().__init__()
        self.layer, self.how = layer, how

    def forward(self, inputs):
        return self.how(self.layer, inputs)
