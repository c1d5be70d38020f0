"""`tallyboard diff` on runs with fingerprints."""

import json
import math
from collections import OrderedDict

import pytest
import torch
from torch import nn

from tallyboard import reader
from tallyboard.training import Monitor

from support.commands import tallyboard

pytestmark = pytest.mark.filterwarnings("ignore::tallyboard.TallyboardWarning")


def network(seed=0, width=32):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(8, width), nn.LayerNorm(width), nn.GELU(), nn.Linear(width, 4))


def batch_of(step):
    return torch.randn(16, 8, generator=torch.Generator().manual_seed(step))


def train(
    directory,
    model=None,
    steps=range(3),
    optimizer=None,
    interval=1,
    parts=1,
    loss_of=lambda output: output.square().mean(),
    before_step=lambda step: None,
    metrics=lambda step: {},
    **options,
):
    model = network() if model is None else model
    optimizer = optimizer or torch.optim.Adam(model.parameters())
    with Monitor(directory, model, optimizer, fingerprint_interval=interval, **options) as monitor:
        for step in steps:
            monitor.on_batch_start(step)
            for part in batch_of(step).chunk(parts):
                loss = loss_of(model(part.to(next(model.parameters()).dtype))) / parts
                loss.backward()
            before_step(step)
            optimizer.step()
            optimizer.zero_grad()
            monitor.on_batch_end(step, {"loss": loss})
            monitor.log(step, metrics(step))
    return directory


def with_output(layer, alter, model=None):
    """A network in which a layer's output is altered."""
    model = network() if model is None else model
    forward = model[layer].forward
    model[layer].forward = lambda x: alter(forward(x))
    return model


def rounded_otherwise():
    return with_output(0, lambda y: y * 3 / 3)


def last_bit_up(tensor):
    return tensor * (1 + 2**-22)


def where(result):
    return result.verdict, result.step, result.kind, result.name


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return train(tmp_path_factory.mktemp("plain"))


def test_identical(plain, tmp_path):
    again = train(tmp_path)
    for b in again, again / "train", *(again / "train").iterdir():
        status, out, err = tallyboard("diff", plain, b, "--exact")
        assert (status, err) == (0, "")
        assert out.startswith("identical: ")
        assert "tensors of 3 steps (0 to 2)" in out


def test_rounding_names_the_first_tensor_and_what_it_could_hide(plain, tmp_path):
    b = train(tmp_path, rounded_otherwise())
    result = reader.diff(plain, b)
    assert where(result) == ("rounding", 0, "activations", "0")
    assert result.could_hide["activations"] < 1e-4
    assert result.could_hide["gradients"] < 0.02
    assert "could hide a bug that changes an output by up to 0.00" in str(result)
    assert tallyboard("diff", plain, b).status == 0
    assert where(reader.diff(plain, b, exact=True)) == ("different", 0, "activations", "0")


def test_different_shows_the_errors_around_the_change(plain, tmp_path):
    b = train(tmp_path, with_output(2, lambda y: y * 1.01, rounded_otherwise()))
    status, out, _ = tallyboard("diff", plain, b)
    lines = out.splitlines()
    assert (status, lines[0]) == (1, "different: first at step 0, in the output of 2")
    [marked] = [number for number, line in enumerate(lines) if line.startswith(">")]
    assert "output of 1" in lines[marked - 1]
    assert "B is A times 1.01" in lines[marked]
    assert "output of 3" in lines[marked + 1]
    result = json.loads(tallyboard("diff", plain, b, "--json").out, parse_constant=pytest.fail)
    assert result == reader.diff(plain, b)
    assert result["error"] == pytest.approx(0.01, rel=0.4)
    assert result["points"][result["index"] - 1]["error"] < 1e-6


def test_float64_is_rounding(plain, tmp_path):
    assert reader.diff(plain, train(tmp_path, network().double())).verdict == "rounding"


def test_other_starting_weights(plain, tmp_path):
    result = reader.diff(plain, train(tmp_path, network(seed=1)))
    assert where(result) == ("different", 0, "weights", "0.weight")
    assert result.starting_weights == ["0.weight", "0.bias", "3.weight", "3.bias"]


