"""Changes and bugs that were written after the limits of `diff` had been fixed."""

import functools

import torch
from torch import nn
from torch.nn import functional

from scoreboard.comparing import models
from scoreboard.comparing.changes import WrongBackward, bug, change, replace_forward, with_weight

# Harmless changes, and circumstances that both runs share.


@change
def long(training):
    training.steps = 150
    training.make_optimizer = functools.partial(training.make_optimizer, lr=0.01)


@change
def every_tenth_step(training):
    training.monitor_options["fingerprint_interval"] = 10


@change
def only_curves(training):
    training.monitor_options["fingerprint_interval"] = None


@change
def dropout(training):
    replace_forward(training.layer("late matrix"), lambda f, x: functional.dropout(f(x), 0.1))


@change
def adam(training):
    training.make_optimizer = functools.partial(models.adamw, lr=1e-3)


@change
def useless_biases(training):
    """Before a BatchNorm, a bias has a gradient that is only rounding noise."""
    for layer in training.model.modules():
        if isinstance(layer, nn.Conv2d):
            layer.bias = nn.Parameter(torch.zeros(layer.out_channels))


@change
def lora(training):
    """Half of an adapter starts at zero, so that its first update is all of it."""
    torch.manual_seed(0)
    training.model.requires_grad_(False)
    for layer in [m for m in training.model.modules() if isinstance(m, nn.Linear)]:
        down = nn.Linear(layer.in_features, 4, bias=False)
        layer.adapter = nn.Sequential(down, nn.Linear(4, layer.out_features, bias=False))
        nn.init.zeros_(layer.adapter[1].weight)
        replace_forward(layer, lambda f, x, adapter=layer.adapter: f(x) + adapter(x))


@change
def accumulation(training):
    training.micro_batches = 4


@change
def ddp(training):
    training.model = nn.parallel.DistributedDataParallel(training.model)


@change
def fused_optimizer(training):
    training.make_optimizer = functools.partial(training.make_optimizer, fused=True)


@change
def muon(training):
    """It computes its update in bfloat16."""
    training.make_optimizer = lambda parameters: torch.optim.Muon(
        [p for p in parameters if p.ndim == 2]
    )


@change
def clipping(training):
    training.clip_to = 0.1


@change
def bfloat16_weights(training):
    training.model.bfloat16()


@change
def float16(training):
    training.contexts.append(lambda: torch.autocast("cpu", torch.float16))


# Bugs.


@bug("activations", "pool")
def average_for_maximum(training):
    replace_forward(training.layer("pool"), lambda _, x: functional.avg_pool2d(x, 3, 2, 1))


@bug("activations", "matrix", 1)
def stale_weight(training):
    """As from a cache that an update does not clear."""
    first = training.layer("matrix").weight.detach().clone()
    with_weight(training.layer("matrix"), lambda weight: weight + (first - weight).detach())


def with_layer_norm(training, variance_of):
    layer = training.layer("norm")

    def forward(_, x):
        centred = x - x.mean(-1, keepdim=True)
        return centred * (variance_of(x) + layer.eps).rsqrt() * layer.weight + layer.bias

    replace_forward(layer, forward)


@bug("activations", "norm")
def unbiased_variance(training):
    with_layer_norm(training, lambda x: x.var(-1, keepdim=True))


@bug("gradients", "before norm")
def detached_variance(training):
    with_layer_norm(training, lambda x: x.detach().var(-1, keepdim=True, correction=0))


@bug("activations", "late matrix")
def one_channel_lost(training):
    layer, lost = training.layer("late matrix"), torch.tensor(3)
    axis = 1 if isinstance(layer, nn.Conv2d) else -1
    replace_forward(layer, lambda f, x: f(x.index_fill(axis, lost, 0)))


@bug("gradients", "before late matrix")
def last_sample_gets_no_gradient(training):
    def alter(gradient):
        return gradient.index_fill(0, torch.tensor(len(gradient) - 1), 0)

    replace_forward(training.layer("late matrix"), lambda f, x: f(WrongBackward.apply(x, alter)))


@bug("gradients", "late matrix", 1)
def weight_gradient_of_the_step_before(training):
    seen = []

    def alter(gradient):
        seen.append(gradient.clone())
        return seen[0]

    with_weight(training.layer("late matrix"), lambda weight: WrongBackward.apply(weight, alter))


@bug("weights", "matrix")
def left_out_of_the_optimizer(training):
    make, weight = training.make_optimizer, training.layer("matrix").weight
    training.make_optimizer = lambda parameters: make([p for p in parameters if p is not weight])


@change
def gradients_pile_up(training):
    training.zeroes_gradients = False
