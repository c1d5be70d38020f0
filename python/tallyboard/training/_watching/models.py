"""Finds the models that a program trains, among all the modules that it has made."""

import gc
import sys
from collections.abc import Collection, Iterable, Iterator
from itertools import compress
from types import FrameType
from typing import Any

from torch import nn

from tallyboard.training._probes.group import ONLY_MODEL, ModelGroup


def frames() -> Iterator[FrameType]:
    """The frames of the current stack, the innermost first."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def is_trainable(module: nn.Module) -> bool:
    """Whether a backward pass could give the module gradients."""
    return any(parameter.requires_grad for parameter in module.parameters())


def parameters_of(modules: Iterable[nn.Module]) -> set[int]:
    """The ids of the modules' parameters."""
    return {id(parameter) for module in modules for parameter in module.parameters()}


def find(called: Collection[nn.Module], trained: set[int]) -> list[nn.Module]:
    """The fewest and smallest modules that hold those `called` and the parameters in `trained`.

    A module whose own method is running counts as called, since many programs call only the parts
    of their model: a LightningModule in its `training_step`, or an agent in its `act`.
    """
    made = _all_modules()
    running = {frame.f_code.co_qualname.rpartition(".")[0].rpartition(".")[2] for frame in frames()}
    whole = {*map(id, called)}
    for module in made:
        classes = {each.__name__ for each in type(module).__mro__ if each is not nn.Module}
        # DDP is kept in sight even if the program goes round it, since that is a mistake.
        is_whole = classes & running or isinstance(module, nn.parallel.DistributedDataParallel)
        if is_whole and any(id(part) in whole for part in module.modules()):
            whole.add(id(module))
    children = {id(child) for module in made for child in module._modules.values()}
    tops = [module for module in (*called, *made) if id(module) not in children]
    found = (each for top in tops if (each := _smallest(top, whole, trained)) is not None)
    return _without_duplicates(outermost(found), whole, trained)


def outermost(modules: Iterable[nn.Module]) -> list[nn.Module]:
    """Each module once, without those that are inside another of them."""
    by_id = {id(module): module for module in modules}
    inner = {id(part) for each in by_id.values() for part in each.modules() if part is not each}
    return [module for key, module in by_id.items() if key not in inner]


def root_of(models: list[nn.Module], entry: nn.Module | None) -> nn.Module | None:
    """What a Monitor is to be given. `entry` is the module that was called first."""
    if not models:
        return None
    if len(models) > 1:
        named = sorted(_named(models).items(), key=lambda item: item[0])
        return ModelGroup(dict(named), named[0][1] if entry is None else entry)
    if entry is None or entry is models[0]:
        return models[0]
    return ModelGroup({ONLY_MODEL: models[0]}, entry)


def entries_of(root: nn.Module | None) -> list[nn.Module]:
    """The modules that are given whole batches."""
    if isinstance(root, ModelGroup):
        return [root.entry, *root.children()]
    return [] if root is None else [root]


def _all_modules() -> list[nn.Module]:
    """No hook sees a module being copied or unpickled, so the garbage collector is asked."""
    classes, waiting = set(), [nn.Module]
    while waiting:
        classes.add(each := waiting.pop())
        waiting += type.__subclasses__(each)
    classes.remove(ModelGroup)
    # No Python code may run while the list is held: a thread that is building a tuple would fail.
    objects = gc.get_objects()
    modules = [*compress(objects, map(classes.__contains__, map(type, objects)))]
    del objects
    return [module for module in modules if "_modules" in vars(module)]


def _smallest(module: nn.Module, whole: set[int], trained: set[int]) -> nn.Module | None:
    """The smallest part that has all that is wanted in `module`, with any wrapper around it."""
    if id(module) in whole or any(id(each) in trained for each in module._parameters.values()):
        return module
    parts = [each for c in module.children() if (each := _smallest(c, whole, trained)) is not None]
    if len(parts := outermost(parts)) != 1:
        return module if parts else None
    # A module with no other parameters is what the program will call.
    is_wrapper = id(parts[0]) not in whole and parameters_of([module]) == parameters_of(parts)
    return module if is_wrapper else parts[0]


def _without_duplicates(
    found: list[nn.Module], whole: set[int], trained: set[int]
) -> list[nn.Module]:
    """Two containers may hold the same layers, as a model and its fx trace do."""
    held = {id(module): parameters_of([module]) & trained for module in found}
    kept: list[nn.Module] = []
    for module in sorted(found, key=lambda each: (id(each) not in whole, -len(held[id(each)]))):
        if id(module) in whole or not held[id(module)] <= parameters_of(kept):
            kept.append(module)
    return kept


def _named(models: list[nn.Module]) -> dict[str, nn.Module]:
    """Under the names of the program's variables, or else of their classes."""
    wanted = {id(model): type(model).__name__ for model in models}
    unnamed = set(wanted)
    for frame in reversed([*frames()]):
        if frame.f_globals.get("__name__", "").partition(".")[0] in ("torch", "tallyboard"):
            continue
        variables: dict[str, Any] = {**frame.f_globals, **frame.f_locals}
        variables |= getattr(variables.pop("self", None), "__dict__", {})
        for name, value in variables.items():
            if id(value) in unnamed and name.isidentifier():
                unnamed.remove(id(value))
                wanted[id(value)] = name
    named: dict[str, nn.Module] = {}
    for model in models:
        name = wanted[id(model)]
        named[f"{name}_{len(named) + 1}" if name in named else name] = model
    return named
