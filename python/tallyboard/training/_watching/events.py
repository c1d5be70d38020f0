"""Tells listeners what this process does with torch: calls, backward passes and optimizer steps.

Calls are seen by wrapping `Module.__call__`. With torch's global hooks, Dynamo would trace other
code and warn of them, and hooks that a listener adds would miss the call that is under way.
"""

import functools
import os
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack
from types import FrameType
from typing import Any

import torch
from torch import nn
from torch.amp.grad_scaler import GradScaler
from torch.optim.optimizer import (
    Optimizer,
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from tallyboard._input.dynamo import transparent, untraced
from tallyboard.training._probes import hooks
from tallyboard.training._probes.unobserved import unobserved

# The code of the function that torch puts around each optimizer's `step`, to call the hooks.
_HOOKED_STEP = Optimizer.profile_hook_step(print).__code__


class Listener:
    """What is told of the events. None comes while torch traces, or from within a backward pass."""

    def enter_module(self, module: nn.Module, inputs: Any) -> None:
        """A module is about to be called, and not by another module's call."""

    def leave_module(self) -> None:
        """That call has ended."""

    def before_backward(self, tensors: Any, scaler: GradScaler | None) -> None:
        """A backward pass from `tensors` is about to run. `scaler` has scaled them."""

    def after_backward(self) -> None:
        """The backward pass has ended."""

    def before_step(self, optimizer: Optimizer) -> None:
        """An optimizer is about to step, or to have its step skipped by a GradScaler."""

    def after_step(self, optimizer: Optimizer) -> None:
        """That step has ended."""

    def add_optimizer(self, optimizer: Optimizer) -> None:
        """An optimizer is being made, or is getting another group of parameters."""

    def add_scaler(self, scaler: GradScaler) -> None:
        """A GradScaler has been made."""

    def before_scripting(self, module: nn.Module) -> None:
        """TorchScript is about to compile a module, with any hooks that it has."""

    def heeds_this_thread(self) -> bool:
        """Whether to be told of what the current thread does."""
        return True

    def fail(self, error: Exception) -> None:
        """Takes an exception that one of the other methods has raised."""


class _Thread(threading.local):
    is_in_module = is_in_backward = False
    # The scaler that has scaled a tensor since the last backward pass.
    scaler: GradScaler | None = None
    steps = 0


_thread = _Thread()
_listeners: list[Listener] = []
_undoing = ExitStack()
if hasattr(os, "register_at_fork"):  # A forked worker must not count its parent's steps.
    os.register_at_fork(after_in_child=_listeners.clear)
_is_installed = False


def add(listener: Listener) -> None:
    """Tells `listener` of the events from now on."""
    global _is_installed
    if not _is_installed:
        _is_installed = True
        _install()
    _listeners.append(listener)


def remove(listener: Listener) -> None:
    """Undoes `add`. After the last listener, torch is as it was."""
    global _is_installed
    if listener in _listeners:
        _listeners.remove(listener)
    if not _listeners:
        _is_installed = False
        _undoing.close()


def is_telling(frame: FrameType) -> bool:
    """Whether this frame is calling a listener, whose `fail` will get any exception."""
    return frame.f_code is _tell.__code__


def _install() -> None:
    _wrap(nn.Module, "__call__", _around_call)
    _wrap(nn.Module, "__reduce_ex__", _around_pickling)
    _wrap(torch.autograd, "backward", _around_backward)
    _wrap(Optimizer, "add_param_group", _around_new_group)
    _wrap(GradScaler, "__init__", _around_new_scaler)
    _wrap(GradScaler, "scale", _around_scaling)
    _wrap(GradScaler, "step", _around_scaled_step)
    if scripting := sys.modules.get("torch.jit._recursive"):  # torch is giving up TorchScript.
        _wrap(scripting, "create_script_module", _around_scripting)
    _undoing.enter_context(register_optimizer_step_pre_hook(_before_step))
    _undoing.enter_context(register_optimizer_step_post_hook(_after_step))


def _wrap(owner: Any, name: str, around: Callable[[Any], Callable[..., Any]]) -> None:
    """If someone else wraps the function in turn, ours stays in place but does nothing."""
    original, is_inherited = getattr(owner, name), name not in vars(owner)
    wrapper = functools.wraps(original)(transparent(around(original)))

    def restore() -> None:
        if getattr(owner, name) is not wrapper:
            return
        if is_inherited:
            delattr(owner, name)
        else:
            setattr(owner, name, original)

    setattr(owner, name, wrapper)
    _undoing.callback(restore)


def _around_call(original: Any) -> Callable[..., Any]:
    is_compiling = torch.compiler.is_compiling

    def call(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if is_compiling() or _thread.is_in_module:
            return original(self, *args, **kwargs)
        try:
            _thread.is_in_module = True
            _tell("enter_module", self, (*args, *kwargs.values()))
            return original(self, *args, **kwargs)
        finally:
            _thread.is_in_module = False
            _tell("leave_module")

    return call


def _around_pickling(original: Any) -> Callable[..., Any]:
    """Leaves our hooks out. `torch.load` would refuse them, given a list of safe classes."""

    def reduce(self: nn.Module, protocol: int) -> Any:
        parts = original(self, protocol)
        if not (isinstance(parts, tuple) and len(parts) > 2 and type(parts[2]) is dict):
            return parts
        return *parts[:2], hooks.without_hooks(parts[2]), *parts[3:]

    return reduce


def _around_backward(original: Any) -> Callable[..., Any]:
    def backward(tensors: Any, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or _thread.is_in_backward:
            return original(tensors, *args, **kwargs)
        _before_backward(tensors)
        try:
            _thread.is_in_backward = True
            result = original(tensors, *args, **kwargs)
        finally:
            _thread.is_in_backward = False
        _tell("after_backward")
        return result

    return backward


def _around_new_group(original: Any) -> Callable[..., Any]:
    def add_param_group(self: Optimizer, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling():
            _tell("add_optimizer", self)
        return original(self, *args, **kwargs)

    return add_param_group


def _around_new_scaler(original: Any) -> Callable[..., Any]:
    def initialize(self: GradScaler, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        _tell("add_scaler", self)

    return initialize


def _around_scaling(original: Any) -> Callable[..., Any]:
    def scale(self: GradScaler, *args: Any, **kwargs: Any) -> Any:
        _thread.scaler = self
        return original(self, *args, **kwargs)

    return scale


def _around_scaled_step(original: Any) -> Callable[..., Any]:
    def step(self: GradScaler, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        steps = _thread.steps
        result = original(self, optimizer, *args, **kwargs)
        if _thread.steps == steps and self.is_enabled():  # The gradients have overflowed.
            _tell("before_step", optimizer := getattr(optimizer, "optimizer", optimizer))
            _tell("after_step", optimizer)
        return result

    return step


def _around_scripting(original: Any) -> Callable[..., Any]:
    def create_script_module(nn_module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        _tell("before_scripting", nn_module)
        return original(nn_module, *args, **kwargs)

    return create_script_module


@untraced
def _before_backward(tensors: Any) -> None:
    scaler, _thread.scaler = _thread.scaler, None
    _tell("before_backward", tensors, scaler)


@untraced
def _before_step(optimizer: Optimizer, *_: object) -> None:
    _thread.steps += 1
    if not _is_inside_another_step():
        _tell("before_step", optimizer)


@untraced
def _after_step(optimizer: Optimizer, *_: object) -> None:
    if not _is_inside_another_step():
        _tell("after_step", optimizer)


def _is_inside_another_step() -> bool:
    """Whether an optimizer has called its base class, or another optimizer.

    No hook follows a step that raises, so a counter of open steps could go wrong.
    """
    frame: FrameType | None = sys._getframe()
    steps = 0
    while frame is not None:
        steps += frame.f_code is _HOOKED_STEP
        frame = frame.f_back
    return steps > 1


@untraced
def _tell(event: str, *arguments: Any) -> None:
    if not _listeners or hooks.is_recomputed() or hooks.is_recording() or _is_fx_tracing():
        return
    for listener in _listeners.copy():
        if listener.heeds_this_thread():
            unobserved(_tell_one, listener, event, arguments)


def _is_fx_tracing() -> bool:
    """`torch.fx` puts a wrapper of its own around ours while it traces."""
    code = getattr(nn.Module.__call__, "__code__", None)
    return code is not None and code.co_name == "module_call_wrapper"


def _tell_one(listener: Listener, event: str, arguments: Any) -> None:
    try:
        getattr(listener, event)(*arguments)
    except Exception as error:
        listener.fail(error)
