"""Healthy training in plain loops. Each program logs to the directory that it is given."""

import numpy as np
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import tallyboard
from tallyboard.training import Monitor, TensorboardWriter, get_event_storage

from support.pinned.portable import (
    RATE,
    Conv,
    Linear,
    Norm,
    batch,
    loss_of,
    mlp,
    seeded,
    sgd,
    train,
    uniform,
)

OFTEN = {"summary_interval": 2, "distribution_interval": 4}
# For programs about steps. Leaving out the biases keeps their records short.
BRIEFLY = {"summary_interval": 3, "distribution_interval": 6, "exclude": ["*.bias"]}


def defaults(directory):
    optimizer = sgd(model := mlp(), 2**-9)
    with Monitor(directory, model, optimizer) as monitor:
        for step in range(102):
            monitor.on_batch_end(step, train(model, optimizer, batch(0)))


def announced_steps(directory):
    optimizer = sgd(model := mlp())
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)
    with Monitor(directory, model, optimizer, **OFTEN) as monitor:
        for step in range(1, 7):
            monitor.on_batch_start(step)
            (loss := loss_of(model(batch(step)))).backward()
            monitor.before_clipping()
            nn.utils.clip_grad_value_(model.parameters(), 0.25)
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
            metrics = {"loss": loss, "parts": {"half": loss.item() / 2}}
            monitor.on_batch_end(step, metrics | ({"costly": 1} if monitor.is_due(step) else {}))


def unannounced_strides(directory):
    """The step grows by 2, then jumps, and then grows by 1."""
    optimizer = sgd(model := mlp())
    with Monitor(directory, model, optimizer, **BRIEFLY) as monitor:
        for step in (0, 2, 4, 6, 8, 19, 20, 21, 22):
            monitor.on_batch_end(step, train(model, optimizer, batch(step)))


def announced_strides_after_resuming(directory):
    optimizer = sgd(model := mlp())
    with Monitor(directory, model, optimizer, purge_step=500, **BRIEFLY) as monitor:
        for step in (500, 501, 503, 520, 521):
            monitor.on_batch_start(step)
            monitor.on_batch_end(step, train(model, optimizer, batch(step)), batch_size=64)


def every_option(directory):
    relu = nn.ReLU()
    model = seeded(
        conv=Conv(3, 8, 3),
        relu=relu,
        flatten=nn.Flatten(),
        block=nn.Sequential(Linear(32, 8), Norm(8), relu),
        head=Linear(8, 2),
    )
    optimizer = sgd(model)
    options = {
        "image_interval": 3,
        "activation_gradients": True,
        "calls_per_layer": 2,
        "flight_recorder": 4,
        "hparams": {"rate": RATE, "model": {"name": "small", "deep": False}},
        "on_file_finished": len,
        "file_interval": 2,
    }
    with Monitor(directory, model, optimizer, **OFTEN, **options) as monitor:
        for step in range(5):
            monitor.on_batch_start(step)
            monitor.on_batch_end(step, train(model, optimizer, uniform(step, 16, 3, 4, 4)))


def chosen_layers(directory):
    """Also a frozen parameter, tied ones, and a pattern that matches nothing."""
    blocks = nn.Sequential(*(nn.Sequential(Linear(8, 8), nn.ReLU()) for _ in range(3)))
    model = seeded(embed=Linear(4, 8), blocks=blocks, head=Linear(8, 2))
    blocks[2][0].weight = blocks[0][0].weight
    model.head.weight.requires_grad_(False)
    optimizer = sgd(model)
    options = {
        "include": ["blocks.*", "head"],
        "exclude": ["blocks.1", "*.bias", "absent"],
        "skip": ["memory", "weight_statistics"],
        "bins": "tensorflow",
    }
    with Monitor(directory, model, optimizer, **OFTEN, **options) as monitor:
        for step in range(3):
            monitor.on_batch_end(step, train(model, optimizer, batch(step)))


def on_the_device_with_edges(directory):
    optimizer = sgd(model := mlp())
    options = {"on_device": True, "bins": [-4, -0.25, 0, 0.25, 4], "summary_interval": None}
    with Monitor(directory, model, optimizer, distribution_interval=2, **options) as monitor:
        for step in range(3):
            monitor.on_batch_end(step, train(model, optimizer, batch(step)))


