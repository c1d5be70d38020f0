"""The ways of training with DeepSpeed that are tested."""

from dataclasses import dataclass, field

import torch

STEPS, MOST_NORM = 4, 0.5
TRAINER_STAGES = (0, 1, 2, 3)


@dataclass
class Case:
    stage: int
    dtype: torch.dtype = torch.float32
    accumulation_dtype: str | None = None
    clips: bool = True
    offloads: bool = False
    # DeepSpeed refuses float16 on most CPUs, so the scale is set on a float32 run.
    loss_scale: float | None = None
    # A step whose gradients are not finite. DeepSpeed skips it.
    spoiled_step: int | None = None
    # Whether the optimizer is of a kind that DeepSpeed's accessors do not describe.
    has_muon: bool = False
    reports_micro_batches: bool = False
    given: tuple[str, ...] = ("engine", "wrapper")
    options: dict = field(default_factory=dict)
    ranks_with_monitor: tuple[int, ...] = (0, 1)
    ranks_that_report: tuple[int, ...] = (0, 1)


COMPLETE = {
    **{f"stage {stage}": Case(stage) for stage in range(4)},
    **{f"stage {stage}, bfloat16": Case(stage, torch.bfloat16) for stage in range(4)},
    **{f"stage {stage}, offloaded": Case(stage, offloads=True) for stage in (2, 3)},
    **{f"stage {stage}, scaled": Case(stage, loss_scale=64.0) for stage in (2, 3)},
    "float32 accumulation": Case(1, torch.bfloat16, "fp32"),
    "no clipping": Case(2, clips=False),
    "a skipped step": Case(3, spoiled_step=2),
    "only the engine": Case(3, given=("engine",)),
    "the engine and the first optimizer": Case(2, given=("engine", "optimizer")),
    "the model and the wrapper": Case(3, given=("model", "wrapper")),
    "one rank reports": Case(3, ranks_that_report=(0,)),
    "each micro-batch is reported": Case(3, reports_micro_batches=True),
    "all ranks write": Case(3, options={"all_ranks": True}),
    "a selection": Case(3, options={"exclude": ["first"]}),
    "the flight recorder": Case(2, options={"flight_recorder": 4}),
}
INCOMPLETE = {
    "one rank has a Monitor": Case(3, ranks_with_monitor=(0,)),
    "nothing of DeepSpeed's": Case(2, given=("model", "optimizer")),
    "Muon": Case(2, has_muon=True),
    "only the model": Case(3, given=("model",)),
    "only our own parts, in 16 bits": Case(0, torch.bfloat16, given=("model", "optimizer")),
}
CASES = COMPLETE | INCOMPLETE
