"""What the Monitor logs of real models, against the same figures computed by torch."""

import copy
import io
import math
import pickle
import weakref
from collections import OrderedDict
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torch._dynamo.testing import CompileCounter
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import (
    CheckpointImpl,
    checkpoint_wrapper,
)

from tallyboard import TallyboardWarning, _native
from tallyboard.training import Monitor
from tallyboard.training._checks.advice import AFTER_NAN_IN_A_LOSS

from support.events import read_scalars, read_values
from support.watching import assert_describes, logged, names_below

EVERY_STEP = {"summary_interval": 1, "distribution_interval": 1}
NAMES = ["first.weight", "first.bias", "norm.weight", "norm.bias", "last.weight", "last.bias"]
LAYERS = ["first", "relu", "norm", "last"]


def network():
    layers = nn.Linear(6, 16), nn.ReLU(inplace=True), nn.LayerNorm(16), nn.Linear(16, 2)
    return nn.Sequential(OrderedDict(zip(LAYERS, layers, strict=True)))


def train_step(model, optimizer, inputs=None):
    loss = model(torch.randn(5, 6) if inputs is None else inputs).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss


def hook_count(model, optimizer):
    tables = [optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks]
    for module in model.modules():
        tables += [module._forward_hooks, module._forward_pre_hooks]
    return sum(map(len, tables))


@pytest.fixture
def model():
    return network()


@pytest.fixture
def optimizer(model):
    return torch.optim.SGD(model.parameters(), 0.1)


@pytest.mark.parametrize("on_device", [False, True])
@pytest.mark.parametrize("distribution_interval", [None, 2])
def test_every_figure(tmp_path, model, on_device, distribution_interval):
    groups = [{"params": model[:3].parameters()}, {"params": model.last.parameters(), "lr": 0.5}]
    # This optimizer adds the momentum to the gradients in place.
    optimizer = torch.optim.SGD(groups, 0.25, momentum=0.9, nesterov=True, foreach=True)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    options = {"distribution_interval": distribution_interval, "on_device": on_device}
    reference = network()
    with Monitor(tmp_path, model, optimizer, summary_interval=2, **options) as monitor:
        for step in range(3):
            reference.load_state_dict(model.state_dict())
            inputs = torch.randn(5, 6)
            loss = train_step(model, optimizer, inputs)
            scheduler.step()
            monitor.on_batch_end(step, {"loss": loss})
    reference(inputs).square().mean().backward()

    log = logged(tmp_path)
    assert all(list(points) == [0, 2] for points in log.values())
    expected = {"loss": loss.item(), "batch_size": 5}
    expected |= {"learning_rate/0": 0.25 / 4, "learning_rate/1": 0.5 / 4}
    for (name, new), old in zip(model.named_parameters(), reference.parameters(), strict=True):
        expected[f"weight_mean/{name}"] = new.double().mean().item()
        expected[f"weight_std/{name}"] = new.double().std(correction=0).item()
        expected[f"gradient_norm/{name}"] = old.grad.norm().item()
        expected[f"update_ratio/{name}"] = ((new - old).norm() / new.norm()).item()
        if distribution_interval:
            assert_describes(log[f"weights/{name}"][2], new)
            assert_describes(log[f"gradients/{name}"][2], old.grad)
    total = nn.utils.clip_grad_norm_(reference.parameters(), math.inf)
    expected["total_gradient_norm"] = total.item()
    assert {tag: log[tag][2] for tag in expected} == pytest.approx(expected, rel=1e-5)
    assert names_below(log, "activations") == (LAYERS if distribution_interval else [])
    for index, name in enumerate(names_below(log, "activations")):
        assert_describes(log[f"activations/{name}"][2], reference[: index + 1](inputs))


SWITCHES = {
    "metrics": {"loss"},
    "learning_rates": {"learning_rate"},
    "weight_statistics": {"weight_mean", "weight_std"},
    "gradient_norms": {"gradient_norm", "total_gradient_norm"},
    "update_ratios": {"update_ratio", "unchanged_share"},
    **{n: {n} for n in ("batch_size", "speed", "memory", "weights", "gradients", "activations")},
}


