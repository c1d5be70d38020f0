"""Weights that are kept in nested containers of arrays, as JAX and flax keep them."""

import inspect
import weakref
from collections.abc import Mapping
from functools import partial
from typing import Any

from tallyboard._errors import OnceWarner
from tallyboard._input import trees
from tallyboard._snapshot.rows import WEIGHTS, Key
from tallyboard._snapshot.snapshot import Snapshots
from tallyboard.training._loop.clock import Due
from tallyboard.training._probes.base import ProbeOptions, Probes
from tallyboard.training._probes.measuring import STATISTICS, Measurement, Request, usable


class PytreeProbes(Probes):
    """Measures the arrays of a pytree, or of the one that a function returns, as weights."""

    def __init__(self, model: Any, options: ProbeOptions, warner: OnceWarner) -> None:
        super().__init__()
        self._is_function = inspect.isroutine(model) or isinstance(model, partial)
        self._model, self._options, self._warner = model, options, warner
        self._logged: list[weakref.ref[Any]] = []
        if not self._is_function and (trees.children(model) is None or not self._arrays()):
            raise TypeError(
                "the model must be a torch module, a pytree of arrays or a function that returns "
                f"one, not this {type(model).__name__}"
            )

    def fill(self, snapshots: Snapshots, due: Due, step: int) -> None:
        """Adds the weights."""
        options, topics = self._options, due.topics & {"weights", "weight_statistics"}
        if not (topics and options.writes):
            return
        arrays = self._arrays()
        if not self._is_function and self._is_stale(arrays):
            message = "the pytree's JAX arrays were not replaced by training, so they are left out"
            self._warner.warn("weights", "stale", f"{message}; pass `lambda: params` as the model")
            return
        options.selection.warn_of_unmatched(arrays, self._warner)
        chosen = {
            Key(WEIGHTS, name): a for name, a in arrays.items() if options.selection.has(name)
        }
        request = Request(options.rule, options.for_overview) if "weights" in topics else STATISTICS
        (measurement := Measurement(options.backend)).add(chosen, request)
        rows = usable(measurement.take(), self._warner)
        for key, row in rows.items():
            row.topics, row.is_matrix = topics, len(chosen[key].shape) > 1
        snapshots[step].add_rows(rows)

    def _arrays(self) -> dict[str, Any]:
        tree = self._model() if self._is_function else self._model
        return {
            name: leaf for name, leaf in trees.tagged(tree, "").items() if hasattr(leaf, "shape")
        }

    def _is_stale(self, arrays: Mapping[str, Any]) -> bool:
        """JAX arrays never change, so a training step makes a new tree and may delete the old."""
        if not all(hasattr(array, "is_deleted") for array in arrays.values()):
            return False
        before, self._logged = self._logged, list(map(weakref.ref, arrays.values()))
        unchanged = [id(each()) for each in before] == list(map(id, arrays.values()))
        return unchanged or any(array.is_deleted() for array in arrays.values())
