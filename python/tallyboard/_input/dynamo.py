"""Keeps `torch.compile` from tracing into tallyboard, at no cost to a call.

`torch.compiler.disable` would import Dynamo, and add a microsecond to each call. Two marks do its
work instead. An attribute of the function ends a trace in front of the call. A flag on the code
object, set once Dynamo has been imported, keeps the call and all below it from being compiled.
"""

import inspect
import sys
from contextlib import suppress
from functools import cache
from types import CodeType, FunctionType, ModuleType
from typing import Any, TypeVar, cast

from tallyboard._startup._tallyboard_import_hook import AfterImport

_Marked = TypeVar("_Marked")
_DYNAMO = "torch._dynamo"

_unflagged: list[CodeType] = []
_not_yet_transparent: list[CodeType] = []


def untraced(target: _Marked) -> _Marked:
    """Marks a function, or the methods and properties of a class, and returns it."""
    members: Any = vars(target).values() if isinstance(target, type) else [target]
    for member in members:
        function: Any = member.fget if isinstance(member, property) else member
        if isinstance(function, FunctionType):
            vars(function)["_torchdynamo_disable"] = True
            # The wrapper of a `contextmanager` shares its code with everyone else's.
            shared = function.__globals__["__name__"] == "contextlib"
            _unflagged.append((inspect.unwrap(function) if shared else function).__code__)
    if _DYNAMO in sys.modules and _hook not in sys.meta_path:
        _flag(sys.modules[_DYNAMO])
    return target


def transparent(wrapper: _Marked) -> _Marked:
    """Marks a wrapper of other people's code. That code is compiled as if it had no wrapper."""
    _not_yet_transparent.append(cast(FunctionType, wrapper).__code__)
    if _DYNAMO in sys.modules and _hook not in sys.meta_path:
        _flag(sys.modules[_DYNAMO])
    return wrapper


def _flag(dynamo: ModuleType) -> None:
    with suppress(ValueError):
        sys.meta_path.remove(_hook)
    # These are torch's private names. If they change, its import must not fail because of us.
    with suppress(AttributeError, TypeError):
        _skip_frames(dynamo)
        while _not_yet_transparent:
            dynamo.eval_frame.skip_code(_not_yet_transparent.pop())


def _skip_frames(dynamo: ModuleType) -> None:
    frames = sys.modules["torch"]._C._dynamo.eval_frame
    if hasattr(frames, "set_code_exec_strategy"):
        skip = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
        while _unflagged:
            frames.set_code_exec_strategy(_unflagged.pop(), skip)
    else:  # torch 2.6
        _skip_when_entered(dynamo.convert_frame.CatchErrorsWrapper, frames.skip_code_recursive_flag)


@cache
def _skip_when_entered(callback: Any, skip: object) -> None:
    """There the flag can only be set by Dynamo's callback, as its answer for a frame."""
    convert = callback.__call__
    callback.__call__ = lambda self, frame, *rest: (
        skip if frame.f_code in _unflagged else convert(self, frame, *rest)
    )


_hook = AfterImport(_flag, [_DYNAMO])
if _DYNAMO not in sys.modules:
    sys.meta_path.insert(0, _hook)
