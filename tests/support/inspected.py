"""A model that makes the checks for mistakes use all of their probes, and a loop that trains it."""

from contextlib import nullcontext

import torch
import torch.distributed as dist
from torch import nn

from tallyboard.training import Monitor

from support.watching import whole


class Suspect(nn.Module):
    """Nothing uses the pooler's output, so the checks follow it through all that comes after."""

    def __init__(self):
        super().__init__()
        self.first, self.pooler = nn.Linear(16, 8), nn.Linear(8, 8)
        self.block = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.GELU(), nn.Dropout(0.2))
        self.last = nn.Linear(8, 2)

    def activate(self, states):
        return states.tanh() * 2

    def forward(self, inputs):
        states = self.first(inputs)
        self.pooler(states)
        return self.last(self.block(self.activate(states)))


def train(directory, wrap=lambda model: model, wrap_step=lambda step, optimizer: step, skip=()):
    """The final state, and the names of the findings. With no directory, there is no Monitor."""
    torch.manual_seed(0)
    model = wrap(Suspect())
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    torch.manual_seed(1 + (dist.get_rank() if dist.is_initialized() else 0))

    def step(inputs):
        optimizer.zero_grad()
        (loss := model(inputs).square().mean()).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        return loss.detach()

    step, losses = wrap_step(step, optimizer), []
    skip = "spikes", *skip
    monitor = directory and Monitor(directory, model, optimizer, summary_interval=50, skip=skip)
    with monitor or nullcontext():
        for number in range(53):
            losses.append(step(torch.randn(8, 16)))
            if monitor:
                monitor.on_batch_end(number, {"loss": losses[-1]}, batch_size=8)
    moments = [value for state in optimizer.state.values() for value in state.values()]
    state = losses, [*map(whole, [*model.parameters(), *moments])], torch.get_rng_state()
    return state, monitor and [finding.check for finding in monitor.findings]


def assert_inspections_change_nothing(directory, wrap):
    (unwatched, _), (watched, found) = train(None, wrap), train(directory, wrap)
    torch.testing.assert_close(watched, unwatched, rtol=0, atol=0)
    assert found == ["unused"]
