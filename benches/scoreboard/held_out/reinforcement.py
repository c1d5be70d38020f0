"""Reinforcement learning, on tasks of one or a few moves."""

from copy import deepcopy

import torch
from torch import nn
from torch.distributions import Categorical, Normal
from torch.nn import functional as F
from torch.optim import Adam, RMSprop

from tallyboard.training import Monitor, watch

from scoreboard.held_out.common import above, accuracy, below, descend, follow, mlp, points


def dqn(directory):
    """Walks a corridor. Learning starts late, comes every second move, and has a target network."""
    model, cells = mlp(6, 32, 2), torch.eye(6)
    target, optimizer, replay, cell = deepcopy(model), Adam(model.parameters(), 3e-3), [], 0
    with Monitor(directory, model, optimizer, distribution_interval=100) as monitor:
        for step in range(800):
            epsilon = max(0.1, 1 - step / 600)
            with torch.no_grad():
                scores = torch.rand(2) if torch.rand(()) < epsilon else model(cells[cell])
            action = int(scores.argmax())
            reached = max(0, cell + 2 * action - 1)
            replay.append((cell, action, reached))
            cell, metrics = reached % 5, {"epsilon": epsilon, "reward": float(reached == 5)}
            if step >= 200 and step % 2 == 0:
                picks = torch.randint(len(replay), (32,)).tolist()
                before, actions, after = torch.tensor([replay[pick] for pick in picks]).T
                with torch.no_grad():
                    goal = torch.where(after == 5, 1.0, 0.9 * target(cells[after]).amax(1))
                values = model(cells[before]).gather(1, actions[:, None])[:, 0]
                metrics["loss"] = F.smooth_l1_loss(values, goal)
                descend(optimizer, metrics["loss"])
            if step % 50 == 0:
                target.load_state_dict(model.state_dict())
            monitor.on_batch_end(step, metrics)
    above(model(cells[:5]).argmax(1).sum(), 4)


def ppo(directory):
    """Four epochs on each whole rollout, clipped gradients, and a rate that falls to nothing."""
    actor, critic = (mlp(16, 32, outputs, activation=nn.Tanh) for outputs in (4, 1))
    agent = nn.ModuleDict({"actor": actor, "critic": critic})
    optimizer = Adam(agent.parameters(), eps=1e-5)
    with watch(directory, agent, optimizer):
        for rollout in range(60):
            optimizer.param_groups[0]["lr"] = 5e-3 * (1 - rollout / 60)
            states, best = points(64)
            with torch.no_grad():
                old = Categorical(logits=actor(states))
                actions = old.sample()
                rewards = (actions == best).float()
                advantages = rewards - critic(states)[:, 0]
                advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
            for _ in range(4):
                policy = Categorical(logits=actor(states))
                ratio = (policy.log_prob(actions) - old.log_prob(actions)).exp()
                gain = torch.min(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages)
                loss = F.mse_loss(critic(states)[:, 0], rewards) / 2 - gain.mean()
                optimizer.zero_grad()
                (loss - 0.01 * policy.entropy().mean()).backward()
                nn.utils.clip_grad_norm_(agent.parameters(), 0.5)
                optimizer.step()
    above(accuracy(actor), 0.85)