@pytest.mark.parametrize("switch", SWITCHES)
@pytest.mark.parametrize("alone", [False, True])
def test_switches(tmp_path, model, optimizer, switch, alone):
    skip = {"overview"} | (set(SWITCHES) - {switch} if alone else {switch})
    with Monitor(tmp_path, model, optimizer, skip=skip, **EVERY_STEP) as monitor:
        monitor.on_batch_end(0, {"loss": train_step(model, optimizer)})
    expected = set().union(*(tags for name, tags in SWITCHES.items() if name not in skip))
    assert {tag.partition("/")[0] for tag in logged(tmp_path)} == expected


@pytest.fixture
def passes(monkeypatch):
    """Gains an entry for each array that the native module reads."""
    arrays, one, many, measure = [], _native.reduce, _native.reduce_all, _native.measure
    monkeypatch.setattr(_native, "measure", lambda jobs: arrays.extend(jobs) or measure(jobs))
    monkeypatch.setattr(_native, "reduce", lambda *job: arrays.append(job) or one(*job))
    monkeypatch.setattr(_native, "reduce_all", lambda js: arrays.extend(js) or many(js))
    return arrays


def test_statistics_take_no_pass_of_their_own(tmp_path, model, optimizer, passes):
    with Monitor(tmp_path, model, optimizer, skip="update_ratios", **EVERY_STEP) as monitor:
        monitor.on_batch_end(0, {"loss": train_step(model, optimizer)})
    assert len(passes) == 2 * len(NAMES) + len(LAYERS)
    assert names_below(logged(tmp_path), "weight_std") == NAMES


@pytest.mark.parametrize("last_step", [9, 10])
def test_validation_never_repeats_a_training_log(tmp_path, model, optimizer, passes, last_step):
    intervals = {"summary_interval": 10, "distribution_interval": 10}
    with Monitor(tmp_path, model, optimizer, **intervals) as monitor:
        for step in range(11):
            monitor.on_batch_end(step, {"loss": train_step(model.train(), optimizer)})
            if step == last_step:
                before = len(passes), len(read_values(tmp_path / "train"))
                for _ in range(20):
                    with torch.no_grad():
                        loss = model.eval()(torch.randn(7, 6)).mean()
                    monitor.on_batch_end(10, {"loss": loss}, train=False)
                assert (len(passes), len(read_values(tmp_path / "train"))) == before
    log = logged(tmp_path)
    assert all(list(points) == [0, 10] for points in log.values())
    assert (log["activations/last"][10].num, log["batch_size"][10]) == (5 * 2, 5)
    assert len(read_values(tmp_path / "validation")) == 1


def test_a_careless_evaluation_is_not_taken_for_training(tmp_path, model, optimizer):
    with Monitor(tmp_path, model, optimizer, **EVERY_STEP) as monitor:
        monitor.on_batch_end(0, {"loss": model(torch.randn(7, 6)).mean()}, train=False)
        with torch.no_grad():
            model(torch.randn(9, 6))
        monitor.on_batch_end(0, {"loss": train_step(model, optimizer)})
    log = logged(tmp_path)
    assert (log["activations/last"][0].num, log["batch_size"][0]) == (5 * 2, 5)


def test_layer_norm_weights_show_a_shape(tmp_path):
    norm = nn.LayerNorm(4096)
    nn.init.normal_(norm.weight, 1, 0.001)
    for run, bins in [("fitted", {}), ("default", {"bins": "tensorflow"})]:
        skip = ["gradients", "gradient_norms"]
        with Monitor(tmp_path / run, norm, skip=skip, **bins, **EVERY_STEP) as monitor:
            monitor.on_batch_end(0, {})
    assert np.count_nonzero(logged(tmp_path / "fitted")["weights/weight"][0].bucket) > 80
    assert np.count_nonzero(logged(tmp_path / "default")["weights/weight"][0].bucket) <= 2


