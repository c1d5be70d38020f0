"""Models that are adapted, shared between tasks or compressed."""

import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrize, prune
from torch.optim import SGD, Adam, AdamW

from tallyboard.training import Monitor, watch

from scoreboard.held_out.common import (
    above,
    accuracy,
    classify,
    cnn,
    descend,
    images,
    mlp,
    points,
    validate,
)


def pretrained(model, source=points):
    """Trains briefly, and leaves the last gradients in place, as an earlier phase would."""
    optimizer = Adam(model.parameters(), 1e-2)
    for _ in range(40):
        descend(optimizer, classify(model, source()))
    return model


def relabelled(count=32):
    x, y = points(count)
    return x, (y + 1) % 4


def gradual_unfreezing(directory):
    """A new head trains first, and the other layers join the optimizer one by one."""
    model = pretrained(mlp(16, 32, 32, 4, dropout=0.1)).requires_grad_(False)
    model[-1] = nn.Linear(32, 4)
    optimizer, thawed = AdamW(model[-1].parameters(), 5e-3), {100: model[3], 200: model[0]}
    with Monitor(directory, model, optimizer, distribution_interval=25) as monitor:
        for step in range(300):
            if step in thawed:
                layer = thawed[step].requires_grad_(True)
                optimizer.add_param_group({"params": layer.parameters(), "lr": 5e-4})
            loss = classify(model, relabelled())
            descend(optimizer, loss)
            monitor.on_batch_end(step, {"loss": loss})
    above(accuracy(model, relabelled), 0.85)


def linear_probe(directory):
    """The whole network is kept in eval mode, and is evaluated before it trains."""
    model = pretrained(cnn(), images).requires_grad_(False)
    model[-1] = nn.Linear(24, 4)
    optimizer = SGD(model[-1].parameters(), 0.05, momentum=0.9)
    with Monitor(directory, model, optimizer, distribution_interval=50) as monitor:
        for step in range(200):
            if step % 50 == 0:
                validate(monitor, step, model, images)
                model.eval()
            loss = classify(model, images())
            descend(optimizer, loss)
            monitor.on_batch_end(step, {"loss": loss})
    above(accuracy(model, images), 0.9)


class LowRank(nn.Module):
    def __init__(self, outputs, inputs):
        super().__init__()
        self.down = nn.Parameter(torch.randn(4, inputs) / 4)
        self.up = nn.Parameter(torch.zeros(outputs, 4))

    def forward(self, weight):
        return weight + self.up @ self.down


def merged_adapters(directory):
    """Low-rank updates are merged and started again every 100 steps, with a fresh Adam state."""
    model = pretrained(mlp(16, 32, 4)).requires_grad_(False)
    for layer in model[::2]:
        parametrize.register_parametrization(layer, "weight", LowRank(*layer.weight.shape))
    optimizer = AdamW([each for each in model.parameters() if each.requires_grad])
    with Monitor(directory, model, optimizer, distribution_interval=50) as monitor:
        for step in range(300):
            if step % 100 == 0:
                for layer in model[::2]:
                    layer.parametrizations.weight.original.copy_(layer.weight.detach())
                    nn.init.zeros_(layer.parametrizations.weight[0].up)
                optimizer.state.clear()
            optimizer.param_groups[0]["lr"] = 1e-2 * min(1, step % 100 / 10)
            loss = classify(model, relabelled())
            descend(optimizer, loss)
            monitor.on_batch_end(step, {"loss": loss})
    above(accuracy(model, relabelled), 0.85)


def iterative_pruning(directory):
    """Masks a third of the remaining weights three times, and trains on."""
    model = mlp(16, 48, 32, 4)
    optimizer = SGD(model.parameters(), 0.05, momentum=0.9)
    with Monitor(directory, model, optimizer, distribution_interval=25) as monitor:
        for step in range(400):
            if step in (100, 200, 300):
                for layer in model[::2]:
                    prune.l1_unstructured(layer, "weight", 1 / 3)
            loss = classify(model, points())
            descend(optimizer, loss)
            monitor.on_batch_end(step, {"loss": loss})
    above(accuracy(model), 0.85)


class Rounded(nn.Module):
    def forward(self, weight):
        scale = weight.detach().abs().max().item() / 7
        return torch.fake_quantize_per_tensor_affine(weight, scale, 0, -7, 7)


def quantization_aware(directory):
    """Weights are rounded to four bits, and batch norm's statistics are frozen half-way."""
    model = pretrained(mlp(16, 32, 4, norm=nn.BatchNorm1d))
    for layer in model[::3]:
        parametrize.register_parametrization(layer, "weight", Rounded())
    optimizer = SGD(model.parameters(), 1e-2, momentum=0.9)
    with Monitor(directory, model, optimizer, distribution_interval=50) as monitor:
        for step in range(300):
            model[1].train(step < 150)
            loss = classify(model, points())
            descend(optimizer, loss)
            monitor.on_batch_end(step, {"loss": loss})
            if step % 50 == 49:
                validate(monitor, step, model)
    above(accuracy(model), 0.85)


