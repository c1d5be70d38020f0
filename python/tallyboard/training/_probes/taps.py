"""Shows the outputs of layers from inside compiled graphs.

A hook that stays in place adds an operation to the graph. The operation declares no output and no
mutation, only an ordered effect, so the compiler keeps it and changes no gradient for it. Whether
anyone listens is looked up when it runs, so one graph serves due and idle steps. The layer's
number is a tensor, so blocks that are compiled one by one still share their graph.
"""

import importlib.util
import itertools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch._higher_order_ops import effects

from tallyboard._errors import OnceWarner
from tallyboard.training._probes import advice, hooks, model, nested
from tallyboard.training._probes.layers import LayerHooks, Listener
from tallyboard.training._probes.selection import Selection
from tallyboard.training._probes.unobserved import unobserved

# Without this module, Dynamo refuses a tensor's hook, or breaks operations in place with it.
CAN_TAP_GRADIENTS = importlib.util.find_spec("torch._higher_order_ops.register_hook") is not None


class _Tap:
    """One layer and its hook. All taps of a model share the list of listeners."""

    def __init__(
        self, name: str, listeners: list[Listener], show: Callable[[Listener, str, object], None]
    ) -> None:
        self.name, self.listeners, self._show = name, listeners, show
        self.handles: list[hooks.Handle] = []
        self.has_run = self.was_captured = False

    def show(self, output: object) -> None:
        self.has_run = True
        for listener in self.listeners:
            self._show(listener, self.name, output)


# Numbers are never reused, since a cached graph may outlive its Monitor.
_numbers = itertools.count()
_taps: weakref.WeakValueDictionary[int, _Tap] = weakref.WeakValueDictionary()


def _run(values: Tensor, number: Tensor, is_gradient: bool) -> None:
    if (tap := _taps.get(number.item())) is None:  # type: ignore[arg-type]
        return
    # Some versions of torch, such as 2.11, put a tap into a CUDA graph in spite of its tag.
    if hooks.is_capturing():
        tap.was_captured = True
        return
    tap.has_run = True
    for listener in tap.listeners:
        if (see := listener.see_gradient if is_gradient else listener.see_output) is not None:
            unobserved(see, tap.name, values)


_library = torch.library.Library("tallyboard", "FRAGMENT")
# A CUDA graph would replay the kernels around the operation, and never run it.
_TAG_NAMES = "cudagraph_unsafe", "flexible_layout"
_TAGS = [getattr(torch.Tag, name) for name in _TAG_NAMES if hasattr(torch.Tag, name)]
_library.define("tap(Tensor values, Tensor number, bool is_gradient) -> ()", tags=_TAGS)
_library.impl("tap", _run, "CompositeExplicitAutograd")
_library.impl("tap", lambda *_: None, "Batched")  # A vectorized Jacobian is not logged.
torch.library.register_fake("tallyboard::tap", lambda *_: None, lib=_library)
effects._register_effectful_op(torch.ops.tallyboard.tap.default, effects._EffectType.ORDERED)


def _hook(number: Tensor, gradients: bool, _module: object, _args: object, output: Any) -> None:
    if not torch.compiler.is_compiling():
        _show_eagerly(number, output)
        return
    tensor = nested.first_tensor(output)
    # An exported program must run without tallyboard, and a subclass has no rule for the tap.
    if type(tensor) is not Tensor or _is_exporting():
        return
    torch.ops.tallyboard.tap(tensor.detach(), number, False)
    if gradients and tensor.requires_grad:

        def tap_gradient(gradient: Tensor) -> Tensor:
            torch.ops.tallyboard.tap(gradient, number, True)
            return gradient

        tensor.register_hook(tap_gradient)


def _show_eagerly(number: Any, output: object) -> None:
    if not hooks.is_recording() and (tap := _taps.get(number.tallyboard_tap)) is not None:
        unobserved(tap.show, output)


def _is_exporting() -> bool:
    # Some versions of Dynamo, such as 2.11, replace `is_exporting()` by True in every graph.
    if hasattr(torch.compiler, "_is_exporting_flag"):
        return bool(torch.compiler._is_exporting_flag)
    return hasattr(torch.compiler, "is_exporting") and torch.compiler.is_exporting()


class Taps(LayerHooks):
    """Keeps a hook on each selected layer, also on those inside compiled parts."""

    def __init__(
        self, root: nn.Module, selection: Selection, warner: OnceWarner, gradients: bool
    ) -> None:
        super().__init__(root, selection, warner)
        self._gradients = gradients and CAN_TAP_GRADIENTS
        self._listeners: list[Listener] = []
        self._taps: dict[str, _Tap] = {}
        self._pass_hook: list[hooks.Handle] = []

    def attach(self) -> None:
        """Taps the layers."""
        self._hook_again()
        self._watch_structure()

    def add(self, listener: Listener) -> bool:
        """Shows the layers to `listener` until it is removed. Returns whether there are any."""
        self._forget_runs()
        self._listeners.append(listener)
        return bool(self._taps)

    def remove(self, listener: Listener) -> None:
        """Undoes `add`. The taps stay."""
        self._listeners.remove(listener)

    def unseen_parts(self) -> dict[str, str]:
        """The compiled parts that have run without showing their layers, each with the cause."""
        unseen = {
            name: advice.CAPTURED_TAPS for name, tap in self._taps.items() if tap.was_captured
        }
        for name, layer in self.layers.items():
            if not unseen and model.is_compiled(layer) and self._taps[name].has_run:
                members = set(layer.modules()) - {layer}
                inside = [self._taps[n] for n, each in self.layers.items() if each in members]
                if inside and not any(tap.has_run for tap in inside):
                    unseen[name] = advice.COMPILED_TOO_EARLY
        self._forget_runs()
        return unseen

    def close(self) -> None:
        """Removes the hooks."""
        self._forget_structure()
        for handles in [self._pass_hook, *(tap.handles for tap in self._taps.values())]:
            hooks.remove_all(handles)
        self._taps = {}

    def _hook_again(self) -> None:
        """A layer that is still there keeps its tap, so that its graph stays valid."""
        layers = model.layers(self._root, self._selection, through_compiled=True)
        for name, layer in self.layers.items():
            if layers.get(name) is not layer:
                hooks.remove_all(self._taps.pop(name).handles)
        self.layers = layers
        for name, layer in layers.items():
            if name not in self._taps:
                self._taps[name] = self._new_tap(name, layer)
        if not self._pass_hook and model.can_hook(self._root):
            self._pass_hook.append(hooks.after_forward(self._root, self._end_pass))

    def _new_tap(self, name: str, layer: nn.Module) -> _Tap:
        tap = _Tap(name, self._listeners, self.show)
        if model.is_compiled(layer):
            tap.handles.append(hooks.after_forward(layer, tap.show))
            return tap
        _taps[index := next(_numbers)] = tap
        with torch.inference_mode(False):
            number = torch.tensor([index], device="cpu")
        # In eager mode, reading the tensor would be an operation that torch's modes see.
        vars(number)["tallyboard_tap"] = index
        tap.handles.append(layer.register_forward_hook(hooks.Hook(_hook, number, self._gradients)))
        return tap

    def _end_pass(self, _output: object) -> None:
        for listener in self._listeners:
            if listener.end_pass is not None:
                listener.end_pass()

    def _forget_runs(self) -> None:
        """Taps can stop running: torch may switch to a graph that it made for an untapped twin."""
        for tap in self._taps.values():
            tap.has_run = False
