"""How far an optimizer's step moves the weights, from one copy of them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from tallyboard import _native
from tallyboard._errors import attempt
from tallyboard._histogram import operations
from tallyboard._input import arrays, tensors
from tallyboard._snapshot import rows
from tallyboard.training._probes.measuring import STATISTICS, with_both_parts
from tallyboard.training._probes.parameters import Parameters

# Marks the counts that are measured beside the differences. No parameter's name ends so.
_COUNTS = ".."


class Change(NamedTuple):
    """The 2-norm of a parameter's change, and how many of its values it changed, if known."""

    norm: float
    values: float | None = None


# Gives each parameter's change, by name. It waits for the devices.
LaterChanges = Callable[[], dict[str, Change]]


class WeightsBefore:
    """A copy of some parameters from before an update."""

    def __init__(self, parameters: dict[str, Tensor]) -> None:
        trained = {name: p for name, p in parameters.items() if p.requires_grad}
        with torch.no_grad():
            copies = _copies_on_host(trained)
            self._pairs = {
                n: (copies[n] if n in copies else p.clone(), p) for n, p in trained.items()
            }

    def changes(self, parameters: Parameters, step: int | None) -> LaterChanges:
        """Starts on the changes, and gives up the copy."""
        pairs, self._pairs = self._pairs, {}
        on_host = {} if parameters.are_sharded else _borrowed(pairs)
        found = zip(on_host, _native.distances([*on_host.values()]), strict=True)
        changes = {name: Change(*each) for name, each in found if not isinstance(each, Exception)}
        others = {}
        for name, pair in pairs.items():
            if name not in on_host:
                others[name + _COUNTS], others[name] = _counts(*pair), _difference(*pair)
        measurement = parameters.measure(rows.WEIGHTS, others, STATISTICS, step)

        def all_changes() -> dict[str, Change]:
            outcomes = measurement.take().items()
            stats = {key.name: row.stats for key, row in outcomes if isinstance(row, rows.Row)}
            for name in names:
                if (difference := stats.get(name)) is not None:
                    counts = stats.get(name + _COUNTS)
                    changes[name] = Change(rows.norm(difference), counts and counts.sum)
            return changes

        names = list(pairs)
        return all_changes


def _copies_on_host(parameters: dict[str, Tensor]) -> dict[str, Tensor]:
    """Copies of the plain parameters on the host, in one allocation for each dtype.

    Fresh memory costs more than the copying. numpy asks for huge pages for a large array.
    """
    alike: dict[torch.dtype, dict[str, Tensor]] = {}
    for name, p in parameters.items():
        is_plain = type(p) is nn.Parameter and p.is_cpu and p.layout is torch.strided
        if is_plain and not p.is_nested and p.is_contiguous():
            alike.setdefault(p.dtype, {})[name] = p
    copies: dict[str, Tensor] = {}
    for dtype, group in alike.items():
        originals = [*group.values()]
        if size := sum(p.nbytes for p in originals):
            flat = torch.from_numpy(np.empty(size, np.uint8)).view(dtype)
            views = torch._utils._unflatten_dense_tensors(flat, originals)
            torch._foreach_copy_(views, originals)
            copies.update(zip(group, views, strict=True))
    return copies


def _borrowed(
    pairs: dict[str, tuple[Tensor, Tensor]],
) -> dict[str, tuple[_native.Array, _native.Array]]:
    borrowed = {}
    for name, (old, new) in pairs.items():
        first = _native.Array.of_plain_tensor(old) or attempt(name, arrays.borrow, old)
        second = _native.Array.of_plain_tensor(new) or attempt(name, arrays.borrow, new)
        if isinstance(first, _native.Array) and isinstance(second, _native.Array):
            borrowed[name] = first, second
    return borrowed


def _difference(old: Any, new: Any) -> Any:
    """Values whose norm is that of `old - new`, placed like them. Overwrites `old`.

    The difference of two 16-bit floats need not fit in one, so theirs is taken in a wider type.
    """
    old, new = with_both_parts(old), with_both_parts(new.detach())
    is_narrow = old.dtype in (torch.bfloat16, torch.float16)
    norms = _of_local_parts(operations.distances, old, new) if is_narrow else None
    return old.sub_(new) if norms is None else norms


def _counts(old: Any, new: Any) -> Any:
    """Values whose sum is the number of places where the two differ, placed like them."""
    return _of_local_parts(operations.unequal, with_both_parts(old), with_both_parts(new.detach()))


def _of_local_parts(reduce: Callable[[Tensor, Tensor], Tensor], old: Any, new: Any) -> Any:
    """None unless this rank's parts are plain tensors."""
    is_sharded = tensors.is_dtensor(old)
    before, after = (old.to_local(), new.to_local()) if is_sharded else (old, new)
    if type(before) is not Tensor or before.layout is not torch.strided or before.is_meta:
        return None
    results = reduce(before, after)
    if not is_sharded:
        return results
    placing = old.device_mesh, old.placements
    results = results.view(-1, *[1] * (old.ndim - 1))
    return old.from_local(results, *placing, run_check=False, shape=old.shape, stride=old.stride())