def _accumulate(directory, announces):
    optimizer = sgd(model := mlp())
    with Monitor(directory, model, optimizer, **BRIEFLY) as monitor:
        for index in range(21):
            step, part = divmod(index, 3)
            if announces:
                monitor.on_batch_start(step)
            (loss := loss_of(model(batch(index, 16 + part)))).backward()
            if part == 2:
                optimizer.step()
                optimizer.zero_grad()
            monitor.on_batch_end(step, {"loss": loss})


def announced_micro_batches(directory):
    _accumulate(directory, announces=True)


def unannounced_micro_batches(directory):
    _accumulate(directory, announces=False)


def micro_batches_as_steps(directory):
    optimizer = sgd(model := mlp())
    with Monitor(directory, model, optimizer, **BRIEFLY) as monitor:
        for step in range(9):
            (loss := loss_of(model(batch(step)))).backward()
            if step % 2:
                optimizer.step()
                optimizer.zero_grad()
            monitor.on_batch_end(step, {"loss": loss})


def micro_batches_in_one_report(directory):
    optimizer = sgd(model := mlp())
    with Monitor(directory, model, optimizer, **BRIEFLY) as monitor:
        for step in range(4):
            monitor.on_batch_start(step)
            loss_of(model(batch(100 + step, 5))).backward()
            monitor.on_batch_end(step, train(model, optimizer, batch(step)))


def closures(directory):
    """L-BFGS calls its closure several times. In float64, its rounding is far too small to see."""
    model = mlp().double()
    optimizer = torch.optim.LBFGS(model.parameters(), RATE, max_iter=3)

    def closure():
        optimizer.zero_grad()
        (loss := (model(batch(0).double()) - 1).square().mean()).backward()
        return loss

    with Monitor(directory, model, optimizer, **BRIEFLY) as monitor:
        for step in range(7):
            monitor.on_batch_end(step, {"loss": optimizer.step(closure)})


def several_optimizers(directory):
    """The second one steps only on even steps."""
    model = mlp()
    groups = [{"params": [model.up.weight]}, {"params": [model.up.bias], "lr": RATE / 2}]
    optimizers = [torch.optim.SGD(groups, RATE), sgd(model.down, RATE / 4)]
    with Monitor(directory, model, optimizers, **BRIEFLY) as monitor:
        for step in range(7):
            monitor.on_batch_start(step)
            (loss := loss_of(model(batch(step)))).backward()
            for optimizer in optimizers[: 2 - step % 2]:
                optimizer.step()
            model.zero_grad()
            monitor.on_batch_end(step, {"loss": loss})


def no_optimizer(directory):
    """The gradients are there at the report, except at the last step."""
    optimizer = sgd(model := mlp())
    with Monitor(directory, model, **BRIEFLY) as monitor:
        for step in range(7):
            optimizer.zero_grad()
            (loss := loss_of(model(batch(step)))).backward()
            optimizer.step()
            if step == 6:
                optimizer.zero_grad(set_to_none=False)
            monitor.on_batch_end(step, {"loss": loss})


def a_pytree(directory):
    def tree():
        weight, bias = uniform(0, 4, 8).numpy(), uniform(1, 8).numpy()
        return {"dense": {"w": weight * (step + 1), "b": bias}, "scales": [np.arange(3.0) + step]}

    step = 0
    with Monitor(directory, tree, **OFTEN) as monitor:
        for step in range(5):
            monitor.on_batch_end(step, {"loss": np.float32(4 - step / 4)}, batch_size=8)


def metrics_alone(directory):
    def copy(run):
        return [TensorboardWriter(directory / "copies" / run)]

    with Monitor(directory, summary_interval=4, extra_writers=copy, all_ranks=True) as monitor:
        for step in range(10):
            odd = {"on odd steps": step} if step % 2 else {}
            scores = tallyboard.histogram(np.arange(step + 2), bins=3)
            monitor.on_batch_end(step, {"loss": 10 - step, "scores": scores, "name": "a", **odd})
            monitor.on_batch_end(step, {"second report": -step})
        monitor.log(10, {"logged": {"at once": 0.5}})
        monitor.writer.add_text("note", "done", 10)


