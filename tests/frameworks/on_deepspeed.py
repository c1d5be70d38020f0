"""Trains with DeepSpeed on two CPU ranks, with and without a Monitor, for test_deepspeed.py.

Rank zero stores each case's warnings, and the figures that plain torch gives for the same steps.
"""

import pickle
import sys
import warnings
from collections import OrderedDict, defaultdict
from contextlib import ExitStack
from pathlib import Path

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.utils import safe_get_full_fp32_param
from torch import nn

from tallyboard import TallyboardWarning
from tallyboard.integrations.transformers import MonitorCallback
from tallyboard.training import Monitor

sys.path.insert(0, str(Path(__file__).parents[1]))
from support import with_transformers
from support.deepspeed_cases import CASES, MOST_NORM, STEPS, TRAINER_STAGES
from support.watching import gradient_norm

OPTIONS = {"summary_interval": 2, "distribution_interval": 2}
# By step, micro-batch and rank.
DATA = torch.randn(STEPS, 2, 2, 4, 5, generator=torch.Generator().manual_seed(1))


def model_and_optimizer():
    """The sizes are odd, so that partitions are padded and end in the middle of a parameter."""
    torch.manual_seed(0)
    layers = OrderedDict(
        first=nn.Linear(5, 7), tanh=nn.Tanh(), frozen=nn.Linear(7, 3), last=nn.Linear(3, 1)
    )
    (model := nn.Sequential(layers)).frozen.requires_grad_(False)
    groups = [{"params": [*model.first.parameters()]}, {"params": [*model.last.parameters()]}]
    groups[1]["lr"] = 0.2
    optimizer = torch.optim.SGD(groups, 0.1, momentum=0.9)
    return model, optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)


def loss_of(outputs):
    return (outputs.float() - 3).square().mean()


def plain_figures(case):
    """{tag: {step: number or tensor}}, from one rank that sees all data."""
    model, optimizer, scheduler = model_and_optimizer()
    figures = defaultdict(dict)
    for step in range(STEPS):
        if step == case.spoiled_step:
            continue
        optimizer.zero_grad()
        loss_of(model(DATA[step])).backward()
        if case.clips:
            figures["total_gradient_norm_before_clipping"][step] = gradient_norm(model)
            nn.utils.clip_grad_norm_(model.parameters(), MOST_NORM)
        figures["total_gradient_norm"][step] = gradient_norm(model)
        before = {name: p.detach().clone() for name, p in model.named_parameters()}
        optimizer.step()
        for index, group in enumerate(optimizer.param_groups):
            figures[f"learning_rate/{index}"][step] = group["lr"]
        scheduler.step()
        for name, p in model.named_parameters():
            weight = figures[f"weights/{name}"][step] = p.detach().clone()
            figures[f"weight_mean/{name}"][step] = weight.mean().item()
            if p.requires_grad:
                figures[f"gradients/{name}"][step] = p.grad.clone()
                figures[f"gradient_norm/{name}"][step] = p.grad.norm().item()
                change = (weight - before[name]).norm() / weight.norm()
                figures[f"update_ratio/{name}"][step] = change.item()
    return dict(figures)


def config_for(stage, **zero):
    sizes = {"reduce_bucket_size": 1000, "allgather_bucket_size": 1000}
    # The biases stay gathered, and the matrices do not.
    sizes["stage3_param_persistence_threshold"] = 7
    return {"zero_optimization": {"stage": stage, **sizes, **zero}}


def train(case, directory=None):
    """Returns all that training has computed. With a directory, it runs under a Monitor."""
    model, optimizer, scheduler = model_and_optimizer()
    offload = {"offload_optimizer": {"device": "cpu"}} if case.offloads else {}
    config = config_for(case.stage, **offload) | {
        "train_micro_batch_size_per_gpu": 4,
        "gradient_accumulation_steps": 2,
        "gradient_clipping": MOST_NORM if case.clips else 0.0,
        "bf16": {"enabled": case.dtype is torch.bfloat16},
        "data_types": {"grad_accum_dtype": case.accumulation_dtype},
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
    }
    parts = {"optimizer": optimizer, "lr_scheduler": scheduler}
    if case.has_muon:
        config["optimizer"] = {"type": "Muon", "params": {"lr": 0.1, "torch_adam": True}}
        config["zero_optimization"]["reduce_scatter"] = False
        parts = {"model_parameters": [p for p in model.parameters() if p.requires_grad]}
    engine, wrapper, *_ = deepspeed.initialize(model=model, config=config, **parts)
    if case.loss_scale:
        wrapper.loss_scale = case.loss_scale
    rank, monitor, losses = dist.get_rank(), None, []
    with ExitStack() as closing:
        if directory and rank in case.ranks_with_monitor:
            given = {"engine": engine, "wrapper": wrapper, "model": model, "optimizer": optimizer}
            watched = [given[name] for name in case.given]
            monitor = closing.enter_context(Monitor(directory, *watched, **OPTIONS | case.options))
        for step in range(STEPS):
            for batch in DATA[step, :, rank]:
                loss = loss_of(engine(batch.to(case.dtype)))
                engine.backward(loss * torch.inf if step == case.spoiled_step else loss)
                engine.step()
                losses.append(loss.detach())
                is_reported = case.reports_micro_batches or len(losses) % 2 == 0
                if monitor and is_reported and rank in case.ranks_that_report:
                    monitor.on_batch_end(step, {"loss": losses[-1]})
    trained = [p for p in model.parameters() if p.requires_grad]
    weights = [safe_get_full_fp32_param(p) if case.stage else p.detach() for p in trained]
    return losses, weights, torch.get_rng_state()


def with_trainer(root, stage, callbacks):
    automatic = [
        "train_micro_batch_size_per_gpu",
        "gradient_accumulation_steps",
        "gradient_clipping",
    ]
    config = config_for(stage) | dict.fromkeys(automatic, "auto")
    trainer = with_transformers.trainer_for(root, callbacks, deepspeed=config, ddp_backend="gloo")
    trainer.train()
    assert isinstance(trainer.model_wrapped, deepspeed.DeepSpeedEngine)
    trainer.accelerator.state._reset_state(True)
    return {
        name: with_transformers.history(trainer, name)
        for name in ("loss", "eval_loss", "grad_norm")
    }


def warnings_of(work, *arguments):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = work(*arguments)
    return result, [str(each.message) for each in caught if each.category is TallyboardWarning]


if __name__ == "__main__":
    directory, results = Path(sys.argv[1]), {}
    # DeepSpeed would compile its shared-memory all-reduce. gloo does the same work.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    deepspeed.init_distributed("gloo")
    for name, case in CASES.items():
        watched, messages = warnings_of(train, case, directory / name)
        torch.testing.assert_close(watched, train(case), rtol=0, atol=0, msg=name)
        results[name] = plain_figures(case), messages
    for stage in TRAINER_STAGES:
        name = f"transformers {stage}"
        callback = MonitorCallback(directory / name, summary_interval=1, distribution_interval=2)
        results[name] = warnings_of(with_trainer, directory, stage, [callback])
        assert results[name][0] == with_trainer(directory, stage, []), name
    if dist.get_rank() == 0:
        (directory / "results.pickle").write_bytes(pickle.dumps(results))
    dist.barrier()
    dist.destroy_process_group()
