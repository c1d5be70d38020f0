"""Fingerprints of a model's forward and backward passes: its inputs, and every layer's output."""

import inspect
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from tallyboard._snapshot.fingerprints import INPUTS
from tallyboard._snapshot.rows import ACTIVATION_GRADIENTS, ACTIVATIONS, Key
from tallyboard.training._probes import circumstances, hooks, model, nested
from tallyboard.training._probes.base import FingerprintOptions, ProbeOptions
from tallyboard.training._probes.calls import Calls
from tallyboard.training._probes.fingerprinting import Fingerprinting
from tallyboard.training._probes.group import ModelGroup
from tallyboard.training._probes.layers import LayerHooks, Listener
from tallyboard.training._probes.metrics import scale_of
from tallyboard.training._probes.updates import later_number

KINDS = frozenset({INPUTS, ACTIVATIONS, ACTIVATION_GRADIENTS})
_OUTPUT = "output"


class Passes:
    """What has been seen of the passes since the last report, besides their fingerprints."""

    def __init__(self) -> None:
        self.has_begun = self.has_trained = self.has_outputs = False
        # The calls of the model, which has the name "", and of its parts.
        self.entries: Counter[str] = Counter()
        self.counts: Counter[tuple[str, str]] = Counter()
        self.calls = Calls()
        # How many backward passes have reached each output, but for those of a gradient penalty.
        self.backward_passes: Counter[Key] = Counter()
        self.autocast: str | None = None
        # What a GradScaler has multiplied the gradients of outputs by.
        self.scale: Callable[[], float] | None = None

    def next_key(self, kind: str, name: str) -> Key:
        """Counts a call."""
        call = self.counts[kind, name] = self.counts[kind, name] + 1
        return Key(kind, name, call)


