"""Hides our tensor operations from torch's modes.

Selective checkpointing replays saved operations by their position, so an operation of ours in its
record gives the model wrong gradients. FLOP counters and tracers would count ours too.
"""

import sys
from collections.abc import Callable
from typing import Any, TypeVar, cast

_Result = TypeVar("_Result")

# `watch` adds a function here, since a failure of its hooks must not reach the training.
# It is given the exception, and returns whether it has dealt with it.
rescuers: list[Callable[[Exception], bool]] = []


def unobserved(work: Callable[..., _Result], *arguments: Any) -> _Result:
    """Calls `work` with every dispatch mode and function mode set aside."""
    try:
        return _without_modes(work, arguments)
    except Exception as error:
        if not any(rescue(error) for rescue in rescuers):
            raise
        return cast(_Result, None)


def _without_modes(work: Callable[..., _Result], arguments: tuple[Any, ...]) -> _Result:
    torch = sys.modules.get("torch")
    if torch is None:
        return work(*arguments)
    if torch._C._len_torch_dispatch_stack():
        # Popping the modes, unlike disabling Python dispatch, leaves DTensor's dispatch working.
        with torch.utils._python_dispatch._disable_current_modes():
            return _without_modes(work, arguments)
    if torch._C._len_torch_function_stack():
        with torch._C.DisableTorchFunction():
            return work(*arguments)
    return work(*arguments)
