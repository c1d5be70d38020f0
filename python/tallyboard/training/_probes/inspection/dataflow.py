"""Follows values from some layers to others, where autograd does not.

Only this tells a layer behind a stray `detach` from one whose output nothing uses.
"""

from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.overrides import (
    TorchFunctionMode,
    _get_current_function_mode_stack,
    _pop_mode,
    _push_mode,
)
from torch.utils.weak import WeakIdKeyDictionary

from tallyboard.training._probes import nested

_NO_SOURCES: frozenset[str] = frozenset()


class Dataflow(TorchFunctionMode):
    """While it is on, a function's results inherit the sources of its arguments."""

    def __init__(self) -> None:
        super().__init__()
        self._sources = WeakIdKeyDictionary()
        self.is_on = False

    def mark(self, output: object, layer: str) -> None:
        """Makes `layer` a source of the tensors in `output`, and starts to follow them."""
        # On top of someone else's mode, this one would be taken off in its place.
        if not self.is_on and not torch._C._len_torch_function_stack():
            _push_mode(self)
            self.is_on = True
        self._add(nested.tensors_in(output), frozenset([layer]))

    def sources_of(self, value: object) -> frozenset[str]:
        """The marked layers that have had a part in any tensor in `value`."""
        return _NO_SOURCES.union(*(self._sources.get(t, ()) for t in nested.tensors_in(value)))

    def stop(self) -> None:
        """Takes this mode off torch's stack, wherever it is by now.

        Within a function that the mode has called, torch has set it aside, and will put it back.
        It is then idle until the next `stop`.
        """
        self.is_on = False
        if self in _get_current_function_mode_stack():
            modes = [_pop_mode() for _ in range(torch._C._len_torch_function_stack())]
            for mode in reversed(modes):
                if mode is not self:
                    _push_mode(mode)

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = function(*args, **(kwargs or {}))
        if self.is_on and not torch.compiler.is_compiling():
            with suppress(Exception):  # An odd argument must not stop the model.
                self._pass_on(getattr(function, "__name__", ""), args, kwargs, result)
        return result

    def _pass_on(self, name: str, args: Any, kwargs: Any, result: object) -> None:
        # These take only a shape, a type or a device from one of their arguments.
        if name.endswith("_like") or name.startswith("new_"):
            given = args[1:]
        else:
            given = args[:1] if name == "to" or name.endswith("_as") else (args, kwargs)
        if sources := self.sources_of(given):
            self._add(nested.tensors_in(args[0] if name == "__setitem__" else result), sources)

    def _add(self, tensors: Iterable[Tensor], sources: frozenset[str]) -> None:
        for tensor in tensors:
            self._sources[tensor] = sources.union(self._sources.get(tensor, ()))
