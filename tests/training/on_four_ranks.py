"""Checks that test_distributed.py runs under torchrun. Each rank reports how each one ended."""

import json
import math
import sys
import traceback
import warnings
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils._python_dispatch import TorchDispatchMode

import tallyboard
from tallyboard import SummaryWriter, TallyboardWarning
from tallyboard._input import arrays
from tallyboard._snapshot.rows import FORMAT_LOSSES
from tallyboard.distributed import histograms
from tallyboard.training import Monitor

sys.path.insert(0, str(Path(__file__).parents[1]))
from support.inspected import assert_inspections_change_nothing
from support.ranks import leave
from support.watching import NESTEROV, Technique, assert_harmless_and_true, logged, lost_shares

CHECKS = []


def check(function):
    CHECKS.append(function)
    return function


def line():
    return init_device_mesh("cpu", (4,))


def square():
    return init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))


def network():
    return nn.Sequential(nn.Linear(6, 12), nn.LayerNorm(12), nn.Linear(12, 2))


@contextmanager
def collectives():
    """Yields a list of each collective's name and the bytes of its tensor."""
    seen = []

    class Spy(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if DTensor in types:
                return NotImplemented
            if "c10d" in function.namespace:
                seen.append((function.__name__, args[0][0].nbytes))
            return function(*args, **(kwargs or {}))

    with Spy():
        yield seen


def assert_same(ours, expected):
    for field in ("bucket_limits", "bucket_counts", "num", "min", "max", "nan_count", "inf_count"):
        assert getattr(ours, field) == getattr(expected, field), field
    assert ours.sum == pytest.approx(expected.sum, abs=1e-9)
    assert ours.sum_squares == pytest.approx(expected.sum_squares, rel=1e-11)


def assert_matches_gathered(tensors, wholes=None, **options):
    wholes = wholes or {name: tensor.full_tensor() for name, tensor in tensors.items()}
    for bins, on_device in [("tensorflow", False), (10, False), ([-1, 0, 1], False), (10, True)]:
        found = histograms(tensors, bins, on_device=on_device, **options)
        assert list(found) == list(wholes)
        for name, whole in wholes.items():
            assert_same(found[name], tallyboard.histogram(whole, bins))


@check
def uneven_and_empty_shards(_):
    mesh, bad = line(), torch.tensor([math.nan, 1, math.inf, 2, -3])
    wholes = [torch.randn(10, 7), torch.randn(1, 5), torch.randn(99).bfloat16(), torch.ones(2), bad]
    tensors = {f"t{i}": distribute_tensor(t, mesh, [Shard(0)]) for i, t in enumerate(wholes)}
    assert (tensors["t1"].to_local().numel() == 0) == (dist.get_rank() > 0)
    assert_matches_gathered(tensors)


@check
def replicas_on_a_two_dimensional_mesh(_):
    mesh, whole, kinds = square(), torch.randn(5, 7), [Replicate(), Shard(0), Shard(1)]
    tensors = {f"{a}{b}": distribute_tensor(whole, mesh, [a, b]) for a in kinds for b in kinds}
    tensors["on each row"] = distribute_tensor(whole, mesh["tp"], [Shard(0)])
    tensors["on two ranks"] = distribute_tensor(whole, DeviceMesh("cpu", [2, 3]), [Shard(0)])
    tensors["plain"] = whole
    assert_matches_gathered(tensors, dict.fromkeys(tensors, whole))


@check
def a_group_other_than_the_world(_):
    mesh = square()["tp"]
    whole = torch.randn(9) + dist.get_rank() // 2
    tensors = {"own": distribute_tensor(whole, mesh, [Shard(0)])}
    assert_matches_gathered(tensors, group=mesh.get_group())


@check
def fsdp_over_tensor_parallelism(_):
    mesh, model = square(), nn.Sequential(nn.Linear(6, 12), nn.ReLU(), nn.Linear(12, 6))
    parallelize_module(model, mesh["tp"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
    fully_shard(model, mesh=mesh["dp"])
    model(torch.randn(3, 6)).square().sum().backward()
    assert_matches_gathered(dict(model.named_parameters()))
    assert_matches_gathered({name: p.grad for name, p in model.named_parameters()})


@check
def missing_gradients(_):
    whole, rank = torch.randn(8), dist.get_rank()
    sharded = distribute_tensor(whole, line(), [Shard(0)])
    tensors = {"nowhere": None, "whole": sharded, "on rank 2": whole if rank == 2 else None}
    assert_matches_gathered(tensors, {"whole": whole, "on rank 2": whole})
    assert histograms({}) == {}
    with pytest.warns(TallyboardWarning, match=r"'holed'.*missing"):
        assert histograms({"holed": None if rank == 1 else sharded}) == {}


@check
def collectives_are_few_and_small(_):
    sharded = distribute_tensor(torch.randn(100_000), line(), [Shard(0)])
    for count, bins, buckets in [(1, 128, 128), (50, 128, 128), (50, "tensorflow", 1548)]:
        with collectives() as seen:
            histograms({f"t{index}": sharded for index in range(count)}, bins)
        assert [name for name, _ in seen] == ["allreduce_.default"] * 4
        assert sum(size for _, size in seen) == 16 + count * 8 * (buckets + 13)


@check
def bad_input_raises_on_every_rank(_):
    mesh, rank = line(), dist.get_rank()
    freed = distribute_tensor(torch.randn(8), mesh, [Shard(0)]).clone()
    if rank == 3:
        freed.to_local().untyped_storage().resize_(0)
    for bins in ("tensorflow", 10):
        with pytest.raises(RuntimeError, match=r"'sum'.*partial"):
            histograms({"sum": DTensor.from_local(torch.ones(2), mesh, [Partial()])}, bins)
        with pytest.raises((ValueError, RuntimeError), match="'freed'"):
            histograms({"fine": torch.ones(2), "freed": freed}, bins)
        with pytest.raises(RuntimeError, match="'meta'"):
            histograms({"meta": torch.ones(2, device="meta")}, bins)
    with pytest.raises(ValueError, match="same names"):
        histograms({f"t{index}": freed for index in range(rank)})
    with pytest.raises(ValueError, match="same names"):
        histograms({"t": torch.ones(2)}, 10 + rank)


@check
def a_failure_on_one_rank_lets_all_finish_their_collectives(_):
    sharded = distribute_tensor(torch.randn(8), line(), [Shard(0)])
    error = torch.OutOfMemoryError("the cause")
    for bins in ("tensorflow", 10):
        with pytest.MonkeyPatch.context() as monkeypatch:
            if failing := dist.get_rank() == 2:
                monkeypatch.setattr(arrays, "borrow", Mock(side_effect=error))
            with pytest.raises(RuntimeError, match="'w'" if failing else "another rank") as caught:
                histograms({"w": sharded}, bins)
        assert (caught.value is error) == failing
        assert histograms({"w": sharded}, bins)["w"].num == 8


@check
def the_writer_takes_replicated_dtensors_only(directory):
    mesh, whole = line(), torch.arange(8.0)
    replicated = distribute_tensor(whole, mesh, [Replicate()])
    scalar = distribute_tensor(torch.tensor(2.5), mesh, [Replicate()])
    one = distribute_tensor(torch.ones(1), mesh, [Shard(0)])
    norm = distribute_tensor(whole, mesh, [Shard(0)]).norm()
    parts = (
        one,
        norm,
        distribute_tensor(whole, mesh, [Shard(0)]),
        DTensor.from_local(torch.ones(1), mesh, [Partial()]),
    )
    if dist.get_rank():  # A collective would leave rank zero waiting.
        return
    with SummaryWriter(directory / "dtensor") as writer, collectives() as seen:
        writer.add_histogram("replicated", nn.Parameter(replicated))
        writer.add_scalar("scalar", scalar)
        for part in parts:
            for add in (writer.add_histogram, writer.add_scalar):
                with pytest.raises(RuntimeError, match=r"'part'.*distributed\.histograms\(\)"):
                    add("part", part)
    assert not seen


@check
def flat_parameters_are_refused(directory):
    model = FullyShardedDataParallel(network(), device_id=torch.device("cpu"))
    with pytest.raises(TypeError, match="fully_shard"):
        Monitor(directory, model)


def train(model, directory, **options):
    """Four steps in which all ranks see the same data, so that any wrapper trains alike."""
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    intervals = {"summary_interval": 2, "distribution_interval": 2}
    options["skip"] = "ranks-share-data"
    with Monitor(directory, model, optimizer, **intervals, **options) as monitor:
        for step in range(4):
            loss = model(torch.randn(5, 6)).square().mean()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            monitor.on_batch_end(step, {"loss": loss})
            if dist.get_rank() == 0:
                monitor.on_batch_end(step, {"loss": 1.0}, train=False)


@check
def monitored_training(directory):
    def fsdp(model, mesh):
        fully_shard(model[0], mesh=mesh)
        return fully_shard(model, mesh=mesh)

    wrappers = {
        "plain": lambda model: model,
        "ddp": nn.parallel.DistributedDataParallel,
        "fsdp": lambda model: fsdp(model, line()),
        "hsdp on device": lambda model: fsdp(model, square()),
    }
    for name, wrap in wrappers.items():
        torch.manual_seed(0)
        model = network()
        model[2].bias.requires_grad_(False)
        own = directory / name / f"of rank {dist.get_rank()}"
        train(wrap(model), own, on_device="device" in name)


@check
def watching_changes_nothing_under_ddp(directory):
    wrap = nn.parallel.DistributedDataParallel
    assert_harmless_and_true(directory / "harmless ddp", Technique(wrap=wrap, micro_batches=2))


@check
def watching_changes_nothing_under_fsdp2(directory):
    def wrap(model):
        fully_shard(model.block, mesh=line())
        return fully_shard(model, mesh=line())

    assert_harmless_and_true(directory / "harmless fsdp", Technique(wrap=wrap))
    technique = Technique(wrap=wrap, closure="keyword", optimizer=NESTEROV)
    assert_harmless_and_true(directory / "harmless fsdp closure", technique, announces=True)


@check
def the_checks_for_mistakes_change_nothing(directory):
    def sharded(model):
        for part in (model.first, model.block, model):
            fully_shard(part, mesh=line())
        return model

    def replicated(model):
        return nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)

    assert_inspections_change_nothing(directory / "inspected fsdp", sharded)
    assert_inspections_change_nothing(directory / "inspected ddp", replicated)


@check
def a_spike_on_one_rank_starts_no_collective(directory):
    model = fully_shard(network(), mesh=line())
    optimizer, run = torch.optim.SGD(model.parameters()), directory / "spike"
    options = {"summary_interval": 30, "distribution_interval": 30, "flight_recorder": 4}
    with Monitor(run, model, optimizer, **options) as monitor:
        for step in range(31):
            optimizer.zero_grad()
            model(torch.ones(5, 6)).square().sum().backward()
            optimizer.step()
            monitor.on_batch_end(step, {"score": 99 if (step, dist.get_rank()) == (20, 0) else 1})
    if not dist.get_rank():
        log = logged(run)
        assert list(log["activations/0"]) == [0, 21, 30]
        assert list(log["weights/0.bias"]) == list(log["gradients/0.bias"]) == [0, 30]
        assert list(log["flight_recorder/local_gradient_norm/2.bias"]) == [17, 18, 19, 20]


@check
def the_shares_of_a_sharded_tensor_are_exact(directory):
    for name, mesh in {"line": line(), "square": square()}.items():
        torch.manual_seed(0)
        model = nn.Linear(50, 7, bias=False)
        whole = model.weight.data.normal_().mul_(torch.randn(7, 50).mul(6).exp()).clone()
        options = {"distribution_interval": 1, "skip": ["gradients", "gradient_norms"]}
        with Monitor(directory / name, fully_shard(model, mesh=mesh), **options) as monitor:
            monitor.on_batch_end(0, {})
        if not dist.get_rank():
            log = logged(directory / name)
            found = [log[f"_overview/worst_share_{kind}"][0] for kind in FORMAT_LOSSES]
            assert min(found[1:]) > 0
            assert found == pytest.approx(lost_shares(whole), rel=1e-6)


@check
def ranks_that_disagree_on_the_step_are_told(directory):
    step = 500 if dist.get_rank() else 0  # Only rank zero has failed to load the checkpoint.
    for announces, skip in [
        (False, ()),
        (True, ()),
        (False, ["weight_statistics", "update_ratios"]),
    ]:
        model = fully_shard(network(), mesh=line())
        optimizer = torch.optim.SGD(model.parameters())
        with Monitor(directory / "disagreeing", model, optimizer, skip=skip) as monitor:
            if announces:
                monitor.on_batch_start(step)
            model(torch.randn(5, 6)).sum().backward()
            with pytest.raises(ValueError, match=f"steps 0 to 500, and rank . is at {step}"):  # noqa: PT012
                optimizer.step()
                monitor.on_batch_end(step, {})


if __name__ == "__main__":
    directory, outcomes = Path(sys.argv[1]), {}
    warnings.simplefilter("error", TallyboardWarning)
    dist.init_process_group("gloo", timeout=timedelta(seconds=60))
    for function in CHECKS:
        torch.manual_seed(0)
        try:
            function(directory)
            outcomes[function.__name__] = "passed"
        except (Exception, pytest.fail.Exception):
            outcomes[function.__name__] = traceback.format_exc()
    (directory / f"outcomes{dist.get_rank()}.json").write_text(json.dumps(outcomes))
    leave()
