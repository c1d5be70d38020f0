"""What a Monitor with `fingerprint_interval` records."""

import copy
import random
from collections import Counter, OrderedDict
from dataclasses import dataclass
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from tallyboard import TallyboardWarning, _native, reader
from tallyboard._snapshot.rows import Key
from tallyboard.training import Monitor

from support.fingerprints import assert_same, reference, steps_of
from support.watching import NESTEROV, Technique, logged, train

ONLY = {"summary_interval": None, "fingerprint_interval": 1, "activation_gradients": True}


class Net(nn.Module):
    """Has a layer that is called twice and works in place, a buffer, and a transposed output."""

    def __init__(self, run_block=lambda block, x: block(x)):
        super().__init__()
        self.embedding, self.norm = nn.Embedding(9, 4), nn.BatchNorm1d(3)
        self.attention = nn.MultiheadAttention(4, 2, batch_first=True)
        self.up, self.down, self.relu = nn.Linear(4, 6), nn.Linear(6, 4), nn.ReLU(inplace=True)
        self.run_block = run_block

    def block(self, x):
        return self.relu(self.down(self.relu(self.up(x))))

    def forward(self, tokens, mask=None):
        x = self.norm(self.embedding(tokens))
        x = self.run_block(self.block, self.attention(x, x, x)[0])
        return (x if mask is None else x * mask[..., None]).square().mean()


def parts(**options):
    torch.manual_seed(0)
    model = Net(**options)
    return model, torch.optim.AdamW(model.parameters(), 0.01)


def batch():
    return torch.randint(9, (5, 3))


def loop(directory, model, optimizer, steps=range(3), micro_batches=1, **options):
    torch.manual_seed(1)
    with Monitor(directory, model, optimizer, **ONLY | options) as monitor:
        for step in steps:
            for _ in range(micro_batches):
                model(batch()).backward()
            optimizer.step()
            optimizer.zero_grad()
            monitor.on_batch_end(step, {})
    return steps_of(directory)


def kinds(step):
    return [*dict.fromkeys(key.kind for key in step.tensors)]


def names(step, kind):
    return [key.label for key in step.tensors if key.kind == kind]


def assert_same_tensors(found, expected, keys=None):
    assert keys is not None or list(found.tensors) == list(expected.tensors)
    for key in keys or expected.tensors:
        assert_same(found.tensors[key], expected.tensors[key], key)


def test_each_fingerprint_is_that_of_the_right_tensor_at_the_right_moment(tmp_path):
    model, optimizer = parts()
    twin, expected, calls = copy.deepcopy(model), {}, Counter()
    twin.relu.inplace = False

    def note(kind, name, tensor, call=1):
        expected[Key(kind, name, call)] = reference(tensor)

    def hook(name, _module, _inputs, output):
        output = output[0] if isinstance(output, tuple) else output
        calls[name] += 1
        note("activations", name, output, calls[name])
        output.register_hook(partial(note, "activation_gradients", name, call=calls[name]))

    for name, layer in [*twin.named_children(), ("output", twin)]:
        layer.register_forward_hook(partial(hook, name))
    for name, tensor in twin.state_dict().items():
        note("starting_weights", name, tensor)
    tokens, mask = batch(), batch() > 2
    note("inputs", "tokens", tokens), note("inputs", "mask", mask)
    twin(tokens, mask).backward()
    for name, parameter in reversed([*twin.named_parameters()]):
        note("gradients", name, parameter.grad)
    torch.optim.AdamW(twin.parameters(), 0.01).step()
    for name, parameter in twin.named_parameters():
        note("weights", name, parameter)

    [step] = [*one_step(tmp_path, model, optimizer, lambda: model(tokens, mask=mask)).values()]
    assert step.tensors.keys() == expected.keys()
    later = [
        [key for key in each if key.kind != "starting_weights"] for each in (step.tensors, expected)
    ]
    assert later[0] == later[1]
    assert kinds(step)[0] == "starting_weights"
    for key, each in expected.items():
        assert_same(step.tensors[key], each, key)


def one_step(directory, model, optimizer, forward, **options):
    with Monitor(directory, model, optimizer, **ONLY | options) as monitor:
        forward().backward()
        optimizer.step()
        monitor.on_batch_end(0, {})
    return steps_of(directory)


