"""Trains a model with some changes and records its fingerprints."""

import contextlib
import warnings

import torch
import torch.distributed as dist
from torch.nn import functional

from tallyboard import TallyboardWarning
from tallyboard.training import Monitor

from scoreboard.comparing import later_changes  # noqa: F401  # It adds to CHANGES.
from scoreboard.comparing.changes import BUGS, CHANGES
from scoreboard.comparing.models import SUBJECTS


class Training:
    """A plain loop. A change sets its attributes before it runs."""

    def __init__(self, subject):
        self.subject, self.model = subject, subject.build().train()
        self.batch, self.make_optimizer = subject.batch, subject.optimizer
        self.steps, self.step, self.threads, self.micro_batches = 3, 0, 1, 1
        self.clip_to = self.resume_at = None
        self.keeps_optimizer_state = self.zeroes_gradients = True
        # Makers of context managers for the forward pass, and functions to call after an update.
        self.contexts, self.after_update = [], []
        self.monitor_options = {"fingerprint_interval": 1, "summary_interval": 1}

    def layer(self, role):
        return self.model.get_submodule(self.subject.layers[role])

    def run(self, directory):
        threads = torch.get_num_threads()
        torch.set_num_threads(self.threads)
        torch.manual_seed(1)
        optimizer = self.make_optimizer(self.model.parameters())
        self._train(directory, optimizer, range(self.resume_at or self.steps))
        if self.resume_at:
            state, optimizer = optimizer.state_dict(), self.make_optimizer(self.model.parameters())
            if self.keeps_optimizer_state:
                optimizer.load_state_dict(state)
            self._train(directory, optimizer, range(self.resume_at, self.steps))
        torch.set_num_threads(threads)

    def _train(self, directory, optimizer, steps):
        options = {"purge_step": steps.start or None, **self.monitor_options}
        skip = ["weight_statistics", "update_ratios"]
        with Monitor(directory, self.model, optimizer, skip=skip, **options) as monitor:
            for self.step in steps:
                monitor.on_batch_start(self.step)
                loss = sum(self._backward(part) for part in range(self.micro_batches))
                if self.clip_to:
                    torch.nn.utils.clip_grad_norm_(self.model.parameters(), self.clip_to)
                optimizer.step()
                if self.zeroes_gradients:
                    optimizer.zero_grad()
                for change in self.after_update:
                    change()
                monitor.on_batch_end(self.step, {"loss": loss})

    def _backward(self, part):
        ranks, rank = (dist.get_world_size(), dist.get_rank()) if dist.is_initialized() else (1, 0)

        def share(tensor):
            return tensor.chunk(ranks)[rank].chunk(self.micro_batches)[part]

        inputs, labels = self.batch(self.step)
        with contextlib.ExitStack() as stack:
            for context in self.contexts:
                stack.enter_context(context())
            output = self.model(**{name: share(tensor) for name, tensor in inputs.items()})
        logits = getattr(output, "logits", output).float()
        loss = functional.cross_entropy(logits.flatten(0, -2), share(labels).flatten())
        (loss / self.micro_batches).backward()
        return loss.detach() / self.micro_batches


def train(directory, subject, *changes):
    training = Training(SUBJECTS[subject])
    for change in changes:
        CHANGES[change](training)
        if change in BUGS:  # A verdict on any later step would be wrong anyway.
            training.steps = BUGS[change].step + 1
    with warnings.catch_warnings():
        # The Monitor's own checks have a part of the scoreboard to themselves.
        warnings.simplefilter("ignore", TallyboardWarning)
        training.run(directory)