def test_a_changed_shape(plain, tmp_path):
    result = reader.diff(plain, train(tmp_path, network(width=33)))
    assert (result.verdict, result.error) == ("different", None)
    assert "shape [32, 8] in A, [33, 8] in B" in str(result)


def test_nan_in_one_run(plain, tmp_path):
    b = train(tmp_path, with_output(2, lambda y: y.index_fill(0, torch.tensor(0), math.nan)))
    assert where(result := reader.diff(plain, b)) == ("different", 0, "activations", "2")
    assert "NaN or infinite values: 0 in A, 32 in B" in str(result)


def test_layers_and_steps_of_one_run_are_listed(plain, tmp_path):
    b = train(tmp_path / "b", network().append(nn.Identity()), range(5))
    result = reader.diff(plain, b)
    assert (result.verdict, result.only_in_a, result.only_in_b) == ("identical", [], ["4"])
    assert "2 fingerprinted steps only in B (steps 3 to 4)" in result.not_compared
    assert "1 layer output only in B: 4" in result.not_compared
    result = reader.diff(b, train(tmp_path / "c", steps=range(5), interval=2))
    assert "2 fingerprinted steps only in A (steps 1 and 3)" in result.not_compared


def test_a_wrapper_is_ignored(plain, tmp_path):
    b = train(tmp_path, torch.compile(network(), backend="eager"))
    result = reader.diff(plain, b)
    assert (result.verdict, result.only_in_b) == ("identical", [])


def test_an_outer_module_is_ignored(plain, tmp_path):
    wrapped = train(tmp_path, nn.Sequential(OrderedDict(model=with_output(2, torch.neg))))
    for runs in (plain, wrapped), (wrapped, plain):
        assert where(reader.diff(*runs)) == ("different", 0, "activations", "2")


def test_a_bug_in_a_compiled_model_says_how_to_see_the_layers(plain, tmp_path):
    b = train(tmp_path, torch.compile(with_output(2, torch.neg), backend="eager"))
    assert where(result := reader.diff(plain, b)) == ("different", 0, "activations", "output")
    assert "inside_compiled=True" in result.hints[0]


def test_many_unseen_layers_may_add_up_their_rounding(tmp_path):
    def run(name, is_narrow):
        torch.manual_seed(0)
        block = lambda: (nn.Linear(8, 8), nn.BatchNorm1d(8), nn.ReLU())  # noqa: E731
        model = nn.Sequential(*(layer for _ in range(8) for layer in block()))
        model.forward = torch.autocast("cpu", enabled=is_narrow)(model.forward)
        return train(tmp_path / name, model, range(1), include="output")

    result = reader.diff(run("a", False), run("b", True))
    assert where(result) == ("rounding", 0, "activations", "output")
    assert result.error > 0.03


def test_a_learning_rate_shows_in_the_update(plain, tmp_path):
    model = network()
    b = train(tmp_path, model, optimizer=torch.optim.Adam(model.parameters(), 2e-3))
    assert where(result := reader.diff(plain, b)) == ("different", 0, "weights", "0.weight")
    assert "optimizer/group_0/lr: 0.001 in A, 0.002 in B" in str(result)


def test_a_setting_that_has_yet_to_show(plain, tmp_path):
    model = network()
    b = train(tmp_path, model, optimizer=torch.optim.Adam(model.parameters(), betas=(0.9, 0.99)))
    assert where(reader.diff(plain, b)) == ("different", 0, "settings", "optimizer/group_0/betas/1")


def test_other_groups_and_another_implementation_are_harmless(plain, tmp_path):
    model = network()
    groups = [{"params": layer.parameters()} for layer in (model[3], model[0], model[1])]
    b = train(tmp_path, model, optimizer=torch.optim.Adam(groups, fused=True))
    assert reader.diff(plain, b).verdict == "rounding"


@pytest.mark.parametrize("make", [network, rounded_otherwise])
def test_a_parameter_that_the_optimizer_lacks(plain, tmp_path, make):
    model = make()
    optimizer = torch.optim.Adam(p for p in model.parameters() if p is not model[1].weight)
    result = reader.diff(plain, train(tmp_path, model, optimizer=optimizer))
    assert where(result) == ("different", 0, "weights", "1.weight")
    assert "B did not change it" in str(result)


