"""A spike leaves a trace, and healthy curves add next to nothing."""

import os
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from tallyboard import TallyboardWarning
from tallyboard.training import Monitor

from support.events import read_scalars, read_values, run_directories
from support.watching import logged

STEPS = np.arange(5000)


def points(directory, curve, kind=float, **options):
    """The steps that are logged besides the first."""
    with Monitor(directory, summary_interval=10**9, **options) as monitor:
        for step, value in enumerate(curve):
            monitor.on_batch_end(step, {"loss": kind(value)})
    return [step for step, _ in read_scalars(directory / "train", "loss")][1:]


def noisy(length, seed=0):
    return 2 + 0.1 * np.random.default_rng(seed).standard_normal(length)


HEALTHY = {
    "constant": lambda random: np.full(len(STEPS), 0.7),
    "zero": lambda random: np.zeros(len(STEPS)),
    "noisy": lambda random: random.normal(2, 0.3, len(STEPS)),
    "noise around zero": lambda random: random.normal(0, 1, len(STEPS)),
    "falling": lambda random: 10 / (1 + STEPS) ** 0.5 * random.normal(1, 0.05, len(STEPS)),
    "falling fast": lambda random: 0.9**STEPS,
    "a counter": lambda random: STEPS * 4096,
    "warm-up and cosine": lambda random: np.minimum(STEPS / 300, np.cos(STEPS / 3200)),
    "an accuracy in eighths": lambda random: random.binomial(8, 0.9, len(STEPS)) / 8,
    "skewed": lambda random: random.exponential(1, len(STEPS)),
}
ROUGH = {
    "heavy tails": lambda random: random.lognormal(0, 1, len(STEPS)),
    "a rare flag": lambda random: random.random(len(STEPS)) < 0.005,
    "stairs": lambda random: 0.5 ** (STEPS // 500),
}


@pytest.mark.parametrize("name", [*HEALTHY, *ROUGH])
def test_a_healthy_curve_adds_next_to_nothing(tmp_path, name):
    for seed in range(3):
        curve = (HEALTHY | ROUGH)[name](np.random.default_rng(seed))
        assert len(points(tmp_path / str(seed), curve)) <= (
            2 if name in HEALTHY else len(STEPS) / 100
        )


@pytest.mark.skipif(
    "TALLYBOARD_EVENT_FILES" not in os.environ,
    reason="TALLYBOARD_EVENT_FILES names no folder of logs",
)
def test_the_losses_of_real_runs_add_next_to_nothing(tmp_path):
    root, curves = Path(os.environ["TALLYBOARD_EVENT_FILES"]), {}
    for run in run_directories(root):
        for _, value in read_values(root / run, torn_tail=True):
            if "loss" in value.tag.lower() and value.HasField("simple_value"):
                curves.setdefault((run, value.tag), []).append(value.simple_value)
    long_ones = [curve for curve in curves.values() if len(curve) >= 20]
    assert long_ones, f"{root} has no loss with 20 points"
    added = [len(points(tmp_path / str(i), curve)) for i, curve in enumerate(curves.values())]
    print(f"{sum(added)} points added to {sum(map(len, curves.values()))} in {len(curves)} curves")
    assert sum(added) <= sum(map(len, curves.values())) / 100
    # A rule that never fires would add nothing too.
    for i, curve in enumerate(long_ones):
        spiked = [*curve, 1000 * (max(map(abs, curve)) + 1)]
        assert len(curve) in points(tmp_path / f"spiked{i}", spiked)


@pytest.mark.parametrize("kind", [float, int, np.float32, torch.tensor, np.asarray])
@pytest.mark.parametrize("step", [6, 40, 333])
@pytest.mark.parametrize("size", [2615, -2615])
def test_a_spike_is_logged_with_the_step_after_it(tmp_path, kind, step, size):
    curve = 10 * noisy(400)
    curve[step] = size
    assert points(tmp_path, curve, kind) == [step, step + 1]
    assert (step, size) in read_scalars(tmp_path / "train", "loss")


def test_a_modest_spike_in_a_steady_loss(tmp_path):
    curve = 2 + (noisy(400) - 2) / 5
    curve[300] = 2.5
    assert points(tmp_path, curve) == [300, 301]


def test_the_cool_down_keeps_peaks_and_much_larger_spikes(tmp_path):
    curve = noisy(600)
    curve[[200, 210, 220, 230, 420]] = 6, 5, 9, 900, 6
    assert points(tmp_path, curve) == [200, 201, 220, 230, 231, 420, 421]


def test_a_curve_that_moves_for_good_is_followed(tmp_path):
    curve = noisy(1000)
    curve[200:] += 50
    assert max(points(tmp_path, curve)) < 240


def test_spikes_can_be_skipped(tmp_path):
    assert points(tmp_path, [*noisy(50), 2615, 2], skip=["spikes"]) == []


def test_a_nested_metric(tmp_path):
    with Monitor(tmp_path) as monitor:
        for step, value in enumerate([*noisy(50), 99]):
            monitor.on_batch_end(step, {"losses": {"aux": value}})
    assert list(logged(tmp_path)["losses/aux"]) == [0, 50]


@pytest.mark.parametrize("announces", [False, True])
def test_the_trace_has_the_rates_and_then_everything(tmp_path, announces):
    model = nn.Sequential(nn.Linear(3, 2))
    optimizer = torch.optim.SGD(model.parameters(), 1)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: step / 1024)
    with Monitor(tmp_path, model, optimizer, distribution_interval=1000) as monitor:
        for step, loss in enumerate([*noisy(50), 2615, *noisy(5)]):
            assert monitor.is_due(step) == (step == 0), "all ranks must still agree"
            if announces:
                monitor.on_batch_start(step)
            model(torch.randn(4, 3)).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
            monitor.on_batch_end(step, {"loss": loss})
    log = logged(tmp_path)
    assert log.pop("learning_rate/0") == {step: step / 1024 for step in (0, 49, 50, 51)}
    assert list(log.pop("loss")) == list(log.pop("_overview/loss")) == [0, 50, 51]
    assert list(log.pop("_overview/_loss")) == [0, 50, 51]
    assert {tuple(steps) for steps in log.values()} == {(0, 51)}
    assert {"activations/0", "gradients/0.bias", "_overview/heat_map"} < set(log)


