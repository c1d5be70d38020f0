"""Activations and their gradients from inside compiled code, against those of an eager model."""

import copy
import math
import pickle
from collections import OrderedDict
from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import (
    CheckpointImpl,
    checkpoint_wrapper,
)

from tallyboard import TallyboardWarning
from tallyboard.training import Monitor
from tallyboard.training._probes import taps

from support.watching import assert_describes, logged, names_below

pytestmark = pytest.mark.slow

DUE = {"summary_interval": 2, "distribution_interval": 2}
LAYERS = [f"blocks.{block}.{name}" for block in range(3) for name in ("up", "relu", "down")]


@pytest.fixture(autouse=True)
def _no_cached_graphs():
    torch.compiler.reset()


def network(in_place=True):
    torch.manual_seed(0)

    def block():
        layers = OrderedDict(up=nn.Linear(4, 8), relu=nn.ReLU(in_place), down=nn.Linear(8, 4))
        return nn.Sequential(layers)

    return nn.Sequential(OrderedDict(blocks=nn.Sequential(*(block() for _ in range(3)))))


def batch(step):
    inputs = torch.randn(2, 5, 4, generator=torch.Generator().manual_seed(step))
    return inputs.requires_grad_()


def train(model, directory=None, watched=None, **options):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    options = {**DUE, "inside_compiled": True, **options}
    monitor = directory and Monitor(directory, watched or model, optimizer, **options)
    with monitor or nullcontext():
        for step in range(4):
            optimizer.zero_grad()
            model(batch(step)).square().mean().backward()
            optimizer.step()
            if monitor:
                monitor.on_batch_end(step, {}, batch_size=2)
    return [parameter.detach() for parameter in model.parameters()]


@pytest.fixture(scope="module")
def truth():
    """{tag: tensor} at step 2, from a model with no hooks and no operation in place."""
    model = network(in_place=False)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for step in range(3):
        optimizer.zero_grad()
        values, outputs = batch(step), {}
        for name in LAYERS:
            values = outputs[name] = model.get_submodule(name)(values)
            values.retain_grad()
        values.square().mean().backward()
        optimizer.step()
    gradients = {f"activation_gradients/{name}": each.grad for name, each in outputs.items()}
    return {f"activations/{name}": each for name, each in outputs.items()} | gradients


def assert_true(directory, truth):
    log = logged(directory)
    for tag, tensor in truth.items():
        assert list(log[tag]) == [0, 2]
        assert_describes(log[tag][2], tensor)


def whole(model, backend):
    return torch.compile(model, backend=backend, fullgraph=True)


def in_place(model, backend):
    for block in model.blocks:
        block.compile(backend=backend, fullgraph=True)
    return model


def checkpointed(model, **options):
    for index, block in enumerate(model.blocks):
        model.blocks[index] = checkpoint_wrapper(block, **options)
    return model


def reentrant(model):
    return checkpointed(model, checkpoint_impl=CheckpointImpl.REENTRANT)


WAYS = {
    "whole": whole,
    "blocks in place": in_place,
    "checkpoints inside": lambda model, backend: whole(checkpointed(model), backend),
    "checkpoints outside": lambda model, backend: checkpointed(in_place(model, backend)),
    "reentrant checkpoints outside": lambda model, backend: reentrant(in_place(model, backend)),
}


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
@pytest.mark.parametrize("way", WAYS)
def test_the_same_histograms_and_weights_from_as_many_graphs(tmp_path, truth, way, backend):
    plain, watched = CompileCounterWithBackend(backend), CompileCounterWithBackend(backend)
    unwatched = train(WAYS[way](network(), plain))
    torch.compiler.reset()
    weights = train(WAYS[way](network(), watched), tmp_path, flight_recorder=4)
    torch.testing.assert_close(weights, unwatched, rtol=0, atol=0)
    assert watched.frame_count == plain.frame_count == (2 if "reentrant" in way else 1)
    assert_true(tmp_path, truth)


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
@pytest.mark.parametrize("way", WAYS)
def test_a_torch_that_cannot_tap_gradients(tmp_path, truth, way, backend, monkeypatch):
    """This is also the test that `make test-versions` runs with such a torch."""
    monkeypatch.setattr(taps, "CAN_TAP_GRADIENTS", False)
    unwatched = train(WAYS[way](network(), backend))
    torch.compiler.reset()
    with pytest.warns(TallyboardWarning, match="'activation_gradients'.*Upgrade torch"):
        weights = train(WAYS[way](network(), backend), tmp_path)
    torch.testing.assert_close(weights, unwatched, rtol=0, atol=0)
    assert_true(tmp_path, {tag: each for tag, each in truth.items() if "gradients" not in tag})
    assert "activation_gradients/blocks.0.up" not in logged(tmp_path)