def test_a_frozen_parameter(plain, tmp_path):
    model = network()
    model[1].bias.requires_grad_(False)
    result = reader.diff(plain, train(tmp_path, model))
    assert where(result) == ("different", 0, "gradients", "1.bias")
    assert "B has no gradient for it" in str(result)


def test_clipping_does_not_move_the_blame(tmp_path):
    for name, factor in ("a", 1), ("b", 3):
        model = network()
        model[0].weight.register_hook(lambda gradient, factor=factor: gradient * factor)
        clip = lambda _, model=model: nn.utils.clip_grad_norm_(model.parameters(), 0.01)  # noqa: E731
        train(tmp_path / name, model, before_step=clip)
    result = reader.diff(tmp_path / "a", tmp_path / "b")
    assert where(result) == ("different", 0, "gradients", "0.weight")


def test_micro_batches_against_a_whole_batch(plain, tmp_path):
    result = reader.diff(plain, train(tmp_path / "mean", parts=2))
    assert result.verdict == "rounding"
    assert "only weights and gradients were compared" in " ".join(result.not_compared)
    summed = train(tmp_path / "sum", parts=2, loss_of=lambda output: 2 * output.square().mean())
    result = reader.diff(plain, summed)
    assert where(result)[:3] == ("different", 0, "gradients")
    assert result.hints[-1].startswith("Every gradient of B is that of A times 2.")


@pytest.mark.parametrize("is_loaded", [True, False])
def test_a_resumed_job_in_a_directory_of_its_own(plain, tmp_path, is_loaded):
    model = network()
    optimizer = torch.optim.Adam(model.parameters())
    train(tmp_path / "first", model, range(2), optimizer)
    if not is_loaded:
        model[1].reset_parameters()
    result = reader.diff(plain, train(tmp_path / "second", model, range(2, 3), optimizer))
    if is_loaded:
        assert result.verdict == "identical"
    else:
        assert where(result) == ("different", 2, "weights", "1.weight")
        assert result.starting_weights == ["1.weight", "1.bias"]


def test_of_several_ranks_the_first_in_the_order_of_computation_is_named(plain, tmp_path):
    for rank in "rank0", "rank1":
        train(tmp_path / "a" / rank)
    model = network()
    train(tmp_path / "b/rank0", model, before_step=lambda _: model[0].weight.grad.neg_())
    train(tmp_path / "b/rank1", with_output(2, torch.neg))
    text = str(reader.diff(tmp_path / "a", tmp_path / "b"))
    assert text.startswith("different: first at step 0, in the output of 2 in the run rank1/train")
    assert reader.diff(plain, tmp_path / "a").verdict == "identical"


def test_runs_that_count_their_steps_differently(plain, tmp_path):
    result = reader.diff(plain, train(tmp_path, steps=range(1, 4)))
    assert where(result) == ("different", 1, "weights", "0.weight")
    assert result.hints[-1].startswith("A begins at step 0 with the same weights as B at step 1.")


def test_a_change_between_two_fingerprinted_steps(tmp_path):
    def spoil(step):
        if step == 2:
            model[3].weight.grad.neg_()

    a = train(tmp_path / "a", steps=range(9), interval=4)
    b = train(tmp_path / "b", model := network(), range(9), interval=4, before_step=spoil)
    result = reader.diff(a, b)
    assert (result.verdict, result.step) == ("different", 4)
    assert "The last step compared before it is 0" in str(result)
    harmless = train(tmp_path / "c", rounded_otherwise(), range(9), interval=4)
    assert reader.diff(a, harmless).verdict == "rounding"