def sac(directory):
    """Twin critics, a squashed Gaussian actor and a learned temperature: three optimizers."""
    actor, critics = mlp(2, 32, 2), nn.ModuleList(mlp(3, 32, 1) for _ in range(2))
    agent = nn.ModuleDict({"actor": actor, "critics": critics, "targets": deepcopy(critics)})
    log_alpha = torch.tensor(-2.0, requires_grad=True)
    groups = critics.parameters(), actor.parameters(), [log_alpha]
    optimizers = [Adam(group, 1e-2) for group in groups]

    def act(states):
        mean, log_std = actor(states).chunk(2, 1)
        normal = Normal(mean, log_std.clamp(-5, 2).exp())
        raw = normal.rsample()
        return raw.tanh(), normal.log_prob(raw) - (1 - raw.tanh().square() + 1e-6).log()

    def values(nets, states, actions):
        return [net(torch.cat([states, actions], 1)) for net in nets]

    with Monitor(directory, agent, optimizers, distribution_interval=50) as monitor:
        for step in range(200):
            (states, later), taken = torch.rand(2, 32, 2) - 0.5, torch.rand(32, 1) * 2 - 1
            with torch.no_grad():
                actions, log_p = act(later)
                future = torch.min(*values(agent.targets, later, actions)) - log_alpha.exp() * log_p
                goal = 0.5 * future - 4 * (taken - states[:, :1]).square()
            q_loss = sum(F.mse_loss(value, goal) for value in values(critics, states, taken))
            descend(optimizers[0], q_loss)
            actions, log_p = act(states)
            worth = torch.min(*values(critics, states, actions))
            actor_loss = (log_alpha.exp().item() * log_p - worth).mean()
            descend(optimizers[1], actor_loss)
            descend(optimizers[2], -(log_alpha * (log_p.detach() - 1)).mean())
            follow(agent.targets, critics, 0.95)
            monitor.on_batch_end(step, {"q_loss": q_loss, "actor_loss": actor_loss})
    below((actions - states[:, :1]).abs().mean(), 0.2)


def reinforce(directory):
    """A policy that ends in a softmax, and a loss of either sign that dies away."""
    policy = mlp(16, 32, 4, dropout=0.1).append(nn.Softmax(1))
    optimizer = RMSprop(policy.parameters(), 5e-3)
    with Monitor(directory, policy, optimizer, summary_interval=10, flight_recorder=20) as monitor:
        for step in range(400):
            states, best = points()
            choice = Categorical(policy(states))
            actions = choice.sample()
            rewards = (actions == best).float()
            loss = -(choice.log_prob(actions) * (rewards - rewards.mean())).sum()
            descend(optimizer, loss)
            monitor.on_batch_end(step, {"loss": loss, "reward": rewards.mean()})
    above(accuracy(policy), 0.85)


def dpo(directory):
    """Preferences against a reference copy, with dropout turned off on purpose."""
    policy = mlp(16, 32, 4, dropout=0.1).eval()
    reference, optimizer = deepcopy(policy), RMSprop(policy.parameters(), 2e-3)
    with Monitor(directory, policy, optimizer, distribution_interval=50) as monitor:
        for step in range(200):
            prompts, chosen = points()
            rejected = (chosen + torch.randint(1, 4, (32,))) % 4
            with torch.no_grad():
                baseline = reference(prompts).log_softmax(1)
            ratios = policy(prompts).log_softmax(1) - baseline
            margin = ratios[range(32), chosen] - ratios[range(32), rejected]
            loss = -F.logsigmoid(0.5 * margin).mean()
            descend(optimizer, loss)
            monitor.on_batch_end(step, {"loss": loss, "margin": margin.mean()})
            if step % 50 == 49:
                monitor.on_validation_end(step, {"accuracy": accuracy(policy)})
    above(accuracy(policy), 0.85)


def evolution_strategy(directory):
    """No backward pass: the gradient is estimated from perturbed weights, and given to Adam."""
    policy = nn.Linear(16, 4, bias=False)
    optimizer = Adam(policy.parameters(), 3e-2)
    with Monitor(directory, policy, optimizer) as monitor, torch.no_grad():
        for step in range(200):
            (states, best), noise = points(64), torch.randn(32, 4, 16)
            actions = (states @ (policy.weight + 0.1 * noise).mT).argmax(2)
            rewards = (actions == best).float().mean(1)
            policy.weight.grad = -((rewards - rewards.mean())[:, None, None] * noise).mean(0)
            optimizer.step()
            monitor.on_batch_end(step, {"reward": rewards.mean()})
    above(accuracy(policy), 0.85)


PROGRAMS = [dqn, ppo, sac, reinforce, dpo, evolution_strategy]
