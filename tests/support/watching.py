"""Trains with and without a Monitor, and works out by itself each number that should be logged."""

import copy
from collections import OrderedDict
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import NamedTuple

import ml_dtypes
import numpy as np
import pytest
import torch
import torch.distributed as dist
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn

from tallyboard._histogram.device import DefaultReducer
from tallyboard._snapshot.rows import Key
from tallyboard.training import Monitor
from tallyboard.training._probes.measuring import Measurement, Request

from support.events import read_values

# It adds the momentum to the gradients in place.
NESTEROV = partial(torch.optim.SGD, lr=0.1, momentum=0.9, nesterov=True, foreach=True)
STEPS, DUE, BATCH, MOST_NORM = 4, (0, 2), 5, 0.05
INTERVALS = dict.fromkeys(["summary_interval", "distribution_interval", "image_interval"], 2)


def logged(directory, run="train"):
    """{tag: {step: scalar or message}} of what TensorBoard shows of a run. Nothing is twice."""
    found = {}
    for step, value in read_values(directory / run):
        if value.tag.startswith("_tallyboard/"):
            continue
        assert step not in found.setdefault(value.tag, {}), (value.tag, step)
        found[value.tag][step] = getattr(value, value.WhichOneof("value"))
    return found


def shown(directory, run="train"):
    """{tag: [(step, value)]} of the scalars that TensorBoard shows after purging."""
    accumulator = EventAccumulator(str(directory / run)).Reload()
    tags = accumulator.Tags()["scalars"]
    return {tag: [(point.step, point.value) for point in accumulator.Scalars(tag)] for tag in tags}


def assert_curves(found, expected):
    """Each {step: number} that is expected is the whole curve, in order, with no step twice."""
    for tag, points in expected.items():
        assert points, tag
        assert found[tag] == [(s, pytest.approx(v, rel=2e-5)) for s, v in points.items()], tag


def gradient_norm(model):
    gradients = [p.grad.flatten() for p in model.parameters() if p.grad is not None]
    return torch.cat(gradients).norm().item()


def names_below(log, kind):
    return [tag.removeprefix(f"{kind}/") for tag in log if tag.startswith(f"{kind}/")]


def assert_describes(histogram, tensor):
    tensor = tensor.detach().float()
    assert (histogram.min, histogram.max) == (tensor.min().item(), tensor.max().item())
    assert histogram.num == tensor.numel()
    counts = np.trim_zeros(torch.histc(tensor, 128).numpy())
    assert list(histogram.bucket) == [0, *counts]


def measured(values, channel_axis=None):
    """The row that a Monitor makes of a tensor for its overview."""
    measurement = Measurement(DefaultReducer)
    measurement.add({Key("activations", "x"): values}, Request(None, True, channel_axis))
    [row] = measurement.take().values()
    return row


def lost_shares(tensor):
    """The shares of underflow and overflow in float16, and of underflow in float8, by casting."""
    values = tensor.detach().double().flatten()
    values = values[(values != 0) & ~values.isnan()].numpy()
    with np.errstate(over="ignore"):
        half = values.astype(np.float16)
    lost = [half == 0, np.isinf(half)]
    for kind in (ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2):
        scaled = (
            values * float(ml_dtypes.finfo(kind).max) / np.abs(values[np.isfinite(values)]).max()
        )
        lost.append(scaled.astype(kind) == 0)
    return tuple(each.sum() / len(values) for each in lost)


class Peak(nn.Module):
    """Uses two operations that a histogram on a device uses too."""

    def forward(self, values):
        return values / (1 + values.double().square().max()).to(values.dtype)


def network(in_place):
    block = OrderedDict(
        up=nn.Linear(12, 16), relu=nn.ReLU(in_place), peak=Peak(), drop=nn.Dropout(0.25)
    )
    layers = OrderedDict(
        flat=nn.Flatten(), first=nn.Linear(6, 12), block=nn.Sequential(block), last=nn.Linear(16, 2)
    )
    return nn.Sequential(layers)


class Technique(NamedTuple):
    wrap: Callable = lambda model: model
    optimizer: Callable = partial(torch.optim.AdamW, lr=0.01, foreach=False)
    autocast: bool = False
    scales: bool = False
    # With a GradScaler, not clipping leaves the unscaling to the optimizer's step.
    clips: bool = True
    closure: str | None = None
    micro_batches: int = 1
    in_place: bool = False
    # The tag and the layer of each activation that can be seen, if not all can.
    visible: dict | None = None


def whole(tensor):
    return (tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor).detach().clone()


def outputs_of(plain, weights, inputs, context):
    """Each leaf's output for the coming batch, from a copy of the model with the same dropout."""
    plain.load_state_dict(weights)
    outputs = {}
    with torch.random.fork_rng([]), context():
        for name, layer in plain.named_modules():
            if not list(layer.children()):
                outputs[name] = (inputs := layer(inputs)).detach().clone()
    return outputs


