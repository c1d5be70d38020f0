"""Puts hooks on a model and its optimizers for the batches that are inspected, and no others."""

import sys
import weakref
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from torch import Tensor, nn

from tallyboard._histogram.readings import Reading
from tallyboard._input import ranks
from tallyboard.training._checks.mistakes.facts import Inspection, Later, Parameter, Request
from tallyboard.training._probes import deepspeed_tensors, hooks
from tallyboard.training._probes.inspection import instances, values
from tallyboard.training._probes.inspection.backward import BackwardProbe
from tallyboard.training._probes.inspection.calls import Calls
from tallyboard.training._probes.inspection.contents import Contents
from tallyboard.training._probes.inspection.entries import Entries
from tallyboard.training._probes.inspection.observations import Observations
from tallyboard.training._probes.inspection.peers import Peers


class Arrival(NamedTuple):
    """An inspection whose values may still be on a device."""

    inspection: Inspection
    readings: list[Reading]
    # For the other ranks: when it was, and the checksums of the replicated parameters.
    shared: tuple[str, dict[str, Later]] | None

    @property
    def is_complete(self) -> bool:
        """Whether the values can be had with no wait."""
        return all(reading.is_fetched for reading in self.readings)


class Inspector:
    """No hook refers to this object, so it ends with its Monitor."""

    def __init__(self, root: nn.Module, optimizers: Callable[[], list[Any]], taps: bool) -> None:
        """With `taps`, compiled graphs watch the modules' hooks, so those must not come and go."""
        self._root, self._optimizers, self._has_taps = root, optimizers, taps
        self._seen = Observations()
        self._entries = Entries(root, self._seen, stays=taps)
        self._contents: Contents | None = None
        self._backward: BackwardProbe | None = None
        self._calls: Calls | None = None
        self._found = weakref.WeakSet[Any]()
        self._hidden: dict[str, tuple[Tensor, Parameter]] = {}
        self._searched: set[str] = set()
        self._batch_counts: dict[str, int] = {}
        self._peers: Peers | None = None
        self._thorough_batches, self._has_hooked_in_vain = 0, False
        self.was_in_training_mode = root.training

    def __del__(self) -> None:
        # For a Monitor that was never closed. Other hooks stay: torch may be iterating over them.
        self._seen.is_stopped = True
        if self._backward is not None:
            hooks.remove_all(self._backward.interceptions)
        if self._calls is not None:
            self._calls.stop_tracing()

    def arm(self, request: Request | None, for_validation: bool, is_validating: bool) -> None:
        """Adds the hooks for the coming batch, and removes the others.

        `for_validation` asks for the model's calls alone. `is_validating` says that they are sure
        to be a validation's.
        """
        if request is None and not for_validation:
            self._disarm()
            return
        is_thorough = request is not None and request.is_thorough
        contents = self._current_contents(may_be_stale=not is_thorough)
        if is_thorough and request is not None:
            self._seen.inspection.is_thorough = True
            if self._calls is None and request.wants_layers and self._may_hook_layers():
                self._calls = Calls(self._root, contents, request.trace, self._seen)
        self._entries.arm(
            contents if is_thorough or for_validation else None, is_thorough, is_validating
        )
        if request is None or self._is_deepspeeds():
            self._remove_backward()
            return
        if self._backward is None:
            self._backward = BackwardProbe(
                self._seen, contents, self._optimizers, self._found, self._hidden
            )
        self._backward.contents = contents
        self._backward.stop_tracing = self._calls.stop_tracing if self._calls else _do_nothing
        self._backward.arm(request)

    def close(self) -> None:
        """Removes every hook."""
        self._disarm()
        self._entries.close()

    def _disarm(self) -> None:
        self._entries.arm(None, False, False)
        self._entries.take_validation()
        self._remove_calls()
        self._remove_backward()
        self._contents, self._seen.inspection = None, Inspection()

    def has_layers_in_training_mode(self) -> bool:
        """Whether a call of the model would drop out, or move running statistics."""
        contents = self._current_contents(may_be_stale=True)
        return any(layer.training for _, layer in contents.dropouts + contents.norms)

    def take_training(self) -> Inspection:
        """What has been seen since the last training report."""
        has_hooked_layers = self._calls is not None
        self._remove_calls()
        self._entries.take_validation()
        if self._backward is not None:
            self._backward.look_back()
        self._raise_failure()
        inspection, self._seen.inspection = self._seen.inspection, Inspection()
        has_trained = inspection.backwards or inspection.steps or inspection.input_checksums
        inspection.is_thorough = inspection.is_thorough and bool(has_trained)
        if inspection.is_thorough:
            self._thorough_batches += 1
            self._has_hooked_in_vain |= has_hooked_layers and not inspection.calls
            self._entries.settle()
            self._describe(inspection)
        return inspection

    def take_validation(self) -> Inspection:
        """The model's last call, if it can have been for the validation batch just reported."""
        self._raise_failure()
        return Inspection(validation=self._entries.take_validation(was_reported=True))

    def add_checksums(self, inspection: Inspection, names: Iterable[str]) -> None:
        """Starts on the checksums of these parameters."""
        parameters = self._parameters() if names else {}
        for name in names:
            if name in parameters and (
                checksum := values.weight_checksum(self._seen, parameters[name])
            ):
                inspection.checksums[name] = checksum

    def find_waiting_optimizers(self, strays: Iterable[str], optimized: set[str]) -> set[str]:
        """The parameters of optimizers that have never been seen, and may yet step.

        One that shares a parameter with the known ones has been replaced by them. The search takes
        long, so only new `strays` start it.
        """
        if self._searched.issuperset(strays := set(strays)):
            return set()
        self._searched |= strays
        return set().union(
            *filter(optimized.isdisjoint, instances.optimized_sets(self._parameters()))
        )

    def send_off(self, inspection: Inspection) -> Arrival:
        """Ends the work on an inspection."""
        shared = None
        if inspection.parameters and ranks.has_process_group() and not self._is_deepspeeds():
            self._peers = self._peers or Peers(self._root, self._current_contents(True))
            if self._peers.exist:
                checksums = self._peers.checksums(self._seen, self._parameters())
                shared = self._peers.moment(inspection.step), checksums
        readings, self._seen.readings = self._seen.readings, []
        # A step's facts may hold numbers from earlier batches, which arrive no later than these.
        return Arrival(inspection, readings, shared)

    def receive(self, arrival: Arrival) -> Inspection:
        """The inspection, with what other ranks have left by now. May wait for a device."""
        inspection, peers = arrival.inspection, self._peers
        if peers is not None and inspection.is_thorough and ranks.has_process_group():
            if arrival.shared is not None:
                moment, checksums = arrival.shared
                peers.publish(moment, inspection.input_checksums, checksums)
            inspection.comparisons = peers.compare()
        return inspection

    def _may_hook_layers(self) -> bool:
        """A model whose calls were not seen may be inside compiled code, which heeds no new hook.

        So it gets one try, and only after its graph has been made.
        """
        may_try = self._thorough_batches > 1 and not self._has_hooked_in_vain
        return not self._has_taps and (self._entries.are_visible or may_try)

    def _describe(self, inspection: Inspection) -> None:
        contents = self._current_contents(may_be_stale=False)
        parameters = contents.structure.parameters()
        inspection.parameters = {name: contents.describe(name, p) for name, p in parameters.items()}
        for name, (parameter, facts) in self._hidden.items():
            parameters[name] = parameter
            inspection.parameters[name] = facts._replace(is_trainable=parameter.requires_grad)
        if self._backward is not None:
            inspection.optimizers = self._backward.describe_optimizers(parameters)
        for name, norm in contents.norms:
            weight, counter = norm._parameters.get("weight"), norm.num_batches_tracked
            is_frozen = weight is not None and not weight.requires_grad and norm.momentum != 0
            if is_frozen and norm.training and isinstance(counter, Tensor):
                first = self._batch_counts.setdefault(name, counter._version)
                inspection.drifting_norms += [name] * (counter._version != first)

    def _parameters(self) -> dict[str, Tensor]:
        hidden = {name: parameter for name, (parameter, _) in self._hidden.items()}
        return self._current_contents(may_be_stale=True).structure.parameters() | hidden

    def _current_contents(self, may_be_stale: bool) -> Contents:
        if self._contents is None or (not may_be_stale and self._contents.structure.has_changed()):
            self._contents = Contents(self._root)
        return self._contents

    def _is_deepspeeds(self) -> bool:
        """DeepSpeed keeps gradients and weights where these probes do not look."""
        if "deepspeed" not in sys.modules:
            return False
        return (
            deepspeed_tensors.is_engine(self._root)
            or deepspeed_tensors.is_stepped_by_wrapper(self._root)
            or any(map(deepspeed_tensors.is_optimizer, self._optimizers()))
            or any(map(deepspeed_tensors.has_partitioned_gradient, self._root.parameters()))
        )

    def _raise_failure(self) -> None:
        if self._seen.failure is not None:
            raise self._seen.failure

    def _remove_calls(self) -> None:
        if self._calls is not None:
            self._calls.remove()
        self._calls = None

    def _remove_backward(self) -> None:
        if self._backward is not None:
            self._backward.remove()
        self._backward = None


def _do_nothing() -> None:
    pass
