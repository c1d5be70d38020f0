"""Turns the histograms of one step into the values that are logged for it."""

import math
from collections.abc import Mapping
from typing import Any

from tallyboard import _native, _reduce
from tallyboard._histogram import Histogram
from tallyboard._problems import OnceWarner
from tallyboard._reducer import Results
from tallyboard.training._divergence import Divergence

Cores = Mapping[str, _native.Histogram]


class Findings:
    """The values of one step, by tag. Every statistic is read off a histogram."""

    def __init__(self, divergence: Divergence, warner: OnceWarner) -> None:
        self.values: dict[str, Any] = {}
        self._divergence, self._warner = divergence, warner

    def usable(self, kind: str, results: Results) -> dict[str, _native.Histogram]:
        """The histograms that have finite values. Accounts for the other values and for errors."""
        cores = {}
        for name, result in results.items():
            if isinstance(result, Exception):
                self._warner.warn(f"{kind}/{name}", "skipped", f"this tensor is skipped: {result}")
                continue
            _, _, finite, _, _, nan_count, inf_count = result.stats
            if nan_count or inf_count:
                self._divergence.note_tensor(f"{kind}/{name}", result)
                self.values[f"not_finite/{kind}/{name}"] = float(nan_count + inf_count)
            if finite:
                cores[name] = result
        return cores

    def add_histograms(self, kind: str, cores: Cores) -> None:
        """Adds the histograms themselves."""
        for name, core in cores.items():
            low, high, finite, total, squares, nan_count, inf_count = core.stats
            if nan_count or inf_count:
                # These have been reported; the writer would warn again for every tensor.
                core = _reduce.with_stats(core, (low, high, finite, total, squares, 0, 0))
            self.values[f"{kind}/{name}"] = Histogram._of(core)

    def add_weight_statistics(self, weights: Cores) -> None:
        """Adds the mean and the population standard deviation of each parameter."""
        for name, core in weights.items():
            _, _, num, total, squares, _, _ = core.stats
            mean = total / num
            self.values[f"weight_mean/{name}"] = mean
            self.values[f"weight_std/{name}"] = math.sqrt(max(squares / num - mean * mean, 0.0))

    def add_gradient_norms(self, gradients: Results) -> None:
        """Adds the 2-norm of each gradient, and of all together if all could be read."""
        norms = {
            f"gradient_norm/{name}": _norm(result)
            for name, result in gradients.items()
            if not isinstance(result, Exception)
        }
        self.values.update(norms)
        if norms and len(norms) == len(gradients):
            self.values["total_gradient_norm"] = math.hypot(*norms.values())

    def add_update_ratios(self, changes: Results, weights: Cores) -> None:
        """Adds the norm of each parameter's change over the norm of its new value."""
        for name, change in changes.items():
            norm = _norm(weights[name]) if name in weights else 0.0
            if norm and not isinstance(change, Exception):
                self.values[f"update_ratio/{name}"] = _norm(change) / norm


def _norm(core: _native.Histogram) -> float:
    *_, squares, nan_count, inf_count = core.stats
    return math.nan if nan_count else math.inf if inf_count else math.sqrt(squares)
