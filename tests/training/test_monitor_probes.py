"""Which layers and optimizers a Monitor sees, and what it says of those that it cannot."""

from collections import OrderedDict
from unittest.mock import Mock

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from tallyboard import TallyboardWarning
from tallyboard._histogram import sharded
from tallyboard._histogram.host import HostReducer
from tallyboard._input import tensors
from tallyboard.training import Monitor
from tallyboard.training._probes import model as modules
from tallyboard.training._probes.hooks import Patch

from support.watching import assert_describes, logged, names_below

EVERY_STEP = {"summary_interval": 1, "distribution_interval": 1}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.mlp = nn.Linear(3, 3, bias=False)

    def forward(self, stream):
        return stream + self.mlp(stream)


@pytest.fixture
def model():
    blocks = nn.Sequential(Block(), Block())
    return nn.Sequential(OrderedDict(embed=nn.Linear(3, 3), blocks=blocks))


@pytest.fixture
def optimizer(model):
    return torch.optim.SGD(model.parameters(), 0.01)


def norm(parameters):
    return torch.cat([p.grad.flatten() for p in parameters]).norm().item()


@pytest.mark.parametrize(
    ("options", "layers", "parameters"),
    [
        ({"exclude": "blocks"}, ["embed"], ["embed.weight", "embed.bias"]),
        ({"include": ["*.bias"]}, [], ["embed.bias"]),
        ({"include": ["blocks.1"]}, ["blocks.1.mlp", "blocks.1"], ["blocks.1.mlp.weight"]),
        ({"include": ["blocks.?"], "exclude": ["*.mlp"]}, ["blocks.0", "blocks.1"], []),
    ],
)
def test_include_and_exclude(tmp_path, model, optimizer, options, layers, parameters):
    with Monitor(tmp_path, model, optimizer, **EVERY_STEP, **options) as monitor:
        (stream := model(torch.randn(2, 3))).sum().backward()
        optimizer.step()
        monitor.on_batch_end(0, {})
    log = logged(tmp_path)
    assert names_below(log, "activations") == layers
    for kind in ("weights", "gradients", "gradient_norm", "weight_std", "update_ratio"):
        assert names_below(log, kind) == parameters
    assert log["total_gradient_norm"][0] == pytest.approx(norm(model.parameters()))
    if "blocks.1" in layers:
        assert_describes(log["activations/blocks.1"][0], stream)


def test_a_pattern_that_matches_nothing_is_named(tmp_path, model, optimizer):
    with Monitor(tmp_path, model, optimizer, include=["embed", "block.*"]) as monitor:
        with pytest.warns(TallyboardWarning, match=r"'block\.\*'.*matches no") as caught:
            monitor.on_batch_end(0, {})
        assert len(caught) == 1
    with pytest.raises(TypeError, match="exclude takes glob patterns"):
        Monitor(tmp_path, model, exclude=[model.embed])


class SharedRelu(nn.Module):
    def __init__(self, reentrant):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(size, size + 1) for size in (3, 4, 5))
        self.relu, self.reentrant, self.outputs = nn.ReLU(), reentrant, []

    def forward(self, values):
        for layer in self.layers:
            if self.reentrant is None:
                values = self.relu(layer(values))
            else:
                values = checkpoint(self.relu, layer(values), use_reentrant=self.reentrant)
            self.outputs.append(values)
        return values


@pytest.mark.parametrize("reentrant", [None, False, True])
@pytest.mark.parametrize(("most", "seen"), [(1, 1), (2, 2), (9, 3)])
def test_later_calls_of_a_shared_layer(tmp_path, reentrant, most, seen):
    model = SharedRelu(reentrant)
    with Monitor(tmp_path, model, include="relu", calls_per_layer=most, **EVERY_STEP) as monitor:
        for _ in range(2):  # The second micro-batch is no later call.
            model(torch.randn(9, 3)).sum().backward()
        monitor.on_batch_end(0, {})
    log, tags = logged(tmp_path), ["relu", "relu/call_2", "relu/call_3"][:seen]
    assert names_below(log, "activations") == tags
    for tag, output in zip(tags, model.outputs, strict=False):
        assert_describes(log[f"activations/{tag}"][0], output)


def test_a_list_of_optimizers(tmp_path, model):
    parts = model.embed, model.blocks
    optimizers = [torch.optim.SGD(part.parameters(), 0.25 * n) for n, part in enumerate(parts, 1)]
    expected = {}
    with Monitor(tmp_path, model, optimizers, summary_interval=2) as monitor:
        for step in range(4):
            # The second optimizer rests at step 2.
            for part, optimizer in list(zip(parts, optimizers, strict=True))[: 1 + (step != 2)]:
                model.zero_grad()
                model(torch.randn(2, 3)).tanh().sum().backward()
                expected[part, step] = [norm([p]) for p in part.parameters()]
                optimizer.step()
            monitor.on_batch_end(step, {})
    log = logged(tmp_path)
    assert (log["learning_rate/0"], log["learning_rate/1"]) == (
        {0: 0.25, 2: 0.25},
        {0: 0.5, 3: 0.5},
    )
    for tag, part, steps in [("embed", 0, (0, 2)), ("blocks.0.mlp", 1, (0, 3))]:
        norms = {step: expected[parts[part], step][0] for step in steps}
        assert log[f"gradient_norm/{tag}.weight"] == pytest.approx(norms)
        assert tuple(log[f"update_ratio/{tag}.weight"]) == steps
    total = torch.tensor(expected[parts[0], 0] + expected[parts[1], 0]).norm().item()
    assert log["total_gradient_norm"] == pytest.approx({0: total})


