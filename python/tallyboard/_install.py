"""Switches the original writers' classes over to tallyboard, in place.

Rebinding their names would miss code that imported them earlier, subclasses and `isinstance`.
"""

import functools
import sys
import weakref
from collections.abc import Callable
from types import FunctionType, ModuleType
from typing import Any

from tallyboard import tensorboardx, writer
from tallyboard._base import BaseWriter
from tallyboard._run import Run
from tallyboard._startup._tallyboard_import_hook import TENSORBOARDX, TORCH, AfterImport

_FACADES: dict[str, type] = {TORCH: writer.SummaryWriter, TENSORBOARDX: tensorboardx.SummaryWriter}
_ABSENT = object()

# For each patched class, the attributes that were replaced.
_replaced: dict[type, dict[str, Any]] = {}
# By id, since a subclass need not be hashable.
_writers: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def install() -> None:
    """Makes torch's and tensorboardX's `SummaryWriter` use tallyboard, in this process.

    This holds for code imported before or after, and for subclasses. Writers that already exist
    stay as they are. Neither library is imported for it, and calling it again changes nothing.
    """
    if _hook not in sys.meta_path:
        sys.meta_path.insert(0, _hook)
    for module in filter(None, map(sys.modules.get, _FACADES)):
        _patch(module)


def uninstall() -> None:
    """Undoes `install()`. Writers made in between go on using tallyboard."""
    if _hook in sys.meta_path:
        sys.meta_path.remove(_hook)
    while _replaced:
        original, attributes = _replaced.popitem()
        for name, attribute in attributes.items():
            if attribute is _ABSENT:
                delattr(original, name)
            else:
                setattr(original, name, attribute)
    while _writers:
        _, made = _writers.popitem()
        cls: type = type(made)
        made.__class__ = _detached(cls)


def _patch(module: ModuleType) -> None:
    original = getattr(module, "SummaryWriter", None)
    if not isinstance(original, type) or original.__module__ != module.__name__:
        return  # The user has rebound the name.
    if original in _replaced:
        return
    members = _members(_FACADES[module.__name__])
    _replaced[original] = {name: vars(original).get(name, _ABSENT) for name in members}
    for name, ours in members.items():
        theirs = getattr(original, name, None)
        if name == "__init__":
            ours = _remembering(ours)
        elif isinstance(ours, FunctionType) and theirs is not None:
            ours = _either(ours, theirs)
        setattr(original, name, ours)


_hook = AfterImport(_patch)


def _members(facade: type) -> dict[str, Any]:
    """A facade's methods and descriptors, the inherited ones too."""
    members: dict[str, Any] = {"__reduce__": _reduce}
    for base in (BaseWriter, facade):
        for name, member in vars(base).items():
            if isinstance(member, FunctionType) or not name.startswith("__"):
                members[name] = member
    return members


def _remembering(construct: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(construct)
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        construct(self, *args, **kwargs)
        _writers[id(self)] = self

    return __init__


def _either(ours: Callable[..., Any], theirs: Callable[..., Any]) -> Callable[..., Any]:
    """A method that leaves the writers made before `install()` to the original."""

    @functools.wraps(theirs)
    def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        chosen = ours if type(self.__dict__.get("_tb_run")) is Run else theirs
        return chosen(self, *args, **kwargs)

    return method


@functools.cache
def _detached(cls: type) -> type:
    """A subclass of `cls` that has tallyboard's methods where the original class has its own."""
    facade = _FACADES.get(cls.__module__)
    if facade is not None:
        return type(cls.__name__, (cls,), {**_members(facade), "_detached_from": cls})
    original = next(base for base in cls.__mro__ if base.__module__ in _FACADES)
    return type(cls.__name__, (cls, _detached(original)), {"_detached_from": cls})


def _reduce(self: Any) -> tuple[Any, ...]:
    """A pickle must work in a process that never called `install()`, such as a spawned one."""
    return _revive, (vars(type(self)).get("_detached_from", type(self)),), self.__getstate__()


def _revive(cls: type) -> Any:
    if not any(issubclass(cls, original) for original in _replaced):
        return object.__new__(_detached(cls))
    revived: Any = object.__new__(cls)
    _writers[id(revived)] = revived
    return revived
