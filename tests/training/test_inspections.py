"""The checks for mistakes change nothing, and cost an ordinary step nothing.

The scoreboard shows what they find. DDP and FSDP2 are compared in on_four_ranks.py.
"""

import warnings
from collections import Counter

import pytest
import torch
from torch import nn
from torch._dynamo.utils import counters
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import (
    CheckpointImpl,
    checkpoint_wrapper,
)
from torch.nn.utils import clip_grad
from torch.optim import optimizer as optimizers

from tallyboard import TallyboardWarning
from tallyboard.training import Monitor
from tallyboard.training._checks import names
from tallyboard.training._probes.inspection import graph

from support import stand_in
from support.inspected import Suspect, assert_inspections_change_nothing, train


@pytest.mark.parametrize("kind", [None, *CheckpointImpl])
def test_results_are_the_same(tmp_path, kind):
    def wrap(model):
        if kind is not None:
            model.block = checkpoint_wrapper(model.block, kind)
        return model

    assert_inspections_change_nothing(tmp_path, wrap)


def compiled(function):
    return torch.compile(function, backend="aot_eager")


def in_place(part):
    def wrap(model):
        model.get_submodule(part).compile(backend="aot_eager")
        return model

    return wrap


def with_compiled(name):
    def wrap(model):
        setattr(model, name, compiled(getattr(model, name)))
        return model

    return wrap


def with_compiled_optimizer(step, optimizer):
    optimizer.step = compiled(optimizer.step)
    return step


COMPILED = {
    "model": {"wrap": compiled},
    "model in place": {"wrap": in_place("")},
    "forward": {"wrap": with_compiled("forward")},
    "block": {"wrap": with_compiled("block")},
    "block in place": {"wrap": in_place("block")},
    "function in the model": {"wrap": with_compiled("activate")},
    "optimizer": {"wrap_step": with_compiled_optimizer},
    "whole step": {"wrap_step": lambda step, _: compiled(step)},
}


@pytest.mark.slow
@pytest.mark.parametrize("name", COMPILED)
def test_compiled_code_has_the_same_results_graphs_and_breaks(tmp_path, name):
    def run(directory, skip=()):
        torch.compiler.reset()
        counters.clear()
        state, found = train(directory, skip=skip, **COMPILED[name])
        return state, dict(counters["stats"]), sum(counters["graph_break"].values()), found

    unwatched, graphs, breaks, _ = run(None)
    if name in ("optimizer", "whole step"):
        # A Monitor's other hooks are on the optimizer and the model too, and so in these graphs.
        _, graphs, breaks, _ = run(tmp_path / "unchecked", names.MISTAKES)
    watched, our_graphs, our_breaks, found = run(tmp_path / "checked")
    torch.testing.assert_close(watched, unwatched, rtol=0, atol=0)
    assert (our_graphs, our_breaks) == (graphs, breaks)
    assert graphs["unique_graphs"] > 0
    assert found == ["unused"] * (name not in ("model", "model in place", "forward", "whole step"))


def test_a_trace_that_a_backward_pass_cuts_short_leaves_no_mode(tmp_path):
    model = Suspect()
    optimizer = torch.optim.SGD(model.parameters())
    with Monitor(tmp_path, model, optimizer, skip="batch_size") as monitor:
        for step in range(6):
            optimizer.zero_grad()
            model.pooler(states := model.first(torch.randn(8, 16)))
            # The trace starts in the third batch, and expects to end at the last layer.
            (model.last(states) if step < 2 else states).sum().backward()
            optimizer.step()
            monitor.on_batch_end(step, {})
            assert torch._C._len_torch_function_stack() == 0


def hooks_on(model, optimizer):
    return (
        [(len(m._forward_hooks), len(m._forward_pre_hooks)) for m in model.modules()],
        len(optimizer._optimizer_step_pre_hooks),
        len(optimizers._global_optimizer_pre_hooks),
        torch.autograd._engine_run_backward,
        torch.amp.GradScaler.unscale_,
        clip_grad._clip_grads_with_norm_,
        torch._dynamo.eval_frame._callback_from_stance,
        torch._C._len_torch_function_stack(),
    )


def test_ordinary_steps_have_no_hook_and_none_has_a_further_pass(tmp_path):
    model, calls, hooked = Suspect(), Counter(), []
    model.first.register_forward_hook(lambda *_: calls.update(["forward"]))
    model.first.weight.register_hook(lambda _: calls.update(["backward"]))
    optimizer = torch.optim.SGD(model.parameters())
    untouched = hooks_on(model, optimizer)
    with Monitor(tmp_path, model, optimizer, skip="spikes") as monitor:
        for step in range(200):
            hooked += [step] * (hooks_on(model, optimizer) != untouched)
            optimizer.zero_grad()
            model(torch.randn(8, 16)).sum().backward()
            optimizer.step()
            monitor.on_batch_end(step, {})
    assert hooked == [0, 1, 2, 3, 4, 5, 100]
    assert calls == {"forward": 200, "backward": 200}
    assert hooks_on(model, optimizer) == untouched


ON_A_DEVICE = "gradients-not-cleared", "cleared-before-step", "not-optimized"


