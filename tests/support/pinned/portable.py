"""Layers, data and optimizers that give the same tensors on every CPU.

torch's float32 kernels round differently with each instruction set, and so does `randn`. One
other bit can move a value to the next bucket of a histogram. So the data comes from numpy's frozen
generator, and each layer computes in float64 and rounds once, in the backward pass too. Learning
rates are powers of two, so that a fused multiply-add in the optimizer changes nothing.
"""

from collections import OrderedDict

import numpy as np
import torch
from torch import nn
from torch.nn import functional

RATE = 2**-4


def uniform(seed, *shape):
    """float32 values from -1 to 1."""
    return torch.from_numpy(2 * np.random.RandomState(seed).random_sample(shape) - 1).float()


class Linear(nn.Linear):
    def forward(self, x):
        return functional.linear(x.double(), self.weight.double(), self.bias.double()).to(x.dtype)


class Conv(nn.Conv2d):
    def forward(self, x):
        return functional.conv2d(x.double(), self.weight.double(), self.bias.double()).to(x.dtype)


class Norm(nn.LayerNorm):
    def forward(self, x):
        weight, bias = self.weight.double(), self.bias.double()
        return functional.layer_norm(x.double(), self.normalized_shape, weight, bias).to(x.dtype)


def seeded(**layers):
    """The layers in sequence, with parameters from -0.5 to 0.5."""
    model = nn.Sequential(OrderedDict(layers))
    with torch.no_grad():
        for seed, parameter in enumerate(model.parameters(), 1000):
            parameter.copy_(uniform(seed, *parameter.shape) / 2)
    return model


def mlp():
    """With 8 channels and a batch of 16, the overview's checks of channels apply."""
    return seeded(up=Linear(4, 8), relu=nn.ReLU(), down=Linear(8, 2))


def batch(seed, size=16):
    return uniform(seed, size, 4)


def loss_of(outputs):
    return (outputs.double() - 1).square().mean().float()


def sgd(model, rate=RATE):
    return torch.optim.SGD(model.parameters(), rate, momentum=0.5)


def train(model, optimizer, inputs):
    """One step. Returns its metrics."""
    (loss := loss_of(model(inputs))).backward()
    optimizer.step()
    optimizer.zero_grad()
    return {"loss": loss}
