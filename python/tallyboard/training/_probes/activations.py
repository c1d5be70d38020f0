"""The outputs of a model's layers, and their gradients."""

from typing import NamedTuple

from torch import Tensor, nn

from tallyboard._snapshot.rows import ACTIVATION_GRADIENTS, ACTIVATIONS, Key, Row
from tallyboard.training._probes import hooks, model
from tallyboard.training._probes.base import ProbeOptions
from tallyboard.training._probes.calls import Calls
from tallyboard.training._probes.layers import LayerHooks, Listener
from tallyboard.training._probes.measuring import Measurement, Outcomes, Request

_TOPICS = frozenset({"activations"})


class _LoggedPass(NamedTuple):
    """The forward pass whose calls of a layer are logged, and how many of them have been."""

    signs_of_training: int
    number: int
    calls: int


class ActivationProbe:
    """While armed, measures each layer's output and its gradient as they are made."""

    def __init__(
        self, root: nn.Module, layers: LayerHooks, options: ProbeOptions, is_evaluating: bool
    ) -> None:
        self._root, self._layers, self._options = root, layers, options
        self._is_evaluating = is_evaluating
        self._sees_gradients = options.activation_gradients and not is_evaluating
        self._request = Request(options.rule, options.for_overview and not is_evaluating)
        self._measurement = Measurement(
            options.backend, None if is_evaluating else options.shared_reads
        )
        self._listener: Listener | None = None
        self._logged: dict[str, _LoggedPass] = {}
        self._calls = Calls()
        self._pass_number = 0
        # For each number of dimensions, the axis of the last layer whose type said where it is.
        self._channel_axes: dict[int, int] = {}
        # Whether the probe is armed, and some layer is selected.
        self.has_hooks = self.paused = False

    def arm(self, armed: bool) -> None:
        """Adds or removes the hooks."""
        self._end_pass()
        if armed and self._listener is None:
            self._listener = Listener(
                self._on_output,
                self._on_gradient if self._sees_gradients else None,
                self._end_pass if self._options.calls_per_layer > 1 else None,
                self._is_evaluating,
            )
            self.has_hooks = self._layers.add(self._listener)
        elif not armed and self._listener is not None:
            self._layers.remove(self._listener)
            self._listener, self.has_hooks = None, False

    def take(self) -> Outcomes:
        """The rows since the last call, in the order in which they were made."""
        self._logged, self._calls = {}, Calls()
        outcomes, layers = self._measurement.take(), self._layers.layers
        for key, row in outcomes.items():
            if isinstance(row, Row):
                row.topics = _TOPICS
                row.is_trained = key.name in layers and model.is_trained(layers[key.name])
        return outcomes

    def _end_pass(self) -> None:
        self._pass_number += 1

    def _on_output(self, name: str, tensor: Tensor) -> None:
        if self.paused:
            return
        if hooks.is_recomputed() and not self._is_evaluating:
            self._calls.add_recomputed(name)
            return
        if (call := self._call_number(name)) is not None:
            request = self._request
            if request.precision:
                request = Request(request.rule, True, self._channel_axis(name, tensor.ndim))
            self._measurement.add({Key(ACTIVATIONS, name, call): tensor}, request)
        if self._sees_gradients and hooks.makes_gradients():
            self._calls.add(name, call)

    def _on_gradient(self, name: str, gradient: Tensor) -> None:
        if (call := self._calls.call_of_gradient(name)) is not None:
            self._measurement.add({Key(ACTIVATION_GRADIENTS, name, call): gradient}, self._request)

    def _call_number(self, name: str) -> int | None:
        """The number that this call of the layer is logged under, if it is logged.

        A loop may evaluate without saying so. Training mode and gradients are the two signs of
        training, and a pass with more of them replaces a pass with fewer.
        """
        signs = 1 if self._is_evaluating else self._root.training + hooks.makes_gradients()
        most_signs, pass_number, calls = self._logged.get(name, (0, -1, 0))
        if signs > most_signs:
            calls = 0
        elif signs < most_signs or pass_number != self._pass_number:
            return None
        if calls == self._options.calls_per_layer:
            return None
        self._logged[name] = _LoggedPass(signs, self._pass_number, calls + 1)
        return calls + 1

    def _channel_axis(self, name: str, dimensions: int) -> int:
        """An activation function has its channels where the layer before it had them."""
        if (axis := model.channel_axis(self._layers.layers[name])) is not None:
            self._channel_axes[dimensions] = axis
        return self._channel_axes.get(dimensions, 1 if dimensions > 3 else -1)
