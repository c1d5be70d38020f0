"""Matches the names of a model with those that it has inside another module.

A LightningModule or an adapter's wrapper puts a prefix such as "model." before every name.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain

from tallyboard._analysis.diff.steps import of_kind
from tallyboard._snapshot.fingerprints import STARTING_WEIGHTS, FingerprintedStep
from tallyboard._snapshot.rows import WEIGHTS

Steps = Iterator[FingerprintedStep]


def with_common_names(runs: list[Steps]) -> list[Steps]:
    """The same runs, without a prefix that keeps all weights of one from those of another."""
    firsts = [next(run, None) for run in runs]
    names = [{*of_kind(first, WEIGHTS), *of_kind(first, STARTING_WEIGHTS)} for first in firsts]
    return [
        _without(max((_prefix(own, other) for other in names), key=len), chain([first], run))
        if first is not None
        else run
        for own, first, run in zip(names, firsts, runs, strict=True)
    ]


def _prefix(own: set[str], other: set[str]) -> str:
    """The one that most of `other` have in `own`, if the two have no name in common."""
    if not own.isdisjoint(other):
        return ""
    ends = ((name, end) for name in own for end, letter in enumerate(name, 1) if letter == ".")
    counts = Counter(name[:end] for name, end in ends if name[end:] in other)
    candidates = [prefix for prefix, count in counts.items() if 2 * count > len(other)]
    # Several modules may hold a copy, as a student and a teacher do.
    return candidates[0] if len(candidates) == 1 else ""


def _without(prefix: str, steps: Iterable[FingerprintedStep]) -> Steps:
    for step in steps:
        if not prefix:
            yield step
            continue
        tensors = {k._replace(name=k.name.removeprefix(prefix)): t for k, t in step.tensors.items()}
        modes = {name.removeprefix(prefix): mode for name, mode in step.modes.items()}
        yield replace(step, tensors=tensors, modes=modes)