def gradient_reversal(directory):
    """Features learn to hide their domain, with a weight that starts at zero."""
    model = nn.ModuleDict({"body": mlp(16, 32, 16), "label": mlp(16, 4), "domain": mlp(16, 16, 2)})
    optimizer, domains = SGD(model.parameters(), 0.02, momentum=0.9), torch.arange(64) // 32
    with watch(directory, model, optimizer):
        for step in range(250):
            x, y = points()
            features = model.body(torch.cat([x, points()[0] + 0.5]))
            reversed_features = features.clone()
            reversed_features.register_hook(lambda gradient, weight=step / 500: -weight * gradient)
            confusion = classify(model.domain, (reversed_features, domains))
            descend(optimizer, classify(model.label, (features[:32], y)) + confusion)
    above(accuracy(nn.Sequential(model.body, model.label)), 0.85)


def alternating_tasks(directory):
    """Tasks of unlike losses take turns at random. Both heads run, and one is used."""
    model = nn.ModuleDict({"body": mlp(16, 32, 32), "kind": mlp(32, 4), "size": mlp(32, 1)})
    optimizer = Adam(model.parameters(), 3e-3)
    with Monitor(directory, model, optimizer, summary_interval=10, distribution_interval=30) as log:
        for step in range(400):
            x, y = points()
            features = model.body(x)
            kinds, sizes = model.kind(features), model.size(features)[:, 0]
            if torch.rand(()) < 0.9:
                task, loss = "kind", F.cross_entropy(kinds, y)
            else:
                task, loss = "size", F.mse_loss(sizes, x.norm(dim=1))
            descend(optimizer, loss)
            log.on_batch_end(step, {"loss": loss, f"loss_{task}": loss})
    above(accuracy(nn.Sequential(model.body, model.kind)), 0.85)


def continual_learning(directory):
    """Three tasks in turn, each with its own head, and a penalty on moving the body."""
    body, heads = mlp(16, 32, 16), nn.ModuleList(nn.Linear(16, 4) for _ in range(3))
    model = nn.ModuleDict({"body": body, "heads": heads})
    optimizer, flatten = Adam(model.parameters(), 5e-3), nn.utils.parameters_to_vector
    with Monitor(directory, model, optimizer, distribution_interval=40) as monitor:
        for task, head in enumerate(heads):
            anchor, order = flatten(body.parameters()).detach(), torch.randperm(16)
            for step in range(120 * task, 120 * (task + 1)):
                x, y = points()
                logits = head(body(x[:, order]))
                drift = (flatten(body.parameters()) - anchor).square().sum()
                loss = F.cross_entropy(logits, y) + 0.01 * task * drift
                descend(optimizer, loss)
                monitor.on_batch_end(step, {"loss": loss})
            monitor.on_epoch_end(task)
    above((logits.argmax(1) == y).float().mean(), 0.8)


def entropy_minimization(directory):
    """Adapts only batch norm to shifted data, with no labels."""

    def shifted(count=64):
        x, y = points(count)
        return 1.5 * x + 1, y

    model = pretrained(mlp(16, 32, 4, norm=nn.BatchNorm1d)).requires_grad_(False)
    optimizer = Adam(model[1].requires_grad_(True).parameters(), 3e-3)
    with watch(directory, model, optimizer):
        for _ in range(150):
            logits = model(shifted()[0])
            descend(optimizer, -(logits.softmax(1) * logits.log_softmax(1)).sum(1).mean())
    above(accuracy(model, shifted), 0.85)


def optimized_input(directory):
    """The optimizer holds an image, and the frozen network only judges it."""
    model, image = pretrained(cnn(), images).eval(), torch.rand(1, 1, 8, 8, requires_grad=True)
    optimizer = Adam([image], 0.02)
    with Monitor(directory, model.requires_grad_(False), optimizer, summary_interval=10) as monitor:
        for step in range(150):
            loss = classify(model, (image, torch.tensor([2]))) + 0.1 * image.diff().abs().mean()
            descend(optimizer, loss)
            image.data.clamp_(0, 1)
            monitor.on_batch_end(step, {"loss": loss})
    above(model(image).softmax(1)[0, 2], 0.9)


PROGRAMS = [
    gradual_unfreezing,
    linear_probe,
    merged_adapters,
    iterative_pruning,
    quantization_aware,
    gradient_reversal,
    alternating_tasks,
    continual_learning,
    entropy_minimization,
    optimized_input,
]
