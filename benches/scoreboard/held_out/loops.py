"""Loops with epochs, checkpoints and several runs."""

from copy import deepcopy

import torch
from torch import nn
from torch.nn import functional as F
from torch.optim import SGD, Adam, AdamW, lr_scheduler
from torch.utils.data import DataLoader, TensorDataset

from tallyboard.training import Monitor, watch

from scoreboard.held_out.common import (
    above,
    accuracy,
    below,
    classify,
    curve,
    descend,
    mlp,
    points,
    validate,
)


def loader(count, batch_size):
    return DataLoader(TensorDataset(*points(count)), batch_size, shuffle=True)


def uneven_accumulation(directory):
    """Reports each micro-batch, steps at every fourth, and ends each epoch on a single sample."""
    model, batches, step = mlp(16, 32, 4, dropout=0.1), loader(161, 16), 0
    optimizer = AdamW(model.parameters(), 1e-2)
    with Monitor(directory, model, optimizer, summary_interval=7, distribution_interval=35) as log:
        for epoch in range(35):
            for index, batch in enumerate(batches, 1):
                loss = classify(model, batch)
                (loss * len(batch[1]) / 64).backward()
                if index % 4 == 0 or index == len(batches):
                    nn.utils.clip_grad_value_(model.parameters(), 0.5)
                    optimizer.step()
                    optimizer.zero_grad()
                log.on_batch_end(step, {"loss": loss})
                step += 1
            validate(log, step - 1, model)
            log.on_epoch_end(epoch)
    above(accuracy(model), 0.85)


def resumed(directory):
    """Stops after its last checkpoint, and is built anew from it."""
    saved = directory / "checkpoint.pt"
    for start, stop in (0, 170), (150, 350):
        model = mlp(16, 32, 4, norm=nn.BatchNorm1d)
        optimizer = AdamW(model.parameters(), 5e-3)
        parts = model, optimizer, lr_scheduler.LinearLR(optimizer, 1.0, 0.0, 350)
        options = {"distribution_interval": 50, "purge_step": start or None}
        with Monitor(directory, model, optimizer, **options) as monitor:
            if start:
                for part, state in zip(parts, torch.load(saved), strict=True):
                    part.load_state_dict(state)
            for step in range(start, stop):
                loss = classify(model, points())
                descend(optimizer, loss)
                parts[2].step()
                monitor.on_batch_end(step, {"loss": loss})
                if step == 149:
                    torch.save([part.state_dict() for part in parts], saved)
    above(accuracy(model), 0.85)


def cross_validation(directory):
    """One Monitor and one model for three folds. Each resets the weights and has a new Adam."""
    (x, y), model, step = points(192), mlp(16, 32, 4, dropout=0.1), 0
    with Monitor(directory, model, summary_interval=10, distribution_interval=40) as monitor:
        for fold in range(3):
            for layer in model[::3]:
                layer.reset_parameters()
            optimizer, held = Adam(model.train().parameters(), 1e-2), torch.arange(192) % 3 == fold
            for _ in range(25):
                for batch in torch.randperm(128).split(32):
                    loss = classify(model, (x[~held][batch], y[~held][batch]))
                    descend(optimizer, loss)
                    step += 1
                    monitor.on_batch_end(step, {"loss": loss})
            with torch.inference_mode():
                right = (model.eval()(x[held]).argmax(1) == y[held]).float().mean()
            monitor.on_validation_end(step, {"accuracy": right})
    above(right, 0.8)


def early_stopping(directory):
    """Overfits, lowers the rate on each plateau, and goes back to the best weights there."""
    model, batches, step = mlp(16, 64, 4, dropout=0.2), loader(128, 16), 0
    optimizer, best, waited = Adam(model.parameters(), 3e-3), (torch.inf, None), 0
    schedule = lr_scheduler.ReduceLROnPlateau(optimizer, patience=5)
    with Monitor(directory, model, optimizer, distribution_interval=40, flight_recorder=20) as log:
        while waited < 20 and step < 400:
            for batch in batches:
                log.on_batch_start(step := step + 1)
                loss = classify(model, batch)
                descend(optimizer, loss)
                log.on_batch_end(step, {"loss": loss.item()})
            error = validate(log, step, model)
            schedule.step(error)
            waited += 1
            if error < best[0]:
                best, waited = (error, deepcopy(model.state_dict())), 0
            elif waited % 6 == 0:
                model.load_state_dict(best[1])
    above(accuracy(model), 0.85)


def federated_averaging(directory):
    """Copies train, and the server's optimizer takes their mean change as its gradient."""
    server = mlp(16, 32, 4, dropout=0.1)
    optimizer = SGD(server.parameters(), 1.0, momentum=0.5)
    with Monitor(directory, server, optimizer, summary_interval=5) as monitor:
        for step in range(100):
            clients = [deepcopy(server).train() for _ in range(2)]
            for client in clients:
                local = SGD(client.parameters(), 0.05)
                for _ in range(2):
                    loss = classify(client, points())
                    descend(local, loss)
            for name, weight in server.named_parameters():
                changes = [weight.data - client.get_parameter(name).data for client in clients]
                weight.grad = sum(changes) / 2
            optimizer.step()
            monitor.on_batch_end(step, {"loss": loss})
            if step % 10 == 9:
                monitor.on_validation_end(step, {"accuracy": accuracy(server)})
    above(accuracy(server), 0.85)


def full_batch_to_convergence(directory):
    """Adam at a constant rate on one batch, long after the loss has reached its floor."""
    model, (x, y) = mlp(2, 32, 1, activation=nn.Tanh), curve(64)
    optimizer = Adam(model.parameters(), 1e-2)
    with watch(directory, model, optimizer):
        for _ in range(1200):
            loss = F.mse_loss(model(x), y)
            descend(optimizer, loss)
    below(loss, 1e-3)


def one_sample_at_a_time(directory):
    """Online learning, where most losses are tiny and a few are large."""
    model = mlp(16, 32, 4)
    optimizer = SGD(model.parameters(), 0.02)
    with Monitor(directory, model, optimizer, distribution_interval=50, flight_recorder=20) as log:
        for step in range(800):
            loss = classify(model, points(1))
            descend(optimizer, loss)
            log.on_batch_end(step, {"loss": loss})
    above(accuracy(model), 0.85)


def lazy_layers(directory):
    """The layers get their shapes from the first batch, after the Monitor was made."""
    model = nn.Sequential(nn.LazyLinear(32), nn.LazyBatchNorm1d(), nn.PReLU(), nn.LazyLinear(4))
    optimizer, batches = torch.optim.Adadelta(model.parameters()), loader(320, 32)
    with watch(directory, model, optimizer):
        for _ in range(15):
            model.train()
            for batch in batches:
                descend(optimizer, classify(model, batch))
            right = accuracy(model)
    above(right, 0.85)


PROGRAMS = [
    uneven_accumulation,
    resumed,
    cross_validation,
    early_stopping,
    federated_averaging,
    full_batch_to_convergence,
    one_sample_at_a_time,
    lazy_layers,
]