@pytest.mark.timeout(900)  # With no cache, the C++ compiler takes a minute.
def test_inductor(tmp_path, truth):
    unwatched = train(whole(network(), "inductor"))
    torch.compiler.reset()
    weights = train(whole(network(), counter := CompileCounterWithBackend("inductor")), tmp_path)
    torch.testing.assert_close(weights, unwatched, rtol=0, atol=0)
    assert counter.frame_count == 1
    log = logged(tmp_path)
    for tag, tensor in truth.items():
        found, size = log[tag][2], tensor.square().sum().item()
        assert (found.num, found.sum_squares) == (tensor.numel(), pytest.approx(size, rel=1e-4))


def test_a_monitor_of_the_original_module(tmp_path, truth):
    model, counter = network(), CompileCounterWithBackend("eager")
    train(whole(model, counter), tmp_path, watched=model)
    assert counter.frame_count == 1
    assert_true(tmp_path, truth)


@pytest.mark.parametrize("wrap", [lambda model: model, checkpointed, reentrant])
@pytest.mark.parametrize("inside_compiled", [False, True])
def test_gradients_in_eager_mode(tmp_path, truth, wrap, inside_compiled):
    train(wrap(network()), tmp_path, inside_compiled=inside_compiled, activation_gradients=True)
    assert_true(tmp_path, truth)


@pytest.mark.parametrize("options", [{"inside_compiled": False}, {"activation_gradients": False}])
def test_gradients_are_off(tmp_path, options):
    train(network(), tmp_path, **options)
    assert names_below(logged(tmp_path), "activations") == LAYERS
    assert not names_below(logged(tmp_path), "activation_gradients")


@pytest.mark.parametrize("backend", [None, "aot_eager"])
def test_each_call_of_a_shared_layer_gets_its_own_gradient(tmp_path, backend):
    class Twice(nn.Module):
        def __init__(self):
            super().__init__()
            self.same, self.weight = nn.Flatten(0), nn.Parameter(torch.ones(1))

        def forward(self, values):
            return 3 * self.same(2 * self.same(values * self.weight))

    model = Twice() if backend is None else whole(Twice(), backend)
    options = {"inside_compiled": True, "calls_per_layer": 2, **DUE}
    with Monitor(tmp_path, model, **options) as monitor:
        for factor in (1, 10):
            (factor * model(torch.ones(2, 2))).sum().backward()
        monitor.on_batch_end(0, {})
    log = logged(tmp_path)
    assert [log[f"activation_gradients/same{call}"][0].max for call in ("", "/call_2")] == [6, 3]


@pytest.mark.parametrize("way", ["whole", "blocks in place"])
def test_a_monitor_that_is_made_too_late_says_so(tmp_path, truth, way):
    model = WAYS[way](network(), "eager")
    model(batch(0))
    with pytest.warns(TallyboardWarning, match="compiled before the Monitor was made") as caught:
        train(model, tmp_path / "late")
    assert len(caught) == 1
    torch.compiler.reset()
    model.load_state_dict(WAYS[way](network(), "eager").state_dict())
    train(model, tmp_path / "reset")
    assert_true(tmp_path / "reset", truth)


