"""What the autograd graph of a loss shows, before the backward pass runs through it."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from torch import Tensor

# For each node that takes logits: the node whose output is none, and both in a user's words.
_TAKES_LOGITS = {
    "LogSoftmaxBackward0": ("SoftmaxBackward0", "cross entropy or log_softmax", "softmax"),
    "BinaryCrossEntropyWithLogitsBackward0": (
        "SigmoidBackward0",
        "binary cross entropy with logits",
        "sigmoid",
    ),
}
# These only rearrange, pick or convert values.
_KEEPS_VALUES = {
    *("View", "UnsafeView", "ReshapeAlias", "Squeeze", "Unsqueeze", "Transpose", "T", "Permute"),
    *("Slice", "Select", "Index", "IndexSelect", "Clone", "ToCopy", "Alias", "Cat", "Stack"),
}


class Graph(NamedTuple):
    """The tensors that get gradients, and a function that is given another's probabilities."""

    leaves: list[Tensor]
    squashed_twice: tuple[str, str] | None


def walk(losses: Iterable[Any]) -> Graph:
    """Visits each node once. A compiled part is one node."""
    waiting = [node for loss in losses if (node := getattr(loss, "grad_fn", None)) is not None]
    visited, leaves, squashed_twice = {None, *waiting}, [], None
    while waiting:
        node = waiting.pop()
        if (kind := type(node).__name__) == "AccumulateGrad":
            leaves.append(node.variable)
            continue
        # A detector joins probabilities and logits in one tensor, and each loss picks its own.
        if kind in _TAKES_LOGITS and _sources_of(node) == {_TAKES_LOGITS[kind][0]}:
            squashed_twice = _TAKES_LOGITS[kind][1:]
        for earlier, _ in node.next_functions:
            if earlier not in visited:
                visited.add(earlier)
                waiting.append(earlier)
    return Graph(leaves, squashed_twice)


def _sources_of(node: Any) -> set[str]:
    """The kinds of node that computed the values of this one's first input."""
    waiting, visited, kinds = [node.next_functions[0][0]], set(), set()
    while waiting:
        if (node := waiting.pop()) in visited:
            continue
        visited.add(node)
        if (kind := type(node).__name__).partition("Backward")[0] in _KEEPS_VALUES:
            waiting += [earlier for earlier, _ in node.next_functions]
        else:
            kinds.add(kind)
    return kinds
