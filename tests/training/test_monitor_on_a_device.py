"""What a Monitor asks of an accelerator, counted by a device that stands in for one."""

import copy
import math
from collections import OrderedDict
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from tallyboard import TallyboardWarning
from tallyboard._snapshot.rows import mean_and_std
from tallyboard.training import Monitor
from tallyboard.training._probes import sizes

from support import stand_in
from support.watching import logged, lost_shares, measured

pytestmark = pytest.mark.slow

PARAMETERS, LAYERS = 7, 5


def network(dtype=torch.float32):
    torch.manual_seed(0)
    layers = OrderedDict(
        embed=nn.Embedding(50, 128),
        up=nn.Linear(128, 256),
        relu=nn.ReLU(),
        norm=nn.LayerNorm(256),
        down=nn.Linear(256, 50),
    )
    return nn.Sequential(layers).to(dtype)


def steps(model, monitor, optimizer, numbers, change=lambda step, loss: loss):
    """Trains, and yields what the device was asked for in each step."""
    words = torch.arange(48).to(next(model.parameters()).device)
    for step in numbers:
        with stand_in.counting() as seen:
            optimizer.zero_grad()
            (loss := model(words).square().mean()).backward()
            monitor.before_clipping()
            optimizer.step()
            monitor.on_batch_end(step, {"loss": change(step, loss), "twice": 2 * loss})
        stand_in.catch_up()
        yield seen


def watched(directory, model, **options):
    optimizer = torch.optim.SGD(model.parameters(), 2**-10)
    return model, Monitor(directory, model, optimizer, **options), optimizer


def assert_same_numbers(ours, expected):
    tags = [tag for tag in expected if not tag.startswith(("speed", "memory"))]
    assert tags == [tag for tag in ours if not tag.startswith(("speed", "memory"))]
    for tag in tags:
        for step, value in expected[tag].items():
            if isinstance(value, float):
                # A deviation comes from two sums, which round it by up to 1e-8 times the mean.
                least = 1e-8 if tag == "weight_std/norm.weight" else 1e-12
                assert ours[tag][step] == pytest.approx(value, rel=1e-5, abs=least), tag
            elif hasattr(value, "bucket"):
                assert list(ours[tag][step].bucket) == list(value.bucket), tag
            else:
                assert ours[tag][step] == value, tag


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("histograms", [False, True])
@stand_in.isolated
def test_what_a_due_step_moves(tmp_path, dtype, histograms):
    options = {"summary_interval": 2, "distribution_interval": 2 if histograms else None}
    options["skip"] = "updates-lost"  # In bfloat16 they are, at this rate.
    on_host = network(dtype)
    for name, model in {
        "device": copy.deepcopy(on_host).to(stand_in.DEVICE),
        "host": on_host,
    }.items():
        _, monitor, _ = parts = watched(tmp_path / name, model, **options)
        with monitor:
            first, idle, due = steps(*parts, range(3))
        if name == "device":
            elements = 2 * sum(p.numel() for p in model.parameters()) + 48 * (128 + 3 * 256 + 50)
            once = histograms * elements * dtype.itemsize
            once += histograms * 8 * (128 + 3 * 256 + 50)  # The peak of each channel.
            for seen in (first, due):
                assert once <= seen.bytes < once + 1000 * PARAMETERS
                assert histograms or seen.waits == 2
            assert idle.waits == 0
    assert_same_numbers(logged(tmp_path / "device"), logged(tmp_path / "host"))


@pytest.mark.parametrize("action", ["warn", "raise"])
@stand_in.isolated
def test_a_nan_between_due_steps_is_found_with_no_wait(tmp_path, action):
    _, monitor, _ = parts = watched(tmp_path, network().to(stand_in.DEVICE), on_divergence=action)
    words = "divergence at step 10: 'loss' is nan"
    caught = pytest.raises(FloatingPointError, match=words) if action == "raise" else None
    with monitor:
        run = steps(*parts, range(20), lambda step, loss: loss * (math.nan if step == 10 else 1))
        assert [next(run).waits for _ in range(11)] == [2] + [0] * 10
        with caught or pytest.warns(TallyboardWarning, match=words):
            list(run)
    assert math.isnan(logged(tmp_path)["loss"][10])


@pytest.mark.parametrize("ending", ["close", "flush", "evaluation", "due step"])
@stand_in.isolated
def test_the_last_metrics_are_not_left_on_the_device(tmp_path, ending):
    _, monitor, _ = parts = watched(tmp_path, network().to(stand_in.DEVICE), summary_interval=31)
    with monitor:
        list(steps(*parts, range(31), lambda step, loss: loss * (1000 if step == 30 else 1)))
        assert list(logged(tmp_path)["loss"]) == [0]
        {
            "close": monitor.close,
            "flush": monitor.flush,
            "evaluation": lambda: monitor.on_batch_end(30, {}, train=False),
            "due step": lambda: list(steps(*parts, [31])),
        }[ending]()
        log = logged(tmp_path)
    later = [31] * (ending == "due step")
    assert list(log["loss"]) == [0, 30, *later]
    assert list(log["learning_rate/0"]) == [0, 29, 30, *later]


