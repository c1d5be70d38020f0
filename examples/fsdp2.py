"""Trains a model that FSDP2 shards over CPU ranks, and logs histograms of its whole tensors.

Usage: torchrun --nproc-per-node=2 fsdp2.py [log directory].
"""

import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from tallyboard.distributed import histograms
from tallyboard.training import Monitor, get_event_storage

STEPS = 40


def train(log_dir: str) -> None:
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 65), nn.GELU(), nn.Linear(65, 1))
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for part in (model[0], model[2], model):
        fully_shard(part, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
    torch.manual_seed(dist.get_rank())

    # Every rank makes the Monitor and reports the same steps. Only rank zero writes.
    with Monitor(
        log_dir, model, optimizer, summary_interval=5, distribution_interval=10
    ) as monitor:
        for step in range(STEPS + 1):
            inputs = torch.randn(64, 8)
            loss = nn.functional.mse_loss(model(inputs), inputs.sin().sum(1, keepdim=True))
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            if step == STEPS:
                log_second_moments(model, optimizer)
            monitor.on_batch_end(step, {"loss": loss})


def log_second_moments(model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
    """Any other sharded tensors take one call, on all ranks."""
    moments = {name: optimizer.state[p]["exp_avg_sq"] for name, p in model.named_parameters()}
    for name, histogram in histograms(moments).items():
        get_event_storage().put_histogram(f"second_moments/{name}", histogram)


if __name__ == "__main__":
    log_dir = sys.argv[1] if len(sys.argv) > 1 else "runs/fsdp2"
    dist.init_process_group("gloo")
    train(log_dir)
    if dist.get_rank() == 0:
        print(f"To see the run:\n\n    {sys.prefix}/bin/tensorboard --logdir {log_dir}\n")
    dist.destroy_process_group()
