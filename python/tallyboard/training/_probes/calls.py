"""Finds the call of a layer that a gradient belongs to.

A layer may be called several times, and a backward pass may come for any of those calls, more than
once. No hook can be tied to a call inside compiled code or a reentrant checkpoint. But autograd
numbers its nodes as it makes them, so a node belongs to the first call that ended after it.
"""

import bisect
from collections import defaultdict
from dataclasses import dataclass
from operator import attrgetter

import torch


@dataclass
class _Group:
    """Calls with no node between them, as those inside one compiled graph or checkpoint."""

    next_node: int
    # What each call is logged as: its number, or None.
    calls: list[int | None]
    backward_pass: int | None = None
    # How many of the calls that pass has reached.
    reached: int = 0


class Calls:
    """The calls of each layer since the last report."""

    def __init__(self) -> None:
        self._groups: defaultdict[str, list[_Group]] = defaultdict(list)
        # The backward pass and the node in which a checkpoint last ran each layer again.
        self._recomputed: dict[str, tuple[int, int]] = {}

    def add(self, name: str, call: int | None) -> None:
        """Notes a call that has just ended. `call` is None if it is not logged."""
        groups, next_node = self._groups[name], torch._C._autograd._get_sequence_nr()
        self._recomputed.pop(name, None)  # That was in an earlier micro-batch.
        if groups and groups[-1].next_node == next_node:
            groups[-1].calls.append(call)
        else:
            groups.append(_Group(next_node, [call]))

    def add_recomputed(self, name: str) -> None:
        """Notes that a checkpoint has just run the layer again."""
        # Only a reentrant checkpoint, whose node is written in Python, starts a pass of its own.
        if isinstance(torch._C._current_autograd_node(), torch.autograd.function.BackwardCFunction):
            self._recomputed[name] = _current_pass_and_node()

    def call_of_gradient(self, name: str) -> int | None:
        """The call whose gradient the backward pass has just reached, if it is logged."""
        backward_pass, node = _current_pass_and_node()
        outer_pass, outer_node = self._recomputed.get(name, (backward_pass, node))
        if outer_pass != backward_pass:  # A reentrant checkpoint runs a pass over new nodes.
            node = outer_node
        groups = self._groups[name]
        index = bisect.bisect_right(groups, node, key=attrgetter("next_node"))
        if index == len(groups):
            return None
        if (group := groups[index]).backward_pass != backward_pass:
            group.backward_pass, group.reached = backward_pass, 0
        group.reached += 1
        # The calls of a group get their gradients in reverse order.
        return group.calls[-group.reached] if group.reached <= len(group.calls) else None


def _current_pass_and_node() -> tuple[int, int]:
    node = torch._C._current_autograd_node()
    return torch._C._current_graph_task_id(), -1 if node is None else node._sequence_nr()
