"""Run by test_fingerprints_on_ranks.py under torchrun. Each way of training leaves a log."""

import sys
import warnings
from datetime import timedelta
from itertools import product
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from tallyboard import TallyboardWarning
from tallyboard._snapshot.rows import Key
from tallyboard.training import Monitor
from tallyboard.training._probes.fingerprinting import Fingerprinting
from tallyboard.training._probes.shared_reads import SharedReads

sys.path.insert(0, str(Path(__file__).parents[1]))
from support.fingerprints import assert_same, reference, steps_of
from support.ranks import leave


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(37, 70), nn.Tanh(), nn.Linear(70, 33), nn.Linear(33, 1))


def split(model, mesh):
    return parallelize_module(model, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})


def shard(model, mesh, **options):
    fully_shard(model[0], mesh=mesh, **options)
    return fully_shard(model, mesh=mesh, **options)


def whole(tensor):
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach().clone()


def train(directory, model, part=0, parts=1, watched=True, **options):
    """The true fingerprints of the parameters' tensors, by step and key."""
    optimizer, expected = torch.optim.SGD(model.parameters(), 0.1, foreach=False), {}
    named = [(n.removeprefix("module."), p) for n, p in model.named_parameters()]
    options = {"fingerprint_interval": 2 if watched else None, "summary_interval": None, **options}
    with Monitor(directory, model, optimizer, **options) as monitor:
        torch.manual_seed(1)
        for step in range(3):
            tensors = {} if step else {Key("starting_weights", n): whole(p) for n, p in named}
            model(torch.randn(8, 37).chunk(parts)[part]).square().mean().backward()
            tensors |= {Key("gradients", name): whole(p.grad) for name, p in named}
            optimizer.step()
            optimizer.zero_grad()
            tensors |= {Key("weights", name): whole(p) for name, p in named}
            monitor.on_batch_end(step, {})
            expected[step] = {key: reference(each) for key, each in tensors.items()}
    return expected


def check(directory, make, part, parts, **options):
    expected = train(directory, make(), part, parts, **options)
    unwatched = train(directory / "unwatched", make(), part, parts, watched=False)
    assert all(each.is_identical_to(unwatched[2][key]) for key, each in expected[2].items())
    if options.get("all_ranks"):
        directory /= f"rank{dist.get_rank()}"
    elif dist.get_rank():
        return
    found = steps_of(directory)
    assert list(found) == [0, 2]
    for step, each in found.items():
        assert each.data_parallel_ranks == parts, directory
        for key, true in expected[step].items():
            assert_same(each.tensors[key], true, (directory, step, key))


def check_placements(mesh):
    """Uneven and empty shards too."""
    for shape, dtype in [((5, 3, 301), torch.bfloat16), ((1, 2050, 1), torch.complex64)]:
        torch.manual_seed(0)
        tensor, prints = torch.randn(shape, dtype=dtype), Fingerprinting(SharedReads(), ["weights"])
        for each in product([Replicate(), *map(Shard, range(3))], repeat=mesh.ndim):
            spread = distribute_tensor(tensor, mesh, each, src_data_rank=None)
            prints.add({Key("weights", str(each)): spread})
        for key, found in prints.take([]).items():
            assert_same(found, reference(tensor), key)


def check_refusals(directory, mesh):
    prints, rank = Fingerprinting(SharedReads(), ["weights"]), dist.get_rank()
    prints.add({Key("weights", "a"): DTensor.from_local(torch.ones(3), mesh, [Partial()])})
    assert "partial DTensor" in str(*prints.take([]).values())
    model = shard(network(), mesh)
    optimizer = torch.optim.SGD(model.parameters())
    with Monitor(directory, model, optimizer, fingerprint_interval=1, summary_interval=None) as m:
        model(torch.ones(2, 37)).sum().backward()
        if rank:
            model[0].bias.grad = None
        optimizer.step()
        if rank:
            m.on_batch_end(0, {})
            return
        with pytest.warns(TallyboardWarning, match="ranks do not have the same tensors"):
            m.on_batch_end(0, {})


def main(directory):
    rank, size = dist.get_rank(), dist.get_world_size()
    line = init_device_mesh("cpu", (size,))
    if size == 4:
        square = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
        check_placements(square)
        check(directory / "hsdp", lambda: shard(network(), square), rank, 4)
        both = lambda: shard(split(network(), square["tp"]), square["dp"])  # noqa: E731
        check(directory / "fsdp and tp", both, rank // 2, 2)
        return
    check_placements(line)
    check(directory / "ddp", lambda: nn.parallel.DistributedDataParallel(network()), rank, 2)
    check(directory / "fsdp", lambda: shard(network(), line), rank, 2, distribution_interval=1)
    check(directory / "tp", lambda: split(network(), line), 0, 1)
    mixed = {"mp_policy": MixedPrecisionPolicy(torch.bfloat16)}
    check(directory / "mixed", lambda: shard(network(), line, **mixed), rank, 2, all_ranks=True)
    check_refusals(directory / "refused", line)


if __name__ == "__main__":
    warnings.simplefilter("error", TallyboardWarning)
    dist.init_process_group("gloo", timeout=timedelta(seconds=120))
    main(Path(sys.argv[1]))
    leave()