@pytest.mark.parametrize(("step", "is_scaled"), [(0, False), (30, False), (30, True)])
def test_a_long_run_may_switch_a_relu(tmp_path, step, is_scaled):
    """One switch changes a part of a gradient. It is unlikely at once, and no common factor."""

    def alter(now):
        gradient = model[0].weight.grad
        if now == step and is_scaled:
            gradient *= 1.03
        elif now == step:
            gradient[0, 0] += 0.03 * gradient.norm()

    def run(name, model, **options):
        optimizer = torch.optim.SGD(model.parameters(), 1e-3)
        return train(tmp_path / name, model, range(step + 1), optimizer, **options)

    a, b = run("a", network()), run("b", model := with_output(0, last_bit_up), before_step=alter)
    expected = ("different", step, "gradients", "0.weight")
    if step and not is_scaled:
        expected = ("rounding", 0, "activations", "0")
    assert where(reader.diff(a, b)) == expected


@pytest.mark.parametrize("seed", [0, 5, 6])
def test_drift(tmp_path, seed):
    def chaotic(name, model, steps):
        optimizer = torch.optim.Adam(model.parameters(), 0.3)
        loss_of = lambda output: (3 * output).sin().mean()  # noqa: E731
        return train(tmp_path / name, model, steps, optimizer, loss_of=loss_of)

    a = chaotic("a", network(seed), range(30))
    b = chaotic("b", with_output(0, lambda y: y * 3 / 3, network(seed)), range(30))
    result = reader.diff(a, b)
    assert result.verdict == "rounding"
    assert 2 < result.drift_step < 30
    assert f"From step {result.drift_step} on" in str(result)
    assert result.could_hide_later["activations"] > 100 * result.could_hide["activations"]
    assert "At later steps, it could hide" in str(result)


@pytest.mark.parametrize("make", [network, rounded_otherwise])
def test_curves_show_what_fingerprints_do_not_cover(tmp_path, make):
    a = train(tmp_path / "a", metrics=lambda step: {"val_loss": 1.0})
    b = train(tmp_path / "b", make(), metrics=lambda step: {"val_loss": 1.0 + (step > 0)})
    assert where(reader.diff(a, b)) == ("different", 1, "scalars", "val_loss")


def test_fingerprints_in_one_run_only(plain, tmp_path):
    result = reader.diff(plain, train(tmp_path, interval=None))
    assert result.verdict == "identical"
    assert "fingerprints, which only A has" in result.not_compared


def test_modes_are_listed(plain, tmp_path):
    model = network()
    model[2].eval()
    result = reader.diff(plain, train(tmp_path, model))
    assert result.verdict == "identical"
    assert "in train mode in A, in eval mode in B: 2" in str(result)


def test_a_loss_whose_terms_have_backward_passes_of_their_own(tmp_path):
    def in_two_passes(output):
        output.abs().mean().backward(retain_graph=True)
        return output.square().mean() + output.abs().mean().detach()

    a = train(tmp_path / "a", loss_of=lambda output: output.square().mean() + output.abs().mean())
    result = reader.diff(a, train(tmp_path / "b", loss_of=in_two_passes))
    assert where(result)[:3] == ("rounding", 0, "gradients")


@pytest.mark.parametrize(("shift", "verdict"), [(0, "rounding"), (1, "different")])
def test_tokens_in_another_integer_type(tmp_path, shift, verdict):
    def run(name, tokens):
        torch.manual_seed(0)
        model = nn.Embedding(50_000, 2)
        with Monitor(tmp_path / name, model, fingerprint_interval=1) as monitor:
            model(tokens).sum().backward()
            monitor.on_batch_end(0, {})
        return tmp_path / name

    other = (tokens := torch.arange(40_000, 44_000)).int()
    other[7] += shift
    result = reader.diff(run("a", tokens), run("b", other))
    assert (result.verdict, result.kind) == (verdict, "inputs")


def test_buffers_are_listed_as_not_compared(plain, tmp_path):
    a, b = (train(tmp_path / name, network().append(nn.BatchNorm1d(4))) for name in "ab")
    assert "3 buffers after the start: 4.running_mean" in str(reader.diff(a, b))
    assert "buffer" not in str(reader.diff(plain, plain))


def test_the_inputs_and_not_a_count_of_samples_say_whether_batches_differ(tmp_path):
    a = train(tmp_path / "a", metrics=lambda step: {"batch_size": 16}, skip=["batch_size"])
    b = train(tmp_path / "b", metrics=lambda step: {"batch_size": 32}, skip=["batch_size"])
    assert reader.diff(a, b).verdict == "identical"
