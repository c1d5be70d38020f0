"""`tallyboard.training.watch` returns a Monitor that counts steps by itself."""

import gc

import pytest
import torch
from torch import nn

from tallyboard import TallyboardWarning, reader
from tallyboard.training import Monitor, watch
from tallyboard.training._probes.activations import ActivationProbe
from tallyboard.training._steps import Steps

from support.unaware import STEPS, adam, batch, descend, fit, loss_of, network
from support.watched import curves
from support.watching import logged, shown


def numbered(losses, first=1):
    return pytest.approx(dict(enumerate(losses, first)), rel=1e-5)


def test_it_logs_what_a_loop_with_reports_would(tmp_path):
    intervals = {"summary_interval": 2, "distribution_interval": 3, "skip": ["speed", "memory"]}
    torch.manual_seed(0)
    optimizer = adam(model := network())
    with Monitor(tmp_path / "by hand", model, optimizer, **intervals) as monitor:
        for step in range(1, STEPS + 1):
            monitor.on_batch_start(step)
            monitor.on_batch_end(step, {"loss": descend(optimizer, loss_of(model))})
    torch.manual_seed(0)
    optimizer = adam(model := network())
    with watch(tmp_path / "watched", model, optimizer, **intervals) as monitor:
        fit(model, optimizer)
    assert isinstance(monitor, Monitor)
    assert monitor.step == STEPS
    assert logged(tmp_path / "watched") == logged(tmp_path / "by hand")


def test_one_line_is_enough_and_running_it_again_replaces_the_monitor(tmp_path):
    optimizer = adam(model := network())
    watch(tmp_path / "first", model, optimizer)
    gc.collect()
    first = fit(model, optimizer)
    with watch(tmp_path / "second", model, optimizer, purge_step=STEPS + 1):
        second = fit(model, optimizer)
    assert curves(tmp_path / "first")["loss"] == numbered(first)
    assert curves(tmp_path / "second")["loss"] == numbered(second, STEPS + 1)


def test_each_of_two_monitors_sees_only_its_own_training(tmp_path):
    maker, critic = network(4), network(1)
    for_maker, for_critic, losses = adam(maker), adam(critic), {"maker": [], "critic": []}
    with (
        watch(tmp_path / "maker", maker, for_maker),
        watch(tmp_path / "critic", critic, for_critic),
    ):
        for _ in range(STEPS):
            made = maker(batch()[0])
            losses["critic"].append(descend(for_critic, critic(made.detach()).square().mean()))
            losses["maker"].append(descend(for_maker, (critic(made) - 1).square().mean()))
    for name, expected in losses.items():
        assert curves(tmp_path / name)["loss"] == numbered(expected)


def test_without_an_optimizer_it_finds_one_or_does_without(tmp_path):
    with watch(tmp_path / "found", model := network()):
        losses = fit(model, adam(model))
    assert curves(tmp_path / "found")["loss"] == numbered(losses)
    assert len(curves(tmp_path / "found")["total_gradient_norm"]) == STEPS

    with watch(tmp_path / "by hand", model := network()):
        losses = []
        for _ in range(STEPS):
            (loss := loss_of(model)).backward()
            for parameter in model.parameters():
                parameter.data -= 0.01 * parameter.grad
            model.zero_grad()
            losses.append(loss.item())
    assert curves(tmp_path / "by hand")["loss"] == numbered(losses)
    assert len(curves(tmp_path / "by hand")["total_gradient_norm"]) == STEPS


def test_an_optimizer_that_takes_over_is_followed(tmp_path):
    optimizer = adam(model := network())
    with watch(tmp_path, model, optimizer) as monitor:
        losses = fit(model, optimizer) + fit(model, torch.optim.SGD(model.parameters(), 0.01))
    found = curves(tmp_path)
    assert found["loss"] == numbered(losses)
    assert found["learning_rate/0"][2 * STEPS] == pytest.approx(0.01)
    assert monitor.findings == []


def test_fingerprints_leave_out_the_factor_of_a_scaler_that_was_not_given(tmp_path):
    for enabled in False, True:
        torch.manual_seed(0)
        optimizer, scaler = adam(model := network()), torch.amp.GradScaler("cpu", enabled=enabled)
        with watch(tmp_path / str(enabled), model, optimizer, fingerprint_interval=1):
            scaler.scale(loss_of(model)).backward()
            scaler.step(optimizer)
    assert reader.diff(tmp_path / "False", tmp_path / "True").verdict != "different"


def test_the_loop_may_add_metrics_and_evaluations(tmp_path):
    optimizer = adam(model := network())
    with watch(tmp_path, model, optimizer) as monitor:
        for step in range(4):
            fit(model.train(), optimizer, 1)
            monitor.on_batch_end(step, {"accuracy": step})
            with torch.no_grad():
                for value in step, step + 2:
                    loss_of(model.eval())
                    monitor.on_batch_end(monitor.step, {"loss": value}, train=False)
    assert shown(tmp_path)["accuracy"] == [(1, 0), (2, 1), (3, 2), (4, 3)]
    assert shown(tmp_path, "validation")["loss"] == [(1, 1), (2, 2), (3, 3), (4, 4)]


def test_divergence_raises_if_asked_to(tmp_path):
    optimizer = adam(model := network())
    with watch(tmp_path, model, optimizer, on_divergence="raise") as monitor:
        fit(model, optimizer)
        with pytest.raises(FloatingPointError, match=f"step {STEPS + 1}"):
            descend(optimizer, loss_of(model) * torch.nan)
    assert [finding.check for finding in monitor.findings] == ["divergence"]


@pytest.mark.parametrize("place", [(Steps, "_measure"), (ActivationProbe, "_call_number")])
def test_a_failure_gives_one_warning_and_training_goes_on(place, tmp_path, monkeypatch):
    def fail(*_):
        raise KeyError("a bug of ours")

    torch.manual_seed(0)
    expected = fit(model := network(), adam(model))
    torch.manual_seed(0)
    optimizer = adam(model := network())
    monkeypatch.setattr(*place, fail)
    with watch(tmp_path, model, optimizer) as monitor:
        with pytest.warns(TallyboardWarning) as caught:
            assert fit(model, optimizer) == expected
        monitor.on_batch_end(monitor.step, {"loss": 1}, train=False)
        monitor.log(monitor.step, {"accuracy": 1})
        monitor.on_epoch_end(0, {"accuracy": 1})
        assert not any(module._forward_hooks for module in model.modules())
    [warning] = caught
    assert "training goes on without it. The cause: KeyError: 'a bug" in str(warning.message)


def test_bad_arguments_raise_at_once_and_leave_no_hooks(tmp_path):
    call = nn.Module.__call__
    with pytest.raises(TypeError, match="torch module as its model, not a dict"):
        watch(tmp_path, {}, None)
    with pytest.raises(TypeError, match="did you mean 'summary_interval'"):
        watch(tmp_path, network(), None, sumary_interval=1)
    with pytest.raises(TypeError, match="an optimizer with step"):
        watch(tmp_path, network(), "adam")
    assert nn.Module.__call__ is call