class HooklessOptimizer:
    """Has what fastai's has. The real one is in tests/frameworks."""

    def __init__(self, parameters):
        self.param_groups = [{"params": list(parameters), "lr": 0.5}]

    def step(self):
        for parameter in self.param_groups[0]["params"]:
            parameter.data -= parameter.grad.mul_(0.5)


def test_an_optimizer_without_hooks(tmp_path, model):
    optimizer = HooklessOptimizer(model.parameters())
    with Monitor(tmp_path, model, optimizer) as monitor:
        model(torch.randn(2, 3)).sum().backward()
        expected = norm(model.parameters())
        optimizer.step()
        monitor.on_batch_end(0, {})
    log = logged(tmp_path)
    assert (log["total_gradient_norm"][0], log["learning_rate/0"][0]) == pytest.approx(
        (expected, 0.5)
    )
    assert "step" not in vars(optimizer)


def test_patches_come_off_in_any_order():
    optimizer, calls = HooklessOptimizer([]), []
    first, second = (
        Patch(optimizer, "step", lambda step, n=n: calls.append(n) or step()) for n in "ab"
    )
    first.remove()
    optimizer.step()
    second.remove()
    assert (calls, "step" in vars(optimizer)) == (["b"], False)


def test_lbfgs_shows_the_gradients_at_the_start_of_its_step(tmp_path, model):
    optimizer, inputs, norms = torch.optim.LBFGS(model.parameters()), torch.randn(9, 3), []

    def closure():
        optimizer.zero_grad()
        (loss := model(inputs).square().mean()).backward()
        norms.append(norm(model.parameters()))
        return loss

    with Monitor(tmp_path, model, optimizer) as monitor:
        monitor.on_batch_end(0, {"loss": optimizer.step(closure)})
    assert len(norms) > 1
    assert logged(tmp_path)["total_gradient_norm"][0] == pytest.approx(norms[0])


@pytest.mark.parametrize("cleared", ["embed", ""])
def test_cleared_gradients_are_no_zeros(tmp_path, model, cleared):
    with Monitor(tmp_path, model, **EVERY_STEP) as monitor:
        model(torch.randn(2, 3)).sum().backward()
        model.get_submodule(cleared).zero_grad(set_to_none=False)
        with pytest.warns(TallyboardWarning, match="cleared.*pass the optimizer"):
            monitor.on_batch_end(0, {})
    log, left = logged(tmp_path), ["blocks.0.mlp.weight", "blocks.1.mlp.weight"] if cleared else []
    assert names_below(log, "gradient_norm") == names_below(log, "gradients") == left
    assert "total_gradient_norm" not in log


def test_the_norm_before_clipping_under_a_scaler(tmp_path, model, optimizer):
    scaler, norms = torch.amp.GradScaler("cpu", init_scale=64), {}
    with Monitor(tmp_path, model, optimizer, summary_interval=2, on_divergence="raise") as monitor:
        for step in range(4):
            optimizer.zero_grad()
            scaler.scale(
                model(torch.randn(2, 3)).sum() * (torch.inf if step == 2 else 1)
            ).backward()
            norms[step] = norm(model.parameters()) / scaler.get_scale()
            monitor.before_clipping(scaler)
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            scaler.step(optimizer)
            scaler.update()
            monitor.on_batch_end(step, {})
    log = logged(tmp_path)
    assert log["total_gradient_norm_before_clipping"] == pytest.approx({0: norms[0], 3: norms[3]})
    assert log["total_gradient_norm"] == pytest.approx({0: 0.5, 3: 0.5})


def warned_tags(caught):
    return sorted(str(warning.message).split("'")[1] for warning in caught)


def test_a_wrapper_whose_forward_is_never_called(tmp_path, model, optimizer):
    def train(directory, **size):
        with Monitor(directory, nn.ModuleDict({"net": model}), optimizer, **EVERY_STEP) as monitor:
            for step in range(3):
                model(torch.randn(2, 3)).sum().backward()
                optimizer.step()
                monitor.on_batch_end(step, {}, **size)

    train(tmp_path / "untold")
    assert "batch_size" not in logged(tmp_path / "untold")
    train(tmp_path, batch_size=2)
    assert {"batch_size", "activations/net.embed"} <= set(logged(tmp_path))


