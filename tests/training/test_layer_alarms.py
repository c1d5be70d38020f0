"""A layer is held against its own history: a change is an alarm, and an inheritance is a note."""

import itertools
import warnings
from collections import OrderedDict

import numpy as np
import pytest
import torch
from torch import nn

from tallyboard.training import Monitor

from support.watching import logged

WIDTH = 32


def checkpoint():
    """Like a pretrained model, it has an outlier channel and huge values from the start."""
    layers = OrderedDict(
        stem=nn.Linear(8, WIDTH),
        norm=nn.LayerNorm(WIDTH),
        up=nn.Linear(WIDTH, WIDTH),
        relu=nn.ReLU(),
        down=nn.Linear(WIDTH, WIDTH),
        last_norm=nn.LayerNorm(WIDTH),
        head=nn.Linear(WIDTH, 8),
    )
    model = nn.Sequential(layers)
    model.stem.weight.data *= 1000
    model.stem.bias.data[3] = 1e5
    model.norm.weight.data[:3], model.norm.weight.data[4:] = 30, 30
    model.norm.bias.data[:] = 5
    return model


def fine_tune(directory, changes, steps=10, model=None, rate=1e-5, **options):
    """The findings about layers, and the steps whose table has a bold row."""
    torch.manual_seed(0)
    model = model or checkpoint()
    optimizer = torch.optim.Adam(model.parameters(), rate)
    options = {"distribution_interval": 1, **options}
    with (
        warnings.catch_warnings(record=True, action="always") as caught,
        np.errstate(all="raise"),
        Monitor(directory, model, lambda: optimizer, **options) as monitor,
    ):
        for step in range(steps):
            with torch.no_grad():
                changes.get(step, lambda *_: None)(model, optimizer)
            optimizer.zero_grad()
            (model(torch.randn(32, 8)) - 1).square().mean().backward()
            optimizer.step()
            monitor.on_batch_end(step, {})
    alarms = [each for each in monitor.findings if each.level == "warning"]
    assert [str(each.message) for each in caught] == [each.message for each in alarms]
    tables = logged(directory)["_overview/layers/text_summary"].items()
    first_rows = {step: text.string_val[0].decode().splitlines()[2] for step, text in tables}
    bold = {step: row for step, row in first_rows.items() if "**" in row}
    return [(each.check, each.subject, each.step) for each in alarms], bold, monitor.findings


def scaled(name, factor, rows=slice(None)):
    return lambda model, _: model.get_parameter(name)[rows].mul_(factor)


def hooked(name, factor):
    return lambda model, _: model.get_submodule(name).register_forward_hook(
        lambda _layer, _inputs, output: output * factor, prepend=True
    )


def test_what_was_there_from_the_start_is_one_note(tmp_path):
    alarms, bold, findings = fine_tune(tmp_path, {})
    assert (alarms, bold) == ([], {})
    [note] = [each for each in findings if each.check == "inherited"]
    assert (note.level, note.step, note.subject.split(", ")[0]) == ("note", 0, "stem")
    assert "in channel 3" in note.message
    assert "largest magnitude in 'stem'" in note.message


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (scaled("down.weight", 100, 7), ("outlier-channel", "down", 5)),
        (scaled("stem.weight", 20, 7), ("outlier-channel", "stem", 5)),  # Below the old outlier.
        (scaled("up.weight", 20), ("growth", "up", 5)),
        (scaled("up.weight", 0), ("shrinkage", "up", 5)),
        (scaled("last_norm.weight", 50), ("growth", "last_norm", 5)),
        (lambda model, _: model.up.bias.fill_(-1e3), ("dead-units", "up, relu", 5)),
        (hooked("up", 100), ("growth", "up", 6)),
        (hooked("down", 1 + 199 * torch.eye(WIDTH)[7]), ("outlier-channel", "down", 6)),
        (hooked("relu", 0), ("dead-units", "relu", 7)),
        (lambda _, optimizer: optimizer.param_groups[0].update(lr=0.3), ("update-ratio",)),
    ],
)
def test_a_new_fault_is_the_headline_and_gets_one_warning(tmp_path, change, expected):
    [alarm], bold, _ = fine_tune(tmp_path, {5: change})
    assert alarm[: len(expected)] == expected
    assert min(bold) == alarm[2]
    assert f"**{alarm[1].split(', ')[-1].replace('_', '&#95;')}" in bold[alarm[2]]


