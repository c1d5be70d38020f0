"""What the errors of a step say about the place of a bug."""

import statistics
from collections.abc import Collection

from tallyboard._analysis.diff import result
from tallyboard._analysis.diff.distances import Pair
from tallyboard._analysis.diff.result import Comparison, Point
from tallyboard._analysis.diff.settings import RANDOM_STATE
from tallyboard._analysis.diff.steps import of_kind
from tallyboard._snapshot.fingerprints import INPUTS, STARTING_WEIGHTS, FingerprintedStep
from tallyboard._snapshot.rows import ACTIVATION_GRADIENTS, ACTIVATIONS, GRADIENTS, WEIGHTS

# For each kind of tensor, the kind that a result gives, and the words before its name.
_KINDS = {
    STARTING_WEIGHTS: (result.WEIGHTS, "starting weight"),
    INPUTS: (result.INPUTS, "input"),
    ACTIVATIONS: (result.ACTIVATIONS, "output of"),
    ACTIVATION_GRADIENTS: (result.GRADIENTS, "gradient at the output of"),
    GRADIENTS: (result.GRADIENTS, "gradient of"),
    WEIGHTS: (result.WEIGHTS, "weight"),
}


def points(step: int, pairs: list[Pair]) -> list[Point]:
    """The tensors of a step, as a result has them."""
    return [
        Point(step, _KINDS[p.key.kind][0], p.key.name, _label(p), p.error, p.limit, _remark(p))
        for p in pairs
    ]


def _label(pair: Pair) -> str:
    words = "update of" if pair.is_update else _KINDS[pair.key.kind][1]
    return f"{words} {_name(pair)}" + f" (call {pair.key.call})" * (pair.key.call > 1)


def _name(pair: Pair) -> str:
    is_of_layer = pair.key.kind in (ACTIVATIONS, ACTIVATION_GRADIENTS)
    return "the model" if is_of_layer and pair.key.name == "output" else pair.key.name


def _remark(pair: Pair) -> str:
    if pair.remark or pair.error <= pair.limit or pair.is_update or not pair.a.norm:
        return pair.remark
    factor = pair.factor
    is_multiple = abs(factor - 1) > 1e-3 and pair.error_apart_from(factor) < pair.error / 10
    return f"B is A times {factor:.4g}" if is_multiple else ""


def behind_clipping(pairs: list[Pair], first: int, comparison: Comparison) -> int:
    """Clipping rescales all gradients after a fault in one. Finds that one, if `first` is not."""
    gradients = [i for i, pair in enumerate(pairs) if pair.key.kind == GRADIENTS and pair.a.norm]
    if first not in gradients[:3]:
        return first
    factor = statistics.median(pairs[i].factor for i in gradients[:3])
    limit = pairs[first].limit
    unexplained = [i for i in gradients if pairs[i].error_apart_from(factor) > limit]
    if first in unexplained:
        return first
    if not unexplained:
        comparison.hints.append(
            f"Every gradient of B is that of A times {factor:.4g}. Look at how the loss is "
            "averaged or scaled, and at gradient clipping."
        )
        return first
    comparison.hints.append(
        f"The gradients before it differ only by a factor of {factor:.4g}, as after clipping."
    )
    return unexplained[0]


def where_to_look(pairs: list[Pair], index: int, settings: Collection[str]) -> list[str]:
    """Sentences on the code that lies between the last good tensor and the blamed one."""
    pair = pairs[index]
    kind, name = pair.key.kind, _name(pair)
    before = [each for each in pairs[:index] if each.key.kind == kind]
    if kind == STARTING_WEIGHTS and pair.a.shape != pair.b.shape:
        return [f"The models are not the same. Look at how {pair.key.layer or name} is built."]
    if kind == STARTING_WEIGHTS:
        return ["The runs begin this step with other weights. Look at the seed or the checkpoint."]
    if kind == INPUTS:
        return ["The model got other data. Look at the data loader, its order and its seed."]
    if kind == WEIGHTS:
        return ["The gradients agree. Look at the optimizer, its settings and its state."]
    if kind == ACTIVATIONS and pair.key.name == "output" and not before:
        return [
            "No layer's output was compared, so the cause may lie in any layer. To see the layers "
            "of a compiled model, give the Monitor inside_compiled=True."
        ]
    if kind == ACTIVATIONS:
        between = f", and at the code between {_name(before[-1])} and it" if before else ""
        hints = [f"Look at {name}{between}."]
        of_torch = set(settings) - {f"{RANDOM_STATE}python", f"{RANDOM_STATE}numpy"}
        if any(each.startswith(RANDOM_STATE) for each in of_torch) or "drop" in name.lower():
            hints.append(
                "Dropout draws other masks with another random state, kernel or memory layout. "
                "If it is on, turn it off in both runs."
            )
        return hints
    if kind == ACTIVATION_GRADIENTS and before:
        return [
            f"The forward pass agrees. Look at the backward pass of {_name(before[-1])}, and of "
            f"the other code that uses the output of {name}."
        ]
    if kind == ACTIVATION_GRADIENTS:
        return ["The forward pass agrees. Look at the loss, its scale and its labels."]
    if any(each.key.kind == ACTIVATION_GRADIENTS for each in pairs):
        return [
            f"The outputs and their gradients agree. Look at how {pair.key.layer} computes this "
            "gradient, and at what changes it before the optimizer's step."
        ]
    if any(each.key.kind == ACTIVATIONS for each in pairs):
        return [
            "The forward pass agrees. Look at the loss and its labels, and at the backward pass up "
            f"to {pair.key.layer}. With activation_gradients=True, the Monitor narrows that down."
        ]
    return ["No layer's output was compared, so the cause may lie in any layer, or in the loss."]


def same_start(a: FingerprintedStep | None, b: FingerprintedStep | None) -> list[str]:
    """A sentence if the runs, of which these are the first steps, begin alike at other numbers."""
    ours, theirs = (of_kind(first, STARTING_WEIGHTS) for first in (a, b))
    if a is None or b is None or a.step == b.step or not (names := ours.keys() & theirs.keys()):
        return []
    if not all(ours[name].is_identical_to(theirs[name]) for name in names):
        return []
    return [
        f"A begins at step {a.step} with the same weights as B at step {b.step}. Either a "
        "checkpoint was not loaded, or they count steps differently: trainers count from 1."
    ]


def gap(last: int, step: int) -> str:
    """The sentence for a change that was first seen after steps without fingerprints."""
    return (
        f"The last step compared before it is {last}, so the cause may lie between the two. "
        "With fingerprint_interval=1 you get the very step and layer."
    )


def could_hide(pairs: list[Pair], so_far: dict[str, float]) -> dict[str, float]:
    """The largest limit of the outputs, and of the gradients."""
    hidden = dict(so_far)
    for pair in pairs:
        if pair.key.kind in (ACTIVATIONS, ACTIVATION_GRADIENTS, GRADIENTS):
            kind = _KINDS[pair.key.kind][0]
            hidden[kind] = max(hidden.get(kind, 0.0), pair.limit)
    return hidden
