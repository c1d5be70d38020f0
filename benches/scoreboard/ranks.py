"""Programs on two ranks, with and without a mistake."""

import multiprocessing
import os
import sys
import warnings
from functools import partial

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import post_localSGD_hook as local_sgd
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

from tallyboard import TallyboardWarning

from scoreboard.cases import healthy, mistake, name_of
from scoreboard.tasks import Images, Text, train

CASES = []
STEPS = 12


def on_two_ranks(program, directory):
    """The ranks are forked from a process that has imported torch, and has done nothing else."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(
        ["torch._dynamo", "torch.distributed.fsdp", "tallyboard.training"]
    )
    ranks = [context.Process(target=_rank, args=(program, directory, rank)) for rank in range(2)]
    try:
        for each in ranks:
            each.start()
        for each in ranks:
            each.join(200)
        assert [each.exitcode for each in ranks] == [0, 0]
    finally:
        for each in filter(context.Process.is_alive, ranks):
            each.kill()


def _rank(program, directory, rank):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    # Findings are read from the log. Any other warning makes the rank fail.
    warnings.simplefilter("error", TallyboardWarning)
    warnings.filterwarnings("ignore", r"[a-z0-9-]+ at step", TallyboardWarning)
    torch.set_num_threads(1)
    torch.manual_seed(0)
    dist.init_process_group("gloo", f"file://{directory}/store", rank=rank, world_size=2)
    program(directory)
    dist.barrier()
    dist.destroy_process_group()


def program(check=None, subject=""):
    def add(function):
        run, name = partial(on_two_ranks, function), name_of(function)
        CASES.append(mistake(check, run, name, subject=subject) if check else healthy(run, name))
        return function

    return add


def _own_data():
    torch.manual_seed(1 + dist.get_rank())


def _in_step(*_):
    """The test, and not the Monitor, keeps ranks in step that nothing else would."""
    dist.barrier()


def _sharded(task, *mesh):
    mesh = init_device_mesh("cpu", mesh, mesh_dim_names=("replicate", "shard")[-len(mesh) :])
    for part in (task.model.neck, task.model):
        fully_shard(part, mesh=mesh)
    task.optimizer = task.optimize(task.model.parameters())
    return task


@program("replicas-differ", "head.weight")
def forward_pass_round_ddp(directory):
    task = Images()
    task.model = DistributedDataParallel(task.model)
    task.loss = partial(task.loss, task.model.module)
    _own_data()
    train(directory, task, steps=STEPS, after=_in_step, skip="batch_size")


@program("replicas-differ", "norm.weight")
def layer_norm_changed_on_one_rank_and_wrapper_not_given(directory):
    task = Text()
    task.loss = partial(task.loss, DistributedDataParallel(task.model))
    _own_data()

    def after(_, step):
        if step >= 40 and dist.get_rank():
            task.model.norm.weight.data.mul_(0.999)

    train(directory, task, steps=205, after=after)


@program("ranks-share-data")
def ddp_with_one_seed(directory):
    task = Images()
    task.model = DistributedDataParallel(task.model)
    train(directory, task, steps=STEPS)


@program("ranks-share-data")
def fully_sharded_with_one_seed(directory):
    train(directory, _sharded(Text(), 2), steps=STEPS)


@program("gradients-not-cleared")
def fully_sharded_with_no_zero_grad(directory):
    task = _sharded(Text(), 2)
    task.optimizer.zero_grad = lambda: None
    _own_data()
    train(directory, task, steps=STEPS)


@program("optimizer-mismatch")
def optimizer_made_before_sharding(directory):
    task = Text()
    early, task = task.optimizer, _sharded(task, 2)
    task.optimizer = early
    _own_data()
    train(directory, task, steps=STEPS)


@program()
def ddp_with_batch_norms_buffers_and_accumulation(directory):
    task = Images()
    task.model = DistributedDataParallel(task.model, gradient_as_bucket_view=True)
    _own_data()

    def step(_):
        task.optimizer.zero_grad(set_to_none=False)
        with task.model.no_sync():
            task.loss().backward()
        (loss := task.loss()).backward()
        task.optimizer.step()
        return loss

    train(directory, task, step, steps=110, all_ranks=True)


@program()
def a_monitor_on_rank_zero_only(directory):
    task = Text()
    task.model = DistributedDataParallel(task.model)
    _own_data()
    if dist.get_rank() == 0:
        train(directory, task, steps=110)
    else:
        for _ in range(110):
            task.step()


@program()
def shards(directory):
    task = _sharded(Text(), 2)
    _own_data()
    train(directory, task, steps=30)


@program()
def replicas_of_shards(directory):
    task = _sharded(Text(), 2, 1)
    _own_data()
    train(directory, task, steps=30)


@program()
def local_experts(directory):
    task = Images()
    ignore = DistributedDataParallel._set_params_and_buffers_to_ignore_for_model
    ignore(task.model, ["neck.weight", "neck.bias"])
    task.model = DistributedDataParallel(task.model)
    _own_data()
    train(directory, task, steps=30)


@program()
def replicas_that_are_averaged_now_and_then(directory):
    task = Images()
    task.model = DistributedDataParallel(task.model)
    state = local_sgd.PostLocalSGDState(None, dist.new_subgroups(1)[0], start_localSGD_iter=1)
    task.model.register_comm_hook(state, local_sgd.post_localSGD_hook)
    _own_data()
    train(directory, task, steps=STEPS, after=_in_step)


@program()
def tensor_parallel_ranks(directory):
    task = Text()
    task.model.neck = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 16))
    plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
    parallelize_module(task.model.neck, init_device_mesh("cpu", (2,)), plan)
    task.optimizer = task.optimize(task.model.parameters())
    torch.manual_seed(1)
    train(directory, task, steps=30)


@program()
def two_runs_one_after_the_other(directory):
    for seed in range(2):
        torch.manual_seed(seed)
        task = Images()
        task.model = DistributedDataParallel(task.model)
        _own_data()
        train(directory / str(seed), task, steps=STEPS)
