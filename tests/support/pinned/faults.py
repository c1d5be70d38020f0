"""Training that goes wrong, in plain loops. Each program logs to the directory that it is given."""

import copy
import math

import torch
from torch import nn

from tallyboard.training import Monitor

from support.pinned.portable import RATE, Linear, batch, loss_of, mlp, seeded, sgd, train

# The loss of one batch falls smoothly at this rate, so the only spikes are those that are meant.
GENTLE = 2**-8
RARELY = {"summary_interval": 20, "distribution_interval": 40, "exclude": ["*.bias"]}


def _scaled(directory, overflows, steps, fused=False, **options):
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), GENTLE, fused=fused)
    scaler = torch.amp.GradScaler("cpu", init_scale=1024.0, growth_interval=3)
    with Monitor(directory, model, optimizer, scaler=scaler, **options) as monitor:
        for step in range(steps):
            monitor.on_batch_start(step)
            optimizer.zero_grad()
            scaler.scale(loss := loss_of(model(batch(0)))).backward()
            if step in overflows:
                model.up.weight.grad[0, 0] = math.inf
            monitor.before_clipping(scaler)
            scaler.step(optimizer)
            scaler.update()
            monitor.on_batch_end(step, {"loss": loss})


def skipped_steps(directory):
    options = {"summary_interval": 2, "distribution_interval": 4, "activation_gradients": True}
    _scaled(directory, {0, 4, 5}, 10, exclude=["*.bias"], **options)


def skipped_steps_of_a_fused_optimizer(directory):
    _scaled(directory, {2}, 5, fused=True, **RARELY | {"summary_interval": 2})


def a_stalled_scaler(directory):
    _scaled(directory, range(3, 25), 26, **RARELY)


def a_spike_in_the_data(directory):
    """The second spike falls in the first one's cool-down."""
    optimizer = sgd(model := mlp(), GENTLE / 8)
    with Monitor(directory, model, optimizer, **RARELY) as monitor:
        for step in range(32):
            inputs = batch(0) * {23: 8, 28: 16}.get(step, 1)
            monitor.on_batch_end(step, train(model, optimizer, inputs))


def a_spike_in_the_rate_with_the_recorder(directory):
    optimizer = torch.optim.SGD((model := mlp()).parameters())
    with Monitor(directory, model, optimizer, flight_recorder=8, **RARELY) as monitor:
        for step in range(26):
            monitor.on_batch_start(step)
            optimizer.param_groups[0]["lr"] = 4.0 if step == 22 else GENTLE
            monitor.on_batch_end(step, train(model, optimizer, batch(0)))


def a_nan_and_a_roll_back_with_the_recorder(directory):
    optimizer = torch.optim.SGD((model := mlp()).parameters(), GENTLE)
    options = RARELY | {"summary_interval": 5, "flight_recorder": 6}
    with Monitor(directory, model, optimizer, **options) as monitor:
        for attempt, steps in enumerate([range(14), range(8, 16)]):
            for step in steps:
                if (attempt, step) == (0, 8):
                    saved = copy.deepcopy(model.state_dict())
                if (attempt, step) == (0, 12):
                    model.down.weight.data[0, 0] = math.nan
                monitor.on_batch_start(step)
                monitor.on_batch_end(step, train(model, optimizer, batch(0)))
            model.load_state_dict(saved)


def an_unannounced_roll_back(directory):
    optimizer = sgd(model := mlp(), GENTLE)
    options = RARELY | {"summary_interval": 3, "distribution_interval": 6}
    with Monitor(directory, model, optimizer, **options) as monitor:
        for step in (*range(8), *range(4, 8)):
            monitor.on_batch_end(step, train(model, optimizer, batch(0)))


def an_infinity_that_raises(directory):
    optimizer = sgd(model := mlp())
    options = RARELY | {"summary_interval": 2, "distribution_interval": 2}
    with Monitor(directory, model, optimizer, on_divergence="raise", **options) as monitor:
        for step in range(4):
            if step == 2:
                model.down.bias.data[0] = math.inf
            monitor.on_batch_end(step, train(model, optimizer, batch(step)))


def metrics_that_are_not_finite(directory):
    with Monitor(directory, summary_interval=5) as monitor:
        for step in range(12):
            loss, other = math.nan if step in (3, 4) else 2.0, -math.inf if step == 7 else 1.0
            monitor.on_batch_end(step, {"loss": loss, "other": other})
        monitor.on_batch_end(11, {"accuracy": math.nan}, train=False)


def alarms_in_the_overview(directory):
    """An outlier channel comes first, and then dead units."""
    model = seeded(a=Linear(4, 16), relu=nn.ReLU(), b=Linear(16, 16), head=Linear(16, 2))
    optimizer = torch.optim.SGD(model.parameters(), RATE / 1024)
    options = {"distribution_interval": 2, "exclude": ["[bh]*.bias"], "skip": ["spikes"]}
    with Monitor(directory, model, optimizer, **options) as monitor:
        for step in range(5):
            if step == 2:
                model.b.weight.data[5] *= 64
            if step == 4:
                model.a.bias.data -= 8
            monitor.on_batch_end(step, train(model, optimizer, batch(step)))


PROGRAMS = [
    skipped_steps,
    skipped_steps_of_a_fused_optimizer,
    a_stalled_scaler,
    a_spike_in_the_data,
    a_spike_in_the_rate_with_the_recorder,
    a_nan_and_a_roll_back_with_the_recorder,
    an_unannounced_roll_back,
    an_infinity_that_raises,
    metrics_that_are_not_finite,
    alarms_in_the_overview,
]