def test_only_due_steps_are_recorded_and_nothing_else_is_logged(tmp_path):
    model, optimizer = parts()
    steps = loop(tmp_path, model, optimizer, range(1, 8), fingerprint_interval=3)
    assert list(steps) == [1, 3, 6]
    assert [kinds(step)[0] for step in steps.values()] == ["starting_weights", "inputs", "inputs"]
    assert logged(tmp_path) == {}
    assert len(reader.layers(tmp_path)["step"]) == 0
    assert not any(m._forward_hooks or m._forward_pre_hooks for m in model.modules())
    assert not optimizer._optimizer_step_pre_hooks


def test_circumstances(tmp_path):
    model, optimizer = parts()
    model.norm.eval()
    first, second, _ = loop(tmp_path / "a", model, optimizer).values()
    assert (
        first.optimizer.items()
        >= {
            "class": "AdamW",
            "group_0/lr": 0.01,
            "group_0/betas/1": 0.999,
            "state/parameters": 0,
            "state/step": 0,
        }.items()
    )
    assert (second.optimizer["state/step"], second.optimizer["state/parameters"]) == (1, 11)
    assert first.modes == {name: name != "norm" for name, _ in model.named_modules()}
    assert (first.environment["torch"], first.environment["autocast"]) == (torch.__version__, None)
    assert (first.forward_passes, first.data_parallel_ranks) == (1, 1)
    changed = [n for n, state in first.random_state.items() if state != second.random_state[n]]
    assert changed == ["torch"]

    random.random(), np.random.rand()
    with torch.autocast("cpu"):
        again = loop(tmp_path / "b", *parts(), range(1))[0]
    changed = [n for n, state in first.random_state.items() if state != again.random_state[n]]
    assert (changed, again.environment["autocast"]) == (["numpy", "python"], "bfloat16")


@dataclass
class Sample:
    image: torch.Tensor
    note: str = ""


def test_inputs_are_named_by_their_argument_and_their_path(tmp_path):
    class Takes(nn.Linear):
        def forward(self, first, *rest, **more):
            return super().forward(first["x"][0]).sum()

    model, x = Takes(2, 2), torch.ones(2)
    optimizer = torch.optim.SGD(model.parameters())
    call = partial(model, {"x": [x, None, x > 0]}, 3, x.long(), extra=(Sample(x),))
    step = one_step(tmp_path, model, optimizer, call)[0]
    assert names(step, "inputs") == ["first.x.0", "first.x.2", "2", "extra.0.image"]
    assert [each.dtype for key, each in step.tensors.items() if key.kind == "inputs"] == [
        *("float32", "bool", "int64", "float32")
    ]


def test_a_loop_that_calls_only_the_parts_has_their_inputs(tmp_path):
    model = nn.ModuleDict({"net": parts()[0], "loss": nn.MSELoss()})
    optimizer = torch.optim.SGD(model.parameters())
    step = one_step(
        tmp_path, model, optimizer, lambda: model.loss(model.net(batch()), torch.ones(()))
    )[0]
    assert names(step, "inputs") == ["net.tokens", "loss.input", "loss.target"]
    assert step.forward_passes == 1


@pytest.mark.parametrize("announces", [False, True])
def test_micro_batches_are_one_step_however_they_are_reported(tmp_path, announces):
    expected = loop(tmp_path / "once", *parts(), range(5), 3, fingerprint_interval=2)
    assert expected[2].forward_passes == 3
    assert Key("activation_gradients", "relu", 6) in expected[2].tensors
    model, optimizer = parts()
    torch.manual_seed(1)
    with Monitor(tmp_path, model, optimizer, **ONLY | {"fingerprint_interval": 2}) as m:
        for step in np.arange(15) / 3:
            if announces:
                m.on_batch_start(int(step))
            model(batch()).backward()
            if step % 1 > 0.5:
                optimizer.step()
                optimizer.zero_grad()
            m.on_batch_end(int(step), {})
    found = steps_of(tmp_path)
    assert list(found) == [0, 2, 4]
    for step, each in found.items():
        assert_same_tensors(each, expected[step])
        assert (each.forward_passes, each.optimizer) == (3, expected[step].optimizer)


