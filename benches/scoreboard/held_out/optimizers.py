"""Optimizers, schedules, and gradients that are worked on before the step."""

import torch
from torch import nn
from torch.func import functional_call, grad_and_value, vmap
from torch.nn import functional as F
from torch.optim import SGD, Adam, AdamW, lr_scheduler, swa_utils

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


def sharpness_aware(directory):
    """Climbs along the gradient, takes a second gradient there, goes back and steps."""
    model = mlp(16, 32, 4, norm=nn.BatchNorm1d)
    optimizer, weights = SGD(model.parameters(), 0.05, momentum=0.9), [*model.parameters()]
    with watch(directory, model, optimizer):
        for _ in range(200):
            batch = points()
            classify(model, batch).backward()
            norm = nn.utils.get_total_norm([weight.grad for weight in weights])
            before = [weight.data.clone() for weight in weights]
            for weight in weights:
                weight.data += 0.05 * weight.grad / (norm + 1e-12)
            optimizer.zero_grad()
            classify(model, batch).backward()
            for weight, value in zip(weights, before, strict=True):
                weight.data = value
            optimizer.step()
            optimizer.zero_grad()
    above(accuracy(model), 0.85)


class Lookahead(torch.optim.Optimizer):
    """Shares the inner optimizer's groups, and pulls back to slow weights every fifth step."""

    def __init__(self, inner):
        super().__init__(inner.param_groups, inner.defaults)
        self.inner, self.steps = inner, 0
        self.slow = {p: p.detach().clone() for group in self.param_groups for p in group["params"]}

    @torch.no_grad()
    def step(self):
        self.inner.step()
        self.steps += 1
        if self.steps % 5 == 0:
            for fast, slow in self.slow.items():
                fast.copy_(slow.lerp_(fast, 0.5))


def lookahead(directory):
    """An optimizer inside another, with cosine restarts."""
    model = mlp(2, 32, 32, 1)
    optimizer = Lookahead(torch.optim.RAdam(model.parameters(), 3e-2))
    schedule = lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 100)
    with Monitor(directory, model, optimizer, distribution_interval=25) as monitor:
        for step in range(400):
            x, y = curve()
            loss = F.mse_loss(model(x), y)
            descend(optimizer, loss)
            schedule.step()
            monitor.on_batch_end(step, {"loss": loss})
    below(loss, 0.02)


def muon(directory):
    """Muon for the hidden matrix, AdamW for the rest, and a Monitor that knows only the latter."""
    model = mlp(16, 32, 32, 4, norm=nn.RMSNorm)
    hidden = model[3].weight
    orthogonal = torch.optim.Muon([hidden], 0.02)
    adam = AdamW([each for each in model.parameters() if each is not hidden], 3e-3)
    with Monitor(directory, model, adam, distribution_interval=40) as monitor:
        for step in range(200):
            loss = classify(model, points())
            loss.backward()
            adam.step()
            orthogonal.step()
            model.zero_grad()
            monitor.on_batch_end(step, {"loss": loss})
    above(accuracy(model), 0.85)


def weight_averaging(directory):
    """Averages the last weights, and then measures batch norm's statistics anew."""
    model = mlp(16, 32, 4, norm=nn.BatchNorm1d)
    optimizer, average = SGD(model.parameters(), 0.1, momentum=0.9), swa_utils.AveragedModel(model)
    cosine, flat = lr_scheduler.CosineAnnealingLR(optimizer, 150), swa_utils.SWALR(optimizer, 0.05)
    with watch(directory, model, optimizer):
        for step in range(250):
            descend(optimizer, classify(model, points()))
            (cosine if step < 150 else flat).step()
            if step >= 150 and step % 10 == 0:
                average.update_parameters(model)
        model.load_state_dict(average.module.state_dict())
        swa_utils.update_bn([points() for _ in range(30)], model)
        above(accuracy(model), 0.85)


class ScheduleFree(torch.optim.Optimizer):
    """SGD whose weights lie between an average and a fast iterate. The average is evaluated."""

    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})
        self.steps = 0
        for weight in self.param_groups[0]["params"]:
            self.state[weight]["fast"] = weight.detach().clone()

    @torch.no_grad()
    def step(self):
        self.steps += 1
        rate, share = self.param_groups[0]["lr"], 1 / self.steps
        for weight, state in self.state.items():
            weight.lerp_(state["fast"], share).add_(
                weight.grad, alpha=rate * (0.9 * (1 - share) - 1)
            )
            state["fast"].sub_(weight.grad, alpha=rate)

    @torch.no_grad()
    def train(self, mode):
        for weight, state in self.state.items():
            weight.lerp_(state["fast"], 0.1 if mode else 1 - 1 / 0.9)


def schedule_free(directory):
    """The optimizer swaps the weights for each evaluation."""
    model = mlp(16, 32, 4, dropout=0.1)
    optimizer = ScheduleFree(model.parameters(), 0.5)
    with Monitor(directory, model, optimizer, distribution_interval=50) as monitor:
        for step in range(300):
            loss = classify(model, points())
            descend(optimizer, loss)
            monitor.on_batch_end(step, {"loss": loss})
            if step % 50 == 49:
                optimizer.train(False)
                validate(monitor, step, model)
                optimizer.train(True)
    above(accuracy(model), 0.85)


def one_cycle_with_a_scaler(directory):
    """Autocast to float16, a scaler that grows until it overflows, and clipping after unscaling."""
    model = mlp(16, 32, 4, dropout=0.1)
    optimizer, scaler = AdamW(model.parameters()), torch.amp.GradScaler("cpu", growth_interval=25)
    schedule = lr_scheduler.OneCycleLR(optimizer, 2e-2, total_steps=300)
    with Monitor(directory, model, optimizer, scaler=scaler, distribution_interval=20) as monitor:
        for step in range(300):
            with torch.autocast("cpu", torch.float16):
                loss = classify(model, points())
            scaler.scale(loss).backward()
            scaler.unscale_(optimizer)
            monitor.before_clipping()
            norm = nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad(set_to_none=False)
            schedule.step()
            monitor.on_batch_end(step, {"loss": loss, "grad_norm": norm})
    above(accuracy(model), 0.85)