def test_an_idle_optimizer_is_not_blamed_for_anothers_steps(tmp_path, model):
    first, second = (torch.optim.SGD(model.parameters(), rate) for rate in (1e-4, 2e-4))
    with Monitor(tmp_path, model, [first, second], **EVERY_STEP) as monitor:
        for step in range(8):
            model.zero_grad()
            model(torch.randn(2, 3)).sum().backward()
            (first if step < 4 else second).step()
            monitor.on_batch_end(step, {})
    assert list(logged(tmp_path)["learning_rate/1"]) == [4, 5, 6, 7]


def test_an_evaluation_that_bypasses_the_compiled_model_is_explained(tmp_path, model):
    with Monitor(
        tmp_path, torch.compile(model, backend="eager"), distribution_interval=1
    ) as monitor:
        monitor.on_batch_start(0, train=False)
        model(torch.randn(2, 3))
        with pytest.warns(TallyboardWarning, match="'validation/activations'.*same module"):
            monitor.on_batch_end(0, {}, train=False)


@pytest.mark.parametrize("interval", [1, 100])
def test_graph_replays_are_explained(tmp_path, model, optimizer, interval):
    """A replay changes the gradients and the weights, and runs no Python."""
    model(torch.randn(2, 3)).sum().backward()
    intervals = {"summary_interval": interval, "distribution_interval": interval}
    with pytest.warns(TallyboardWarning) as caught:  # noqa: PT031, SIM117
        with Monitor(tmp_path, model, optimizer, **intervals) as monitor:
            for step in range(4):
                for parameter in model.parameters():
                    parameter.data -= parameter.grad
                monitor.on_batch_end(step, {}, batch_size=2)
    assert warned_tags(caught) == ["activations", "gradients"]
    assert all("CUDA graphs" in str(warning.message) for warning in caught)


def test_no_hook_reads_a_tensor_during_a_graph_capture(tmp_path, model, optimizer, monkeypatch):
    with Monitor(tmp_path, model, optimizer, image_interval=1, **EVERY_STEP) as monitor:
        monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
        monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
        monkeypatch.setattr(tensors, "unwrapped", read := Mock())
        monkeypatch.setattr(torch.Tensor, "clone", read)
        model(torch.randn(2, 1, 3, 3)).sum().backward()
        monitor.before_clipping()
        optimizer.step()
        monkeypatch.undo()
    read.assert_not_called()


SECOND_GPU = torch.device("cuda", 1)


def test_memory_and_waits_are_those_of_the_models_gpu(tmp_path, model, monkeypatch):
    monkeypatch.setattr(
        modules.Structure,
        "parameters",
        lambda _: {"w": Mock(device=SECOND_GPU, is_cpu=False, ndim=1)},
    )
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    monkeypatch.setattr(torch.cuda, "synchronize", synchronize := Mock())
    for measure in ("memory_allocated", "max_memory_allocated", "memory_reserved"):
        monkeypatch.setattr(torch.cuda, measure, {None: 10, SECOND_GPU: 11}.get)
    skip = ["weight_statistics", "gradient_norms", "batch_size"]
    with Monitor(tmp_path, model, skip=skip) as monitor:
        monitor.on_batch_end(0, {})
    log = logged(tmp_path)
    assert [log[tag] for tag in log if "cuda" in tag] == [{0: 11}] * 3
    synchronize.assert_called_once_with(SECOND_GPU)


@pytest.mark.parametrize(
    ("backends", "expected"),
    [("cuda:nccl", SECOND_GPU), ("cpu:gloo,cuda:nccl", torch.device("cpu"))],
)
def test_collectives_use_the_models_gpu(monkeypatch, backends, expected):
    sent_to = []
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.distributed, "get_backend_config", lambda _: backends)
    monkeypatch.setattr(torch.distributed, "all_reduce", Mock())
    monkeypatch.setattr(torch.Tensor, "to", lambda self, device: sent_to.append(device) or self)
    sharded.across_ranks(HostReducer, None, [torch.device("cpu"), SECOND_GPU], 0).submit({})
    assert sent_to == [expected]


def test_a_collective_that_times_out_names_the_step(monkeypatch):
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.distributed, "get_backend_config", lambda _: "cpu:gloo")
    monkeypatch.setattr(
        torch.distributed, "all_reduce", Mock(side_effect=RuntimeError("timed out"))
    )
    with pytest.raises(RuntimeError, match="waited at step 70 for the other ranks"):
        sharded.across_ranks(HostReducer, step=70).submit({})


def test_the_batch_size_of_packed_sequences(tmp_path):
    model = nn.GRU(2, 3)
    with Monitor(tmp_path, model, distribution_interval=1) as monitor:
        output, _ = model(nn.utils.rnn.pack_sequence([torch.ones(5, 2), torch.ones(4, 2)]))
        output.data.sum().backward()
        monitor.on_batch_end(0, {})
    log = logged(tmp_path)
    assert (log["batch_size"], log["activations/output"][0].num) == ({0: 2}, 27)