@pytest.mark.parametrize("interval", [1, 2])
def test_an_update_after_the_report_belongs_to_that_report(tmp_path, interval):
    expected = loop(tmp_path / "usual", *parts(), range(4))
    model, optimizer = parts()
    torch.manual_seed(1)
    with Monitor(tmp_path, model, optimizer, **ONLY | {"fingerprint_interval": interval}) as m:
        for step in range(4):
            model(batch()).backward()
            m.on_batch_end(step, {})
            optimizer.step()
            optimizer.zero_grad()
    for step in (0, 2):
        assert_same_tensors(steps_of(tmp_path)[step], expected[step])


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_changes_nothing(tmp_path, reentrant):
    expected = loop(tmp_path / "plain", *parts(), micro_batches=2)
    run_block = partial(checkpoint, use_reentrant=reentrant)
    for step, found in loop(tmp_path, *parts(run_block=run_block), micro_batches=2).items():
        assert_same_tensors(found, expected[step])


@pytest.mark.parametrize("inside", [False, True])
def test_compiled_models_have_the_names_of_eager_ones(tmp_path, inside):
    torch._dynamo.reset()
    expected = loop(tmp_path / "eager", *parts(), range(2))
    model, optimizer = parts()
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    for step, found in loop(
        tmp_path, compiled, optimizer, range(2), inside_compiled=inside
    ).items():
        outputs = names(expected[step], "activations") if inside else ["output"]
        assert (names(found, "inputs"), names(found, "activations")) == (["tokens"], outputs)
        assert names(found, "activation_gradients") == outputs[::-1]
        assert_same_tensors(found, expected[step], found.tensors)


@pytest.mark.parametrize("how", ["unreported", "reported", "announced"])
def test_evaluations_are_left_out(tmp_path, how):
    expected = loop(tmp_path / "plain", *parts())
    model, optimizer = parts()
    torch.manual_seed(1)
    with Monitor(tmp_path, model, optimizer, **ONLY) as monitor:

        @torch.no_grad()
        def evaluate():
            if how == "announced":
                monitor.on_batch_start(step, train=False)
            model.eval()(torch.ones(2, 3, dtype=torch.long))
            model.train()
            if how != "unreported":
                monitor.on_batch_end(step, {}, train=False)

        for step in range(3):
            evaluate(), evaluate()
            model(batch()).backward()
            optimizer.step()
            optimizer.zero_grad()
            if how == "unreported":
                evaluate()
            monitor.on_batch_end(step, {})
    for step, found in steps_of(tmp_path).items():
        assert_same_tensors(found, expected[step])
        assert found.modes == expected[step].modes


def test_a_forward_pass_alone_is_recorded(tmp_path):
    model = parts()[0].eval()
    with Monitor(tmp_path, model, **ONLY) as monitor, torch.inference_mode():
        model(batch())
        monitor.on_batch_end(0, {})
    step = steps_of(tmp_path)[0]
    assert kinds(step) == ["starting_weights", "inputs", "activations", "weights"]
    assert names(step, "activations")[-2:] == ["relu/call_2", "output"]


def test_starting_weights_are_those_that_training_starts_from(tmp_path):
    """They are loaded after the Monitor is made, and again for a roll-back."""
    model, optimizer = parts()
    saved = {name: tensor + 1 for name, tensor in model.state_dict().items()}
    with Monitor(tmp_path, model, optimizer, **ONLY) as monitor:
        for step in (0, 1, 2, 1, 2):
            if step == 0 or (step == 1 and optimizer.state[model.up.bias]["step"] == 3):
                model.load_state_dict(saved)
            monitor.on_batch_start(step)
            optimizer.zero_grad()
            model(batch()).backward()
            optimizer.step()
            monitor.on_batch_end(step, {})
    with pytest.warns(TallyboardWarning, match="restart superseded"):
        steps = steps_of(tmp_path)
    assert [each.optimizer["state/step"] for each in steps.values()] == [0, 3, 4]
    assert "starting_weights" not in kinds(steps[2])
    for step in (0, 1):
        for name, tensor in saved.items():
            assert_same(steps[step].tensors[Key("starting_weights", name)], reference(tensor))


def test_two_optimizers_show_their_own_gradients(tmp_path):
    model = nn.Sequential(OrderedDict(a=nn.Linear(2, 2, False), b=nn.Linear(2, 2, False)))
    optimizers = [torch.optim.SGD(model.a.parameters()), torch.optim.Adam(model.b.parameters())]
    with Monitor(tmp_path, model, optimizers, **ONLY | {"fingerprint_interval": 9}) as monitor:
        for step in range(3):
            for optimizer in optimizers:
                model(torch.ones(2)).sum().backward()
                optimizer.step()
                monitor.on_batch_end(step, {})
    [step] = steps_of(tmp_path).values()
    assert names(step, "gradients") == ["a.weight", "b.weight"]
    assert (step.optimizer["0/class"], step.optimizer["1/class"]) == ("SGD", "Adam")


