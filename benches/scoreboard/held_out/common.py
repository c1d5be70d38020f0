"""Synthetic data that can be learned, small models, and the lines that most loops share."""

from itertools import pairwise

import torch
from torch import nn
from torch.nn import functional as F

CLASSES = 4
VOCABULARY = 32

_fixed = torch.Generator().manual_seed(1)
_CENTRES = torch.randn(CLASSES, 16, generator=_fixed) * 0.8
_PATTERNS = F.interpolate(torch.rand(CLASSES, 1, 4, 4, generator=_fixed), size=8, mode="bilinear")
_SUCCESSORS = torch.randperm(VOCABULARY, generator=_fixed)


def points(count=32):
    """Clusters in 16 dimensions that overlap a little, and their labels."""
    labels = torch.randint(CLASSES, (count,))
    return _CENTRES[labels] + torch.randn(count, 16), labels


def images(count=16):
    """Noisy 8 by 8 patterns with values from 0 to 1, and their labels."""
    labels = torch.randint(CLASSES, (count,))
    return (_PATTERNS[labels] + 0.1 * torch.randn(count, 1, 8, 8)).clamp(0, 1), labels


def curve(count=32):
    """Points of a smooth function of two variables."""
    x = torch.rand(count, 2) * 4 - 2
    return x, x[:, :1].sin() + 0.5 * x[:, 1:] * x[:, :1].cos()


def ring(count=64):
    """Points near a circle of radius 2."""
    return 2 * F.normalize(torch.randn(count, 2)) + 0.05 * torch.randn(count, 2)


def text(count=8, length=12):
    """Rows of tokens, nine in ten of which follow from the one before."""
    columns = [torch.randint(VOCABULARY, (count,))]
    for _ in range(length - 1):
        stray = torch.randint(VOCABULARY, (count,))
        columns.append(_SUCCESSORS[columns[-1]].where(torch.rand(count) < 0.9, stray))
    return torch.stack(columns, 1)


def mlp(*widths, activation=nn.ReLU, norm=None, dropout=0.0):
    layers = []
    for inputs, outputs in pairwise(widths[:-1]):
        layers.append(nn.Linear(inputs, outputs))
        if norm:
            layers.append(norm(outputs))
        layers.append(activation())
        if dropout:
            layers.append(nn.Dropout(dropout))
    return nn.Sequential(*layers, nn.Linear(*widths[-2:]))


def cnn(classes=CLASSES):
    return nn.Sequential(
        nn.Conv2d(1, 8, 3, padding=1),
        nn.BatchNorm2d(8),
        nn.ReLU(inplace=True),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Linear(128, 24),
        nn.ReLU(inplace=True),
        nn.Dropout(0.2),
        nn.Linear(24, classes),
    )


def descend(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def classify(model, batch):
    inputs, labels = batch
    return F.cross_entropy(model(inputs), labels)


@torch.no_grad()
def follow(average, model, decay):
    """Moves the parameters of `average` towards those of `model`."""
    for slow, fast in zip(average.parameters(), model.parameters(), strict=True):
        slow.lerp_(fast, 1 - decay)


@torch.no_grad()
def accuracy(model, source=points):
    inputs, labels = source(256)
    return (model.eval()(inputs).argmax(1) == labels).float().mean().item()


@torch.no_grad()
def validate(monitor, step, model, source=points):
    """Reports three batches in eval mode, returns their mean loss, and goes back to training."""
    model.eval()
    losses = []
    for _ in range(3):
        monitor.on_batch_start(step, train=False)
        losses.append(classify(model, source()))
        monitor.on_batch_end(step, {"loss": losses[-1]}, train=False)
    model.train()
    return sum(losses).item() / len(losses)


def above(value, limit):
    assert value > limit, f"the program did not learn: {value:.4g} is not above {limit:.4g}"


def below(value, limit):
    assert value < limit, f"the program did not learn: {value:.4g} is not below {limit:.4g}"
