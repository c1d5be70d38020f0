"""Where DeepSpeed keeps gradients and weights. DeepSpeed is imported only once it is in use."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

# By each optimizer that we can read: the attribute with the model's parameters, group by group.
# Subclasses are left out, since they update the weights in ways of their own.
_GROUPS = {
    "DeepSpeedZeroOptimizer": "bit16_groups",
    "DeepSpeedZeroOptimizer_Stage3": "fp16_groups",
    "BF16_Optimizer": "bf16_groups",
    "FP16_Optimizer": "fp16_groups",
    "FP16_UnfusedOptimizer": "fp16_groups",
}


def is_engine(module: object) -> bool:
    """Whether this is the model that `deepspeed.initialize` returns."""
    return isinstance(module, _loaded("deepspeed.runtime.engine", "DeepSpeedEngine"))


def optimizer_of(module: Any) -> Any:
    """The optimizer that an engine steps, which need not be the one that it was given."""
    optimizer = module.optimizer if is_engine(module) else None
    return optimizer if hasattr(optimizer, "step") else None


def is_optimizer(optimizer: object) -> bool:
    """Whether this is DeepSpeed's wrapper of an optimizer. In float32, stage 0 has none."""
    return isinstance(optimizer, _loaded("deepspeed.runtime.base_optimizer", "DeepSpeedOptimizer"))


def is_stepped_by_wrapper(module: Any) -> bool:
    """Whether an engine has taken this model, and steps it with a wrapper of the optimizer.

    Stage 0 leaves no mark on the parameters. The only way to the engine is through its hook.
    """
    hooks = module._forward_pre_hooks.values()
    theirs = [
        hook for hook in hooks if getattr(hook, "__module__", "") == "deepspeed.runtime.engine"
    ]
    held = [
        cell.cell_contents for hook in theirs for cell in getattr(hook, "__closure__", ()) or ()
    ]
    return any(is_optimizer(optimizer_of(each)) for each in held)


def has_partitioned_gradient(parameter: Tensor) -> bool:
    """Whether ZeRO keeps this parameter's gradient, in any stage from 1 on."""
    return is_partitioned(parameter) or hasattr(parameter, "_hp_mapping")


def is_partitioned(parameter: Tensor) -> bool:
    """Whether stage 3 keeps this parameter's values. The parameter itself is then mostly empty."""
    return hasattr(parameter, "ds_id")


def trained_parameters(optimizer: Any) -> list[Tensor]:
    """The model's parameters that the optimizer updates. Its `param_groups` hold flat copies."""
    groups = getattr(optimizer, _GROUPS.get(type(optimizer).__name__, ""), ())
    return [parameter for group in groups for parameter in group]


def obstacle(optimizer: Any) -> str | None:
    """Why the accessors would not give this optimizer's whole gradients, if they would not."""
    if (kind := type(optimizer).__name__) not in _GROUPS:
        return f"with its {kind}"
    parameters = trained_parameters(optimizer)
    splits_model = getattr(optimizer, "mpu", None) or getattr(
        optimizer, "model_parallel_group", None
    )
    if splits_model or not all(getattr(p, "allreduce", True) for p in parameters):
        return "with model or expert parallelism"
    if any(getattr(p, "use_muon", False) for p in parameters):
        return "with Muon, which overwrites the gradients"
    if getattr(optimizer, "torch_autocast_gradscaler", None) is not None:
        return "with torch_autocast in float16"
    return None


def device() -> Any:
    """The device on which this rank takes part in collectives."""
    return sys.modules["deepspeed"].get_accelerator().current_device_name()


def whole_gradient(parameter: Any) -> Any:
    """The mean over ranks and micro-batches, still scaled and not yet clipped.

    Under ZeRO this is a collective.
    """
    if hasattr(parameter, "_hp_mapping"):
        # `safe_get_full_grad` would prefer a `grad` that only some ranks may have.
        return parameter.get_full_hp_grad()
    return sys.modules["deepspeed.utils"].safe_get_full_grad(parameter)


@contextmanager
def whole_weight(parameter: Any) -> Iterator[Tensor]:
    """The values of a parameter of stage 3, for the length of the block. A collective."""
    is_gathered = (
        parameter.numel() == parameter.ds_numel
    )  # Small ones stay so, and must be left so.
    with sys.modules["deepspeed"].zero.GatheredParameters([parameter], enabled=not is_gathered):
        yield parameter.detach()


def master_weights(optimizer: Any, wanted: Sequence[Any]) -> Iterator[Tensor]:
    """This rank's part of each wanted parameter, in the precision in which it is updated."""
    copies = _whole_copies(optimizer)
    for parameter in wanted:
        if is_partitioned(parameter):
            yield sys.modules["deepspeed.utils"].safe_get_local_fp32_param(parameter).detach()
        elif not has_partitioned_gradient(parameter):
            yield copies[id(parameter)].detach()
        elif parameter._hp_mapping is None:  # Other ranks have all of it.
            yield torch.empty(0)
        else:
            yield parameter._hp_mapping.get_hp_fragment().detach()


def _whole_copies(optimizer: Any) -> dict[int, Tensor]:
    """The float32 weights of stage 0, by the `id` of the model's parameter."""
    kind = type(optimizer).__name__
    if kind == "FP16_Optimizer":
        pairs = zip(optimizer.fp32_groups_flat, optimizer.fp16_groups, strict=True)
        groups = [flat.split([p.numel() for p in group]) for flat, group in pairs]
    elif kind == "FP16_UnfusedOptimizer":
        groups = optimizer.fp32_groups
    else:
        return {}
    copies = (copy for group in groups for copy in group)
    return dict(zip(map(id, trained_parameters(optimizer)), copies, strict=True))


def _loaded(module: str, name: str) -> Any:
    """The class, or for `isinstance` no class if DeepSpeed has not been imported."""
    return getattr(sys.modules.get(module), name, ())
