"""A choice of bins and of where to count them, for callers that reduce many tensors alike."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from tallyboard import _bins, _native, _on_device, _reduce
from tallyboard._problems import INPUT_ERRORS

Results = dict[str, _native.Histogram | Exception]


class Reducer(NamedTuple):
    """A native rule, whether it is one of `Bins.histc`, and whether torch does the counting."""

    rule: _native.Bins
    histc: bool
    on_device: bool

    @classmethod
    def of(cls, bins: Any, on_device: bool) -> Reducer:
        """For the `bins` of `histogram`, other than the names of numpy's rules."""
        rule = _bins.rule(bins)
        if isinstance(rule, str):
            raise ValueError(f"bins must be 'tensorflow', a count or edges here, not {bins!r}")
        return cls(rule, False, on_device)

    @classmethod
    def fitted(cls, bins: int, on_device: bool) -> Reducer:
        """Equal bins over each tensor's range, by the rule that no range can make fail."""
        return cls(_native.Bins.histc(_bins.count(bins), 0, 0), True, on_device)

    def statistics_only(self) -> Reducer:
        """A single pass in the same place, whose buckets mean nothing."""
        return Reducer(_reduce.STATISTICS, False, self.on_device)

    def one(self, values: object) -> _native.Histogram:
        """The histogram of `values`, which may be empty."""
        if self.on_device:
            return _on_device.histogram(values, self.rule, histc=self.histc)
        return _reduce.histogram(values, self.rule)

    def many(
        self, mapping: Mapping[str, object], rules: Mapping[str, _native.Bins] | None = None
    ) -> Results:
        """The histogram of each entry, or its error. `rules` narrows the rule for each."""
        jobs = {key: (v, rules[key] if rules else self.rule) for key, v in mapping.items()}
        if not self.on_device:
            return _reduce.histograms(jobs)
        results: Results = {}
        for key, (values, rule) in jobs.items():
            try:
                results[key] = _on_device.histogram(values, rule, histc=self.histc)
            except INPUT_ERRORS as error:
                results[key] = error
        return results
