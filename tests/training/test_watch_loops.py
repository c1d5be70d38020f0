"""`tallyboard watch` finds the steps, the losses and the models of loops of many shapes."""

import gc
import warnings
import weakref

import pytest
import torch
from torch import nn

from tallyboard._reading.files import find_runs
from tallyboard._reading.fingerprints import fingerprinted_steps
from tallyboard._reading.listener import Listener
from tallyboard._snapshot.fingerprints import INPUTS, STARTING_WEIGHTS
from tallyboard._snapshot.rows import GRADIENTS, WEIGHTS

from support import unaware
from support.unaware import STEPS, Trained, adam, descend, fit, loss_of, network, weights
from support.watched import curves, watched
from support.watching import logged, names_below


def assert_same_and_logged(loop, directory, **options):
    torch.manual_seed(0)
    expected, random_state = loop(), torch.get_rng_state()
    torch.manual_seed(0)
    with watched(directory, **options) as summary:
        trained = loop()
    assert torch.equal(torch.get_rng_state(), random_state)
    assert all(map(torch.equal, trained.results, expected.results))
    found = curves(directory)
    for tag, losses in expected.losses.items():
        assert found[tag] == pytest.approx(dict(enumerate(losses, 1)), rel=1e-5), tag
    assert f": {len(expected.losses['loss'])} steps: no warnings" in summary[0], summary
    log = logged(directory)
    for name in expected.names:
        assert 1 in log[f"gradients/{name}"]
    return log, summary


@pytest.mark.parametrize("loop", unaware.LOOPS)
def test_a_loop_computes_the_same_and_has_its_losses_logged(loop, tmp_path, capsys):
    _, summary = assert_same_and_logged(loop, tmp_path)
    remarks = [line for line in summary if line.startswith("  (")]
    assert len(remarks) == (loop is unaware.with_a_new_model_for_each_task), remarks
    assert not capsys.readouterr().err


def test_a_resumed_program_goes_on_from_its_optimizers_count(tmp_path):
    optimizer = adam(model := network())
    with watched(tmp_path):
        losses = fit(model, optimizer)
    with watched(tmp_path, steps=2, purge_step=1) as summary:
        (resumed := adam(model)).load_state_dict(optimizer.state_dict())
        losses += fit(model, resumed, 2)
        with pytest.raises(SystemExit):
            fit(model, resumed, 1)
    assert curves(tmp_path)["loss"] == pytest.approx(dict(enumerate(losses, 1)))
    assert "stopped after 2 steps" in summary[0]


def test_a_new_fold_is_no_resume(tmp_path):
    with watched(tmp_path) as summary:
        for _ in range(2):
            fit(model := network(), adam(model), 60)
    assert summary[0].endswith("120 steps: no warnings")


def compiled_module(backend):
    losses = fit(torch.compile(model := network(), backend=backend), adam(model))
    return Trained(weights(model), {"loss": losses})


def compiled_in_place(backend):
    (model := network()).compile(backend=backend, fullgraph=True)
    losses = fit(model, adam(model))
    return Trained(weights(model), {"loss": losses})


def compiled_function(backend):
    optimizer = adam(model := network())
    compute = torch.compile(lambda x: model(x).square().mean(), backend=backend, fullgraph=True)
    losses = [descend(optimizer, compute(unaware.batch()[0])) for _ in range(STEPS)]
    return Trained(weights(model), {"loss": losses})


def compiled_step(backend):
    optimizer = torch.optim.SGD((model := network()).parameters(), 0.01)

    @torch.compile(backend=backend)
    def step(inputs):
        optimizer.zero_grad()
        (loss := model(inputs).square().mean()).backward()
        optimizer.step()
        return loss

    losses = [step(unaware.batch()[0]).item() for _ in range(STEPS)]
    return Trained(weights(model), {"loss": losses})


class Breaking(nn.Tanh):
    def forward(self, inputs):
        inputs = inputs + 1
        torch._dynamo.graph_break()
        return super().forward(inputs)


def compiled_with_a_break(backend):
    (model := network())[1] = Breaking()
    losses = fit(torch.compile(model, backend=backend), adam(model))
    return Trained(weights(model), {"loss": losses})


@pytest.mark.slow
@pytest.mark.parametrize(
    "loop",
    [compiled_module, compiled_in_place, compiled_function, compiled_step, compiled_with_a_break],
)
def test_compiled_code_keeps_its_graphs(loop, tmp_path):
    runs = []

    def backend(graph, _inputs):
        runs[-1].append([str(n.target) for n in graph.graph.nodes if n.op.startswith("call")])
        return graph.forward

    def compiling():
        torch._dynamo.reset()
        runs.append([])
        return loop(backend)

    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*global hooks")
        assert_same_and_logged(compiling, tmp_path)
    assert runs[0]
    assert runs[1] == runs[0]


