"""Ways to be called around other people's code, each of which can be removed without a trace.

A module's hooks run `unobserved`, and not while torch is tracing or capturing.
"""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, Protocol

import torch
from torch import nn

from tallyboard.training._probes.group import entry_of
from tallyboard.training._probes.unobserved import unobserved

_ABSENT = object()
_HOOK_TABLES = "_forward_hooks", "_forward_pre_hooks"


class Handle(Protocol):
    """A hook that is in place."""

    def remove(self) -> None:
        """Takes the hook away."""


class Patch:
    """Sends one object's calls of a method through `around(original, *args, **kwargs)`."""

    def __init__(
        self, owner: Any, name: str, around: Callable[..., Any], original: Any = None
    ) -> None:
        self._attributes, self._name = vars(owner), name
        self._previous = self._attributes.get(name, _ABSENT)
        self._around: Callable[..., Any] | None = around
        self._original = original or getattr(owner, name)
        self._attributes[name] = self

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Calls the method."""
        if self._around is None:
            return self._original(*args, **kwargs)
        return self._around(self._original, *args, **kwargs)

    def remove(self) -> None:
        """Restores the method. If another patch lies on top, this one only stops acting."""
        self._around = None
        while isinstance(top := self._attributes.get(self._name), Patch) and top._around is None:
            if top._previous is _ABSENT:
                del self._attributes[self._name]
            else:
                self._attributes[self._name] = top._previous


class Hook(partial[None]):
    """A hook that does nothing in a pickled or deep-copied model, and refers to no Monitor."""

    def __reduce__(self) -> tuple[Any, ...]:
        # A function that takes anything and returns None, and loads where tallyboard is absent.
        return partial, (nullcontext().__exit__,)


class Arguments(tuple[Any, ...]):
    """The arguments of a call. The last of them were passed by `keywords`."""

    keywords: tuple[str, ...] = ()

    def by_name(self, positional: Sequence[str]) -> dict[object, Any]:
        """A positional argument that has no name keeps its number."""
        count = len(self) - len(self.keywords)
        names = *positional[:count], *range(len(positional), count), *self.keywords
        return dict(zip(names, self, strict=True))


def without_hooks(state: dict[str, Any]) -> dict[str, Any]:
    """A module's attributes as they would be without any `Hook`."""
    tables = {name: table for name, table in state.items() if name.startswith(_HOOK_TABLES)}
    tables = {name: table for name, table in tables.items() if isinstance(table, OrderedDict)}
    ours = {key for each in tables.values() for key, hook in each.items() if type(hook) is Hook}
    return state | {
        name: OrderedDict(item for item in table.items() if item[0] not in ours)
        for name, table in tables.items()
        if not ours.isdisjoint(table)
    }


def remove_all(handles: list[Handle]) -> None:
    """Takes the hooks away, and empties the list."""
    while handles:
        handles.pop().remove()


def is_compiled_in_place(module: nn.Module) -> bool:
    """Whether `module.compile()` was called. Our own wrappers take the same place."""
    call: object = module._compiled_call_impl
    while isinstance(call, Patch):
        call = call._previous
    return call is not None and call is not _ABSENT


def before_forward(module: nn.Module, see: Callable[[Any], None]) -> Handle:
    """Gives `see` the `Arguments` of each call of the module."""
    module = entry_of(module)
    if module._compiled_call_impl is not None:
        return Patch(module, "_compiled_call_impl", partial(_see_and_call, see))
    return module.register_forward_pre_hook(Hook(_see_inputs, see), with_kwargs=True)


def after_forward(module: nn.Module, see: Callable[[Any], None], outside: bool = False) -> Handle:
    """Gives `see` the output of each call of the module.

    After `module.compile()`, torch's hooks would be traced into the graph, so the call is wrapped.
    `outside` asks for the same, for a module that computes differently when it has hooks.
    """
    module = entry_of(module)
    if outside or module._compiled_call_impl is not None:
        call = module._compiled_call_impl or module._call_impl
        return Patch(module, "_compiled_call_impl", partial(_call_and_see, see), call)
    return module.register_forward_hook(Hook(_see_output, see))


def is_recording() -> bool:
    """Whether operations are being traced or captured, so that tensors hold no results yet."""
    return (
        torch.compiler.is_compiling()
        or torch._C._is_tracing()
        or torch._C._are_functorch_transforms_active()
        or is_capturing()
    )


def is_capturing() -> bool:
    """Whether operations go into a CUDA graph."""
    return bool(torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())


def is_recomputed() -> bool:
    """Whether checkpointing is running layers a second time, during the backward pass."""
    return torch._C._current_graph_task_id() != -1


def makes_gradients() -> bool:
    """Whether a backward pass may follow.

    That is also so in a reentrant checkpoint and in compiled code, which turn autograd off for now.
    """
    return torch.is_grad_enabled() or not (
        torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled()
    )


def _see_inputs(see: Callable[[Any], None], _module: object, args: Any, kwargs: Any) -> None:
    if not is_recording():
        arguments = Arguments((*args, *kwargs.values()))
        arguments.keywords = tuple(kwargs)
        unobserved(see, arguments)


def _see_output(see: Callable[[Any], None], _module: object, _args: object, output: Any) -> None:
    if not is_recording():
        unobserved(see, output)


def _see_and_call(see: Callable[[Any], None], call: Any, /, *args: Any, **kwargs: Any) -> Any:
    _see_inputs(see, None, args, kwargs)
    return call(*args, **kwargs)


def _call_and_see(see: Callable[[Any], None], call: Any, /, *args: Any, **kwargs: Any) -> Any:
    output = call(*args, **kwargs)
    if not is_recording():
        unobserved(see, output)
    return output