class PassProbe:
    """While armed, adds the tensors of training passes to `prints`, as they are made.

    A pass with no gradients is taken for an evaluation, unless it is the only one of its step.
    """

    def __init__(
        self,
        root: nn.Module,
        layers: LayerHooks,
        prints: Fingerprinting,
        options: ProbeOptions,
        own: FingerprintOptions,
        on_first_pass: Callable[[], None],
    ) -> None:
        self._root, self._layers, self._prints = root, layers, prints
        self._options, self._own, self._on_first_pass = options, own, on_first_pass
        self._listener = Listener(self._on_output)
        self._root_hooks: list[hooks.Handle] = []
        self._part_hooks: list[hooks.Handle] = []
        self._is_root_called = self.is_armed = self.paused = False
        # While the model runs: whether that pass is recorded.
        self._keeps_pass: bool | None = None
        self.seen = Passes()

    def arm(self, armed: bool, gradients: bool = False) -> None:
        """Adds or removes the hooks. `gradients` asks for those of the outputs too."""
        listener = Listener(self._on_output, self._on_gradient if gradients else None)
        if self.is_armed and armed and listener != self._listener:
            self.arm(False)
        if armed and not self.is_armed and self._options.writes:
            self._layers.add(listener)
        elif self.is_armed and not armed and self._options.writes:
            self._layers.remove(self._listener)
        self._listener = listener
        if armed and not self._root_hooks and model.can_hook(self._root):
            self._hook_model()
        self.is_armed = armed
        if self._options.inside_compiled:  # No compiled graph may see a hook go.
            return
        if self._is_root_called or not armed:
            hooks.remove_all(self._part_hooks)
        if not armed:
            hooks.remove_all(self._root_hooks)

    def take(self) -> Passes:
        """What was seen since the last call."""
        seen, self.seen, self._keeps_pass = self.seen, Passes(), None
        return seen

    def forget(self) -> None:
        """Drops the passes since the last report."""
        if self.take().has_begun:
            self._prints.discard(lambda key: key.kind in KINDS)

    def close(self) -> None:
        """Removes the hooks."""
        self.arm(False)
        hooks.remove_all(self._part_hooks)
        hooks.remove_all(self._root_hooks)

    def _hook_model(self) -> None:
        """A loop may call only the model's parts, as Lightning's often do. Their inputs count."""
        root = self._root
        on_call = partial(self._on_call, "", _argument_names(root))
        # No part may stand in for a group here, since each has its own inputs recorded.
        called = nn.Module() if isinstance(root, ModelGroup) else root
        self._root_hooks += (
            hooks.before_forward(called, on_call),
            hooks.after_forward(called, self._end),
        )
        for name, part in ({} if self._is_root_called else model.parts(root)).items():
            on_call = partial(self._on_call, name, _argument_names(part))
            self._part_hooks.append(hooks.before_forward(part, on_call))

    def _on_call(self, part: str, names: list[str], arguments: hooks.Arguments) -> None:
        if self.paused or not self.is_armed or hooks.is_recomputed():
            return
        makes_gradients = hooks.makes_gradients()
        if part and (self._keeps_pass is not None or self.seen.entries[""] or not makes_gradients):
            return
        if not part:
            self._is_root_called = True
            if not makes_gradients and self.seen.has_begun:
                self._keeps_pass = False
                return
        self._begin(makes_gradients)
        self._keeps_pass = None if part else True
        self.seen.entries[part] += 1
        if self._options.writes:
            found = nested.tensors_by_path(arguments.by_name(names), part)
            self._prints.add({self.seen.next_key(INPUTS, path): each for path, each in found})

    def _end(self, output: object) -> None:
        if hooks.is_recomputed():
            return
        if self._keeps_pass and self._options.writes and _OUTPUT not in self._layers.layers:
            # A model that returns no tensor has lost nothing that its layers do not show.
            tensor = nested.first_tensor(output)
            if tensor is not None and self._options.selection.has(_OUTPUT):
                self._layers.show(self._listener, _OUTPUT, tensor)
        self._keeps_pass = None

    def _begin(self, makes_gradients: bool) -> None:
        if makes_gradients and self.seen.has_begun and not self.seen.has_trained:
            self.forget()
        seen = self.seen
        seen.has_trained |= makes_gradients
        if not seen.has_begun:
            seen.has_begun = True
            self._on_first_pass()

    def _on_output(self, name: str, tensor: Tensor) -> None:
        if not self.paused:
            self._add_output(name, tensor)
        self._own.shared.clear()

    def _add_output(self, name: str, tensor: Tensor) -> None:
        if hooks.is_recomputed():
            self.seen.calls.add_recomputed(name)
            return
        makes_gradients = hooks.makes_gradients()
        if self._keeps_pass is None and makes_gradients:
            self._begin(True)
        elif not self._keeps_pass:
            return
        seen = self.seen
        seen.has_outputs = True
        seen.autocast = seen.autocast or circumstances.autocast_dtype(tensor)
        key = seen.next_key(ACTIVATIONS, name)
        self._prints.add({key: tensor})
        if makes_gradients and self._listener.see_gradient is not None:
            seen.calls.add(name, key.call)

    def _on_gradient(self, name: str, gradient: Tensor) -> None:
        seen = self.seen
        if (call := seen.calls.call_of_gradient(name)) is not None:
            if self._own.scaler is not None and seen.scale is None:
                seen.scale = later_number(scale_of(self._own.scaler))
            self._prints.add({(key := Key(ACTIVATION_GRADIENTS, name, call)): gradient})
            seen.backward_passes[key] += not torch.is_grad_enabled()
        self._own.shared.clear()


def _argument_names(module: nn.Module) -> list[str]:
    """The names of the positional arguments, so that `model(x)` matches `model(x=x)`."""
    parameters: Any = ()
    with suppress(TypeError, ValueError):  # Some callables have no signature.
        parameters = inspect.signature(model.without_wrappers(module).forward).parameters.values()
    return [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