def test_a_nan_is_news_again_after_a_long_recovery(tmp_path):
    curve = noisy(400)
    curve[[50, 60, 150, *range(300, 400)]] = np.nan
    with pytest.warns(TallyboardWarning) as caught:
        assert points(tmp_path, curve) == [50, 51, 300, 301]
    assert [str(each.message)[:22] for each in caught] == [
        "divergence at step 50:",
        "divergence at step 300",
    ]


@pytest.mark.parametrize("announces", [False, True])
def test_a_roll_back_starts_afresh(tmp_path, announces):
    reports = [*enumerate([*100 * noisy(40), np.nan]), *enumerate([*noisy(9), np.nan], 10)]
    with pytest.warns(TallyboardWarning) as caught, Monitor(tmp_path) as monitor:  # noqa: PT031
        for step, loss in reports:
            if announces:
                monitor.on_batch_start(step)
            monitor.on_batch_end(step, {"loss": loss})
    assert len(caught) == 2
    assert [step for step, _ in read_scalars(tmp_path / "train", "loss")] == [0, 40, 10, 19]


def test_a_metric_that_is_mostly_none(tmp_path):
    monitor = Monitor(tmp_path, summary_interval=10)
    with pytest.warns(TallyboardWarning, match="not NoneType"), monitor:  # noqa: PT031
        for step in range(20):
            monitor.on_batch_end(step, {"rare": 1 if step % 4 == 3 else None})
    assert list(logged(tmp_path)["rare"]) == [3, 11]


@pytest.mark.parametrize("before", [np.nan, 2615])
def test_a_roll_back_ends_the_cool_down(tmp_path, before):
    reports = [*enumerate([*noisy(40), before]), *enumerate([*noisy(30), 50, 2], 10)]
    with warnings.catch_warnings(action="ignore"), Monitor(tmp_path) as monitor:
        for step, loss in reports:
            monitor.on_batch_end(step, {"loss": loss})
    assert [step for step, _ in read_scalars(tmp_path / "train", "loss")] == [0, 40, 10, 40, 41]