def private_sgd(directory):
    """Each sample's gradient comes from vmap and is clipped, and noise is added to their sum."""
    model = mlp(16, 16, 4, activation=nn.Tanh)
    optimizer = SGD(model.parameters(), 0.3)

    def loss_of(weights, x, y):
        return F.cross_entropy(functional_call(model, weights, x), y)

    with Monitor(directory, model, optimizer, distribution_interval=50) as monitor:
        for step in range(150):
            weights = {name: each.detach() for name, each in model.named_parameters()}
            gradients, losses = vmap(grad_and_value(loss_of), (None, 0, 0))(weights, *points(64))
            norms = torch.cat([each.flatten(1) for each in gradients.values()], 1).norm(dim=1)
            for name, each in model.named_parameters():
                total = torch.tensordot(1 / norms.clamp(min=1), gradients[name], 1)
                each.grad = (total + torch.randn_like(total)) / 64
            optimizer.step()
            monitor.on_batch_end(step, {"loss": losses.mean()})
    above(accuracy(model), 0.85)


def step_in_backward(directory):
    """Each parameter has its own optimizer, which steps and clears in a hook."""
    model = mlp(16, 32, 4)
    optimizers = {each: Adam([each], 5e-3) for each in model.parameters()}

    def update(parameter):
        optimizers[parameter].step()
        optimizers[parameter].zero_grad()

    for parameter in optimizers:
        parameter.register_post_accumulate_grad_hook(update)
    with Monitor(directory, model, [*optimizers.values()], distribution_interval=50) as monitor:
        for step in range(200):
            loss = classify(model, points())
            loss.backward()
            monitor.on_batch_end(step, {"loss": loss})
    above(accuracy(model), 0.85)


def maml(directory):
    """Differentiates through a step on each of three tasks."""
    model = mlp(1, 24, 1, activation=nn.Tanh)
    optimizer, weights = Adam(model.parameters(), 1e-2), dict(model.named_parameters())
    with watch(directory, model, optimizer):
        for _ in range(150):
            optimizer.zero_grad()
            for offset in torch.randn(3):
                seen, asked = torch.rand(2, 10, 1) * 4 - 2
                inner = F.mse_loss(model(seen), seen.sin() + offset)
                slopes = torch.autograd.grad(inner, weights, create_graph=True)
                adapted = {name: weights[name] - 0.1 * slopes[name] for name in weights}
                loss = F.mse_loss(functional_call(model, adapted, asked), asked.sin() + offset)
                (loss / 3).backward()
            optimizer.step()
    below(loss, 0.2)


def gradient_surgery(directory):
    """Two tasks' gradients are taken apart, and their conflict is removed before the step."""
    model = mlp(2, 32, 2, activation=nn.Tanh)
    optimizer, weights = Adam(model.parameters(), 1e-2), [*model.parameters()]
    with Monitor(directory, model, optimizer, summary_interval=10) as monitor:
        for step in range(200):
            x, y = curve()
            losses = (model(x) - torch.cat([y, x[:, 1:].cos()], 1)).square().mean(0)
            flat = []
            for loss in losses:
                optimizer.zero_grad()
                loss.backward(retain_graph=True)
                flat.append(torch.cat([weight.grad.flatten() for weight in weights]))
            a, b = flat
            merged = a + b - (a @ b).clamp(max=0) * (a / (a @ a) + b / (b @ b))
            parts = merged.split([weight.numel() for weight in weights])
            for weight, part in zip(weights, parts, strict=True):
                weight.grad = part.view_as(weight)
            optimizer.step()
            monitor.on_batch_end(step, {"loss": {"first": losses[0], "second": losses[1]}})
    below(losses.sum(), 0.15)


def adversarial_training(directory):
    """Attacks each batch in eval mode with backward passes, and clears what those left."""
    model = cnn()
    optimizer = SGD(model.parameters(), 0.03, momentum=0.9)
    with watch(directory, model, optimizer):
        for _ in range(100):
            x, y = images()
            delta = torch.zeros_like(x, requires_grad=True)
            model.eval()
            for _ in range(2):
                classify(model, (x + delta, y)).backward()
                delta.data = (delta + 0.02 * delta.grad.sign()).clamp(-0.03, 0.03)
                delta.grad.zero_()
            descend(optimizer, classify(model.train(), (x + delta.detach(), y)))
    above(accuracy(model, images), 0.9)


def pure_bfloat16(directory):
    """Weights and optimizer state in bfloat16, at a rate that is high enough, and then decays."""
    model = mlp(16, 32, 4).bfloat16()
    optimizer = AdamW(model.parameters(), 1e-2)
    schedule = lr_scheduler.CosineAnnealingLR(optimizer, 300)
    with Monitor(directory, model, optimizer, summary_interval=10) as monitor:
        for step in range(300):
            x, y = points()
            loss = F.cross_entropy(model(x.bfloat16()).float(), y)
            descend(optimizer, loss)
            schedule.step()
            monitor.on_batch_end(step, {"loss": loss})
    above(accuracy(model.float()), 0.85)


PROGRAMS = [
    sharpness_aware,
    lookahead,
    muon,
    weight_averaging,
    schedule_free,
    one_cycle_with_a_scaler,
    private_sgd,
    step_in_backward,
    maml,
    gradient_surgery,
    adversarial_training,
    pure_bfloat16,
]
