"""The calls by which a program enters its model: what they are given, and in which mode."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor, nn

from tallyboard.training._checks.mistakes.facts import ValidationPass
from tallyboard.training._probes import hooks, model, nested
from tallyboard.training._probes.inspection import values
from tallyboard.training._probes.inspection.contents import Contents
from tallyboard.training._probes.inspection.observations import Observations, Probe, guarded

_MOST_PARTS, _MOST_CHECKSUMS = 16, 16
# The mean and deviation of fewer values say nothing of a scale.
_FEWEST_VALUES = 64


class Entries(Probe):
    """Hooks the model, and those of its parts that the program calls directly."""

    def __init__(self, root: nn.Module, seen: Observations, stays: bool) -> None:
        """With `stays`, the hooks are kept while disarmed, so no compiled graph sees them go."""
        self._root, self._seen, self._stays = root, seen, stays
        self._handles: list[hooks.Handle] = []
        self._contents: Contents | None = None
        # The parts that have been called, where "" is the model; and whether those are all.
        self._called: set[str] = set()
        self._are_known = self._is_inside_root = False
        self._inspects_training = self._is_validating = False
        self._validation: ValidationPass | None = None
        # A weight, and its version at that call.
        self._weight: tuple[Tensor, int] | None = None

    @property
    def are_visible(self) -> bool:
        """False if the model is only ever called from compiled code."""
        return bool(self._called) or not self._are_known

    def arm(self, contents: Contents | None, training: bool, is_validating: bool) -> None:
        """Adds the hooks, or removes them if there are no `contents`.

        Unless `is_validating`, only a call with no autograd may turn out to be a validation's.
        """
        has_changed = contents is not self._contents or is_validating != self._is_validating
        self._inspects_training, self._is_validating = training, is_validating
        if (contents is None or has_changed) and not self._stays:
            hooks.remove_all(self._handles)
        self._contents, self._is_inside_root = contents, False
        if contents is None or self._handles:
            return
        parts = dict(self._parts())
        for name, part in parts.items():
            self._handles.append(hooks.before_forward(part, partial(self._enter, name, part)))
        if "" in parts and len(parts) > 1:
            self._handles.append(hooks.after_forward(self._root, self._leave_root))

    def close(self) -> None:
        """Removes the hooks."""
        hooks.remove_all(self._handles)

    def settle(self) -> None:
        """A whole training batch has been seen. Parts that it did not call need no hooks."""
        if not self._are_known:
            self._are_known, self._contents = True, None

    def take_validation(self, was_reported: bool = False) -> ValidationPass | None:
        """The last call since this was last asked, if it can have been a validation's."""
        found, self._validation = self._validation, None
        weight, self._weight = self._weight, None
        if weight is not None and weight[0]._version != weight[1]:
            return None  # An update has followed, so that was a training batch with no report.
        if was_reported and self._is_validating:  # Calls with autograd were the validation's too.
            inspection = self._seen.inspection
            inspection.input_checksums, inspection.scale = [], None
        return found

    def _parts(self) -> Iterator[tuple[str, nn.Module]]:
        found, waiting = 0, [("", self._root)]
        while waiting and found < _MOST_PARTS:
            name, part = waiting.pop(0)
            # A hook would keep torch from its fused kernel.
            if not model.can_hook(part) or model.is_fused(part):
                continue
            is_container = isinstance(part, (nn.ModuleList, nn.ModuleDict))
            if is_container or not (name or model.is_compiled(part)):
                waiting += [(f"{name}.{key}", child) for key, child in part.named_children()]
            # A loss function is given the model's output, and not its input.
            if is_container or (name and next(part.parameters(), None) is None):
                continue
            found += 1
            # A validation may call the model without the wrapper that it is trained in.
            if name in self._called or not self._are_known or self._is_validating:
                yield name, part

    @guarded
    def _enter(self, name: str, part: nn.Module, arguments: object) -> None:
        if (name and self._is_inside_root) or hooks.is_recomputed() or self._contents is None:
            return
        self._called.add(name)
        self._is_inside_root = not name and len(self._handles) > 1
        if self._is_validating or not hooks.makes_gradients():
            self._note_validation(self._contents, part, arguments)
        else:
            self._validation = None
        if self._inspects_training and hooks.makes_gradients():
            self._note_training(arguments)

    def _leave_root(self, _output: object) -> None:
        self._is_inside_root = False

    def _note_training(self, arguments: object) -> None:
        seen, inspection = self._seen, self._seen.inspection
        if self._contents is not None and not inspection.was_called_in_training_mode:
            has_layers = self._contents.dropouts or self._contents.norms
            inspection.was_called_in_training_mode = bool(
                has_layers and not self._contents.is_in_eval_mode()
            )
        is_first = not inspection.input_checksums
        for tensor in _tensors(arguments):
            if len(inspection.input_checksums) >= _MOST_CHECKSUMS:
                return
            if (checksum := values.input_checksum(seen, tensor)) is not None:
                inspection.input_checksums.append(checksum)
            if is_first and inspection.scale is None and _has_scale(tensor):
                inspection.scale = values.scale(seen, tensor)

    def _note_validation(self, contents: Contents, part: nn.Module, arguments: object) -> None:
        dropouts, norms = (
            [(name or "output", layer) for name, layer in layers if layer.training]
            for layers in (contents.dropouts, contents.norms)
        )
        if part is not self._root and (dropouts or norms):
            inside = set(part.modules())
            dropouts, norms = (
                [e for e in layers if e[1] in inside] for layers in (dropouts, norms)
            )
        trained = (p for p in part.parameters() if p.requires_grad and not p.is_inference())
        if torch.is_grad_enabled() and (weight := next(trained, None)) is not None:
            self._weight = weight, weight._version
        else:
            self._weight = None
        first = self._validation
        scale = None if first is None else first.scale
        if first is None and (self._is_validating or not (dropouts or norms)):
            floats = filter(_has_scale, _tensors(arguments))
            scale = next((values.scale(self._seen, tensor) for tensor in floats), None)
        self._validation = ValidationPass([n for n, _ in dropouts], [n for n, _ in norms], scale)


def _tensors(arguments: object) -> Iterator[Tensor]:
    return (each for each in map(values.plain, nested.tensors_in(arguments)) if each is not None)


def _has_scale(tensor: Tensor) -> bool:
    is_float = tensor.dtype in (torch.float32, torch.float64, torch.bfloat16, torch.float16)
    return is_float and tensor.numel() >= _FEWEST_VALUES