@pytest.mark.parametrize(
    "mistake", [None, *(pytest.param(each, marks=pytest.mark.slow) for each in ON_A_DEVICE)]
)
@stand_in.isolated
def test_only_logged_steps_wait_for_a_device(tmp_path, mistake):
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1)).to(stand_in.DEVICE)
    optimizer = torch.optim.SGD(model[mistake == "not-optimized" :].parameters(), 1e-4)
    waited = []
    warnings.simplefilter("ignore", TallyboardWarning)
    with Monitor(tmp_path, model, optimizer, skip="spikes") as monitor:
        for step in range(201):
            inputs = torch.randn(2, 4).to(stand_in.DEVICE)
            with stand_in.counting() as seen:
                if mistake != "gradients-not-cleared":
                    model.zero_grad()
                (loss := model(inputs).square().mean()).backward()
                if mistake == "cleared-before-step":
                    model.zero_grad()
                optimizer.step()
                monitor.on_batch_end(step, {"loss": loss})
            stand_in.catch_up()
            waited += [step] * bool(seen.waits)
        assert [finding.check for finding in monitor.findings] == [mistake] * bool(mistake)
    assert waited == [0, 100, 200]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_no_weight_is_copied(tmp_path, dtype):
    """The first layer is in no optimizer, so the checks must find out whether it changes."""

    def allocated(skip):
        optimizer = torch.optim.SGD(model[1].parameters(), 1e-4)
        with (
            Monitor(tmp_path / str(len(skip)), model, optimizer, skip=skip) as monitor,
            torch.profiler.profile(profile_memory=True) as profile,
        ):
            for step in range(3):
                model.zero_grad()
                model(torch.randn(2, 512, dtype=dtype)).square().mean().backward()
                optimizer.step()
                monitor.on_batch_end(step, {})
        return sum(max(event.self_cpu_memory_usage, 0) for event in profile.events())

    model = nn.Sequential(nn.Linear(512, 512), nn.Linear(512, 512)).to(dtype)
    model(torch.randn(2, 512, dtype=dtype)).sum().backward()
    assert 0 < allocated(["updates-lost"]) - allocated(names.MISTAKES) < model[0].weight.nbytes / 4


def test_a_failure_in_a_probe_gives_one_warning_and_training_goes_on(tmp_path, monkeypatch):
    monkeypatch.setattr(graph, "walk", lambda _: 1 / 0)
    with pytest.warns(TallyboardWarning, match="have stopped.*ZeroDivisionError") as caught:
        watched, _ = train(tmp_path)
    assert len(caught) == 1
    torch.testing.assert_close(watched, train(None)[0], rtol=0, atol=0)


def test_unshuffled_epochs_that_divide_the_interval_are_no_repeated_batch(tmp_path):
    model, batches = nn.Linear(4, 1), torch.randn(25, 8, 4)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with Monitor(tmp_path, model, optimizer) as monitor:
        for step in range(301):
            optimizer.zero_grad()
            model(batches[step % 25]).square().mean().backward()
            optimizer.step()
            monitor.on_batch_end(step, {})
    assert monitor.findings == []


def test_an_average_that_hardly_moves_is_not_unused(tmp_path):
    def network():
        return nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1))

    both = nn.ModuleDict({"model": network(), "average": network()})
    optimizer = torch.optim.SGD(both.model.parameters(), 0.01)
    with Monitor(tmp_path, both, optimizer) as monitor:
        for step in range(30):
            optimizer.zero_grad()
            both.model(torch.randn(8, 4)).square().mean().backward()
            optimizer.step()
            both.average[0].weight.data.lerp_(both.model[0].weight.data, 0.1)
            monitor.on_batch_end(step, {})
    assert monitor.findings == []


@pytest.mark.parametrize(
    ("clears", "expected"), [(True, "growth"), (False, "gradients-not-cleared")]
)
def test_an_alarm_that_a_mistake_explains_is_a_note(tmp_path, clears, expected):
    model = nn.Sequential(nn.Linear(4, 16), nn.Linear(16, 1))
    optimizer = torch.optim.Adam(model.parameters(), 1e-4)
    monitor = Monitor(tmp_path, model, optimizer, distribution_interval=5)
    with warnings.catch_warnings(action="ignore", category=TallyboardWarning), monitor:
        for step in range(41):
            if clears:
                optimizer.zero_grad()
            model(torch.randn(64, 4) * (200 if step > 20 else 1)).square().mean().backward()
            optimizer.step()
            monitor.on_batch_end(step, {})
    assert [each.check for each in monitor.findings if each.level == "warning"] == [expected]
    assert "growth" in [each.check for each in monitor.findings]


def test_an_optimizer_whose_class_has_no_step(tmp_path):
    class Wrapper:
        def __getattr__(self, name):
            return getattr(inner, name)

    model = nn.Linear(4, 1)
    inner, optimizer = torch.optim.SGD(model.parameters(), 0.01), Wrapper()
    with Monitor(tmp_path, model, optimizer, summary_interval=1) as monitor:
        for step in range(3):
            optimizer.zero_grad()
            model(torch.randn(8, 4)).square().mean().backward()
            optimizer.step()
            monitor.on_batch_end(step, {})
    assert monitor.findings == []
