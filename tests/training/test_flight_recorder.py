"""What the flight recorder keeps, when it writes, and whom it blames."""

import gc
import math
import tracemalloc
import warnings
from collections import OrderedDict

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from tallyboard import TallyboardWarning, _native
from tallyboard._input import arrays
from tallyboard.training import Monitor

from support.watching import NESTEROV, logged, names_below


class Gain(nn.Module):
    factor = 1.0

    def forward(self, values):
        return values * self.factor


def network():
    layers = OrderedDict(a=nn.Linear(4, 8), gain=Gain(), b=nn.Linear(8, 8), c=nn.Linear(8, 1))
    return nn.Sequential(layers)


def train(monitor, model, optimizer, steps, before=lambda step: None):
    for step in steps:
        before(step)
        optimizer.zero_grad()
        (loss := (model(torch.randn(64, 4)) - 1).square().mean()).backward()
        optimizer.step()
        monitor.on_batch_end(step, {"loss": loss})


@pytest.fixture
def parts():
    return (model := network()), torch.optim.SGD(model.parameters(), 1e-4)


@pytest.mark.parametrize("micro_batches", [1, 3])
@pytest.mark.parametrize("checkpoints", [False, True])
def test_the_numbers_are_those_of_the_last_steps(tmp_path, micro_batches, checkpoints):
    model, expected = network(), {}
    optimizer = NESTEROV(model.parameters(), lr=2**-10)
    call = (lambda x: checkpoint(model, x, use_reentrant=False)) if checkpoints else model
    monitor = Monitor(tmp_path, model, optimizer, flight_recorder=5, exclude=["b"])
    with pytest.warns(TallyboardWarning, match="No watched output"), monitor:  # noqa: PT031
        for step in range(12):
            batches, numbers = torch.randn(micro_batches, 64, 4), {"learning_rate/0": 2**-10}
            with torch.no_grad():
                model(100 * batches)  # An evaluation, which is not recorded.
                for name, end in {"a": 1, "gain": 2, "c": 4}.items():
                    output = model[:end](batches)
                    numbers[f"largest/{name}"] = output.abs().max().item()
                    numbers[f"rms/{name}"] = output.square().mean().sqrt().item()
            optimizer.zero_grad()
            for index, batch in enumerate(batches, 1):
                (call(batch) - 1).square().mean().backward()
                if index == micro_batches:
                    for name in ("a.weight", "a.bias", "c.weight", "c.bias"):
                        norm = model.get_parameter(name).grad.norm().item()
                        numbers[f"gradient_norm/{name}"] = norm
                    optimizer.step()
                    monitor.on_batch_end(step, {"loss": math.nan if step == 9 else 1})
                else:
                    monitor.on_batch_end(step, {})
            expected[step] = numbers
    log = logged(tmp_path)
    assert set(names_below(log, "flight_recorder")) == set(expected[0])
    for tag in expected[0]:
        wanted = {step: pytest.approx(expected[step][tag], rel=1e-5) for step in range(5, 10)}
        assert log[f"flight_recorder/{tag}"] == wanted


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.int32])
@pytest.mark.parametrize("length", [1, 64, 100_001])
@pytest.mark.parametrize("scale", [0, 1e-30, 9, 1e30])
def test_the_native_size(dtype, length, scale):
    values = (torch.randn(length, dtype=torch.float64) * scale).to(dtype)
    for spoiled in (None, math.inf, math.nan) if dtype.is_floating_point else [None]:
        values[length // 2] = values[0] if spoiled is None else spoiled
        for each in (values, values.expand(3, length)):
            wide = each.double()
            expected = wide.abs().max().item(), wide.norm().item(), each.numel()
            found = _native.size_of(arrays.borrow(each))
            assert found == pytest.approx(expected, rel=1e-6, abs=0, nan_ok=True)


def test_a_healthy_run_writes_nothing(tmp_path, parts):
    with Monitor(tmp_path, *parts, flight_recorder=8) as monitor:
        train(monitor, *parts, range(200))
    assert not names_below(logged(tmp_path), "flight_recorder")


@pytest.mark.parametrize("action", ["warn", "raise"])
def test_a_nan_names_the_layer_that_grew_first(tmp_path, parts, action):
    def grow(step):
        parts[0].gain.factor = {20: 100.0, 21: math.inf}.get(step, 1.0)

    words = (
        r"divergence at step 21: 'loss' is nan. The first layer to go wrong was 'gain', at step "
        r"20: its largest output magnitude in steps 17 to 21 was \d\S*, \d\S*, \d\S*, \d\d\d, inf\."
    )
    monitor = Monitor(tmp_path, *parts, flight_recorder=10, on_divergence=action, skip="spikes")
    caught = pytest.raises(FloatingPointError, match=words) if action == "raise" else None
    with caught or pytest.warns(TallyboardWarning, match=words), monitor:
        train(monitor, *parts, range(22), grow)
    log = logged(tmp_path)
    assert list(log["flight_recorder/largest/gain"]) == list(range(12, 22))
    assert b"gain" in log["_overview/warnings/text_summary"][21].string_val[0]
    assert log["_overview/flight_recorder"][21].width


def test_a_spike_and_then_a_nan_write_each_step_once(tmp_path, parts):
    def grow(step):
        parts[0].gain.factor = {40: 30.0, 44: math.nan}.get(step, 1.0)

    monitor = Monitor(tmp_path, *parts, flight_recorder=10)
    with pytest.warns(TallyboardWarning) as caught, monitor:
        train(monitor, *parts, range(45), grow)
    spike, divergence = (str(each.message) for each in caught)
    assert spike.startswith("spike at step 40: 'loss' is")
    assert "'gain', at step 40" in spike
    assert "'gain', at step 44" in divergence
    assert list(logged(tmp_path)["flight_recorder/rms/a"]) == list(range(31, 45))


def test_a_gradient_that_spoils_the_weights_is_blamed_before_the_outputs(tmp_path, parts):
    def spoil(step):
        if step == 20:
            parts[0].b.weight.register_hook(lambda gradient: gradient * math.nan)

    monitor = Monitor(tmp_path, *parts, flight_recorder=10)
    words = "at step 21: 'loss' is nan. .* 'b.weight', at step 20: its gradient norm"
    with pytest.warns(TallyboardWarning, match=words), monitor:
        train(monitor, *parts, range(22), spoil)


@pytest.mark.parametrize(
    ("source", "spoiled_batches"), [("gain", [0, 1]), ("gain", [1]), ("shared", [0, 1])]
)
@pytest.mark.parametrize("factor", [100, math.nan])
def test_a_shared_layer_is_blamed_only_for_its_own_fault(tmp_path, source, spoiled_batches, factor):
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.shared, self.gain = Gain(), Gain()

        def forward(self, values):
            return self.shared(self.gain(self.shared(values)))

    model = Block()
    monitor = Monitor(tmp_path, model, flight_recorder=8, skip=["gradient_norms"])
    with pytest.warns(TallyboardWarning, match=f"go wrong was '{source}'"), monitor:  # noqa: PT031
        for step in range(9):
            for index in range(2):
                is_spoiled = step == 8 and index in spoiled_batches
                model.get_submodule(source).factor = factor if is_spoiled else 1
                model(torch.ones(3))
            monitor.on_batch_end(step, {"loss": math.nan if step == 8 else 1})


@pytest.mark.parametrize("scale", [None, 4.0])
def test_gradients_are_recorded_before_clipping(tmp_path, scale):
    model, scaler = nn.Linear(1, 1), torch.amp.GradScaler("cpu", scale or 1, enabled=bool(scale))
    optimizer = torch.optim.SGD(model.parameters(), 0)
    monitor = Monitor(tmp_path, model, optimizer, flight_recorder=6)
    with pytest.warns(TallyboardWarning, match="'bias', at step 5"), monitor:  # noqa: PT031
        for step in range(6):
            optimizer.zero_grad()
            scaler.scale(model(torch.ones(1)) + 99 * (step == 5) * model.bias).backward()
            monitor.before_clipping(scaler)
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            scaler.step(optimizer)
            scaler.update()
            monitor.on_batch_end(step, {"loss": math.nan if step == 5 else 1})
    assert [*logged(tmp_path)["flight_recorder/gradient_norm/bias"].values()] == [1] * 5 + [100]


@pytest.mark.parametrize(("gain", "loss"), [(100, 0.1), (1, 1.2)])
def test_a_loss_that_falls_or_rises_a_little_gets_no_warning(tmp_path, gain, loss):
    model = Gain()
    with Monitor(tmp_path, model, flight_recorder=8) as monitor:
        for step in range(41):
            model(torch.ones(1) * (gain if step == 40 else 1))
            monitor.on_batch_end(step, {"loss": loss if step == 40 else 1})
    assert logged(tmp_path)["flight_recorder/largest/output"][40] == gain


def test_a_gradient_that_is_rounding_noise_is_not_blamed(tmp_path):
    model = nn.Linear(1, 1)
    monitor = Monitor(tmp_path, model, flight_recorder=6)
    with pytest.warns(TallyboardWarning, match="No watched output"), monitor:  # noqa: PT031
        for step in range(6):
            model.weight.grad = torch.ones(1, 1)
            model.bias.grad = torch.tensor([1e-8 if step == 5 else 1e-10])
            monitor.on_batch_end(step, {"loss": math.nan if step == 5 else 1}, batch_size=1)


def test_a_monitor_that_is_dropped_stops_working(tmp_path, parts):
    def operations():
        with torch.profiler.profile() as profile:
            parts[0](torch.ones(1, 4)).sum().backward()
            parts[1].step()
        parts[1].zero_grad()
        return [event.name for event in profile.events()]

    unwatched = operations()
    monitor = Monitor(tmp_path, *parts, flight_recorder=4, distribution_interval=1)
    assert operations() != unwatched
    del monitor
    assert operations() == unwatched


def test_an_output_that_is_always_infinite_is_not_blamed(tmp_path):
    class Masked(nn.Module):
        def __init__(self):
            super().__init__()
            self.mask, self.rest = nn.Threshold(0, -math.inf), network()

        def forward(self, values):
            return self.rest(self.mask(values).exp())

    model = Masked()
    optimizer = torch.optim.SGD(model.parameters(), 1e-4)
    monitor = Monitor(tmp_path, model, optimizer, flight_recorder=10)
    with pytest.warns(TallyboardWarning, match="go wrong was 'rest.gain'"), monitor:  # noqa: PT031
        train(monitor, model, optimizer, range(20))
        model.rest.gain.factor = math.nan
        train(monitor, model, optimizer, [20])


def test_a_jump_in_a_counter_is_written_without_a_warning(tmp_path, parts):
    with Monitor(tmp_path, *parts, flight_recorder=4) as monitor:
        for step in range(60):
            train(monitor, *parts, [step])
            monitor.on_batch_end(step, {"epoch": 1 + step // 50})
    assert list(logged(tmp_path)["flight_recorder/rms/a"]) == [47, 48, 49, 50]


def test_memory_is_bounded(tmp_path, parts):
    def used():
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    with Monitor(tmp_path, *parts, flight_recorder=8, summary_interval=None) as monitor:
        tracemalloc.start()
        try:
            train(monitor, *parts, range(200))
            before = used()
            train(monitor, *parts, range(200, 600))
            assert used() - before < 100_000, "400 more steps would take 800 kB"
        finally:
            tracemalloc.stop()


def test_an_evaluation_keeps_its_fused_kernel(tmp_path):
    model = nn.Sequential(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)).eval()
    watching = Monitor(tmp_path, model, flight_recorder=4, distribution_interval=1)
    with watching, torch.no_grad(), torch.profiler.profile() as profile:
        model(torch.randn(3, 5, 8))
    assert "aten::_transformer_encoder_layer_fwd" in {event.name for event in profile.events()}
    assert all("_compiled_call_impl" not in vars(module) for module in model.modules())


def test_a_model_that_is_compiled_under_the_recorder_has_one_graph(tmp_path):
    torch.compiler.reset()
    model = nn.Sequential(nn.TransformerEncoderLayer(8, 2, 16, dropout=0), nn.Linear(8, 1))
    inputs = torch.randn(3, 5, 8)
    with Monitor(tmp_path, model, flight_recorder=4, summary_interval=None):
        compiled = torch.compile(model, backend="eager", fullgraph=True)
        assert torch.equal(compiled(inputs), model(inputs))


def test_function_transforms_are_left_alone(tmp_path, parts):
    def jacobians():
        return torch.func.vmap(torch.func.jacrev(parts[0]))(torch.ones(3, 4))

    unwatched = jacobians()
    with Monitor(tmp_path, *parts, flight_recorder=4, distribution_interval=1):
        assert torch.equal(jacobians(), unwatched)


@pytest.mark.parametrize("fused", [False, True])
def test_steps_that_a_scaler_skips_have_no_gradients(tmp_path, fused):
    model, scaler = network(), torch.amp.GradScaler("cpu", init_scale=4)
    optimizer = torch.optim.SGD(model.parameters(), 1e-4, fused=fused)
    monitor = Monitor(tmp_path, model, optimizer, flight_recorder=4)
    with warnings.catch_warnings(action="ignore"), monitor:
        for step in range(4):
            optimizer.zero_grad()
            loss = model(torch.ones(1, 4)).sum() * (math.inf if step == 2 else 1)
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            monitor.on_batch_end(step, {"loss": math.nan if step == 3 else 1})
    assert logged(tmp_path)["flight_recorder/gradient_norm/c.bias"] == {0: 1, 1: 1, 3: 1}


@pytest.mark.parametrize(
    ("model", "steps", "error"),
    [(network(), 2, ValueError), (network(), 1.5, TypeError), (None, 8, TypeError)],
)
def test_bad_options(tmp_path, model, steps, error):
    with pytest.raises(error, match="flight_recorder"):
        Monitor(tmp_path, model, flight_recorder=steps)


@pytest.mark.parametrize("spoiled_batch", [0, 1])
@pytest.mark.parametrize("reports_each", [False, True])
def test_each_announced_micro_batch_belongs_to_its_step(
    tmp_path, parts, spoiled_batch, reports_each
):
    """A trainer's callback announces each micro-batch, and reports only the step."""
    model, optimizer = parts
    monitor = Monitor(tmp_path, *parts, flight_recorder=10)
    words = "step 15: 'loss' is nan. The first layer to go wrong was 'gain', at step 15"
    with pytest.warns(TallyboardWarning, match=words), monitor:  # noqa: PT031
        for step in range(16):
            optimizer.zero_grad()
            total = 0
            for index in range(2):
                monitor.on_batch_start(step)
                model.gain.factor = math.nan if (step, index) == (15, spoiled_batch) else 1
                (loss := model(torch.randn(64, 4)).square().mean()).backward()
                total += loss.item()
                if reports_each and not index:
                    monitor.on_batch_end(step, {})
            optimizer.step()
            monitor.on_batch_end(step, {"loss": total})
    assert math.isfinite(logged(tmp_path)["flight_recorder/largest/gain"][14])


@pytest.mark.parametrize("layer", ["b", "c"])
@pytest.mark.parametrize("step", [7, 9])
@pytest.mark.parametrize("distribution_interval", [None, 10])
def test_without_it_no_layer_is_blamed_for_a_nan_that_has_spread(
    tmp_path, parts, layer, step, distribution_interval
):
    def spoil(now):
        if now == step:
            parts[0].get_submodule(layer).weight.data[0, 0] = math.nan

    intervals = {"summary_interval": 10, "distribution_interval": distribution_interval}
    with pytest.warns(TallyboardWarning) as caught, Monitor(tmp_path, *parts, **intervals) as m:
        train(m, *parts, range(22), spoil)
    [message] = (str(each.message) for each in caught)
    assert message.startswith(f"divergence at step {step}: 'loss' is nan. With flight_recorder=")
    log = logged(tmp_path)
    assert log["not_finite/weights/a.weight"][20] == 32
    for later, text in log.get("_overview/layers/text_summary", {}).items():
        first_row = text.string_val[0].splitlines()[2]
        assert (b"recorder can name its source" in first_row) == (later > 0)
