"""Unusual layers, losses and data."""

import torch
from torch import nn
from torch.nn import functional as F
from torch.optim import LBFGS, SGD, Adam, AdamW

from tallyboard.training import Monitor, watch

from scoreboard.held_out.common import (
    above,
    accuracy,
    below,
    classify,
    cnn,
    curve,
    descend,
    images,
    mlp,
    points,
    validate,
)


def mixture_of_experts(directory):
    """Each point goes to one of six experts, and a second loss balances them."""
    experts = nn.ModuleList(mlp(16, 16, 4) for _ in range(6))
    model = nn.ModuleDict({"router": nn.Linear(16, 6), "experts": experts})
    optimizer = AdamW(model.parameters(), 5e-3)
    with Monitor(directory, model, optimizer, distribution_interval=20) as monitor:
        for step in range(200):
            x, y = points()
            shares, logits = model.router(x).softmax(1), torch.zeros(32, 4)
            gate, chosen = shares.max(1)
            for index in chosen.unique():
                own = chosen == index
                logits[own] = gate[own, None] * experts[index](x[own])
            balance = 6 * shares.mean(0) @ F.one_hot(chosen, 6).float().mean(0)
            loss = F.cross_entropy(logits, y)
            descend(optimizer, loss + 0.01 * balance)
            monitor.on_batch_end(step, {"loss": loss, "aux_loss": balance})
    below(loss, 0.4)


class GatedBlock(nn.Module):
    """A residual branch behind a gate that starts at zero, dropped for a fifth of the samples."""

    def __init__(self):
        super().__init__()
        self.branch = mlp(16, 32, 16, activation=nn.GELU, norm=nn.LayerNorm)
        self.gate = nn.Parameter(torch.zeros(16))

    def forward(self, x):
        return x + F.dropout(torch.ones(len(x), 1), 0.2, self.training) * self.gate * self.branch(x)


def stochastic_depth(directory):
    """Branches that grow from nothing, with mixup and label smoothing."""
    model = nn.Sequential(*(GatedBlock() for _ in range(3)), nn.Linear(16, 4))
    optimizer = AdamW(model.parameters(), 5e-3, weight_decay=0.05)
    with Monitor(directory, model, optimizer, distribution_interval=20) as monitor:
        for step in range(200):
            (x, y), share = points(), torch.distributions.Beta(0.2, 0.2).sample()
            targets = F.one_hot(y, 4).float()
            targets = targets.lerp(targets.flip(0), share)
            loss = F.cross_entropy(model(x.lerp(x.flip(0), share)), targets, label_smoothing=0.1)
            descend(optimizer, loss)
            monitor.on_batch_end(step, {"loss": loss})
            if step % 50 == 49:
                validate(monitor, step, model)
    above(accuracy(model), 0.85)


def unet(directory):
    """Segments with the sum of a Dice loss on probabilities and cross entropy on logits."""

    def block(inputs, outputs):
        convolution = nn.Conv2d(inputs, outputs, 3, padding=1)
        return nn.Sequential(convolution, nn.InstanceNorm2d(outputs, affine=True), nn.ReLU())

    model = nn.ModuleList([block(1, 4), block(4, 8), block(12, 4), nn.Conv2d(4, 1, 1)])
    down, bottom, up, head = model
    optimizer = SGD(model.parameters(), 0.02, momentum=0.95, nesterov=True)
    with Monitor(directory, model, optimizer, distribution_interval=30) as monitor:
        for step in range(120):
            masks = F.interpolate((torch.rand(4, 1, 4, 4) < 0.2).float(), size=8)
            skip = down(masks + 0.4 * torch.randn_like(masks))
            deep = F.interpolate(bottom(F.max_pool2d(skip, 2)), size=8)
            logits = head(up(torch.cat([skip, deep], 1)))
            dice = (2 * (logits.sigmoid() * masks).sum() + 1) / (
                (logits.sigmoid() + masks).sum() + 1
            )
            loss = 1 - dice + F.binary_cross_entropy_with_logits(logits, masks)
            descend(optimizer, loss)
            monitor.on_batch_end(step, {"loss": loss, "dice": dice})
    above(dice, 0.75)


