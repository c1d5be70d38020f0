"""Mistakes are named under `tallyboard watch`, which has to find the loop for itself."""

import copy
from contextlib import nullcontext

import pytest
import torch
from torch import nn

from tallyboard import TallyboardWarning
from tallyboard.training import watch

from support.unaware import adam, batch, descend, fit, loss_of, network
from support.watched import watched

STEPS = 25


def never_stepped(model, optimizer, steps=STEPS):
    for _ in range(steps):
        optimizer.zero_grad()
        loss_of(model).backward()


def never_cleared_or_stepped(model, _optimizer):
    for _ in range(110):
        loss_of(model).backward()


def never_cleared(model, optimizer):
    for _ in range(STEPS):
        loss_of(model).backward()
        optimizer.step()


def clipped_too_late(model, optimizer):
    for _ in range(STEPS):
        fit(model, optimizer, 1)
        nn.utils.clip_grad_norm_(model.parameters(), 0.01)


def left_in_eval_mode(model, optimizer):
    fit(model, optimizer, 10)
    with torch.no_grad():
        loss_of(model.eval())
    fit(model, optimizer, STEPS)


def validate(model):
    with torch.no_grad():
        return loss_of(model)


def validated_in_train_mode(model, optimizer):
    fit(model, optimizer)
    validate(model)


def softmax_twice(model, optimizer):
    fit(lambda inputs: model(inputs).softmax(1), optimizer)


LOOPS = [
    ("never-stepped", never_stepped),
    ("never-stepped", never_cleared_or_stepped),
    ("gradients-not-cleared", never_cleared),
    ("clipped-after-step", clipped_too_late),
    ("trained-in-eval-mode", left_in_eval_mode),
    ("validated-in-train-mode", validated_in_train_mode),
    ("softmax-twice", softmax_twice),
]


def warnings_in(summary):
    return [line.split("[")[1].split("]")[0] for line in summary if line.startswith("  warning")]


@pytest.mark.parametrize(("check", "loop"), LOOPS)
def test_the_command_names_a_mistake_in_the_loop(check, loop, tmp_path):
    with pytest.warns(TallyboardWarning), watched(tmp_path) as summary:
        loop(model := network(), adam(model))
    assert warnings_in(summary) == [check]


@pytest.mark.parametrize(("check", "loop"), LOOPS)
def test_the_function_names_it_too(check, loop, tmp_path):
    optimizer = adam(model := network())
    with pytest.warns(TallyboardWarning), watch(tmp_path, model, optimizer) as monitor:
        loop(model, optimizer)
    assert [each.check for each in monitor.findings if each.level == "warning"] == [check]


def with_an_optimizer_of_a_copy():
    original = network()
    fit(copy.deepcopy(original), adam(original), STEPS)


def with_a_head_in_no_optimizer():
    body, head = network(4), network()
    fit(lambda inputs: head(body(inputs)), adam(body), STEPS)


class Listing(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.others = network(4), [network()]

    def forward(self, inputs):
        return self.others[0](self.first(inputs))


def with_layers_in_a_list():
    fit(model := Listing(), adam(model), STEPS)


def with_a_detach_between_two_models(optimizers=lambda *models: [adam(*models)]):
    encoder, decoder = network(4), network()
    made = optimizers(encoder, decoder)
    fit(lambda inputs: decoder(encoder(inputs).detach()), made[-1], STEPS)


def with_a_generator_that_is_always_detached():
    maker, critic = network(4), network(1)
    for_maker, for_critic = adam(maker), adam(critic)
    for _ in range(STEPS):
        made = maker(batch()[0]).detach()
        on_real = (critic(batch()[0]) - 1).square().mean()
        descend(for_critic, on_real + critic(made).square().mean())
        descend(for_maker, (critic(made) - 1).square().mean())


def test_a_model_whose_optimizer_has_yet_to_step_may_be_detached(tmp_path):
    with watched(tmp_path) as summary:
        with_a_detach_between_two_models(lambda *models: [*map(adam, models)])
    assert warnings_in(summary) == []


def validated_without_its_wrapper():
    fit(nn.Sequential(model := network()), adam(model), STEPS)
    validate(model)


@pytest.mark.parametrize(
    ("check", "program"),
    [
        ("validated-in-train-mode", validated_without_its_wrapper),
        ("no-gradient", with_a_generator_that_is_always_detached),
        ("no-gradient", with_a_detach_between_two_models),
        ("optimizer-mismatch", with_an_optimizer_of_a_copy),
        ("not-optimized", with_a_head_in_no_optimizer),
        ("hidden-parameter", with_layers_in_a_list),
    ],
)
def test_the_command_names_a_mistake_in_the_wiring(check, program, tmp_path):
    with pytest.warns(TallyboardWarning), watched(tmp_path) as summary:
        program()
    assert warnings_in(summary) == [check]


@pytest.mark.parametrize("clearing_interval", [1, 10, None])
def test_updates_by_hand_must_clear_their_gradients(clearing_interval, tmp_path):
    warning = nullcontext() if clearing_interval else pytest.warns(TallyboardWarning)
    with warning, watched(tmp_path) as summary:
        model = network()
        for number in range(1, 51):
            loss_of(model).backward()
            if number % (clearing_interval or 1) == 0:
                nn.utils.clip_grad_norm_(model.parameters(), 0.1)
                for parameter in model.parameters():
                    parameter.data -= 0.01 * parameter.grad
                if clearing_interval:
                    model.zero_grad(set_to_none=False)
    assert warnings_in(summary) == ([] if clearing_interval else ["gradients-not-cleared"])


def test_steps_end_a_loop_that_never_steps(tmp_path):
    with pytest.warns(TallyboardWarning), watched(tmp_path, steps=5) as summary:  # noqa: SIM117
        with pytest.raises(SystemExit):
            never_stepped(model := network(), adam(model), 1000)
    assert "stopped after 64 steps" in summary[0]
    assert warnings_in(summary) == ["never-stepped"]


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode, nullcontext])
def test_a_rollout_in_training_mode_is_not_taken_for_validation(context, tmp_path):
    with watched(tmp_path) as summary:
        optimizer = adam(model := network())
        for _ in range(STEPS):
            with context():
                for _ in range(3):
                    model(batch()[0])
            descend(optimizer, loss_of(model))
    assert f"{STEPS} steps: no warnings" in summary[0]