def train(technique, directory=None, announces=False, **options):
    """The final state, and {step: {tag: number or tensor}}. With a directory, under a Monitor."""
    torch.manual_seed(0)
    plain = network(technique.in_place)
    names = [name for name, _ in plain.named_parameters()]
    model = technique.wrap(copy.deepcopy(plain))
    parameters = dict(zip(names, model.parameters(), strict=True))
    optimizer = technique.optimizer(model.parameters())
    scaler = torch.amp.GradScaler("cpu", init_scale=256, enabled=technique.scales)
    context = partial(torch.autocast, "cpu", enabled=technique.autocast)
    options = {**INTERVALS, "flight_recorder": 4, "scaler": scaler, **options}
    monitor = directory and Monitor(directory, model, optimizer, **options)
    torch.manual_seed(1 + (dist.get_rank() if dist.is_initialized() else 0))
    expected = {}

    def gradients(scale):
        return {name: whole(p.grad) / scale for name, p in parameters.items()}

    def total_norm(tensors):
        return torch.cat([each.flatten() for each in tensors.values()]).double().norm().item()

    def backward():
        optimizer.zero_grad()
        loss, scale = 0, scaler.get_scale()
        for batch in batches:
            with context():
                part = model(batch).float().square().mean() / len(batches)
            scaler.scale(part).backward()
            loss += part.detach()
        if technique.clips:
            scaler.unscale_(optimizer)
            scale = 1
            values["total_gradient_norm_before_clipping"] = total_norm(gradients(scale))
            if monitor:
                monitor.before_clipping()
            nn.utils.clip_grad_norm_(model.parameters(), MOST_NORM)
        values["loss"], values["total_gradient_norm"] = loss.item(), total_norm(gradients(scale))
        for name, gradient in gradients(scale).items():
            values[f"gradients/{name}"] = gradient
            values[f"gradient_norm/{name}"] = gradient.double().norm().item()
        return loss

    with monitor or nullcontext():
        for step in range(STEPS):
            values = expected[step] = {"learning_rate/0": optimizer.param_groups[0]["lr"]}
            batches = torch.randn(technique.micro_batches, BATCH, 1, 2, 3)
            values["batch_size"] = BATCH * len(batches)
            before = {name: whole(p) for name, p in parameters.items()}
            outputs = outputs_of(plain, before, batches[0], context)
            for tag, layer in (technique.visible or {name: name for name in outputs}).items():
                values[f"activations/{tag}"] = outputs[layer]
            if monitor and announces:
                monitor.on_batch_start(step)
            if technique.closure == "keyword":
                optimizer.step(closure=backward)
            elif technique.closure:
                optimizer.step(backward)
            else:
                backward()
                scaler.step(optimizer)
                scaler.update()
            if technique.scales:
                values |= {"scaler/loss_scale": scaler.get_scale(), "scaler/skipped_steps": 0}
            optimizer.zero_grad()
            optimizer.param_groups[0]["lr"] *= 0.5
            kept = [whole(p).eq(before[name]).flatten() for name, p in parameters.items()]
            values["unchanged_share"] = torch.cat(kept).double().mean().item()
            for name, parameter in parameters.items():
                new = values[f"weights/{name}"] = whole(parameter)
                values[f"weight_mean/{name}"] = new.double().mean().item()
                values[f"weight_std/{name}"] = new.double().std(correction=0).item()
                change = (new - before[name]).double().norm()
                values[f"update_ratio/{name}"] = (change / new.double().norm()).item()
            if monitor:
                monitor.on_batch_end(step, {"loss": values["loss"]})
    moments = [whole(v) for state in optimizer.state.values() for v in state.values()]
    return ([whole(p) for p in parameters.values()], moments, torch.get_rng_state()), expected


def assert_harmless_and_true(directory, technique, **options):
    unwatched, expected = train(technique)
    watched, _ = train(technique, directory, **options)
    torch.testing.assert_close(watched, unwatched, rtol=0, atol=0)
    if dist.is_initialized() and dist.get_rank():
        return
    log = logged(directory)
    assert all(tuple(points) == DUE for points in log.values())
    compared = {tag for tag in log if not tag.startswith(("speed/", "memory/", "_overview/"))}
    assert compared == {*expected[0], "inputs"}
    for step in DUE:
        assert expected[step].get("total_gradient_norm_before_clipping", 1) > MOST_NORM
        for tag, value in expected[step].items():
            if isinstance(value, torch.Tensor):
                assert_describes(log[tag][step], value)
            else:
                assert log[tag][step] == pytest.approx(value, rel=1e-6), (tag, step)
