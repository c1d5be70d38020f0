"""Training loops that know nothing of tallyboard, in the shapes that public scripts have.

Each returns a `Trained`, with the losses that `watch` should log.
"""

import copy
import io
import warnings
from contextlib import suppress
from typing import NamedTuple

import torch
from torch import nn
from torch.nn.functional import cross_entropy, mse_loss
from torch.utils.checkpoint import checkpoint

STEPS = 6


class Trained(NamedTuple):
    results: list
    # {tag: [the value at step 1, at step 2, ...]}
    losses: dict
    # Some of the parameters whose gradients should be logged at the first step.
    names: tuple = ("0.weight", "3.bias")


def network(outputs=3):
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Dropout(0.1), nn.Linear(8, outputs))


def batch():
    return torch.randn(16, 4), torch.randint(3, (16,))


def loss_of(model):
    inputs, targets = batch()
    return cross_entropy(model(inputs), targets)


def weights(*models):
    return [value.clone() for model in models for value in model.state_dict().values()]


def descend(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss.item()


def fit(model, optimizer, steps=STEPS):
    return [descend(optimizer, loss_of(model)) for _ in range(steps)]


def adam(*models):
    return torch.optim.Adam([p for model in models for p in model.parameters()], 1e-3)


def plain():
    losses = fit(model := network(), adam(model))
    return Trained(weights(model), {"loss": losses})


def with_validation():
    model, losses, scores = network(), [], []
    optimizer = adam(model)
    for _ in range(3):
        with torch.no_grad():
            scores += [loss_of(model.eval()) for _ in range(2)]
        losses += fit(model.train(), optimizer, 2)
    return Trained([*weights(model), *scores], {"loss": losses})


def with_validation_that_makes_gradients():
    model, losses = network(), []
    optimizer = adam(model)
    for _ in range(3):
        loss_of(model.eval())
        losses += fit(model.train(), optimizer, 2)
    return Trained(weights(model), {"loss": losses})


def accumulating(micro_batches=3):
    model, losses = network(), []
    optimizer = adam(model)
    for _ in range(STEPS):
        losses.append(0)
        for _ in range(micro_batches):
            loss = loss_of(model) / micro_batches
            loss.backward()
            losses[-1] += loss.item()
            loss *= 100  # As scripts do to print it.
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        optimizer.zero_grad()
    return Trained(weights(model), {"loss": losses})


def accumulating_for_long():
    return accumulating(70)


def with_a_scaler_that_skips():
    model, losses, scaler = network(), [], torch.amp.GradScaler("cpu")
    optimizer = adam(model)
    for step in range(STEPS):
        optimizer.zero_grad(set_to_none=False)
        scaler.scale(loss := loss_of(model)).backward()
        if step == 2:
            model[0].weight.grad[0, 0] = torch.inf
        scaler.step(optimizer)
        scaler.update()
        losses.append(loss.item())
    assert scaler.get_scale() == 2**15
    return Trained(weights(model), {"loss": losses})


def adversarial():
    model, losses = network(), []
    optimizer = adam(model)
    for _ in range(STEPS):
        inputs, targets = batch()
        cross_entropy(model(inputs.requires_grad_()), targets).backward()
        attacked = inputs.detach() + 0.1 * inputs.grad.sign()
        losses.append(descend(optimizer, cross_entropy(model(attacked), targets)))
    return Trained(weights(model), {"loss": losses})


def retrying_a_failed_pass():
    def fail(_gradient):
        raise MemoryError

    model, losses = network(), []
    optimizer = adam(model)
    for _ in range(STEPS):
        optimizer.zero_grad()
        (loss := loss_of(model)).register_hook(fail)
        with suppress(MemoryError):
            loss.backward()
        losses += fit(model, optimizer, 1)
    return Trained(weights(model), {"loss": losses})


def with_a_closure():
    model, losses = network(), []
    optimizer = torch.optim.LBFGS(model.parameters(), 0.01, max_iter=3)

    def closure():
        optimizer.zero_grad()
        (loss := loss_of(model)).backward()
        return loss

    losses = [optimizer.step(closure).item() for _ in range(STEPS)]
    return Trained(weights(model), {"loss": losses})


class _Outer(torch.optim.Optimizer):
    def __init__(self, inner):
        super().__init__(inner.param_groups, {})
        self.inner = inner

    def step(self):
        self.inner.step()


def with_an_optimizer_inside_another():
    losses = fit(model := network(), _Outer(adam(model)))
    return Trained(weights(model), {"loss": losses})


def with_a_new_optimizer_halfway():
    model = network()
    _spare = adam(model)
    losses = fit(model, adam(model), 3) + fit(model, torch.optim.SGD(model.parameters(), 0.01), 3)
    return Trained(weights(model), {"loss": losses})


def by_hand(micro_batches=1):
    model, losses = network(), []
    for _ in range(STEPS):
        model.zero_grad()
        parts = [loss_of(model) for _ in range(micro_batches)]
        for loss in parts:
            loss.backward()
        for parameter in model.parameters():
            parameter.data.add_(parameter.grad, alpha=-0.01)
        losses.append(sum(parts).item())
    return Trained(weights(model), {"loss": losses})


def by_hand_with_accumulation():
    return by_hand(2)


def without_any_module():
    weight, losses = torch.randn(4, 3, requires_grad=True), []
    for _ in range(STEPS):
        (loss := loss_of(weight.__rmatmul__)).backward()
        with torch.no_grad():
            weight -= 0.1 * weight.grad
        weight.grad = None
        losses.append(loss.item())
    return Trained([weight.detach()], {"loss": losses}, ())


def stepping_within_backward():
    model, losses = network(), []
    optimizers = {p: torch.optim.Adam([p], 1e-3) for p in model.parameters()}

    def step(parameter):
        optimizers[parameter].step()
        optimizers[parameter].zero_grad()

    for parameter in model.parameters():
        parameter.register_post_accumulate_grad_hook(step)
    for _ in range(STEPS):
        (loss := loss_of(model)).backward()
        losses.append(loss.item())
    return Trained(weights(model), {"loss": losses})


def optimize_an_input(model, steps):
    optimizer = torch.optim.Adam([image := batch()[0].requires_grad_()], 1e-3)
    return [descend(optimizer, model(image).square().mean()) for _ in range(steps)]


def transferring_a_style():
    model = nn.Linear(4, 3)
    losses = optimize_an_input(model, 25) + optimize_an_input(model, 3)
    return Trained(weights(model), {"loss": losses}, ())


def attacked_between_epochs():
    optimizer, losses = adam(model := network()), []
    for _ in range(2):
        losses += fit(model.train(), optimizer, 3)
        optimize_an_input(model.eval(), 12)
    return Trained(weights(model), {"loss": losses})


def with_a_new_optimizer_for_each_step():
    model = network()
    losses = [fit(model, adam(model), 1)[0] for _ in range(STEPS)]
    return Trained(weights(model), {"loss": losses})


def with_a_teacher_that_gets_gradients():
    teacher, optimizer, losses = network().eval(), adam(student := network()), []
    for _ in range(STEPS):
        inputs = batch()[0]
        losses.append(descend(optimizer, mse_loss(student(inputs), teacher(inputs))))
    return Trained(weights(student), {"loss": losses}, ("student.3.bias",))


class _Maker(nn.Module):
    def __init__(self):
        super().__init__()
        self.main = network(4)

    def forward(self, noise):
        return self.main(noise)


def gan():
    maker, critic = _Maker(), network(1)
    for_maker, for_critic, losses = adam(maker), adam(critic), {"loss": [], "loss/maker": []}
    for _ in range(STEPS):
        critic.zero_grad()
        (on_real := (critic(batch()[0]) - 1).square().mean()).backward()
        made = maker(batch()[0])
        (on_made := critic(made.detach()).square().mean()).backward()
        for_critic.step()
        losses["loss"].append((on_real + on_made).item())
        losses["loss/maker"].append(descend(for_maker, (critic(made) - 1).square().mean()))
    return Trained(weights(maker, critic), losses, ("maker.main.0.weight", "critic.3.bias"))


def gan_that_freezes_in_turns():
    maker, critic = nn.Sequential(network(4), nn.BatchNorm1d(4)), network(1)
    turns = [(maker, adam(maker), 1, "loss"), (critic, adam(critic), 0, "loss/critic")]
    losses = {"loss": [], "loss/critic": []}
    for _ in range(STEPS):
        for learner, optimizer, target, tag in turns:
            for each in maker, critic:
                each.requires_grad_(each is learner)
            loss = (critic(maker(batch()[0])) - target).square().mean()
            losses[tag].append(descend(optimizer, loss))
    return Trained(weights(maker, critic), losses, ())


def with_a_temperature_that_steps_first():
    model, temperature = network(), torch.ones((), requires_grad=True)
    optimizer, for_temperature = adam(model), torch.optim.SGD([temperature], 0.01)
    losses = {"loss": [], "loss/optimizer_2": []}
    for _ in range(STEPS):
        loss = loss_of(model)
        losses["loss/optimizer_2"].append(descend(for_temperature, temperature * loss.item()))
        losses["loss"].append(descend(optimizer, loss))
    return Trained(weights(model), losses)


def with_an_actor_that_steps_rarely():
    actor, critic = network(4), network(1)
    for_actor, for_critic, losses = adam(actor), adam(critic), []
    for step in range(STEPS):
        losses.append(descend(for_critic, critic(batch()[0]).square().mean()))
        if step % 3 == 2:
            descend(for_actor, -critic(actor(batch()[0])).mean())
    return Trained(weights(actor, critic), {"loss": losses}, ("critic.3.bias",))


def with_teachers():
    student, frozen = network(), network().requires_grad_(False)
    optimizer, target, losses = adam(student), copy.deepcopy(student), []
    for _ in range(STEPS):
        student(torch.randn(1, 4))  # As an agent acts.
        inputs = batch()[0]
        wanted = target(inputs).detach() + frozen(inputs)
        with torch.no_grad():
            wanted += target(inputs) + student(inputs)
        losses.append(descend(optimizer, mse_loss(student(inputs), wanted)))
        target.load_state_dict(student.state_dict())
    return Trained(weights(student), {"loss": losses})


class _Agent(nn.Module):
    def __init__(self):
        super().__init__()
        self.actor, self.critic = network(), network(1)

    def loss(self):
        return loss_of(self.actor) + self.critic(batch()[0]).square().mean()


def calling_only_parts():
    optimizer = adam(agent := _Agent())
    losses = [descend(optimizer, agent.loss()) for _ in range(STEPS)]
    return Trained(weights(agent), {"loss": losses}, ("actor.0.weight", "critic.3.bias"))


def calling_forward_itself():
    optimizer = adam(model := network())
    losses = [descend(optimizer, loss_of(model.forward)) for _ in range(STEPS)]
    return Trained(weights(model), {"loss": losses})


def checkpointed():
    optimizer = adam(model := network())

    def call(inputs):
        return checkpoint(model, inputs.requires_grad_(), use_reentrant=True)

    losses = [descend(optimizer, loss_of(call)) for _ in range(STEPS)]
    return Trained(weights(model), {"loss": losses})


def one_model_after_another():
    models, losses = [], []
    for _ in range(2):
        models.append(model := network())
        losses += fit(model, adam(model), 3)
    return Trained(weights(*models), {"loss": losses})


def with_a_new_model_for_each_task():
    shared, losses = network(), []
    for _ in range(25):
        losses += fit(learner := copy.deepcopy(shared), adam(learner), 1)
        shared.load_state_dict(learner.state_dict())
    return Trained(weights(shared), {"loss": losses})


def saving_and_scripting_halfway():
    optimizer = adam(model := network())
    losses = fit(model, optimizer, 3)
    loss_of(model)
    torch.save(model, saved := io.BytesIO())
    with torch.serialization.safe_globals([*map(type, model.modules())]):
        torch.load(io.BytesIO(saved.getvalue()), weights_only=True)
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        scripted = torch.jit._script.script(model)  # Newer releases have no public name for it.
    losses += fit(model, optimizer, 3)
    return Trained(weights(model, scripted), {"loss": losses})


def traced_by_fx():
    model = torch.fx.symbolic_trace(original := nn.Sequential(_Maker(), network()))
    losses = fit(model, adam(model))
    return Trained(weights(original), {"loss": losses}, ("1.3.bias",))


def wrapped_after_a_trial_call():
    loss_of(model := network())
    losses = fit(nn.DataParallel(model), adam(model))
    return Trained(weights(model), {"loss": losses})


LOOPS = [
    plain,
    with_validation,
    with_validation_that_makes_gradients,
    accumulating,
    accumulating_for_long,
    with_a_scaler_that_skips,
    adversarial,
    retrying_a_failed_pass,
    with_a_closure,
    with_an_optimizer_inside_another,
    with_a_new_optimizer_halfway,
    by_hand,
    by_hand_with_accumulation,
    without_any_module,
    stepping_within_backward,
    transferring_a_style,
    attacked_between_epochs,
    with_a_new_optimizer_for_each_step,
    with_a_teacher_that_gets_gradients,
    gan,
    gan_that_freezes_in_turns,
    with_a_temperature_that_steps_first,
    with_an_actor_that_steps_rarely,
    with_teachers,
    calling_only_parts,
    calling_forward_itself,
    checkpointed,
    one_model_after_another,
    with_a_new_model_for_each_task,
    saving_and_scripting_halfway,
    traced_by_fx,
    wrapped_after_a_trial_call,
]
