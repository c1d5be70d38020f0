"""The flight recorder: a ring of light snapshots, one for each of the last steps."""

from collections import deque
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tallyboard import _native
from tallyboard._errors import attempt
from tallyboard._histogram.readings import Reading
from tallyboard._snapshot.rows import ACTIVATIONS, Key, Row, Size
from tallyboard._snapshot.snapshot import Snapshot
from tallyboard.training._probes import hooks, sizes

# A metric on a device is read a few steps late, and the steps before it must still be there.
_SPARE_STEPS = 64


class _Step:
    """The sizes of one step. Those on a device stay there until a snapshot is asked for.

    A layer's calls after its first are joined as call 2, which stands in the place of the last.
    """

    def __init__(self) -> None:
        self.number = 0
        self.sizes: sizes.Sizes = {}
        self.learning_rates: dict[int, float] = {}
        # True, or a tensor that is not zero, if a GradScaler made a fused optimizer skip the step.
        self.overflowed: Any = False
        # The numbers of each device in one tensor. `sizes` then has their places in these.
        self._packed: list[Tensor] = []

    def add_output(self, name: str, size: sizes.LaterSize) -> None:
        if self.sizes.setdefault((ACTIVATIONS, name, 1), size) is not size:
            earlier = self.sizes.pop(key := (ACTIVATIONS, name, 2), None)
            self.sizes[key] = size if earlier is None else sizes.joined(earlier, size)

    def absorb(self, later: "_Step") -> None:
        for key, size in later.sizes.items():
            if key[0] == ACTIVATIONS:
                self.add_output(key[1], size)
            else:
                self.sizes[key] = size
        self.learning_rates |= later.learning_rates
        if later.overflowed is not False:
            self.overflowed = later.overflowed

    def pack(self) -> None:
        """Hundreds of tiny tensors a step would take far more memory than their values."""
        groups: dict[tuple[torch.device, torch.dtype], tuple[int, list[Tensor]]] = {}

        def place_of(number: Tensor) -> tuple[int, int]:
            group, members = groups.setdefault((number.device, number.dtype), (len(groups), []))
            members.append(number)
            return group, len(members) - 1

        for key, size in self.sizes.items():
            if type(size[0]) is Tensor:
                self.sizes[key] = (*map(place_of, size[:2]), *size[2:])
        self._packed = [torch.stack(members) for _, members in groups.values()]

    def start_fetching(self) -> Callable[[], Snapshot]:
        readings = [Reading.of_copy(tensor) for tensor in self._packed]
        is_later = isinstance(self.overflowed, Tensor)
        flag = Reading.of_copy(self.overflowed).values if is_later else [self.overflowed].copy
        return partial(self._snapshot, readings, flag)

    def _snapshot(self, readings: list[Reading], flag: Callable[[], list[Any]]) -> Snapshot:
        fetched, overflowed = [reading.values() for reading in readings], any(flag())
        rows = {}
        for key, size in self.sizes.items():
            if key[0] == ACTIVATIONS or not overflowed:
                numbers: list[Any] = [fetched[x[0]][x[1]] if type(x) is tuple else x for x in size]
                rows[Key(*key)] = Row(size=Size(*numbers))
        snapshot = Snapshot(self.number, learning_rates=self.learning_rates)
        snapshot.add_rows(rows)
        return snapshot


class Recorder:
    """Keeps the last `length` steps. It waits for no device until `recording` is called."""

    def __init__(self, length: int) -> None:
        self._length = length
        self._finished: deque[_Step] = deque(maxlen=length + _SPARE_STEPS)
        # The step that was last reported. A further report may still add to it.
        self._reported: _Step | None = None
        self._unreported = _Step()
        self.paused = False

    def see_output(self, name: str, tensor: Tensor) -> None:
        """Takes one call of a layer."""
        if self.paused or not hooks.makes_gradients() or hooks.is_recomputed():
            return
        # Python is slow between two layers, whose data has just pushed it out of the caches.
        if (array := _native.Array.of_plain_tensor(tensor)) is not None:
            largest, norm, count = _native.size_of(array)
            size: Any = (norm, largest, count) if count else None
        else:
            size = attempt(name, sizes.of_output, tensor)
        if isinstance(size, tuple):
            self._unreported.add_output(name, size)

    def add_gradients(self, norms: sizes.Sizes, overflowed: Any = None) -> None:
        """Takes the norms at an optimizer's step."""
        self._unreported.sizes |= norms
        if isinstance(overflowed, Tensor):
            self._unreported.overflowed = overflowed.float().sum()

    def end_batch(self, step: int, rates: Mapping[int, float]) -> None:
        """Gives what has been seen since the last report to `step`."""
        seen, self._unreported = self._unreported, _Step()
        seen.number, seen.learning_rates = step, dict(rates)
        if self._reported is not None and self._reported.number == step:
            self._reported.absorb(seen)
            return
        if self._reported is not None:
            self._reported.pack()
            self._finished.append(self._reported)
        while self._finished and self._finished[-1].number >= step:  # Training has gone back.
            self._finished.pop()
        self._reported = seen

    def give_to_last_step(self) -> None:
        """For what has followed a step's report, such as its optimizer's step."""
        if self._reported is not None:
            self._reported.absorb(self._unreported)
        self.forget()

    def forget(self) -> None:
        """Drops what has been seen since the last report."""
        self._unreported = _Step()

    def recording(self, step: int) -> list[Snapshot]:
        """The last `length` steps up to `step`, and any that have followed it."""
        steps = [*self._finished]
        if self._reported is not None:
            steps.append(copy := _Step())
            vars(copy).update(vars(self._reported), sizes=dict(self._reported.sizes))
            copy.pack()
        steps = steps[max(sum(each.number <= step for each in steps) - self._length, 0) :]
        # All copies start before the first is waited for, so that they come to the host together.
        return [snapshot() for snapshot in [each.start_fetching() for each in steps]]