@stand_in.isolated
def test_the_flight_recorder_waits_only_to_write(tmp_path):
    logs = {}
    for name, model in {"device": network().to(stand_in.DEVICE), "host": network()}.items():
        _, monitor, _ = parts = watched(tmp_path / name, model, flight_recorder=4)
        with monitor:
            assert not any(seen.waits for seen in list(steps(*parts, range(30)))[1:])
            model.up.bias.data.fill_(100)
            with pytest.warns(TallyboardWarning, match="spike at step 30: .* was 'up', at step 30"):
                list(steps(*parts, range(30, 40), lambda step, loss: loss * 9))
        logs[name] = {t: v for t, v in logged(tmp_path / name).items() if t.startswith("flight")}
    assert len(logs["host"]) == 2 * LAYERS + PARAMETERS + 1
    assert list(logs["host"]["flight_recorder/rms/up"]) == [27, 28, 29, 30]
    assert_same_numbers(logs["device"], logs["host"])


@stand_in.isolated
def test_the_scale_and_a_rate_on_the_device_cost_no_wait(tmp_path):
    class Scaler:
        _scale = torch.tensor(8.0).to(stand_in.DEVICE)

        def is_enabled(self):
            return True

        def get_backoff_factor(self):
            return 0.5

        def get_scale(self):
            return self._scale.item()

    model, scaler = nn.Linear(2, 1, bias=False).to(stand_in.DEVICE), Scaler()
    optimizer = torch.optim.Optimizer(model.parameters(), {"lr": scaler._scale / 64})
    type(optimizer).step = torch.optim.Optimizer.profile_hook_step(lambda self: None)
    waits = []
    with Monitor(tmp_path, model, optimizer, scaler=scaler, summary_interval=3) as monitor:
        for step in range(4):
            model.weight.grad = torch.tensor([[3.0, 4.0]]).to(stand_in.DEVICE) * scaler._scale
            with stand_in.counting() as seen:
                monitor.before_clipping(scaler)
                optimizer.step()
                scaler._scale.mul_(0.5 if step == 1 else 1)
                monitor.on_batch_end(step, {}, batch_size=1)
            waits.append(seen.waits)
    assert waits == [2, 0, 0, 2]
    log = logged(tmp_path)
    assert (log["scaler/loss_scale"], log["scaler/skipped_steps"]) == ({0: 8, 3: 4}, {0: 0, 3: 1})
    assert log["total_gradient_norm_before_clipping"] == {0: 5, 3: 5}
    assert log["learning_rate/0"] == {0: 0.125, 3: 0.125}


@pytest.mark.parametrize("has_float64", [True, False])
@stand_in.isolated
def test_the_shares_are_exact_on_a_device(has_float64):
    stand_in.abilities.float64 = has_float64
    values = torch.randn(5, 1001) * torch.randn(5, 1001).mul(8).exp()
    values[0, :4] = torch.tensor([0, -0.0, math.nan, math.inf])
    found = measured(values.to(stand_in.DEVICE).T).precision
    assert found == (2 / (values.numel() - 1), lost_shares(values))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("is_short_of_memory", [False, True])
@stand_in.isolated
def test_the_measures_take_no_float64_copy_and_fall_back_to_the_host(dtype, is_short_of_memory):
    values = (torch.randn(512, 256) * torch.randn(512, 256).mul(4).exp() + 1).to(dtype)
    there = values.to(stand_in.DEVICE)
    if is_short_of_memory:
        stand_in.abilities.largest_allocation = 100
    with stand_in.counting() as seen:
        found = measured(there, channel_axis=-1)
    expected = measured(values, channel_axis=-1)
    assert seen.largest <= 4 * values.numel()
    assert (found.precision, found.channels) == (expected.precision, expected.channels)
    assert (found.stats.min, found.stats.max) == (expected.stats.min, expected.stats.max)
    for total in ("sum", "sum_squares"):
        assert getattr(found.stats, total) == pytest.approx(
            getattr(expected.stats, total), rel=1e-6
        )


@stand_in.isolated
def test_the_recorder_waits_for_a_scale_that_the_host_needs(monkeypatch):
    gradient, scale = torch.tensor([[6.0], [8.0]]), torch.tensor(2.0).to(stand_in.DEVICE)
    asked, to = [], torch.Tensor.to
    monkeypatch.setattr(torch.Tensor, "to", lambda *a, **k: asked.append(k) or to(*a, **k))
    for each in (gradient, gradient.expand(2, 1).to(torch.complex64)):
        [(norm,)] = sizes.of_gradients({"w": SimpleNamespace(grad=each)}, scale).values()
        assert float(norm) == 5
    assert not any(options.get("non_blocking") for options in asked)


@pytest.mark.parametrize("source", ["metric", "optimizer"])
@stand_in.isolated
def test_with_no_model_the_device_in_use_is_waited_for(tmp_path, source):
    weight, waited = torch.ones(1, device=stand_in.DEVICE), []
    torch.standin.synchronize = waited.append
    optimizer = torch.optim.SGD([weight]) if source == "optimizer" else None
    with Monitor(tmp_path, None, optimizer) as monitor:
        monitor.on_batch_end(0, {"loss": weight if source == "metric" else 1})
    assert waited == [weight.device]


@stand_in.isolated
def test_sums_in_float32_keep_a_narrow_spread_and_extreme_sizes():
    normal = torch.randn(100_000, generator=torch.Generator().manual_seed(0))
    spoiled = normal.index_fill(0, torch.tensor([0, 1]), math.inf) + 5
    for values in (1 + normal / 1e4, -1 + normal / 1e4, normal * 5e37, normal * 1e-41, spoiled):
        found, expected = (measured(each).stats for each in (values.to(stand_in.DEVICE), values))
        assert mean_and_std(found) == pytest.approx(mean_and_std(expected), rel=1e-5, abs=0)
    nothing = measured(torch.full((3,), math.nan).to(stand_in.DEVICE)).stats
    assert (nothing.num, nothing.sum, nothing.sum_squares, nothing.nan_count) == (0, 0, 0, 3)
