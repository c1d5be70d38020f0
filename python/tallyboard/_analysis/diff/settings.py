"""The circumstances in which two runs differ."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from tallyboard._analysis.diff.result import Setting
from tallyboard._snapshot.fingerprints import FingerprintedStep

OPTIMIZER, MODE, RANDOM_STATE = "optimizer/", "mode/", "random_state/"

# These change what an optimizer computes. Others, such as `fused`, change only how.
_OF_THE_UPDATE = frozenset(
    {"lr", "betas", "eps", "weight_decay", "momentum", "dampening", "nesterov", "amsgrad"}
    | {"maximize", "alpha", "rho", "step"}
)
_GROUP = re.compile(r"group_\d+/")


def differing_settings(a: FingerprintedStep, b: FingerprintedStep) -> Iterator[Setting]:
    """All that differ at this step."""
    if bool(a.optimizer) != bool(b.optimizer):
        yield Setting(f"{OPTIMIZER}stepped", bool(a.optimizer), bool(b.optimizer), a.step)
    else:
        # Two kinds of optimizer have many settings that only one of them knows.
        is_one_kind = a.optimizer.get("class") == b.optimizer.get("class")
        yield from differing(a.optimizer, b.optimizer, OPTIMIZER, a.step, with_lone=is_one_kind)
    if a.modes != b.modes:
        yield from differing(_modes(a), _modes(b), MODE, a.step)
    yield from differing(a.random_state, b.random_state, RANDOM_STATE, a.step)
    yield from differing(_circumstances(a), _circumstances(b), "", a.step, with_lone=True)


def differing(
    a: Mapping[str, Any],
    b: Mapping[str, Any],
    prefix: str,
    step: int | None,
    with_lone: bool = False,
) -> Iterator[Setting]:
    """The names with two values. `with_lone` adds those that only one side has."""
    if a != b:
        for name in {**a, **b}:
            if (with_lone or (name in a and name in b)) and not _is_same(a.get(name), b.get(name)):
                yield Setting(prefix + name, a.get(name), b.get(name), step)


def changed_update(a: FingerprintedStep, b: FingerprintedStep, has_past: bool) -> str | None:
    """The name of a setting that makes the optimizers compute something else, if there is one.

    Parameter groups may be split or ordered differently, so each setting's values count as a set.
    """
    if a.optimizer == b.optimizer:
        return None
    values_a, values_b = _values_by_setting(a), _values_by_setting(b)
    for name, value in a.optimizer.items():
        setting, other = _GROUP.sub("", name), b.optimizer.get(name)
        if other is None or _is_same(value, other):
            continue
        if has_past and name.endswith("state/parameters") and not (value and other):
            return OPTIMIZER + name
        changes_update = not _OF_THE_UPDATE.isdisjoint(setting.split("/"))
        if changes_update and values_a[setting] != values_b[setting]:
            return OPTIMIZER + name
    return None


def _values_by_setting(step: FingerprintedStep) -> dict[str, set[str]]:
    values = defaultdict(set)
    for name, value in step.optimizer.items():
        digits = 15 if name.endswith("step") else 5
        text = f"{value:.{digits}g}" if isinstance(value, int | float) else str(value)
        values[_GROUP.sub("", name)].add(text)
    return values


def _modes(step: FingerprintedStep) -> dict[str, str]:
    return {name or "model": "train" if mode else "eval" for name, mode in step.modes.items()}


def _circumstances(step: FingerprintedStep) -> dict[str, Any]:
    counts = {"data_parallel_ranks": step.data_parallel_ranks, "micro_batches": step.forward_passes}
    return {**step.environment, **counts}


def _is_same(a: Any, b: Any) -> bool:
    """A learning rate may be a float32 tensor in one run and a float in the other."""
    if isinstance(a, float) and isinstance(b, float):
        return math.isclose(a, b, rel_tol=2e-7) or (math.isnan(a) and math.isnan(b))
    return bool(a == b)