def announced_validation(directory):
    optimizer = sgd(model := mlp())
    with Monitor(directory, model, optimizer, **BRIEFLY) as monitor:
        for epoch in range(2):
            for step in range(3 * epoch + 1, 3 * epoch + 4):
                monitor.on_batch_start(step)
                monitor.on_batch_end(step, train(model.train(), optimizer, batch(step)))
            for size in (16, 7):
                monitor.on_batch_start(step, train=False)
                with torch.no_grad():
                    outputs = model.eval()(batch(100 + size, size))
                outputs_seen = tallyboard.histogram(outputs, bins=[-4, 0, 0.5, 4])
                metrics = {"loss": loss_of(outputs), "outputs": outputs_seen}
                monitor.on_batch_end(step, metrics, train=False, batch_size=size)
            monitor.on_validation_end(step, {"accuracy": 0.5 + epoch / 4})
            monitor.on_epoch_end(epoch, {"seen": 48 * (epoch + 1)})


def unannounced_validation(directory):
    """Validation batches give their index as the step. Training, an epoch or `close` ends them."""
    optimizer = sgd(model := mlp())
    with Monitor(directory, model, optimizer, **BRIEFLY) as monitor:
        for step in range(9):
            monitor.on_batch_end(step, train(model.train(), optimizer, batch(step)))
            for index in range(3 if step % 3 == 2 else 0):
                with torch.no_grad():
                    loss = loss_of(model.eval()(batch(100 + index, 5)))
                monitor.on_batch_end(index, {"loss": loss}, train=False)
            if step == 5:
                monitor.on_epoch_end(0)


def _put(directory, announces):
    with Monitor(directory, summary_interval=4) as monitor:
        storage = get_event_storage()
        for step in range(0, 10, 2):
            for is_training in (True, False) if step == 4 else (True,):
                if announces:
                    monitor.on_batch_start(step, is_training)
                storage.put_scalars(inside=step + is_training / 2)
                if step == 4:
                    storage.put_histogram("scores", uniform(is_training, 50), bins=10)
                    storage.put_image("picture", uniform(is_training, 3, 4, 4).abs())
                monitor.on_batch_end(step, {"loss": 10 - step}, is_training)
                storage.put_scalar("between", step)


def announced_puts(directory):
    _put(directory, announces=True)


def unannounced_puts(directory):
    _put(directory, announces=False)


def bfloat16(directory):
    optimizer = torch.optim.SGD((model := mlp().bfloat16()).parameters(), RATE)
    with Monitor(directory, model, optimizer, activation_gradients=True, **BRIEFLY) as monitor:
        for step in range(7):
            monitor.on_batch_end(step, train(model, optimizer, batch(step).bfloat16()))


class _Checkpointed(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = mlp()

    def forward(self, x):
        hidden = checkpoint(self.net[:2], x, use_reentrant=False)
        return checkpoint(self.net.down, hidden, use_reentrant=True)


def checkpointing(directory):
    optimizer = sgd(model := _Checkpointed())
    options = {"activation_gradients": True, "calls_per_layer": 2}
    with Monitor(directory, model, optimizer, **BRIEFLY, **options) as monitor:
        for step in range(7):
            monitor.on_batch_end(step, train(model, optimizer, batch(step)))


def _compiled(directory, **options):
    torch.compiler.reset()
    model = torch.compile(mlp(), fullgraph=True, backend="aot_eager")
    with Monitor(directory, model, optimizer := sgd(model), **BRIEFLY, **options) as monitor:
        for step in range(7):
            monitor.on_batch_end(step, train(model, optimizer, batch(step)))


def compiled_as_one_layer(directory):
    _compiled(directory)


def inside_compiled(directory):
    _compiled(directory, inside_compiled=True)


PROGRAMS = [
    defaults,
    announced_steps,
    unannounced_strides,
    announced_strides_after_resuming,
    every_option,
    chosen_layers,
    on_the_device_with_edges,
    announced_micro_batches,
    unannounced_micro_batches,
    micro_batches_as_steps,
    micro_batches_in_one_report,
    closures,
    several_optimizers,
    no_optimizer,
    a_pytree,
    metrics_alone,
    announced_validation,
    unannounced_validation,
    announced_puts,
    unannounced_puts,
    bfloat16,
    checkpointing,
    compiled_as_one_layer,
    inside_compiled,
]
