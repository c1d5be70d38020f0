"""A Monitor follows models and optimizers that change, and takes layers of unusual kinds."""

import dataclasses
import math
from collections import OrderedDict

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune

from tallyboard import TallyboardWarning
from tallyboard.training import Monitor
from tallyboard.training._probes import calls, changes

from support.watching import assert_describes, logged, names_below

EVERY_STEP = {"summary_interval": 1, "distribution_interval": 1}


def network():
    return nn.Sequential(OrderedDict(a=nn.Linear(4, 8), b=nn.Linear(8, 8), c=nn.Linear(8, 1)))


def train_step(model, optimizer, inputs=None):
    optimizer.zero_grad()
    (loss := model(torch.randn(16, 4) if inputs is None else inputs).square().mean()).backward()
    optimizer.step()
    return {"loss": loss}


def hook_count(model, optimizer):
    tables = [optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks]
    tables += [t for m in model.modules() for t in (m._forward_hooks, m._forward_pre_hooks)]
    return sum(map(len, tables))


@pytest.mark.parametrize("options", [{}, {"flight_recorder": 4}, {"inside_compiled": True}])
def test_layers_that_are_replaced_added_or_removed(tmp_path, options):
    model, inputs = network(), torch.randn(16, 4)
    optimizer, old = torch.optim.SGD(model.parameters(), 0), model.b
    with Monitor(tmp_path, model, optimizer, **EVERY_STEP, **options) as monitor:
        for step in range(4):
            if step == 1:
                model.b = nn.Linear(8, 8)
            if step == 2:
                model.add_module("d", nn.Tanh())
            if step == 3:
                del model.d
            monitor.on_batch_end(step, train_step(model, optimizer, inputs))
        assert not old._forward_hooks
    log = logged(tmp_path)
    assert (list(log["activations/b"]), list(log["activations/d"])) == ([0, 1, 2, 3], [2])
    assert_describes(log["activations/b"][1], model[:2](inputs))
    assert not hook_count(model, optimizer)


@pytest.mark.parametrize("calls_the_root", [False, True])
def test_the_recorder_blames_a_layer_that_was_replaced(tmp_path, calls_the_root):
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), 1e-4)
    forward = model if calls_the_root else lambda x: model.c(model.b(model.a(x)))
    monitor = Monitor(tmp_path, model, optimizer, flight_recorder=10)
    with pytest.warns(TallyboardWarning, match="wrong was 'b', at step 12"), monitor:  # noqa: PT031
        for step in range(13):
            monitor.on_batch_start(step)
            if step == (12 if calls_the_root else 5):
                model.b = nn.Linear(8, 8)
            model.b.bias.data[0] = math.nan if step == 12 else 0
            monitor.on_batch_end(step, train_step(forward, optimizer), batch_size=16)


@pytest.mark.parametrize("way", ["function", "list"])
@pytest.mark.parametrize("announces", [False, True])
def test_an_optimizer_that_is_replaced(tmp_path, way, announces):
    model = network()
    optimizers = [first := torch.optim.SGD(model.parameters(), 0.25)]
    given = optimizers if way == "list" else lambda: optimizers[0]
    with Monitor(tmp_path, model, given, summary_interval=2) as monitor:
        for step in range(5):
            if step == 2:
                optimizers[0] = torch.optim.SGD(model.parameters(), 0.125)
            if announces:
                monitor.on_batch_start(step)
            monitor.on_batch_end(step, train_step(model, optimizers[0]))
        assert not hook_count(nn.Module(), first)
    log, late = logged(tmp_path), 2 if announces else 3
    assert log["learning_rate/0"] == {0: 0.25, late: 0.125, 4: 0.125}
    assert list(log["total_gradient_norm"]) == list(log["update_ratio/a.bias"]) == [0, late, 4]


class Mask(nn.Module):
    def forward(self, weight):
        return weight * torch.eye(*weight.shape)


PARAMETRIZATIONS = {
    "weight_norm": parametrizations.weight_norm,
    "spectral_norm": parametrizations.spectral_norm,
    "mask": lambda layer: parametrize.register_parametrization(layer, "weight", Mask()),
    "prune": lambda layer: prune.random_unstructured(layer, "weight", 0.9),
}