@pytest.mark.parametrize("guards_hooks", [False, True])
def test_a_twin_that_is_compiled_later(tmp_path, guards_hooks):
    model, twin = whole(network(), "eager"), whole(network(), "eager")
    warning = pytest.warns(TallyboardWarning, match="shares its graph with an unwatched model")
    with (
        torch._dynamo.config.patch(skip_nnmodule_hook_guards=not guards_hooks),
        nullcontext() if guards_hooks else warning,
        Monitor(tmp_path, model, inside_compiled=True, **DUE) as monitor,
    ):
        for step in range(3):
            model(batch(step)).sum().backward()
            monitor.on_batch_end(step, {})
            twin(batch(step))
    assert list(logged(tmp_path)["activations/blocks.0.up"]) == ([0, 2] if guards_hooks else [0])


def test_a_second_monitor_and_none(tmp_path, truth):
    model = whole(network(), "aot_eager")
    start = copy.deepcopy(model.state_dict())
    for name in ("first", "second", None):
        model.load_state_dict(start)
        train(model, name and tmp_path / name)
    assert_true(tmp_path / "first", truth)
    assert_true(tmp_path / "second", truth)


def test_shapes_that_change_and_an_evaluation(tmp_path):
    model = whole(network(), "aot_eager")
    options = {"summary_interval": None, "distribution_interval": 1, "inside_compiled": True}
    with Monitor(tmp_path, model, **options) as monitor:
        for step, rows in enumerate([2, 3, 7]):
            model(torch.randn(rows, 4)).sum().backward()
            monitor.on_batch_end(step, {})
        monitor.on_batch_start(2, train=False)
        with torch.no_grad():
            model(torch.randn(9, 4))
        monitor.on_batch_end(2, {}, train=False)
    tag = "activations/blocks.1.relu"
    assert [each.num for each in logged(tmp_path)[tag].values()] == [16, 24, 56]
    assert logged(tmp_path, "validation")[tag][2].num == 72


def test_the_flight_recorder_sees_inside(tmp_path):
    model = network()
    compiled = whole(model, "aot_eager")
    monitor = Monitor(tmp_path, compiled, inside_compiled=True, flight_recorder=4)
    with pytest.warns(TallyboardWarning, match="was 'blocks.1.down', at step 5"), monitor:  # noqa: PT031
        for step in range(6):
            model.zero_grad()
            model.blocks[1].down.bias.data[0] = math.nan if step == 5 else 0
            (loss := compiled(batch(0)).sum()).backward()
            monitor.on_batch_end(step, {"loss": loss})


def test_copies_and_exports_of_a_tapped_model_are_plain(tmp_path):
    model = network()
    with Monitor(tmp_path, model, inside_compiled=True, **DUE):
        assert b"tallyboard" not in pickle.dumps(model)
        twin = whole(copy.deepcopy(model), "eager")
        assert torch.equal(twin(batch(0)), model(batch(0)))
        for strict in (False, True):
            assert "tallyboard" not in str(
                torch.export.export(model, (batch(0),), strict=strict).graph
            )
    assert not any(m._forward_hooks or m._forward_pre_hooks for m in model.modules())


class Doubling(nn.Module):
    def __init__(self):
        super().__init__()
        self.same, self.weight = nn.Flatten(0), nn.Parameter(torch.ones(1))

    def forward(self, values):
        return 2 * self.same(values * self.weight)


def _two_passes(model, first, second):
    outputs = [model(torch.ones(2, 2, requires_grad=True)).sum() for _ in range(2)]
    for factor, output in zip((first, second), outputs, strict=True):
        if factor:
            (factor * output).backward()


def _twice_backward(model):
    output = model(torch.ones(2, 2, requires_grad=True)).sum()
    (7 * output).backward(retain_graph=True)
    (3 * output).backward()


