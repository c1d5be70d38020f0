"""Shows the outputs of a model's layers, and their gradients, to the probes that listen."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tallyboard._errors import OnceWarner
from tallyboard._input import ranks
from tallyboard.training._probes import hooks, model, nested
from tallyboard.training._probes.selection import Selection
from tallyboard.training._probes.unobserved import unobserved

# Takes a layer's name and a tensor, which it must neither change nor keep.
See = Callable[[str, Tensor], None]


class Listener(NamedTuple):
    """What a probe wants to be shown."""

    see_output: See
    see_gradient: See | None = None
    # Called after each call of the whole model that is not inside a compiled graph.
    end_pass: Callable[[], None] | None = None
    # In an evaluation, modules that torch runs as one fused kernel count as one layer.
    is_evaluating: bool = False


class LayerHooks:
    """Hooks the selected layers while a probe listens. A compiled part is one layer."""

    def __init__(self, root: nn.Module, selection: Selection, warner: OnceWarner) -> None:
        self._root, self._selection, self._warner = root, selection, warner
        self._handles: dict[Listener, list[hooks.Handle]] = {}
        self._structure: model.Structure | None = None
        self._root_hook: hooks.Handle | None = None
        # The layers that are hooked.
        self.layers: dict[str, nn.Module] = {}

    def attach(self) -> None:
        """Adds the hooks that stay in place between listeners."""

    def add(self, listener: Listener) -> bool:
        """Shows the layers to `listener` until it is removed. Returns whether there are any."""
        self._watch_structure()
        self._handles[listener] = self._hook_layers(listener)
        return bool(self._handles[listener])

    def remove(self, listener: Listener) -> None:
        """Undoes `add`."""
        hooks.remove_all(self._handles.pop(listener))
        if not self._handles:
            self._forget_structure()
            self.layers = {}

    def follow_model(self, _inputs: object = None) -> None:
        """Moves the hooks if layers have been added, replaced or removed."""
        if self._structure is not None and self._structure.has_changed():
            self._structure = model.Structure(self._root)
            self._hook_again()

    def unseen_parts(self) -> dict[str, str]:
        """The compiled parts that have run without showing their layers, each with the cause."""
        return {}

    def close(self) -> None:
        """Removes all hooks."""
        for listener in list(self._handles):
            self.remove(listener)

    def _watch_structure(self) -> None:
        """The check comes before each forward pass, so that a new layer's first call is seen."""
        if self._structure is None:
            root, self._structure = self._root, model.Structure(self._root)
            if root._modules and model.can_hook(root) and not model.is_fused(root):
                self._root_hook = hooks.before_forward(root, self.follow_model)

    def _forget_structure(self) -> None:
        if self._root_hook is not None:
            self._root_hook.remove()
        self._structure = self._root_hook = None

    def _hook_again(self) -> None:
        self.layers = {}
        for listener, handles in self._handles.items():
            hooks.remove_all(handles)
            handles += self._hook_layers(listener)

    def _hook_layers(self, listener: Listener) -> list[hooks.Handle]:
        root, is_evaluating, handles = self._root, listener.is_evaluating, []
        # DataParallel's replicas would share a wrapped call, and so run the original layer.
        may_be_replicated = torch.cuda.device_count() > 1 and not ranks.has_process_group()
        can_wrap = not isinstance(root, nn.DataParallel) and (
            is_evaluating or not may_be_replicated
        )
        fused = model.inside_fused_evaluation(root)
        layers = model.layers(root, self._selection, is_evaluating)
        self.layers |= layers
        for name, layer in layers.items():
            # torch would not use its fused kernel if it found a hook.
            if can_wrap or not (is_evaluating and layer in fused):
                see = partial(self.show, listener, name)
                handles.append(hooks.after_forward(layer, see, can_wrap and layer in fused))
        if handles and (end_pass := listener.end_pass) is not None and model.can_hook(root):
            handles.append(hooks.after_forward(root, lambda _output: end_pass()))
        return handles

    def show(self, listener: Listener, name: str, output: object) -> None:
        """Shows a layer's output now, and its gradient when the backward pass reaches it."""
        tensor = output if type(output) is Tensor else nested.first_tensor(output)
        if tensor is None:
            if (kind := nested.unknown_type(output)) is not None:
                self._warn_of_type(name, kind.__name__)
            return
        listener.see_output(name, tensor)
        # A leaf outlives the step, and would keep the hook.
        if listener.see_gradient is not None and tensor.grad_fn is not None:
            hooked = _hookable(tensor)
            is_in_order = hooked is tensor or tensor.is_contiguous()
            view = None if is_in_order else (tensor.shape, tensor.stride())
            hooked.register_hook(partial(_show_gradient, listener.see_gradient, name, view))

    def _warn_of_type(self, name: str, kind: str) -> None:
        """Once for each type, since a model may have such a layer in every block."""
        message = (
            f"layers that return a {kind}, such as {name!r}, are not watched. Only a tensor is, "
            "alone or in a tuple, list, mapping or dataclass. exclude= silences this warning"
        )
        self._warner.warn("activations", kind, message)


def _hookable(output: Tensor) -> Tensor:
    """The tensor whose hook will get the output's gradient.

    A linear layer may return a view of its product. A ReLU in place would drop the view's hooks.
    """
    base = output._base
    is_product = base is not None and type(base.grad_fn).__name__ == "AddmmBackward0"
    return base if base is not None and is_product and base.numel() == output.numel() else output


def _show_gradient(see: See, name: str, view: Any, gradient: Tensor | None) -> None:
    """`view` has the shape and strides of an output that reorders the hooked tensor."""
    if gradient is None or hooks.is_recording():
        return
    if not torch._C._functorch.is_legacy_batchedtensor(gradient):  # As in a vectorized Jacobian.
        unobserved(see, name, gradient if view is None else unobserved(_viewed, gradient, *view))


def _viewed(gradient: Tensor, shape: Any, strides: Any) -> Tensor:
    if type(gradient) is not Tensor or gradient.layout is not torch.strided:
        return gradient
    return gradient.detach().contiguous().as_strided(shape, strides)