@pytest.mark.parametrize(
    ("loop", "layers"),
    [
        (unaware.plain, ["0", "1", "2", "3"]),
        (unaware.with_teachers, ["0", "1", "2", "3"]),
        (unaware.gan, [f"{model}.{n}" for model in ("critic", "maker.main") for n in range(4)]),
        (unaware.calling_only_parts, [f"{p}.{n}" for p in ("actor", "critic") for n in range(4)]),
    ],
)
def test_the_first_step_is_seen_whole(loop, layers, tmp_path):
    with watched(tmp_path):
        loop()
    log = logged(tmp_path)
    assert names_below(log, "activations") == layers
    assert all(1 in log[f"activations/{layer}"] for layer in layers)
    assert 1 in log["total_gradient_norm"]


def test_networks_that_are_frozen_in_turns_get_no_note(tmp_path):
    with watched(tmp_path) as summary:
        unaware.gan_that_freezes_in_turns()
    assert summary[0].endswith("no warnings"), summary


def test_options_that_need_a_model_do_no_harm_without_one(tmp_path):
    options = {"flight_recorder": 4, "fingerprint_interval": 1, "image_interval": 1}
    assert_same_and_logged(unaware.without_any_module, tmp_path, **options)


def test_a_model_that_is_never_seen_to_be_called_gets_a_remark(tmp_path):
    with watched(tmp_path) as summary:
        model = nn.Linear(4, 3)
        fit(lambda inputs: inputs @ model.weight.T + model.bias, adam(model))
    assert "  (activations: none are logged, since no layer was seen to run)" in summary


def test_a_replaced_optimizer_leaves_no_gap(tmp_path):
    with watched(tmp_path):
        unaware.with_a_new_optimizer_halfway()
    assert {2, 3, 5, 6} <= curves(tmp_path)["total_gradient_norm"].keys()


def test_the_intervals_grow_with_the_run(tmp_path):
    with watched(tmp_path):
        fit(model := nn.Linear(4, 3), adam(model), 210)
    log = logged(tmp_path)
    assert [*log["loss"]] == [*range(1, 100), *range(100, 211, 10)]
    assert [*log["weights/bias"]] == [1, *range(10, 101, 10), 200]


def test_an_evaluation_is_logged_apart_from_training(tmp_path):
    with watched(tmp_path):
        unaware.with_validation()
    assert [*logged(tmp_path, "validation")["activations/0"]] == [2, 4]
    assert set(curves(tmp_path)["batch_size"].values()) == {16}


@pytest.mark.parametrize(
    ("loop", "size"),
    [
        (unaware.accumulating, 48),
        (unaware.with_teachers, 16),
        (unaware.with_validation_that_makes_gradients, 16),
        (unaware.calling_only_parts, 16),
    ],
)
def test_the_batch_size_counts_only_what_was_trained_on(loop, size, tmp_path):
    with watched(tmp_path):
        loop()
    assert set(curves(tmp_path)["batch_size"].values()) == {size}


def test_backward_passes_after_training_are_no_steps(tmp_path):
    with watched(tmp_path) as summary:
        fit(model := network(), adam(model))
        for _ in range(70):
            model.zero_grad()
            loss_of(model.eval()).backward()
    assert f"{STEPS} steps: no warnings" in summary[0]


def test_backward_passes_alone_are_no_training(tmp_path):
    with watched(tmp_path) as summary:
        model = network()
        for _ in range(70):
            model.zero_grad()
            loss_of(model).backward()
    assert "saw no training: 70 backward passes" in summary[0]


def test_a_finished_model_is_let_go_when_the_next_one_trains(tmp_path):
    with watched(tmp_path):
        fit(model := network(), adam(model))
        first = weakref.ref(model[0].weight)
        fit(model := network(), adam(model))
        gc.collect()
        assert first() is None


def test_torch_is_left_as_it_was(tmp_path):
    before = nn.Module.__call__, torch.autograd.backward, torch.amp.GradScaler.step
    with watched(tmp_path):
        unaware.plain()
    assert (nn.Module.__call__, torch.autograd.backward, torch.amp.GradScaler.step) == before


@pytest.mark.parametrize(
    ("loop", "inputs"),
    [
        (unaware.plain, {"input"}),
        (unaware.gan, {"critic.input", "maker.noise"}),
        (unaware.calling_only_parts, {"actor.input", "critic.input"}),
    ],
)
def test_fingerprints_begin_with_the_starting_weights_and_inputs(loop, inputs, tmp_path):
    with watched(tmp_path, fingerprint_interval=1) as summary:
        results = loop().results
    [run] = find_runs(tmp_path / "train", print)
    first, *others = fingerprinted_steps(run, Listener())
    assert [each.step for each in (first, *others)] == [*range(1, STEPS + 1)]
    assert {key.name for key in first.tensors if key.kind == INPUTS} == inputs
    for kind in STARTING_WEIGHTS, GRADIENTS, WEIGHTS:
        assert sum(key.kind == kind for key in first.tensors) == len(results)
    assert len(summary) == 2