@pytest.mark.parametrize(
    ("run", "expected"),
    [
        (lambda model: _two_passes(model, 3, 7), [6]),
        (lambda model: _two_passes(model, 3, None), [6]),
        (lambda model: _two_passes(model, None, 7), []),
        (_twice_backward, [6]),
    ],
    ids=["in forward order", "first only", "second only", "twice"],
)
@pytest.mark.parametrize(
    "wrap",
    [
        lambda model: model,
        lambda model: whole(model, "eager"),
        lambda model: whole(model, "aot_eager"),
        checkpoint_wrapper,
        lambda model: checkpoint_wrapper(model, CheckpointImpl.REENTRANT),
        lambda model: checkpoint_wrapper(whole(model, "aot_eager"), CheckpointImpl.REENTRANT),
    ],
    ids=["plain", "eager", "aot", "checkpoint", "reentrant", "reentrant aot"],
)
def test_the_gradient_is_that_of_the_logged_call(tmp_path, wrap, run, expected):
    model = wrap(Doubling())
    with Monitor(tmp_path, model, inside_compiled=True, **DUE) as monitor:
        run(model)
        monitor.on_batch_end(0, {})
    found = logged(tmp_path).get("activation_gradients/same", {})
    assert [histogram.max for histogram in found.values()] == expected


def test_a_gradient_penalty_logs_the_gradient_of_the_loss(tmp_path):
    model, inputs = Doubling(), torch.ones(2, 2, requires_grad=True)
    with Monitor(tmp_path, model, activation_gradients=True, **DUE) as monitor:
        score = model(inputs).sum()
        (slope,) = torch.autograd.grad(score, inputs, create_graph=True)
        (5 * score + slope.square().sum()).backward()
        monitor.on_batch_end(0, {})
    assert logged(tmp_path)["activation_gradients/same"][0].max == 10


@pytest.mark.parametrize("backend", [None, "eager"])
def test_a_vectorized_jacobian_is_left_alone(tmp_path, backend):
    model = Doubling() if backend is None else whole(Doubling(), backend)
    with Monitor(tmp_path, model, inside_compiled=True, **DUE):
        found = torch.autograd.functional.jacobian(model, torch.ones(3), vectorize=True)
    assert torch.equal(found, 2 * torch.eye(3))


def test_the_gradient_of_a_view_that_is_changed_in_place(tmp_path):
    class Viewing(nn.Linear):
        def forward(self, values):
            return super().forward(values).view(2, 1, 3)

    model = nn.Sequential(Viewing(1, 3), nn.ReLU(inplace=True))
    model[0].weight.data, model[0].bias.data = torch.ones(3, 1), torch.tensor([-9.0, 0, 0])
    with Monitor(tmp_path, model, activation_gradients=True, **DUE) as monitor:
        model(torch.ones(2, 1)).sum().backward()
        monitor.on_batch_end(0, {})
    found = logged(tmp_path)["activation_gradients/0"][0]
    assert (found.num, found.sum) == (6, 4)


def test_taps_that_are_captured_in_a_cuda_graph_read_nothing_and_say_so(tmp_path, monkeypatch):
    torch.compiler.reset()
    model = torch.compile(nn.Sequential(nn.Linear(2, 2)), backend="eager", fullgraph=True)
    options = {"inside_compiled": True, "distribution_interval": 1, "skip": ["gradient_norms"]}
    with Monitor(tmp_path, model, flight_recorder=4, **options) as monitor:
        model(torch.ones(1, 2)).sum().backward()
        monitor.on_batch_end(0, {})
        with monkeypatch.context() as capture:
            capture.setattr("tallyboard.training._probes.hooks.is_capturing", lambda: True)
            model(torch.ones(1, 2))
        with pytest.warns(TallyboardWarning) as caught:
            monitor.on_batch_end(1, {})
    assert "torch has put their taps into a CUDA graph" in str(caught[0].message)
    assert list(logged(tmp_path)["activations/0"]) == [0]
