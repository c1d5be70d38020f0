"""Which tensors of a step can be held against each other."""

import math

import numpy as np

from tallyboard._analysis.diff.distances import NO_GRADIENT, Tensors, scaled
from tallyboard._analysis.diff.steps import Walker, of_kind
from tallyboard._snapshot.fingerprints import (
    INPUTS,
    STARTING_WEIGHTS,
    Fingerprint,
    FingerprintedStep,
)
from tallyboard._snapshot.rows import ACTIVATION_GRADIENTS, ACTIVATIONS, GRADIENTS, WEIGHTS, Key

_OF_THE_BATCH = INPUTS, ACTIVATIONS, ACTIVATION_GRADIENTS


def splits_batch_differently(a: FingerprintedStep, b: FingerprintedStep) -> str:
    """Says why the runs' inputs and outputs are other parts of the batch, if they are."""
    if a.data_parallel_ranks != b.data_parallel_ranks:
        return f"data-parallel ranks: {a.data_parallel_ranks} in A, {b.data_parallel_ranks} in B"
    if (ranks := [step.environment.get("ranks") for step in (a, b)])[0] != ranks[1]:
        return f"ranks, with tensor parallelism: {ranks[0]} in A, {ranks[1]} in B"
    if a.forward_passes != b.forward_passes:
        return f"micro-batches a step: {a.forward_passes} in A, {b.forward_passes} in B"
    return ""


def comparable(a: Walker, b: Walker) -> tuple[Tensors, Tensors]:
    """The tensors of the walkers' current step."""
    assert a.current is not None
    assert b.current is not None
    first, second = dict(a.current.tensors), dict(b.current.tensors)
    if first.keys() != second.keys():
        first = _completed(a, a.current, b.current)
        second = _completed(b, b.current, a.current)
        # By default, only a job's first step has the gradients of outputs.
        if not all(of_kind(walker.current, ACTIVATION_GRADIENTS) for walker in (a, b)):
            first, second = (_without(each, ACTIVATION_GRADIENTS) for each in (first, second))
    if splits_batch_differently(a.current, b.current):
        return _without(first, *_OF_THE_BATCH), _without(second, *_OF_THE_BATCH)
    if any(step.environment.get("autocast") == "float16" for step in (a.current, b.current)):
        _undo_loss_scaling(first, second)
    return first, second


def _completed(walker: Walker, own: FingerprintedStep, other: FingerprintedStep) -> Tensors:
    """Adds what a run has only by implication, where the other has recorded it."""
    tensors = dict(own.tensors)
    if of_kind(other, STARTING_WEIGHTS):
        # The other run resumes here, and should begin where this one's last step ended.
        before = walker.weights_before().items()
        tensors = {Key(STARTING_WEIGHTS, name): weight for name, weight in before} | tensors
    if not of_kind(own, GRADIENTS):
        return tensors
    missing = {
        Key(GRADIENTS, name): Fingerprint(t.shape, NO_GRADIENT, 0, np.zeros_like(t.sketch), 0.0)
        for name, t in of_kind(other, GRADIENTS).items()
        if t.norm and Key(GRADIENTS, name) not in tensors
        if Key(WEIGHTS, name) in tensors or Key(STARTING_WEIGHTS, name) in tensors
    }
    weights = {key: tensors.pop(key) for key in list(tensors) if key.kind == WEIGHTS}
    return tensors | missing | weights


def _without(tensors: Tensors, *kinds: str) -> Tensors:
    return {key: tensor for key, tensor in tensors.items() if key.kind not in kinds}


def _undo_loss_scaling(a: Tensors, b: Tensors) -> None:
    """A GradScaler that the Monitor was not given multiplies the outputs' gradients by 2 ** n."""
    keys = [key for key in a if key.kind == ACTIVATION_GRADIENTS and key in b]
    if keys and 0 < a[keys[0]].norm < math.inf and 0 < b[keys[0]].norm < math.inf:
        factor = 2.0 ** round(math.log2(a[keys[0]].norm) - math.log2(b[keys[0]].norm))
        b.update({key: scaled(b[key], factor) for key in keys})