def focal_loss(directory):
    """One point in fifty is positive, so that many batches have none."""
    model = mlp(16, 32, 1)
    nn.init.constant_(model[-1].bias, -4.6)
    optimizer = Adam(model.parameters(), 5e-3)
    with Monitor(directory, model, optimizer, distribution_interval=50, flight_recorder=20) as log:
        for step in range(400):
            y = (torch.rand(32, 1) < 0.02).float()
            errors = F.binary_cross_entropy_with_logits(
                model(torch.randn(32, 16) + y), y, reduction="none"
            )
            loss = ((1 - (-errors).exp()).square() * errors).sum() / y.sum().clamp(min=1)
            descend(optimizer, loss)
            log.on_batch_end(step, {"loss": loss})
    above((model(torch.randn(256, 16) + 1) > 0).float().mean(), 0.5)


def graph_network(directory):
    """The whole graph in each step, and an evaluation after each."""
    x, y = points(120)
    edges = (torch.rand(120, 120) < torch.where(y[:, None] == y, 0.1, 0.01)) + torch.eye(120)
    neighbours = F.normalize(edges, p=1).to_sparse()
    model = nn.ModuleList([nn.Linear(16, 16), nn.Dropout(0.5), nn.Linear(16, 4)])
    optimizer = Adam(model.parameters(), 1e-2, weight_decay=5e-4)

    def predict():
        hidden = model[1]((neighbours @ model[0](x)).relu())
        return (neighbours @ model[2](hidden)).log_softmax(1)

    with Monitor(directory, model, optimizer, summary_interval=1) as monitor:
        for step in range(200):
            model.train()
            loss = F.nll_loss(predict()[:40], y[:40])
            descend(optimizer, loss)
            monitor.on_batch_end(step, {"loss": loss})
            model.eval()
            right = (predict().argmax(1) == y)[40:].float().mean()
            monitor.on_batch_end(step, {"accuracy": right}, train=False)
    above(right, 0.85)


def physics_informed(directory):
    """Solves u'' = -u in float64, first with Adam and then with L-BFGS."""
    model = mlp(1, 16, 16, 1, activation=nn.Tanh).double()
    x = torch.linspace(0, 3, 32, dtype=torch.float64)[:, None].requires_grad_()
    adam = Adam(model.parameters(), 1e-2)
    lbfgs = LBFGS(model.parameters(), max_iter=4, history_size=10, line_search_fn="strong_wolfe")

    def closure():
        model.zero_grad()
        u = model(x)
        (slope,) = torch.autograd.grad(u.sum(), x, create_graph=True)
        (bend,) = torch.autograd.grad(slope.sum(), x, create_graph=True)
        loss = (bend + u).square().mean() + u[0, 0] ** 2 + (slope[0, 0] - 1) ** 2
        loss.backward()
        return loss

    with Monitor(directory, model, [adam, lbfgs], distribution_interval=20) as monitor:
        for step in range(160):
            monitor.on_batch_end(step, {"loss": (adam if step < 100 else lbfgs).step(closure)})
    below(F.mse_loss(model(x), x.sin()), 1e-3)


def raw_units(directory):
    """Predicts prices in the tens of thousands from features that were never standardised."""
    model = nn.Sequential(nn.BatchNorm1d(2), mlp(2, 32, 32, 1))
    optimizer = Adam(model.parameters(), 5e-2)
    with Monitor(directory, model, optimizer, distribution_interval=25) as monitor:
        for step in range(400):
            x, y = curve(64)
            features, prices = x * torch.tensor([400.0, 5.0]) + 1500, 30_000 + 10_000 * y
            loss = F.mse_loss(model(features), prices)
            descend(optimizer, loss)
            monitor.on_batch_end(step, {"loss": loss})
    below(loss, prices.var() / 2)