def test_a_second_fault_takes_the_headline_and_a_mended_one_gives_it_up(tmp_path):
    changes = {3: scaled("up.weight", 20), 6: scaled("down.weight", 100, 7)}
    changes |= {9: scaled("down.weight", 0.01, 7), 12: scaled("up.weight", 0.05)}
    alarms, bold, _ = fine_tune(tmp_path, changes, steps=15)
    assert alarms == [("growth", "up", 3), ("outlier-channel", "down", 6)]
    assert [row.split("**")[3].split()[0] for row in bold.values()] == (
        ["up"] * 3 + ["down"] * 3 + ["up"] * 3
    )


def test_an_odd_batch_is_no_fault_and_joins_the_history(tmp_path):
    factors = iter([1, 1, 1, 100, 1, 1, 100, 100, 100, 1])
    model = checkpoint()
    model.up.register_forward_hook(lambda _layer, _inputs, output: output * next(factors))
    assert fine_tune(tmp_path, {}, model=model)[:2] == ([], {})


def test_slow_growth_is_found_too(tmp_path):
    changes = dict.fromkeys(range(20, 60), scaled("up.weight", 1.3))
    assert [each[:2] for each in fine_tune(tmp_path, changes, 60)[0]] == [("growth", "up")]


def test_growth_that_slows_down_after_the_start_is_healthy(tmp_path):
    changes = {
        1: hooked("up", 1000),
        2: hooked("up", 2),
        3: hooked("up", 1.5),
        4: hooked("up", 1.2),
    }
    assert fine_tune(tmp_path, changes, rate=1e-2)[0] == []


def test_a_new_head_that_starts_at_zero(tmp_path):
    def replace(model, optimizer):
        model.head = nn.Linear(WIDTH, 8)
        for parameter in model.head.parameters():
            parameter.zero_()
        optimizer.add_param_group({"params": model.head.parameters()})

    assert fine_tune(tmp_path, {5: replace})[:2] == ([], {})


def test_weights_alone_name_the_layer_and_skip_silences_it(tmp_path):
    changes = {5: scaled("up.weight", 20)}
    assert fine_tune(tmp_path / "a", changes, skip=["activations"])[0] == [("growth", "up", 5)]
    assert fine_tune(tmp_path / "b", changes, skip=["growth"])[:2] == ([], {})


@pytest.mark.parametrize(("steps_with_it", "steps_of_alarms"), [(6, []), (16, [18])])
def test_huge_values_for_one_token_must_last_longer(tmp_path, steps_with_it, steps_of_alarms):
    """T5 has such tokens, and a run may begin with batches that lack them."""
    place, steps = torch.zeros(32, WIDTH, dtype=torch.bool), itertools.count(-3)
    place[0, 7] = True

    def with_token(_layer, _inputs, output):
        is_there = 0 <= next(steps) < steps_with_it
        return torch.where(place, 200 * output.abs().max(), output) if is_there else output

    model = checkpoint()
    model.down.register_forward_hook(with_token)
    alarms, _, _ = fine_tune(tmp_path, {}, 20, model)
    assert [step for *_, step in alarms] == steps_of_alarms


def test_a_fault_just_after_an_odd_batch(tmp_path):
    factors = iter([1, 1, 1, 3, *[300] * 6])
    model = checkpoint()
    model.up.register_forward_hook(lambda _layer, _inputs, output: output * next(factors))
    assert fine_tune(tmp_path, {}, model=model)[0] == [("growth", "up", 5)]


def test_a_schedule_that_is_measured_only_at_its_ends(tmp_path):
    """The rate is zero at both, so the updates that are seen do not explain the new head."""
    model = checkpoint().requires_grad_(False)
    model.head.requires_grad_()
    for parameter in model.head.parameters():
        parameter.data /= 100
    optimizer = torch.optim.Adam(model.head.parameters())
    with Monitor(tmp_path, model, optimizer, distribution_interval=100) as monitor:
        for step in range(101):
            optimizer.param_groups[0]["lr"] = 1e-4 * min(step, 100 - step)
            optimizer.zero_grad()
            (model(torch.randn(32, 8)) - 5).square().mean().backward()
            optimizer.step()
            monitor.on_batch_end(step, {})
    assert model(torch.randn(32, 8)).mean() > 8 * 0.2, "enough for an alarm after a jump"
    assert [each for each in monitor.findings if each.level == "warning"] == []