def test_selection_and_the_option_for_gradients_of_outputs(tmp_path):
    step = loop(tmp_path, *parts(), range(1), include=["up"], activation_gradients=False)[0]
    assert {key.layer for key in step.tensors} == {"tokens", "up"}
    assert "activation_gradients" not in kinds(step)


def test_gradients_of_outputs_are_by_default_in_the_first_step_only(tmp_path):
    steps = loop(tmp_path, *parts(), range(5, 8), activation_gradients=None).values()
    assert ["activation_gradients" in kinds(step) for step in steps] == [True, False, False]


TECHNIQUES = {
    "in place, micro-batches": Technique(in_place=True, micro_batches=2),
    "nesterov in a closure": Technique(optimizer=NESTEROV, closure="keyword"),
    "autocast and a scaler": Technique(autocast=True, scales=True),
    "fused and scaled": Technique(
        optimizer=partial(torch.optim.AdamW, fused=True), scales=True, clips=False
    ),
}


@pytest.mark.parametrize("name", TECHNIQUES)
def test_training_and_the_other_logs_stay_the_same(tmp_path, name):
    unwatched, expected = train(TECHNIQUES[name])
    train(TECHNIQUES[name], tmp_path / "without")
    watched, _ = train(TECHNIQUES[name], tmp_path, fingerprint_interval=1)
    torch.testing.assert_close(watched, unwatched, rtol=0, atol=0)
    logs = [logged(each) for each in (tmp_path, tmp_path / "without")]
    logs = [{t: v for t, v in log.items() if not t.startswith(("speed", "memory"))} for log in logs]
    assert logs[0] == logs[1]
    for step, found in steps_of(tmp_path).items():
        for tag, tensor in expected[step].items():
            if isinstance(tensor, torch.Tensor):
                assert_same(found.tensors[Key(*tag.split("/"))], reference(tensor), tag)


def test_a_scaler_does_not_show_in_the_gradients_of_outputs(tmp_path):
    steps = []
    for scales in (False, True):
        train(Technique(scales=scales), tmp_path / str(scales), fingerprint_interval=1)
        steps.append(steps_of(tmp_path / str(scales))[0])
    plain, scaled = (step.tensors[Key("activation_gradients", "first")] for step in steps)
    assert scaled.distance_to(plain) < 1e-6 * plain.norm
    assert steps[1].environment["loss_scale"] == 256


def test_a_tensor_that_is_due_for_a_histogram_is_read_once_for_both(tmp_path, monkeypatch):
    expected = loop(tmp_path / "alone", *parts(), range(4))
    alone, fingerprints = [], _native.fingerprints
    monkeypatch.setattr(_native, "fingerprints", lambda j: alone.extend(j) or fingerprints(j))
    options = {"calls_per_layer": 2, "skip": ["overview"]}
    found = loop(tmp_path, *parts(), range(4), distribution_interval=2, **options)
    for step in expected:
        assert_same_tensors(found[step], expected[step])
    unshared = [
        key
        for step in found.values()
        for key in step.tensors
        if step.step % 2 or key.name == "output" or key.kind in ("inputs", "starting_weights")
    ]
    assert len(alone) == len(unshared)


def test_what_cannot_be_seen_gets_a_warning(tmp_path):
    model, optimizer = parts()
    with Monitor(tmp_path, model, **ONLY) as monitor:
        model(batch()).backward()
        optimizer.zero_grad()
        with pytest.warns(TallyboardWarning, match="gradients have none.*pass the optimizer"):
            monitor.on_batch_end(0, {})
    with Monitor(tmp_path / "meta", model, optimizer, **ONLY) as monitor:
        model.register_buffer("table", torch.empty(3, device="meta"))
        model(batch())
        with pytest.warns(TallyboardWarning, match="starting_weights/table' has none.*meta"):
            monitor.on_batch_end(0, {})


def test_bad_options(tmp_path):
    with pytest.raises(ValueError, match="fingerprint_interval must be at least 1"):
        Monitor(tmp_path, Net(), fingerprint_interval=0)
    with pytest.raises(TypeError, match="fingerprint_interval needs a model"):
        Monitor(tmp_path, fingerprint_interval=1)
