"""Wraps one of torch's functions for the length of an inspection.

torch has no hook for the start of a backward pass, for clipping, for a GradScaler's unscaling, or
for the entry into compiled code.
"""

import sys
from collections.abc import Callable
from typing import Any

import torch

from tallyboard._input.dynamo import untraced

EVAL_FRAME = "torch._dynamo.eval_frame"
_MARK = "tallyboard_interception"


@untraced
class Interception:
    """Calls `before` with the arguments of each call of `owner.name`, and then `after`."""

    def __init__(
        self,
        owner: Any,
        name: str,
        before: Callable[[tuple[Any, ...], dict[str, Any]], None] | None,
        after: Callable[[], None] | None = None,
    ) -> None:
        self._owner, self._name = owner, name
        self._before, self._after, self._is_removed = before, after, False
        original = self._original = getattr(owner, name)

        def call(*args: Any, **kwargs: Any) -> Any:
            self._enter(args, kwargs)
            try:
                return original(*args, **kwargs)
            finally:
                self._leave()

        # In a compiled training step, what `original` calls is to be compiled as it would be.
        # Dynamo never compiles its own functions, and calls them also where `disable` would raise.
        if "torch._dynamo" in sys.modules and owner is not sys.modules.get(EVAL_FRAME):
            call = torch.compiler.disable(call, recursive=False)
        vars(call)[_MARK], self._wrapper = self, id(call)
        setattr(owner, name, call)

    def remove(self) -> None:
        """Restores the function. If another wrapper lies on top, this one only stops acting."""
        self._before, self._after, self._is_removed = None, None, True
        while top := getattr(function := getattr(self._owner, self._name), _MARK, None):
            # `functools.wraps` copies the mark to someone else's wrapper.
            if not top._is_removed or id(function) != top._wrapper:
                return
            setattr(self._owner, self._name, top._original)

    def _enter(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if self._before is not None:
            self._before(args, kwargs)

    def _leave(self) -> None:
        if self._after is not None:
            self._after()