@pytest.mark.parametrize(
    ("step_of", "at"),
    [(lambda i: i // 3, 4), (lambda i: (i + 1) // 3, 4), (lambda i: i, 5)],
    ids=["counted after the report", "counted before it", "counting micro-batches"],
)
def test_gradient_accumulation(tmp_path, model, optimizer, step_of, at):
    norms = {}
    with Monitor(tmp_path, model, optimizer, summary_interval=4) as monitor:
        for index in range(18):
            model(torch.randn(5, 6)).square().mean().backward()
            if index % 3 == 2:
                norms[step_of(index)] = model.first.weight.grad.norm().item()
                optimizer.step()
                optimizer.zero_grad()
            monitor.on_batch_end(step_of(index), {})
    log = logged(tmp_path)
    points = log["gradient_norm/first.weight"]
    assert at in points
    assert points == pytest.approx({step: norms[step] for step in points})
    assert list(log["update_ratio/first.weight"]) == list(points)


def test_a_due_step_that_could_not_be_foreseen(tmp_path, model, optimizer):
    with Monitor(tmp_path, model, optimizer, distribution_interval=10) as monitor:
        for step in (0, 1, 2, 12, 13, 14):
            monitor.on_batch_end(step, {"loss": train_step(model, optimizer)})
    log = logged(tmp_path)
    assert list(log["weights/last.bias"]) == [0, 12]
    assert list(log["gradients/last.bias"]) == list(log["activations/last"]) == [0, 13]


def test_the_batch_size_of_accumulated_batches(tmp_path, model):
    with Monitor(tmp_path, model) as monitor:
        for _ in range(3):
            model(input=torch.randn(5, 6)).mean().backward()
        monitor.on_batch_end(0, {})
    log = logged(tmp_path)
    assert log["batch_size"] == {0: 15}
    assert log["speed/samples_per_second"][0] == pytest.approx(15 / log["speed/step_seconds"][0])


@pytest.mark.parametrize("fused", [False, True])
def test_grad_scaler(tmp_path, model, fused):
    optimizer = torch.optim.Adam(model.parameters(), fused=fused)
    scaler, norms = torch.amp.GradScaler("cpu", init_scale=1024), []
    with Monitor(tmp_path, model, optimizer, summary_interval=2, on_divergence="raise") as monitor:
        for step in range(4):
            scaler.scale(model(torch.randn(5, 6)).square().mean()).backward()
            norms.append(model.last.weight.grad.norm().item() / scaler.get_scale())
            if step == 2:  # An overflow, which the scaler deals with by skipping the step.
                model.first.weight.grad[0, 0] = math.inf
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            monitor.on_batch_end(step, {})
    points = logged(tmp_path)["gradient_norm/last.weight"]
    assert points == pytest.approx({0: norms[0], 3: norms[3]})


def test_gradients_made_by_a_closure(tmp_path, model, optimizer):
    with Monitor(tmp_path, model, optimizer) as monitor:
        optimizer.step(lambda: model(torch.randn(5, 6)).square().mean().backward())
        norm = model.last.weight.grad.norm().item()
        optimizer.zero_grad()
        monitor.on_batch_end(0, {})
    assert logged(tmp_path)["gradient_norm/last.weight"] == pytest.approx({0: norm})


def test_zeroed_gradients_without_the_optimizer_are_explained(tmp_path, model, optimizer):
    with Monitor(tmp_path, model) as monitor:
        train_step(model, optimizer)
        with pytest.warns(TallyboardWarning, match="pass the optimizer"):
            monitor.on_batch_end(0, {})


def test_frozen_tied_sparse_and_lazy_parameters(tmp_path):
    model = nn.Sequential(
        nn.Embedding(9, 4, sparse=True), nn.Linear(4, 4), nn.Linear(4, 4), nn.LazyLinear(2)
    )
    model[2].weight = model[1].weight
    model[1].bias.requires_grad_(False)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with Monitor(tmp_path, model, optimizer, **EVERY_STEP) as monitor:
        monitor.on_batch_end(0, {"loss": train_step(model, optimizer, torch.tensor([1, 2]))})
    log, trained = logged(tmp_path), ["0.weight", "1.weight", "2.bias", "3.weight", "3.bias"]
    assert names_below(log, "weights") == [name for name, _ in model.named_parameters()]
    assert names_below(log, "gradients") == names_below(log, "update_ratio") == trained
    assert log["gradients/0.weight"][0].num == 36


@pytest.mark.parametrize("on_device", [False, True])
@pytest.mark.parametrize("kind", [CheckpointImpl.REENTRANT, CheckpointImpl.NO_REENTRANT])
def test_activation_checkpointing(tmp_path, model, optimizer, kind, on_device):
    inputs = torch.randn(5, 6)
    expected = model[:3](inputs)
    model.norm = checkpoint_wrapper(model.norm, kind)
    with Monitor(tmp_path, model, optimizer, on_device=on_device, **EVERY_STEP) as monitor:
        monitor.on_batch_end(0, {"loss": train_step(model, optimizer, inputs)})
    log = logged(tmp_path)
    assert (names_below(log, "gradients"), names_below(log, "activations")) == (NAMES, LAYERS)
    assert_describes(log["activations/norm"][0], expected)


@pytest.mark.parametrize("way", ["wrapper", "original", "in place", "one layer"])
def test_compile_keeps_one_graph_and_clean_names(tmp_path, model, optimizer, way):
    torch.compiler.reset()
    counter, watched, called = CompileCounter(), model, model
    options = {"backend": counter, "fullgraph": True}
    if way == "in place":
        model.compile(**options)
    elif way == "one layer":
        model.first = torch.compile(model.first, **options)
    else:
        called = torch.compile(model, **options)
        watched = called if way == "wrapper" else model
    intervals = {"summary_interval": 2, "distribution_interval": 4}
    blind = pytest.warns(TallyboardWarning, match="not.* seen|no layer was seen")
    monitor = Monitor(tmp_path, watched, optimizer, **intervals)
    with blind if way == "original" else nullcontext(), monitor:
        for step in range(40):
            monitor.on_batch_end(step, {"loss": train_step(called, optimizer)})
    log = logged(tmp_path)
    assert counter.frame_count <= (2 if way == "original" else 1)
    assert names_below(log, "weights") == names_below(log, "gradients") == NAMES
    seen = {"original": [], "one layer": LAYERS}.get(way, ["output"])
    assert names_below(log, "activations") == seen
    assert all(len(log[f"activations/{name}"]) == 10 for name in seen)


@pytest.mark.parametrize("on_device", [False, True])
def test_training_is_unchanged(tmp_path, on_device):
    def train(**options):
        torch.manual_seed(1)
        layer = nn.TransformerEncoderLayer(6, 2, 8, dropout=0.2)
        model = nn.Sequential(layer, nn.BatchNorm1d(6), network())
        optimizer = torch.optim.AdamW(model.parameters())
        watched = (model, optimizer) if options else ()
        with Monitor(tmp_path, *watched, **options) as monitor:
            for step in range(5):
                monitor.on_batch_end(step, {"loss": train_step(model, optimizer)})
        return model.state_dict(), torch.get_rng_state()

    torch.testing.assert_close(train(on_device=on_device, **EVERY_STEP), train(), rtol=0, atol=0)
    assert "activations/0.self_attn" in {value.tag for _, value in read_values(tmp_path / "train")}


@pytest.mark.parametrize(("skip", "staying"), [(["spikes"], 0), ([], 1)])
def test_hooks_exist_only_for_due_steps(tmp_path, model, optimizer, skip, staying):
    intervals, hooked = {"summary_interval": 4, "distribution_interval": 4, "skip": skip}, []
    with Monitor(tmp_path, model, optimizer, **intervals) as monitor:
        for step in range(16):
            hooked.append(hook_count(model, optimizer) > staying)
            monitor.on_batch_end(step, {"loss": train_step(model, optimizer)})
        assert hook_count(model, optimizer)
    # The first six steps are inspected for mistakes.
    assert hooked == [True] * 6 + [False] * 2 + [True, False, False, False] * 2
    assert not hook_count(model, optimizer)


def test_no_tensor_is_kept(tmp_path, model, optimizer):
    with Monitor(tmp_path, model, optimizer, **EVERY_STEP), torch.enable_grad():
        output = model(torch.randn(5, 6))
        output.sum().backward()
        optimizer.step()
        storages = [weakref.ref(t.untyped_storage()) for t in (output, model.last.weight.grad)]
        optimizer.zero_grad()
        del output
        assert [storage() for storage in storages] == [None, None]


def test_a_copy_of_the_model_is_not_watched(tmp_path, model, optimizer):
    with Monitor(tmp_path, model, optimizer, **EVERY_STEP) as monitor:
        assert b"tallyboard" not in pickle.dumps(model)
        for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
            other(torch.randn(9, 6))
        monitor.on_batch_end(0, {"loss": train_step(model, optimizer)})
    log = logged(tmp_path)
    assert (log["activations/last"][0].num, log["batch_size"][0]) == (5 * 2, 5)


def test_input_images(tmp_path):
    model, images = nn.Conv2d(3, 2, 1), torch.randint(256, (10, 3, 4, 5))
    images[0, 0, 0, :2] = torch.tensor([0, 255])
    with Monitor(tmp_path, model, image_interval=3) as monitor:
        for step in range(7):
            model(images / 64 - 2).sum().backward()
            monitor.on_batch_end(step, {})
    points = logged(tmp_path)["inputs"]
    assert list(points) == [0, 3, 6]
    shown = np.asarray(Image.open(io.BytesIO(points[3].encoded_image_string)), int)
    assert np.abs(shown - torch.cat(list(images[:8]), 2).permute(1, 2, 0).numpy()).max() <= 1


def test_inputs_that_are_not_images(tmp_path, model, optimizer):
    with Monitor(tmp_path, model, optimizer, image_interval=1) as monitor:
        train_step(model, optimizer)
        with pytest.warns(TallyboardWarning, match="no images"):
            monitor.on_batch_end(0, {})


def diverge(monitor, model, optimizer):
    with monitor:
        for step in range(5):
            if step == 2:
                model.norm.bias.data[3] = math.nan
            monitor.on_batch_end(step, {"loss": train_step(model, optimizer)})


@pytest.mark.parametrize("on_device", [False, True])
def test_divergence_names_the_first_tensor_once(tmp_path, model, optimizer, on_device):
    monitor = Monitor(tmp_path, model, optimizer, on_device=on_device, **EVERY_STEP)
    with pytest.warns(TallyboardWarning) as caught:
        diverge(monitor, model, optimizer)
    message = "divergence at step 2: 'activations/norm' has 5 NaN and 0 infinite values"
    assert [str(warning.message) for warning in caught] == [f"{message}. {AFTER_NAN_IN_A_LOSS}"]
    log = logged(tmp_path)
    assert log["not_finite/weights/last.weight"] == {2: 32, 3: 32, 4: 32}
    assert log["activations/norm"][2].num == 75
    assert math.isnan(log["total_gradient_norm"][2])


def test_divergence_raises_on_request_after_writing(tmp_path, model, optimizer):
    monitor = Monitor(tmp_path, model, optimizer, on_divergence="raise", **EVERY_STEP)
    with pytest.raises(FloatingPointError, match="step 2: 'activations/norm'"):
        diverge(monitor, model, optimizer)
    assert [step for step, _ in read_scalars(tmp_path / "train", "loss")] == [0, 1, 2]
    assert not hook_count(model, optimizer)


def test_a_huge_constant_does_not_end_the_run(tmp_path, model, optimizer):
    with Monitor(tmp_path, model, optimizer, **EVERY_STEP) as monitor:
        train_step(model, optimizer)
        nn.init.constant_(model.last.bias, 1e30)
        monitor.on_batch_end(0, {})
    assert sum(logged(tmp_path)["weights/last.bias"][0].bucket) == 2


def test_a_tensor_without_values_is_skipped(tmp_path, model, optimizer):
    model.last.offloaded = nn.Parameter(torch.ones(2, device="meta"))
    with Monitor(tmp_path, model, optimizer, skip="update_ratios") as monitor:
        train_step(model, optimizer)
        with pytest.warns(TallyboardWarning, match=r"weights/last\.offloaded.*meta"):
            monitor.on_batch_end(0, {})
    assert names_below(logged(tmp_path), "weight_mean") == NAMES
