"""A model's parameters, and the measuring of tensors that are placed like them."""

import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tallyboard._input import tensors
from tallyboard._snapshot.rows import GRADIENTS, Key
from tallyboard.training._probes import deepspeed_tensors, model
from tallyboard.training._probes.base import ProbeOptions
from tallyboard.training._probes.measuring import (
    STATISTICS,
    Measurement,
    Request,
    ShardedMeasurement,
)
from tallyboard.training._topics import Topics


class Gradients(NamedTuple):
    """The selected gradients, and the others, which count only towards the total norm."""

    selected: Measurement
    others: Measurement | None


class Parameters:
    """Measures a model's parameters, together with the other ranks if they are sharded."""

    def __init__(self, root: nn.Module | None, options: ProbeOptions) -> None:
        self._root, self._options = root, options
        self.with_histogram = Request(options.rule, options.for_overview)
        self.writes = options.writes
        self._structure: model.Structure | None = None
        self.structure_id: int | None = None
        # These four are as `current` last found them.
        self.are_sharded = self.are_deepspeeds = False
        self.devices: list[torch.device] | None = None
        self.matrices: set[str] = set()

    def local(self) -> dict[str, Tensor]:
        """All parameters by name.

        They are looked up each time, since sharding, lazy modules and surgery replace them.
        """
        if self._root is None:
            return {}
        if self._structure is None or self._structure.has_changed():
            self._structure = model.Structure(self._root)
            self.structure_id = self._structure.id
        return self._structure.parameters()

    def release(self) -> None:
        """Lets go of the modules between due steps, so that one that is replaced can be freed."""
        self._structure = None

    def current(self) -> dict[str, Tensor]:
        """`local`, but none on a rank that neither writes nor holds shards."""
        found = self.local()
        unusual = [p for p in found.values() if type(p) is not nn.Parameter]
        self.are_sharded = any(map(tensors.is_dtensor, unusual))
        self.devices = list(dict.fromkeys([p.device for p in found.values() if not p.is_cpu]))
        self.matrices = {name for name, parameter in found.items() if parameter.ndim > 1}
        if "deepspeed" in sys.modules:
            found = self._without_partitioned(found)
        return found if self._options.writes or self.are_sharded else {}

    def selected(self, parameters: dict[str, Tensor]) -> dict[str, Tensor]:
        """Those of the parameters that `include` and `exclude` select."""
        if (selection := self._options.selection).is_everything:
            return parameters
        return {name: p for name, p in parameters.items() if selection.has(name)}

    def measure(
        self,
        kind: str,
        values: Mapping[str, Any],
        request: Request,
        step: int | None,
        shares_read: bool = False,
    ) -> Measurement:
        """Starts on `current` parameters, or on tensors that are placed like them.

        `shares_read` says that their fingerprints come next, if any are due.
        """
        backend = self._options.backend
        if self.are_sharded:
            measurement: Measurement = ShardedMeasurement(backend, self.devices or (), step)
        else:
            measurement = Measurement(backend, self._options.shared_reads if shares_read else None)
        measurement.add({Key(kind, name): each for name, each in values.items()}, request)
        return measurement

    def measure_gradients(
        self, parameters: dict[str, Tensor], topics: Topics, step: int | None
    ) -> Gradients | None:
        """Starts on the gradients of `parameters`, if `topics` needs them."""
        if topics.isdisjoint(("gradients", "gradient_norms")):
            return None
        request = self.with_histogram if "gradients" in topics else STATISTICS
        chosen, others = self.selected(parameters), None
        gradients = {name: p.grad for name, p in chosen.items()}
        selected = self.measure(GRADIENTS, gradients, request, step, shares_read=True)
        if "gradient_norms" in topics and len(chosen) < len(parameters):
            rest = {name: p.grad for name, p in parameters.items() if name not in chosen}
            others = self.measure(GRADIENTS, rest, STATISTICS, step)
        return Gradients(selected, others)

    def _without_partitioned(self, found: dict[str, Any]) -> dict[str, Tensor]:
        """The parameters of ZeRO's stage 3 are read by the probe of its optimizer."""
        self.are_deepspeeds = any(map(deepspeed_tensors.has_partitioned_gradient, found.values()))
        if self._root is not None:
            self.are_deepspeeds |= deepspeed_tensors.is_stepped_by_wrapper(self._root)
        partitioned = {name: p for name, p in found.items() if deepspeed_tensors.is_partitioned(p)}
        self.matrices |= {name for name, p in partitioned.items() if len(p.ds_shape) > 1}
        return {name: p for name, p in found.items() if name not in partitioned}