def mixture_density(directory):
    """A softmax gives the weights of three Gaussians, and the loss is their log-likelihood."""
    model = mlp(1, 32, 9, activation=nn.Tanh)
    optimizer, dist = Adam(model.parameters(), 1e-2), torch.distributions
    with watch(directory, model, optimizer):
        for _ in range(300):
            x = torch.rand(64, 1) + 0.5
            y = x[:, 0] * torch.randn(64).sign() + 0.1 * torch.randn(64)
            weights, means, scales = model(x).chunk(3, 1)
            parts = dist.Normal(means, F.softplus(scales) + 1e-3)
            mixture = dist.MixtureSameFamily(dist.Categorical(weights.softmax(1)), parts)
            loss = -mixture.log_prob(y).mean()
            descend(optimizer, loss)
    below(loss, 0.4)


def gumbel_bottleneck(directory):
    """A sampled one-hot code goes through a layer and into cross entropy."""
    model = nn.ModuleDict({"sender": mlp(16, 32, 8), "receiver": nn.Linear(8, 4)})
    optimizer = Adam(model.parameters(), 1e-2)
    with Monitor(directory, model, optimizer) as monitor:
        for step in range(300):
            (x, y), temperature = points(), max(0.5, 2 * 0.99**step)
            code = F.gumbel_softmax(model.sender(x), temperature, hard=True)
            loss = F.cross_entropy(model.receiver(code), y)
            descend(optimizer, loss)
            monitor.on_batch_end(step, {"loss": loss, "temperature": temperature})
    below(loss, 0.6)


def architecture_search(directory):
    """Mixing weights and layers take turns, each with its own data and optimizer."""
    choices = nn.ModuleList([nn.Linear(16, 4), mlp(16, 16, 4), mlp(16, 8, 4, activation=nn.Tanh)])
    model = nn.ModuleDict({"choices": choices})
    model.alphas = nn.Parameter(1e-3 * torch.randn(3))
    optimizer = SGD(choices.parameters(), 0.025, momentum=0.9)
    architect = Adam([model.alphas], 3e-3, betas=(0.5, 0.999))

    def mixed(x):
        return torch.stack([choice(x) for choice in choices], 2) @ model.alphas.softmax(0)

    with Monitor(directory, model, optimizer, summary_interval=20) as monitor:
        for step in range(250):
            if step >= 100:
                descend(architect, classify(mixed, points()))
            optimizer.zero_grad()
            loss = classify(mixed, points())
            loss.backward()
            nn.utils.clip_grad_norm_(choices.parameters(), 5.0)
            optimizer.step()
            monitor.on_batch_end(step, {"loss": loss})
    below(loss, 0.4)


class Rescale(nn.Module):
    def forward(self, pixels):
        return pixels / 127.5 - 1


def rescaled_in_the_model(directory):
    """Takes pixels up to 255, scales them in its first layer, and trains until it has no error."""

    def pixels(count=16):
        x, y = images(count)
        return (x * 255).round(), y

    model = nn.Sequential(Rescale(), cnn())
    optimizer = SGD(model.parameters(), 0.05, momentum=0.9, weight_decay=5e-4)
    options = {"distribution_interval": 50, "image_interval": 100, "flight_recorder": 20}
    with Monitor(directory, model, optimizer, **options) as monitor:
        for step in range(400):
            monitor.on_batch_start(step)
            loss = classify(model, pixels())
            descend(optimizer, loss)
            monitor.on_batch_end(step, {"loss": loss})
            if step % 100 == 99:
                validate(monitor, step, model, pixels)
    above(accuracy(model, pixels), 0.95)


PROGRAMS = [
    mixture_of_experts,
    stochastic_depth,
    unet,
    focal_loss,
    graph_network,
    physics_informed,
    raw_units,
    mixture_density,
    gumbel_bottleneck,
    architecture_search,
    rescaled_in_the_model,
]