@pytest.mark.parametrize("name", PARAMETRIZATIONS)
@pytest.mark.parametrize("options", [{"include": ["*"]}, {"inside_compiled": True}])
def test_a_parametrization_is_no_layer(tmp_path, name, options):
    model = nn.Sequential(PARAMETRIZATIONS[name](nn.Linear(64, 64, bias=False)), nn.Tanh())
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    with Monitor(tmp_path, model, optimizer, **EVERY_STEP, **options) as monitor:
        monitor.on_batch_end(0, train_step(model, optimizer, torch.randn(32, 64)))
    log = logged(tmp_path)
    assert set(names_below(log, "activations")) - {"output"} == {"0", "1"}
    assert names_below(log, "weights") == [name for name, _ in model.named_parameters()]
    assert b"**" not in log["_overview/layers/text_summary"][0].string_val[0]


@dataclasses.dataclass
class Encoded:
    cache: object
    hidden: torch.Tensor


class Encoder(nn.Linear):
    def forward(self, values):
        return Encoded(None, super().forward(values))


class Wrapped(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = Encoder(4, 3)

    def forward(self, values):
        return self.encoder(values).hidden


@pytest.mark.parametrize("compiles", [False, True])
def test_a_layer_that_returns_a_dataclass(tmp_path, compiles):
    torch.compiler.reset()
    plain, inputs = Wrapped(), torch.randn(16, 4)
    model = torch.compile(plain, backend="eager", fullgraph=True) if compiles else plain
    optimizer = torch.optim.SGD(model.parameters(), 0)
    with Monitor(tmp_path, model, optimizer, inside_compiled=compiles, **EVERY_STEP) as monitor:
        monitor.on_batch_end(0, train_step(model, optimizer, inputs))
    assert_describes(logged(tmp_path)["activations/encoder"][0], plain(inputs))


def test_other_outputs_get_one_warning_for_each_type(tmp_path):
    layers = nn.ModuleDict({name: nn.Identity() for name in ("a", "b", "none", "tensor")})
    normal = torch.distributions.Normal(0.0, 1.0)
    monitor = Monitor(tmp_path, layers, distribution_interval=1)
    with pytest.warns(TallyboardWarning, match="return a Normal, such as 'a'") as caught, monitor:  # noqa: PT031
        for step in range(2):
            outputs = normal, (None, normal), [None], torch.ones(2)
            for layer, output in zip(layers.values(), outputs, strict=True):
                layer(output)
            monitor.on_batch_end(step, {})
    assert (len(caught), names_below(logged(tmp_path), "activations")) == (1, ["tensor"])


@pytest.mark.parametrize(
    ("batch", "size"),
    [
        ([torch.ones(3, 4, 5), torch.ones(3, 6, 7)], None),
        ([torch.ones(3, 4, 5)] * 8, None),
        ((torch.ones(9), torch.ones(4)), None),
        ([torch.ones(8, 3, 4, 4), torch.ones(8, 3, 2, 2)], 8),
        ((torch.ones(3, 5), torch.ones(3, 5)), 3),
        (Encoded(None, torch.ones(6, 2)), 6),
    ],
)
def test_a_list_of_samples_has_no_batch_dimension(tmp_path, batch, size):
    model = nn.Identity()
    model.weight = nn.Parameter(torch.ones(1))
    model.weight.grad = torch.ones(1)
    with Monitor(tmp_path, model) as monitor:
        model(batch)
        if size is None:
            with pytest.warns(TallyboardWarning, match="list of samples. Pass batch_size="):
                monitor.on_batch_end(0, {})
        else:
            monitor.on_batch_end(0, {})
    assert logged(tmp_path).get("batch_size", {}).get(0) == size


@pytest.mark.parametrize("options", [{}, {"distribution_interval": 1}, {"on_device": True}])
@pytest.mark.parametrize("dtype", [torch.complex64, torch.complex128])
def test_complex_tensors_are_measured_in_both_parts(tmp_path, options, dtype):
    model, inputs = nn.Linear(4, 3, dtype=dtype), torch.randn(5, 4, dtype=dtype)
    optimizer, before = torch.optim.SGD(model.parameters(), 0.1), model.weight.detach().clone()
    options = {"summary_interval": 1, "flight_recorder": 4, **options}
    monitor = Monitor(tmp_path, model, optimizer, **options)
    with pytest.warns(TallyboardWarning, match="step 1: 'gradients/bias' has 1 NaN"), monitor:  # noqa: PT031
        (output := model(inputs)).abs().mean().backward()
        optimizer.step()
        monitor.on_batch_end(0, {})
        gradient, weight = model.weight.grad.clone(), model.weight.detach().clone()
        total = nn.utils.get_total_norm([p.grad for p in model.parameters()])
        model(inputs).abs().mean().backward()
        torch.view_as_real(model.bias.grad)[0, 1] = math.nan
        optimizer.step()
        monitor.on_batch_end(1, {})
    expected = {
        "gradient_norm/weight": gradient.norm(),
        "flight_recorder/gradient_norm/weight": gradient.norm(),
        "flight_recorder/rms/output": torch.view_as_real(output).square().mean().sqrt(),
        "total_gradient_norm": total,
        "update_ratio/weight": (weight - before).norm() / weight.norm(),
    }
    log = logged(tmp_path)
    for tag, value in expected.items():
        assert log[tag][0] == pytest.approx(value.item(), rel=1e-5), tag


def test_a_complex_leaf_of_a_pytree(tmp_path):
    with Monitor(tmp_path, {"w": np.array([1, complex(1, math.inf)])}) as monitor:  # noqa: SIM117
        with pytest.warns(TallyboardWarning, match="'weights/w' has 0 NaN and 1 infinite"):
            monitor.on_batch_end(0, {})


@pytest.mark.parametrize("fails", ["extra_writers", "hooks", "second optimizer"])
def test_a_constructor_that_raises_leaves_no_hook(tmp_path, fails, monkeypatch):
    model = network()
    optimizer = torch.optim.SGD(model.parameters())
    options = {"flight_recorder": 4, "inside_compiled": True, **EVERY_STEP}
    if fails == "extra_writers":
        options["extra_writers"] = lambda run: [object()]
    elif fails == "hooks":
        monkeypatch.setattr(model.c, "register_forward_hook", None)
    given = [optimizer, "adam"] if fails == "second optimizer" else optimizer
    with pytest.raises(TypeError):
        Monitor(tmp_path, model, given, **options)
    assert not hook_count(model, optimizer)


def test_finding_the_call_of_a_gradient_takes_no_pass_over_all_calls(tmp_path, monkeypatch):
    class Counting(calls._Group):
        looks = 0

        def __getattribute__(self, name):
            Counting.looks += 1
            return super().__getattribute__(name)

    monkeypatch.setattr(calls, "_Group", Counting)
    cell, state, length = nn.Tanh(), torch.ones(2, requires_grad=True), 1000
    options = {"activation_gradients": True, "calls_per_layer": 2, "skip": ["gradient_norms"]}
    with Monitor(tmp_path, nn.ModuleDict({"cell": cell}), **options, **EVERY_STEP) as monitor:
        states = [state := cell(state) for _ in range(length)]
        states[1].retain_grad()
        state.sum().backward()
        monitor.on_batch_end(0, {}, batch_size=1)
    assert Counting.looks < 30 * length
    assert logged(tmp_path)["activation_gradients/cell/call_2"][0].max == states[1].grad.max()


def test_the_copy_of_the_weights_is_made_after_the_closure(tmp_path, monkeypatch):
    model, events, copy = network(), [], changes.WeightsBefore.__init__
    monkeypatch.setattr(
        changes.WeightsBefore, "__init__", lambda *given: events.append("copy") or copy(*given)
    )
    optimizer, before = torch.optim.SGD(model.parameters(), 0.1), model.c.bias.item()

    def closure():
        model(torch.randn(16, 4)).sum().backward()
        events.append("backward")

    with Monitor(tmp_path, model, optimizer) as monitor:
        optimizer.step(closure)
        monitor.on_batch_end(0, {})
    assert events == ["backward", "copy"]
    ratio = abs(1 - before / model.c.bias.item())
    assert logged(tmp_path)["update_ratio/c.bias"] == {0: pytest.approx(ratio)}


def test_an_optimizer_that_moves_the_weights_before_its_closure(tmp_path):
    class Peeking(torch.optim.Optimizer):
        """Takes the gradient a little away from the weights, as SAM does."""

        def step(self, closure):
            [weight] = self.param_groups[0]["params"]
            weight.data += 100
            closure()
            weight.data -= 101

    model = nn.Linear(1, 1, bias=False)
    model.weight.data.fill_(10)
    optimizer = Peeking(model.parameters(), {})
    with Monitor(tmp_path, model, optimizer, summary_interval=2, skip="batch_size") as monitor:
        for step in range(3):
            optimizer.step(lambda: None)
            monitor.on_batch_end(step, {})
    assert logged(tmp_path)["update_ratio/weight"] == pytest.approx({1: 1 / 8, 2: 1 / 7})


def test_a_lazy_layer_that_gets_its_values_in_the_closure(tmp_path):
    model = nn.Sequential(nn.LazyLinear(4), nn.Linear(4, 1))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with Monitor(tmp_path, model, optimizer) as monitor:
        optimizer.step(lambda: model(torch.randn(2, 3)).sum().backward())
        monitor.on_batch_end(0, {})
    assert names_below(logged(tmp_path), "update_ratio") == [n for n, _ in model.named_parameters()]
